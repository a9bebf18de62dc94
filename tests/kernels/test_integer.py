"""Integer operators give exactly what their NumPy references give, on every target."""

import re
from dataclasses import replace

import numpy as np
import pytest

import glassine
from glassine import dims, ops
from glassine.dtypes import DType, f32, i8, i32, u8
from glassine.ir import interpret, trace
from glassine.jit import Lanes, Tensor, kernel, loader, target, targets
from glassine.jit.bytes import dot
from glassine.jit.direct import run
from glassine.jit.emitter import ENTRY
from glassine.jit.launch import compiling_for
from glassine.kernels.convolution import toom_cook
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.matmul import panels
from glassine.kernels.matmul.format import Packed
from glassine.kernels.matmul.formats import Int8
from glassine.kernels.matmul.gemm import gemm
from glassine.kernels.matmul.rows import Matrix
from glassine.lower.auction import preferring
from glassine.ops.nn import microsoft_quantized as microsoft


def draw(dtype, *shape, seed=1):
    """Bytes of which half are extreme, so that any sum of pairs that can saturate does."""
    random, limits = np.random.default_rng(seed), np.iinfo(dtype.numpy)
    extreme = random.choice([limits.min, limits.max], shape)
    ordinary = random.integers(limits.min, limits.max, shape, endpoint=True)
    return np.where(random.random(shape) < 0.5, extreme, ordinary).astype(dtype.numpy)


def scales(*shape, size=0.01, seed=2):
    return np.asarray(size * np.random.default_rng(seed).uniform(0.5, 2, shape), np.float32)


def check(function, runs=({},), *, steps=0, **inputs):
    """Assert that the plan is native and no further than `steps` from the reference. Return what its steps are."""
    graph = trace(function, **inputs)
    model = glassine.compile(graph, backend="jit", threads=2)
    assert [step.detail for step in model.plan.walk() if step.kind == "numpy"] == []
    for sizes in runs:
        feed = {}
        for seed, x in enumerate(graph.inputs):
            shape = [dims.substitute(dim, {s: sizes[s.name] for s in dims.symbols_of(dim)}) for dim in x.shape]
            real = np.asarray(np.random.default_rng(seed).standard_normal(shape), np.float32)
            feed[x.name] = real if x.dtype is f32 else draw(x.dtype, *shape, seed=seed + 10)
        found = model.run(feed)
        for name, expected in interpret(graph, feed).items():
            assert (found[name].dtype, found[name].shape) == (expected.dtype, expected.shape)
            if expected.dtype == np.float32 and expected.ndim:
                np.testing.assert_allclose(found[name], expected, atol=1e-5 * np.abs(expected).max(initial=0))
            else:
                np.testing.assert_allclose(found[name].astype(float), expected, rtol=0, atol=steps)
                assert np.count_nonzero(found[name] != expected) <= 0.01 * expected.size
    return model.plan


def details(plan):
    return [step.detail for step in plan.steps]


@kernel
def dots(a, b, y):
    bytes_, words = Lanes(0, 4 * target().lanes), Lanes(0, target().lanes)
    y[0, words] = dot(y[0, words], a[bytes_], b[bytes_])
    y[1, words] = dot(y[1, words], a[bytes_] >> 1, b[bytes_], small=True)


@pytest.mark.parametrize("chosen", [targets.current(), *map(targets.TARGETS.get, targets.runnable())], ids=repr)
def test_dot_products_do_not_saturate(chosen):
    chosen = replace(chosen, triple=targets.current().triple)
    arrays = {"a": draw(u8, 4 * chosen.lanes), "b": draw(i8, 4 * chosen.lanes, seed=2)}
    arrays["a"][:8], arrays["b"][:4], arrays["b"][4:8] = 255, -128, 127
    arrays["y"] = np.full((2, chosen.lanes), 5, np.int32)
    with compiling_for(chosen):
        launch = dots.launch(*(Tensor.dense(name, DType.of(x.dtype), x.shape) for name, x in arrays.items()))
    run(launch, arrays)
    whole, halved = ((a.astype(int) * arrays["b"]).reshape(-1, 4).sum(1) for a in (arrays["a"], arrays["a"] >> 1))
    np.testing.assert_array_equal(arrays["y"], [whole + 5, halved + 5])


def tile_for(name):
    with compiling_for(targets.named(name)):
        a, b = Tensor.dense("a", u8, (7, 12)), Tensor.dense("b", i32, (1, 3, panels.width(5)))
        launch = gemm.launch(Matrix(a), Packed(Int8(), b, b.shape[-1]), Destination(Tensor.dense("y", i32, (7, 5))))
    (tile,) = launch.code.callees
    return tile.image


def test_the_product_compiles_for_avxvnni():
    assert re.search(rb"(?s)\xc4..\x50", tile_for("avxvnni"))  # vpdpbusd


@pytest.mark.parametrize(("name", "expected"), [("neon", []), ("dotprod", ["sdot"]), ("i8mm", ["sudot"])])
def test_the_product_multiplies_by_lane_with_arms_best_instruction(name, expected):
    code, _ = loader.link(tile_for(name), ENTRY, {})
    opcodes = np.frombuffer(code, "<u4", len(code) // 4) & 0xFFC0F400
    assert [
        mnemonic for mnemonic, bits in {"sdot": 0x4F80E000, "sudot": 0x4F00F000}.items() if bits in opcodes
    ] == expected


@pytest.mark.parametrize(("left", "right", "depth", "columns"), [(u8, i8, 132, 277), (i8, u8, 37, 19)])
def test_matmul_with_weights(each_target, left, right, depth, columns):
    b, zeros = draw(right, depth, columns), draw(right, columns)
    runs = [{"n": n} for n in (0, 1, 5, 64)]
    plan = check(lambda a, zero: ops.MatMulInteger(a, b, zero, zeros), runs, a=left[2, "n", depth], zero=left[()])
    assert "int8 GEMM over packed weights" in details(plan)


@pytest.mark.parametrize("extreme", [-65, -64, 64, 65])
def test_weights_at_the_edge_of_seven_bits_do_not_saturate(each_target, extreme):
    b = draw(i8, 300, 21) >> 1
    b[:, 0] = extreme
    check(lambda a: ops.MatMulInteger(a, b), [{"n": n} for n in (1, 2, 13)], a=u8["n", 300])
    for taps in (1, 2):
        w = b.T.reshape(21, -1, taps, taps)
        check(lambda x, w=w: ops.ConvInteger(x, w, np.uint8(255), strides=[2, 2]), x=u8[1, w.shape[1], 5, 7])


def test_matmul_at_depths_around_a_widened_stretch(each_target):
    runs = [{"m": m, "k": k} for m in (1, 2, 7) for k in (1, 31, 252, 256, 257, 517)]
    check(lambda a, b: ops.MatMulInteger(a, b), runs, a=u8["m", "k"], b=i8["k", 19])


def test_matmul_of_two_inputs_with_zero_points_by_row(each_target):
    runs = [{"m": 3, "k": 7, "n": 70}, {"m": 13, "k": 64, "n": 1}, {"m": 2, "k": 0, "n": 3}]
    check(
        lambda **x: ops.MatMulInteger(*x.values()), runs, a=u8[2, 1, "m", "k"], b=u8[3, "k", "n"], c=u8["m"], d=u8["n"]
    )


@pytest.mark.parametrize(("a", "b"), [((9,), (2, 9, 5)), ((4, 9), (9,)), ((9,), (9,))])
def test_matmul_of_vectors(a, b):
    check(lambda x, y: ops.MatMulInteger(x, y, np.int8(3), np.int8(-7)), x=i8[a], y=i8[b])


CONVOLUTIONS = {
    "padded": ((21, 20, 3, 3), {"pads": (1, 2, 0, 1), "dilations": (1, 2)}),
    "stem": ((9, 3, 5, 5), {"pads": (2, 2, 2, 2), "strides": (2, 2)}),
    "pointwise": ((70, 18, 1, 1), {}),
    "grouped": ((6, 5, 2, 3), {"group": 3, "auto_pad": "SAME_UPPER"}),
    "depthwise": ((19, 1, 3, 3), {"group": 19, "pads": (1, 1, 1, 1)}),
}


def check_convolution(kind, left, right, constant_weights=True):
    shape, attributes = CONVOLUTIONS[kind]
    w, zeros, channels = draw(right, *shape), draw(right, shape[0]), shape[1] * attributes.get("group", 1)
    inputs = {"x": left["n", channels, "h", 19], "zero": left[()]} | ({} if constant_weights else {"w": right[shape]})
    runs = [{"n": 2, "h": 7}, {"n": 1, "h": 12}]
    return check(lambda x, zero, w=w: ops.ConvInteger(x, w, zero, zeros, **attributes), runs, **inputs)


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_convolution(each_target, kind):
    assert any(detail.startswith("int8") for detail in details(check_convolution(kind, u8, i8)))


@pytest.mark.parametrize("kind", ["stem", "grouped", "depthwise"])
def test_convolution_with_other_signs_and_weights_as_an_input(kind):
    check_convolution(kind, i8, u8, constant_weights=False)


on_x86 = pytest.mark.skipif(not targets.current().is_x86, reason="only x86 has dot products of 16-bit pairs")


@on_x86
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((70, 97, 3, 3), {"pads": (1, 1, 1, 1)}), ((64, 128, 3, 3), {"pads": (2, 0, 1, 3), "dilations": (2, 1)})],
)
def test_winograd_convolution_is_exact(each_target, shape, attributes):
    w, runs = draw(i8, *shape), [{"n": 1, "h": 5}, {"n": 2, "h": 18}, {"n": 0, "h": 9}]
    inputs = {"x": u8["n", shape[1], "h", 43], "zero": u8[()]}
    plan = check(lambda x, zero: ops.ConvInteger(x, w, zero, **attributes), runs, **inputs)
    assert "int8 Winograd convolution, 4x4 outputs a tile" in details(plan)


@on_x86
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((24, 10, 3, 3, 3), {"pads": (1, 1, 1, 1, 1, 1)}),
        ((17, 12, 3, 3), {"pads": (1, 1, 1, 1), "strides": (2, 2)}),
        ((32, 9, 3, 3), {"group": 2}),
        ((16, 8, 11), {"pads": (5, 5)}),
    ],
)
def test_so_it_is_with_volumes_strides_groups_and_long_windows(each_target, shape, attributes):
    w, image = draw(i8, *shape), u8[(2, shape[1] * attributes.get("group", 1), *(5, 9, 23)[2 - len(shape) :])]
    with preferring("winograd"):
        plan = check(lambda x, zero: ops.ConvInteger(x, w, zero, **attributes), [{}], x=image, zero=u8[()])
    assert any("int8 Winograd" in detail for detail in details(plan))


@on_x86
@pytest.mark.parametrize(("channels", "fits"), [(114, True), (115, False)])
def test_winograd_tiles_are_given_up_before_a_sum_could_wrap(channels, fits):
    """Tiles of 4 by 4 leave 26 bits for a sum, and 114 channels of extreme bytes just fit."""
    w = np.resize(np.int8([-128, 127]), (3, 3, channels, 64)).T
    graph = trace(lambda x: ops.ConvInteger(x, w, pads=(1, 1, 1, 1)), x=u8[2, channels, 48, 48])
    feed = {"x": np.full((2, channels, 48, 48), 255, np.uint8)}
    feed["x"][1] *= draw(u8, 48, 48) > 127
    model = glassine.compile(graph, backend="jit")
    assert ("int8 Winograd convolution, 4x4 outputs a tile" in details(model.plan)) == fits
    np.testing.assert_equal(model.run(feed), interpret(graph, feed))


@pytest.mark.parametrize(("points", "taps"), [(4, 2), (4, 3), (6, 2), (6, 3), (6, 4), (6, 5)])
def test_whole_transforms_give_a_multiple_of_the_convolution(points, taps):
    of_input, of_filter, of_output, multiple = toom_cook.Axis(points, taps, 1, 1, 1, 0, 1, exact=True).matrices
    x, w = draw(u8, points).astype(int), draw(i8, taps).astype(int)
    np.testing.assert_array_equal(of_output @ ((of_input @ x) * (of_filter @ w)), multiple * np.correlate(x, w))
    assert 255 * abs(of_input).sum(1).max() ** 2 < 2**15  # both axes of an image of bytes stay in 16 bits


@pytest.mark.parametrize("perm", [(0, 1, 2), (0, 2, 1)])
def test_dynamic_quantization_reads_long_runs_with_gaps_where_they_lie(each_target, perm):
    runs = [{"b": b, "n": n} for b, n in ((0, 9), (1, 1), (3, 2), (5, 300))]

    def function(x):
        return ops.DynamicQuantizeLinear(ops.Transpose(ops.Slice(x, [1], [2**62], [1]), perm=perm))

    assert len(check(function, runs, x=f32["b", "n", 64]).steps) == 1


def test_dynamic_quantization(each_target):
    check(lambda x: ops.DynamicQuantizeLinear(x), [{"n": n} for n in (1, 77, 100_003)], x=f32[3, "n"])


@pytest.mark.parametrize("x", [[0, 0], [1, 5], [-3, -1], [-127.5, 0.5, 1.5, 127.5]])
def test_dynamic_quantization_of_odd_ranges(x):
    graph, feed = trace(lambda x: ops.DynamicQuantizeLinear(x), x=f32[len(x)]), {"x": np.float32(x)}
    np.testing.assert_equal(glassine.compile(graph).run(feed), interpret(graph, feed))


def test_a_dynamic_layer_stores_no_integer_sums():
    def layer(x, residual):
        q, scale, zero = ops.DynamicQuantizeLinear(x)
        sums = ops.MatMulInteger(q, draw(i8, 40, 24), zero, np.zeros(24, np.int8))
        return ops.Relu(ops.Cast(sums, to=f32) * (scale * scales(24)) + scales(24)) + residual

    plan = check(layer, x=f32[9, 40], residual=f32[9, 24])
    assert details(plan)[-1] == "int8 GEMM over packed weights"


@pytest.mark.parametrize("dtype", [u8, i8], ids=str)
def test_qlinear_operators(each_target, dtype):
    zero, step = dtype.numpy.type(101), scales(size=0.9)
    w, bias = draw(i8, 17, 8, 3, 3), np.arange(17, dtype=np.int32) * 999

    def layers(x, a):
        y = ops.QLinearConv(x, scales(), zero, w, scales(17), np.int8(0), step / 9, zero, bias, pads=(1, 1, 1, 1))
        z = ops.QLinearMatMul(a, scales(), zero, draw(i8, 33, 21), scales(21), draw(i8, 21), step / 4, zero)
        return y, z, microsoft.QGemm(a, scales(), zero, draw(i8, 17, 33), scales(17), np.int8(0), bias, transB=1)

    check(layers, x=dtype[1, 8, 6, 5], a=dtype[7, 33])


@pytest.mark.parametrize(("dtype", "zero"), [(u8, 0), (u8, 131), (i8, -7)], ids=str)
def test_requantising_rounds_ties_to_even_and_saturates(each_target, dtype, zero):
    factors = np.resize(np.float32([0.5, 1e30, -1e30, 1.5, 300, -0.5, np.inf]), 150)

    def layer(a):
        sums = (
            ops.Cast(ops.MatMulInteger(a, np.ones((1, 150), np.int8)), to=f32)
            - 128.0
            - np.float32(np.isinf(factors)) / 2
        )
        return ops.QuantizeLinear(sums * factors, np.float32(1), dtype.numpy.type(zero))

    check(layer, a=u8[200, 1])


def test_qlinear_companions():
    def layers(a, b):
        first, second, result = ((scales(seed=seed), np.uint8(40 * seed)) for seed in (1, 2, 3))
        return (
            microsoft.QLinearAdd(a, *first, b, *second, *result),
            microsoft.QLinearMul(a, *first, b, *second, *result),
            microsoft.QLinearGlobalAveragePool(a, *first, *result),
            microsoft.QLinearSigmoid(a, *first, *result),
        )

    check(layers, steps=1, a=u8[2, 70, 3, 5], b=u8[2, 70, 3, 5])


def rounded(x, scale, zero):
    return ops.DequantizeLinear(ops.QuantizeLinear(x, scale, zero), scale, zero)


def stored(beside, *shape, axis=0, seed=1):
    weights = beside.graph.add_constant(draw(i8, *shape, seed=seed))
    return ops.DequantizeLinear(weights, scales(shape[axis], size=0.002), np.zeros(shape[axis], np.int8), axis=axis)


@pytest.mark.parametrize("dtype", [u8, i8], ids=str)
def test_a_residual_block_keeps_its_activations_in_bytes(dtype):
    def block(x):
        zero, step = dtype.numpy.type(90), scales(size=0.1)
        x = ops.DequantizeLinear(x, scales(), zero)
        x = rounded(ops.Conv(x, stored(x, 16, 16, 1, 1), scales(16)), step, zero)
        x = rounded(ops.MaxPool(x, kernel_shape=(2, 2)), step, zero)
        a = rounded(ops.Conv(x, stored(x, 24, 16, 3, 3), scales(24), pads=(1, 1, 1, 1)), scales(seed=5, size=0.2), zero)
        b = rounded(ops.Conv(x, stored(x, 24, 16, 1, 1)), scales(seed=6, size=0.1), zero)
        return ops.QuantizeLinear(ops.Relu(a + b), scales(seed=7, size=0.3), zero)

    plan = check(block, steps=1, x=dtype[1, 16, 9, 9])
    assert sum(detail.startswith("int8") for detail in details(plan)) == 3
    assert {plan.slots[name].type.dtype.bits for step in plan.steps for name in step.outputs} == {8}


def test_dequantized_products_become_integer_ones():
    def layers(x):
        x = ops.DequantizeLinear(x, scales(), np.uint8(3))
        dense = ops.Gemm(x, stored(x, 13, 20), scales(13), transB=1, alpha=0.5, beta=2.0)
        return dense, x @ stored(x, 20, 9, axis=1), x @ ops.Transpose(x, perm=(1, 0))

    found = details(check(layers, x=u8[5, 20]))
    assert {detail for detail in found if "GEMM" in detail} == {
        "int8 GEMM over packed weights",
        "int8 GEMM, packing B as it runs",
    }


def test_scales_along_the_sum_and_float_activations_stay_in_float():
    def layers(x, real):
        return ops.DequantizeLinear(x, scales()) @ stored(x, 20, 20, axis=0), real @ stored(x, 20, 4000, axis=1)

    plan = check(layers, x=u8[5, 20], real=f32[5, 20])
    assert not any(detail.startswith("int8") for detail in details(plan))
    assert details(plan).count("elementwise") == 1  # the weights are not dequantised in every run


def test_a_lone_change_of_scale_rounds_as_written():
    check(lambda x: ops.QuantizeLinear(ops.DequantizeLinear(x, np.float32(0.3)), np.float32(0.2)), x=u8[999])


def test_pooling_does_not_move_across_a_negative_scale():
    check(lambda x: ops.MaxPool(ops.DequantizeLinear(x, np.float32(-0.5)), kernel_shape=(2, 2)), x=u8[1, 3, 4, 4])
