"""Each primitive against the NumPy reference, at awkward and at changing sizes."""

import numpy as np
import pytest
from native import assert_close, feed_for, weights

import glassine
from glassine import ops
from glassine.dtypes import f32, i32
from glassine.ir import interpret, trace
from glassine.jit import targets
from glassine.onednn.primitives import Primitive

pytestmark = pytest.mark.usefixtures("cache")


def check(function, runs=({},), *, options={"backend": "onednn"}, tolerance=2e-5, **inputs):  # noqa: B006
    """Assert that the results are right at each set of sizes, and return the details of the oneDNN steps."""
    graph = trace(function, **inputs)
    model = glassine.compile(graph, threads=2, **options)
    for sizes in runs:
        feed = feed_for(graph, sizes)
        found = model.run(feed)
        for name, expected in interpret(graph, feed).items():
            assert_close(found[name], expected, tolerance)
    return [step.detail for step in model.plan.walk() if step.kind == "onednn"]


CONVOLUTIONS = {
    "1-D": ((16, 300), (40, 16, 9), {"pads": (4, 2), "dilations": (2,)}),
    "2-D in bands": ((32, 29, 23), (48, 32, 3, 3), {"pads": (1, 1, 1, 1)}),
    "stem": ((3, 61, 50), (64, 3, 7, 7), {"pads": (3, 3, 3, 3), "strides": (2, 2)}),
    "strided pointwise": ((128, 28, 28), (96, 128, 1, 1), {"strides": (2, 2)}),
    "same": ((24, 30, 31), (64, 24, 4, 4), {"auto_pad": "SAME_LOWER", "strides": (2, 1)}),
    "grouped": ((12, 9, 8), (9, 4, 3, 2), {"group": 3, "pads": (2, 0, 0, 1), "dilations": (2, 1)}),
    "depthwise": ((20, 9, 8), (20, 1, 3, 3), {"group": 20, "pads": (1, 1, 1, 1)}),
    "3-D": ((16, 9, 8, 7), (24, 16, 3, 3, 3), {"pads": (1, 1, 0, 1, 0, 1)}),
}
TRANSPOSED = {
    "1-D": ((16, 30), (16, 8, 16), {"strides": (8,), "pads": (4, 4)}),
    "2-D": ((8, 7, 6), (8, 5, 3, 3), {"strides": (2, 2), "pads": (1, 1, 1, 1), "output_padding": (1, 1)}),
    "lengthened": ((8, 7, 6), (8, 5, 2, 2), {"strides": (3, 2), "output_padding": (2, 1)}),
    "grouped": ((6, 5, 4), (6, 2, 3, 2), {"group": 3, "dilations": (2, 1)}),
    "3-D": ((4, 3, 4, 5), (4, 6, 2, 2, 3), {"strides": (2, 2, 1)}),
}


@pytest.mark.parametrize("constant", [True, False], ids=["constant", "variable"])
@pytest.mark.parametrize(
    ("op", "case"),
    [pytest.param(ops.Conv, case, id=name) for name, case in CONVOLUTIONS.items()]
    + [pytest.param(ops.ConvTranspose, case, id=f"transposed {name}") for name, case in TRANSPOSED.items()],
)
def test_convolutions(op, case, constant):
    image, kernel, attributes = case
    bias = weights(kernel[0] if op is ops.Conv else kernel[1] * attributes.get("group", 1))
    inputs = {"x": f32[("n", *image)]} | ({} if constant else {"w": f32[kernel]})
    details = check(
        lambda x, w=weights(*kernel): ops.Relu(op(x, w, bias, **attributes)), [{"n": n} for n in (1, 0, 3)], **inputs
    )
    assert details == [f"oneDNN {'convolution' if op is ops.Conv else 'deconvolution'} with relu"]


@pytest.mark.parametrize("attributes", [{"pads": (1, 1, 1, 1)}, {"auto_pad": "SAME_UPPER", "strides": (2, 2)}], ids=str)
def test_a_convolution_follows_the_size_of_its_image(attributes):
    runs = [{"h": h, "w": w} for h, w in ((40, 41), (1, 1), (17, 90), (0, 5), (40, 41))]
    assert check(lambda x: ops.Conv(x, weights(48, 32, 3, 3), **attributes), runs, x=f32[1, 32, "h", "w"])


def test_windows_that_read_only_padding_are_left_to_our_kernels():
    assert not check(lambda x: ops.Conv(x, weights(4, 3, 1, 1), pads=(2, 2, 2, 2)), x=f32[1, 3, 5, 5])
    assert not check(lambda x: ops.Conv(x, weights(4, 3, 3), pads=(2, 2)), [{"n": 0}, {"n": 4}], x=f32[1, 3, "n"])


EPILOGUES = {
    " with add, relu": lambda y, other: ops.Relu(ops.Add(y, other)),
    " with mul, tanh, linear": lambda y, other: ops.Mul(ops.Tanh(ops.Mul(other, y)), np.float32(-2)),
    " with tanh, then a map": lambda y, other: ops.Gelu(ops.Tanh(y)),
    " with gelu_tanh, relu": lambda y, other: ops.LeakyRelu(ops.Gelu(y, approximate="tanh"), alpha=0.3),
    " with relu, then a map": lambda y, other: ops.Sub(other, ops.Relu(y)),
    ", then a map": lambda y, other: ops.Sub(ops.Tanh(y), y),
}


@pytest.mark.parametrize("applied", EPILOGUES)
def test_a_formula_becomes_post_ops_as_far_as_it_can(applied):
    then, runs = EPILOGUES[applied], [{"n": 1}, {"n": 3}]
    filters, matrix = weights(40, 32, 3, 3) / 16, weights(200, 90) / 16

    def two_convolutions(x):
        other = ops.Conv(x, weights(40, 32, 1, 1))
        return then(ops.Conv(x, filters, pads=(1, 1, 1, 1)), other), other

    assert check(two_convolutions, runs, x=f32["n", 32, 15, 14])[-1] == f"oneDNN convolution{applied}"
    details = check(lambda x, z: then(ops.MatMul(x, matrix), z), runs, x=f32["n", 70, 200], z=f32["n", 70, 90])
    assert details == [f"oneDNN matmul{applied}"]


@pytest.mark.parametrize("shape", [(1,), (8, 1, 1), (6,), (2, 1, 5, 6), (2, 8, 5, 6)], ids=str)
def test_a_post_op_takes_any_broadcast(shape):
    assert check(lambda x, z: ops.Mul(ops.Conv(x, weights(8, 4, 1, 1)), z), x=f32[2, 4, 5, 6], z=f32[shape])
    assert check(lambda x, z: ops.Add(ops.MatMul(x, weights(4, 6)), z), x=f32[2, 8, 5, 4], z=f32[shape])


def test_a_formula_may_end_in_another_dtype():
    assert check(lambda x: ops.Cast(ops.Relu(ops.Conv(x, weights(8, 4, 2))), to=i32), x=f32[2, 4, 7])
    assert check(lambda x: ops.Less(ops.MatMul(x, weights(7, 3)), np.float32(0)), x=f32[2, 4, 7])


def test_a_layer_follows_batch_and_length():
    runs = [{"n": n, "t": t} for n, t in ((1, 128), (3, 47), (1, 1), (0, 5))]
    details = check(lambda x: ops.Add(ops.MatMul(x, weights(384, 130)), weights(130)), runs, x=f32["n", "t", 384])
    assert details == ["oneDNN matmul"]


@pytest.mark.parametrize(
    ("a", "b"),
    [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 4, 5), (5,)), ((2, 1, 4, 5), (3, 5, 6)), ((4, 5), (1, 1, 5, 1))],
    ids=str,
)
def test_products_broadcast(a, b):
    assert check(lambda a, b: ops.Add(ops.MatMul(a, b), weights(1)), a=f32[a], b=f32[b])
    assert check(lambda a: ops.MatMul(a, weights(*b)), a=f32[a])


def test_every_size_of_a_product_may_change_or_be_zero():
    runs = [dict(zip("bmkn", sizes)) for sizes in ((2, 3, 4, 5), (2, 3, 0, 5), (1, 150, 170, 90), (2, 3, 4, 0))]
    assert check(
        lambda x, y: ops.Sigmoid(ops.MatMul(x, ops.Transpose(y, perm=(0, 2, 1)))),
        runs,
        x=f32["b", "m", "k"],
        y=f32["b", "n", "k"],
        tolerance=1e-4,
    )


@pytest.mark.parametrize("axis", range(3))
def test_softmax(axis):
    runs = [{"n": n, "t": t} for n, t in ((1, 1), (9, 700), (2, 0))]
    details = check(lambda x: ops.Softmax(ops.Transpose(x, perm=(0, 2, 1)), axis=axis), runs, x=f32["n", "t", 7])
    assert details == ["oneDNN softmax"]


@pytest.mark.parametrize("shape", [(), (700,), (9, 1), (3, 1, 1), (3, 1, 700), (3, 9, 700)], ids=str)
def test_maps_broadcast_either_operand(shape):
    inputs = {"x": f32[3, 9, 700], "y": f32[shape]}
    assert check(lambda x, y: ops.Relu(ops.Add(x, y)), **inputs) == ["oneDNN binary with add, relu"]
    assert check(lambda x, y: ops.Mul(y, x), **inputs) == ["oneDNN binary with mul"]


def test_what_is_no_chain_of_primitives_is_left_to_our_kernels():
    assert check(lambda x: ops.Mul(ops.Relu(x), ops.Exp(x)), x=f32[50]) == ["oneDNN eltwise with relu, then a map"]
    assert not check(lambda x: ops.Relu(ops.Exp(x)), x=f32[50])
    assert not check(lambda x, y: ops.Add(x, y), x=i32[50], y=i32[50])


def test_a_map_in_place_does_not_spoil_its_other_operands():
    def function(x):
        a, b = ops.Softmax(x, axis=0), ops.Softmax(x, axis=1)
        return ops.Softmax(ops.Mul(ops.Add(a, b), b))

    assert len(check(function, x=f32[40, 900])) == 4


def test_auto_uses_it_only_where_we_have_no_kernel():
    def function(x, w):
        return ops.ConvTranspose(ops.Conv(x, weights(4, 4, 1, 1)), w, strides=(2, 2))

    assert check(function, options={}, x=f32[2, 4, 5, 6], w=f32[4, 3, 2, 2]) == ["oneDNN deconvolution"]


def test_auto_keeps_a_nan_through_relu():
    graph = trace(lambda x, w: ops.Relu(ops.ConvTranspose(x, w)), x=f32[1, 1, 3], w=f32[1, 1, 1])
    feed = {"x": np.float32([[[np.nan, -1, 2]]]), "w": np.float32([[[1]]])}
    np.testing.assert_equal(*glassine.compile(graph).run(feed).values(), [[[np.nan, 0, 2]]])


@pytest.mark.parametrize("product", [False, True], ids=["alone", "as a post-op"])
@pytest.mark.parametrize(
    "function",
    [ops.Relu, ops.Sigmoid, ops.Tanh, ops.Gelu, ops.Softmax, lambda x: ops.LeakyRelu(x, alpha=0.0)],
    ids=["Relu", "Sigmoid", "Tanh", "Gelu", "Softmax", "LeakyRelu"],
)
def test_nan_and_infinity_are_kept(function, product):
    graph = trace(lambda x: function(x @ np.float32([[1, 2]]) if product else x), x=f32[4, 1 if product else 2])
    x = np.float32([[np.nan, 1], [np.inf, 1], [-1, 2], [0, -3]])[:, : 1 if product else 2]
    found = glassine.compile(graph, backend="onednn").run({"x": x})["y"]
    np.testing.assert_allclose(found, interpret(graph, {"x": x})["y"], atol=1e-6)


def test_plain_loops_are_reported_once(monkeypatch, caplog):
    monkeypatch.setattr(Primitive, "implementation", "ref:any")  # which shapes get them depends on the CPU
    check(lambda x: ops.MatMul(x, weights(4, 4)), [{"n": 1}, {"n": 2}], x=f32["n", 4])
    assert caplog.messages == ['oneDNN has only plain loops for the matmul of "x", which are very slow']


@pytest.mark.parametrize("op", [ops.MatMul, ops.Conv], ids=str)
def test_bf16_rounds_the_operands_and_sums_in_f32(cache, op):
    if not targets.current().has("avx512bf16"):
        pytest.skip("this CPU has no bf16 dot products")
    shape, w = ((2, 70, 96), weights(96, 80)) if op is ops.MatMul else ((2, 32, 9, 9), weights(48, 32, 3, 3))
    x = weights(*shape, seed=2)
    model = glassine.compile(trace(lambda x: op(x, w), x=f32[shape]), backend="onednn", precision="bf16")
    x16, w16 = (a.astype(glassine.dtypes.bf16.numpy).astype(np.float32) for a in (x, w))
    expected = interpret(trace(lambda x: op(x, w16), x=f32[shape]), {"x": x16})
    assert_close(*model.run({"x": x}).values(), *expected.values())
    assert cache.entry_count


def test_a_slice_whose_typical_size_is_zero_keeps_its_layout():
    def square(x):
        y = ops.Slice(x, [-3], [4], [1], [3])
        return y * y

    assert check(square, [{"n": 1}, {"n": 4}], x=f32[8, "n", 3, 3])


def test_a_sigmoid_after_a_product_keeps_nan():
    graph = trace(lambda a, b: ops.Sigmoid(a @ b + np.float32([0.5])), a=f32[2, 1], b=f32[1, 4])
    feed = {"a": np.float32([[-3], [np.nan]]), "b": weights(1, 4)}
    assert_close(glassine.compile(graph, backend="onednn").run(feed)["y"], interpret(graph, feed)["y"])
