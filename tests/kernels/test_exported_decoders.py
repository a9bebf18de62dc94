"""Decoders as exporters spell them: repeated heads, few queries, quantised attention and shared weights."""

import numpy as np
import onnx
import pytest
from native import assert_close, check, weights

import glassine
from glassine import ops
from glassine.dtypes import boolean, f32, i8, i64, u8
from glassine.ir import interpret, trace

pytestmark = pytest.mark.usefixtures("each_target")


def repeated(x, times, spelling=ops.Expand):
    _, heads, _, width = x.shape
    wide = spelling(ops.Unsqueeze(x, [2]), [1, 1, times, 1, 1])
    shape = ops.Concat(ops.Shape(x, end=1), [heads * times], ops.Shape(x, start=2, end=3), [width], axis=0)
    return ops.Reshape(wide, shape, allowzero=1)


def attend(q, k, v, mask, product=ops.MatMul):
    return product(ops.Softmax(product(q, ops.Transpose(k, perm=(0, 1, 3, 2)) * 0.3) + mask, axis=-1), v)


def quantized_product(a, b):
    (a, a_scale, alpha), (b, b_scale, beta) = ops.DynamicQuantizeLinear(a), ops.DynamicQuantizeLinear(b)
    return ops.Cast(ops.MatMulInteger(a, b, alpha, beta), to=f32) * (a_scale * b_scale)


@pytest.mark.parametrize(("heads", "times", "width", "spelling"), [(2, 3, 20, ops.Expand), (1, 5, 8, ops.Tile)])
def test_repeated_heads_are_read_in_place(heads, times, width, spelling):
    steps = check(
        lambda q, k, v, mask: attend(q, repeated(k, times, spelling), repeated(v, times, spelling), mask),
        [{"b": b, "s": s, "n": n} for b, s, n in [(1, 1, 1), (2, 1, 37), (2, 3, 5), (1, 4, 70), (2, 0, 3), (1, 2, 0)]],
        q=f32["b", heads * times, "s", width], k=f32["b", heads, "n", width], v=f32["b", heads, "n", width],
        mask=f32["b", 1, "s", "n"],
    )  # fmt: skip
    assert [step.operator for step in steps] == ["FusedAttention"]


def test_heads_that_are_tiled_whole_are_not_taken_for_groups():
    def tiled(x):
        return ops.Reshape(ops.Expand(ops.Unsqueeze(x, [1]), [1, 2, 1, 1, 1]), [1, 4, 5, 8])

    cache = f32[1, 2, 5, 8]
    check(lambda q, k, v: attend(q, tiled(k), tiled(v), 0.0), q=f32[1, 4, 1, 8], k=cache, v=cache)


@pytest.mark.parametrize("guarded", [False, True])
def test_one_query_keeps_masked_values_out_and_knows_a_dead_row(guarded):
    def masked(q, k, v, keep):
        p = ops.Softmax(ops.Where(keep, q @ ops.Transpose(k, perm=(0, 2, 1)), -np.inf), axis=-1)
        return (ops.Where(ops.IsNaN(p), 0.0, p) if guarded else p) @ v

    graph = trace(masked, q=f32[2, 1, 8], k=f32[2, "n", 8], v=f32[2, "n", 8], keep=boolean[2, 1, "n"])
    k, v, keep = weights(2, 19, 8), weights(2, 19, 8, seed=2), np.ones((2, 1, 19), bool)
    k[0, 3], v[0, 3], keep[0, 0, 3], keep[1] = np.nan, 3e38, False, False
    feed = {"q": weights(2, 1, 8, seed=3), "k": k, "v": v, "keep": keep}
    assert_close(glassine.compile(graph).run(feed)["y"], interpret(graph, feed)["y"])


@pytest.mark.parametrize(("left", "right", "transposed"), [(u8, u8, True), (u8, u8, False), (i8, i8, False)])
def test_products_of_two_activations_are_exact_and_take_one_step(left, right, transposed):
    depth = 20 if transposed else "k"

    def product(a, b, alpha, beta):
        return ops.MatMulInteger(a, ops.Transpose(b, perm=(0, 2, 1)) if transposed else b, alpha, beta)

    b = right[2, "n", depth] if transposed else right[2, depth, "n"]
    graph = trace(product, a=left[3, 1, "m", depth], b=b, alpha=left[()], beta=right[()])
    model, random = glassine.compile(graph), np.random.default_rng(0)
    assert left is i8 or len(model.plan.steps) == 1
    for m, k, n in [(1, 1, 1), (7, 67, 70), (2, 0, 3), (0, 4, 5), (3, 8, 0), (1, 130, 64)]:
        k = 20 if transposed else k
        shapes = {"a": (3, 1, m, k), "b": (2, n, k) if transposed else (2, k, n), "alpha": (), "beta": ()}
        feed = {x.name: random.integers(0, 256, shapes[x.name], np.uint8).view(x.dtype.numpy) for x in graph.inputs}
        np.testing.assert_array_equal(model.run(feed)["y"], interpret(graph, feed)["y"])


@pytest.mark.parametrize("transposed", [False, True])
def test_repeated_heads_are_quantized_and_packed_once(transposed):
    def product(a, b):
        b = repeated(b, 3)
        return quantized_product(a, ops.Transpose(b, perm=(0, 1, 3, 2)) * 0.5 if transposed else b)

    runs = [{"b": 1, "s": 1, "n": 1}, {"b": 2, "s": 7, "n": 69}]
    steps = check(product, runs, a=f32["b", 6, "s", 12 if transposed else "n"], b=f32["b", 2, "n", 12])
    assert "Copy" not in [step.operator for step in steps]


def large_constants(model):
    arrays = (array for array in model._compiled.program.constants.values() if array.nbytes > 50_000)
    return {array.ctypes.data for array in arrays}


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("dequantized", [False, True])
def test_a_tied_quantized_embedding_is_packed_while_compiling(dtype, dequantized):
    table, scale, zero = np.random.default_rng(0).integers(0, 256, (5000, 64)).astype(dtype), np.float32(0.01), dtype(3)

    def tied(ids):
        w = ops.Constant(value=table)
        x = ops.DequantizeLinear(ops.Gather(w, ids), scale, zero)
        if dequantized:
            return quantized_product(x, ops.Transpose(ops.DequantizeLinear(w, scale, zero)))
        a, _, alpha = ops.DynamicQuantizeLinear(x)
        return ops.MatMulInteger(a, ops.Transpose(w), alpha, zero)

    steps = check(tied, [{"s": 2}], ids=i64["s"])
    assert not any("as it runs" in step.detail or step.operator == "ReduceSum" for step in steps)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint8])
def test_branches_share_one_packed_copy_of_their_weights(dtype):
    head = "{0}y = MatMul({0}, w)"
    if dtype is not np.float32:
        head = """{0}q, {0}s, {0}z = DynamicQuantizeLinear({0})  {0}i = MatMulInteger({0}q, w, {0}z)
            {0}y = Cast<to=1>({0}i)"""
    proto = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
        g (bool cached, float[s,256] x) => (float[?,512] y) <int64[1] first = {{0}}> {{
        y = If(cached) <then_branch = a () => (float[?,512] py) {{ p = Gather(x, first)  {head.format("p")} }},
                        else_branch = b () => (float[?,512] ny) {{ n = Neg(x)  {head.format("n")} }}> }}""")
    table = weights(256, 512) * 30
    table = table if dtype is np.float32 else table.astype(np.int64).astype(dtype)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(table, "w"))
    graph = glassine.load(proto)
    model = glassine.compile(graph)
    for cached in (True, False):
        feed = {"cached": np.array(cached), "x": weights(3, 256)}
        assert_close(model.run(feed)["y"], interpret(graph, feed)["y"])
    assert len(large_constants(model)) == 1
