import itertools
import sys

import numpy as np
import pytest
from native import assert_close, check, weights

import glassine
from glassine import ops
from glassine.dtypes import DType, bf16, boolean, f16, f32, f64, i32, i64, u8
from glassine.errors import GlassineError
from glassine.ir import interpret, trace

LEAST, MOST = np.iinfo(np.int64).min, np.iinfo(np.int64).max


def channels_last(x):
    return ops.Transpose(x, perm=(0, 3, 1, 2))


class Native:
    """An all-native model. Calling it asserts that it gives what the reference does."""

    def __init__(self, function, **inputs):
        self.graph = trace(function, **inputs)
        self.model = glassine.compile(self.graph, backend="jit")
        assert [step.detail for step in self.model.plan.walk() if step.kind == "numpy"] == []

    def feed(self, arrays):
        return {value.name: np.asarray(x, value.dtype.numpy) for value, x in zip(self.graph.inputs, arrays)}

    def __call__(self, *arrays):
        found = self.model.run(self.feed(arrays))
        for name, expected in interpret(self.graph, self.feed(arrays)).items():
            assert_close(found[name], expected)

    def refuses(self, *arrays, match=None):
        with pytest.raises(GlassineError, match=match):
            self.model.run(self.feed(arrays))


@pytest.mark.parametrize("axis", [1, 3])
def test_concat_keeps_the_layout_and_fuses(axis):
    def joined(x, y):
        return ops.Relu(ops.Concat(channels_last(x), channels_last(y), axis=axis))

    assert len(check(joined, [{"n": 0}, {"n": 3}], x=f32["n", 4, 5, 19], y=f32["n", 4, 5, 19])) == 1


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [f32, boolean, i64])
def test_gathers(axis, dtype, each_target):
    def gathers(x, i):
        return [
            ops.Gather(x, i, axis=axis),
            ops.GatherElements(x, i, axis=axis),
            ops.GatherND(x, ops.Gather(i, [1, 0], axis=1)),
        ]

    model = Native(gathers, x=dtype[21, 37], i=i32["n", "m"])
    for shape in [(0, 2), (3, 2), (20, 35)]:
        model(
            weights(21, 37) > 0 if dtype is boolean else weights(21, 37) * 9,
            np.random.default_rng(0).integers(-21, 21, shape),
        )


@pytest.mark.parametrize("index", [5, -6, LEAST, MOST, 2**62])
def test_a_bad_index_names_the_node_the_value_and_the_range(index):
    def named(op, *more):
        def function(x, i):
            (y := op(x, i, *more)).producer.name = "lookup"
            return y

        return Native(function, x=f32[5, 5], i=i64[2, 1])

    for op, *more in [(ops.Gather,), (ops.GatherElements,), (ops.GatherND,), (ops.ScatterND, weights(2, 5))]:
        model = named(op, *more)
        model.refuses(weights(5, 5), [[1], [index]], match=f"lookup.*index {index} is out of range.*size 5")
        model(weights(5, 5), [[1], [-5]])


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters_combine_repeated_indices_in_order(reduction):
    def scatters(x, i, u):
        rows = ops.Slice(i, [0], [1], [1])
        return [ops.ScatterElements(x, i, u, reduction=reduction), ops.ScatterND(x, rows, u, reduction=reduction)]

    model = Native(scatters, x=f32[4, 19], i=i64["n", 19], u=f32["n", 19])
    for n in (0, 9):
        model(weights(4, 19), np.random.default_rng(0).integers(-4, 4, (n, 19)), weights(n, 19, seed=2))


def test_a_scatter_adds_up_a_whole_row_sent_to_one_place():
    def summed(x, i, u):
        return ops.ScatterElements(x, ops.Expand(i, [3, 40]), u, axis=1, reduction="add")

    Native(summed, x=f32[3, 5], i=i64[3, 1], u=f32[3, 40])(weights(3, 5), [[0], [4], [-2]], weights(3, 40))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_crops_first_and_may_exceed_the_axis(mode, each_target):
    model = Native(lambda x, pads: ops.Pad(x, pads, np.float32(7), mode=mode), x=f32[4, "n"], pads=i64[4])
    for pads in [(0, 0, 0, 0), (1, 2, 3, 4), (9, 50, 0, 70), (-1, 6, 5, -2), (-3, -18, 2, 4), (0, 5000, 0, 0)]:
        model(weights(4, 19), pads)
    model.refuses(weights(4, 19), (0, -20, 0, 0), match="crops axis 1")
    model.refuses(weights(4, 19), (0, MOST, 0, MOST), match="cannot be a size")
    if mode == "constant":
        model(weights(4, 0), (1, 2, 3, 4))
        model(weights(4, 19), (2**47, 0, -(2**47), 0))
    else:
        model.refuses(weights(4, 0), (1, 2, 3, 4), match="no elements left")


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_pad_of_a_channels_last_image_is_one_step(mode):
    def padded(x):
        return ops.Pad(channels_last(x), [0, 0, 2, -1, 0, 0, 1, 3], mode=mode) + 1.0

    assert len(check(padded, [{"n": 0, "w": 2}, {"n": 2, "w": 20}], x=f32["n", 5, "w", 19])) == 1


@pytest.mark.parametrize("dtype", [f32, u8])
def test_tile(dtype):
    check(lambda x: ops.Tile(channels_last(x), [2, 1, 3, 2]), [{"n": 0}, {"n": 3}], x=dtype["n", 1, 5, 7])


TRANSFORMATIONS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
]
MODES = [
    *({"nearest_mode": mode} for mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")),
    {"mode": "linear"},
    {"mode": "cubic", "exclude_outside": 1},
]


@pytest.mark.parametrize(("transformation", "mode"), list(itertools.product(TRANSFORMATIONS, MODES)))
def test_resize(transformation, mode):
    def resized(x, sizes):
        how = {"coordinate_transformation_mode": transformation, "axes": (1, 2), **mode}
        return [ops.Resize(x, None, np.array([0.6, 2.5], np.float32), **how), ops.Resize(x, None, None, sizes, **how)]

    model = Native(resized, x=f32[2, "h", "w"], sizes=i64[2])
    for h, w, sizes in [(1, 1, (3, 1)), (4, 6, (2, 36)), (7, 9, (7, 1)), (5, 5, (0, 3))]:
        model(weights(2, h, w), sizes)
    model.refuses(weights(2, 0, 3), (2, 2), match="empty axis")


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_of_a_channels_last_image_fuses(mode, each_target):
    def resized(x):
        return ops.Relu(ops.Resize(channels_last(x), None, np.array([1, 1, 2, 2], np.float32), mode=mode))

    assert len(check(resized, [{"h": 1}, {"h": 12}], x=f32[2, "h", 9, 19])) == 1


def test_resize_with_antialiasing_on_three_axes():
    check(lambda x: ops.Resize(x, None, None, [3, 5, 20], mode="cubic", antialias=1), x=f64[9, 11, 13])


def test_nonzero_and_compress():
    def picked(x, keep):
        return [ops.NonZero(ops.Transpose(x)), ops.Compress(x, keep, axis=1) * 2.0, ops.Compress(x, keep)]

    model = Native(picked, x=f32["n", 19], keep=boolean["m"])
    for n, m in [(0, 0), (1, 19), (40, 7)]:
        model(np.maximum(weights(n, 19), 0), weights(m) > 0)
    model.refuses(weights(2, 19), [True] * 20, match="index 19 is out of range")


def test_nonzero_of_a_scalar():
    model = Native(lambda x: ops.NonZero(x), x=i64[()])
    model(0)
    model(3)


@pytest.mark.parametrize("dtype", [i32, i64, f32])
def test_range_from_data(dtype):
    model = Native(lambda a, b, c: ops.Range(a, b, c), a=dtype[()], b=dtype[()], c=dtype[()])
    for bounds in [(0, 5000, 1), (3, 3, 1), (10, -7, -3), (5, 0, 2)]:
        model(*bounds)
    model.refuses(0, 1, 0, match="step is 0")
    if dtype is i64:
        model(LEAST, MOST, 2**62)
        model.refuses(LEAST, MOST, 1, match="more than")
    if dtype is f32:
        model.refuses(0, np.nan, 1, match="finite")


def test_slice_from_data():
    def sliced(x, starts, ends):
        return ops.Slice(x, starts, ends, [1, 0], [2, -1]) + 1.0

    model = Native(sliced, x=f32[5, "n"], starts=i64[2], ends=i64[2])
    for start, end in itertools.product([LEAST, -9, -2, 0, 3, 9, MOST], repeat=2):
        model(weights(5, 7), [start] * 2, [end] * 2)


def test_reshape_from_data():
    model = Native(lambda x, shape: ops.Reshape(ops.Transpose(x), shape), x=f32[4, 6], shape=i64[3])
    for shape in [(2, 3, 4), (0, -1, 2), (-1, 1, 1)]:
        model(weights(4, 6), shape)
    for shape in [(5, 5, 1), (-1, -1, 2), (-2, 3, 4), (2**32, 2**32, 24), (-1, 5, 1), (MOST, 1, 1)]:
        model.refuses(weights(4, 6), shape)


def test_other_sizes_from_data():
    def sized(x, sizes):
        return [
            ops.Expand(x, sizes),
            ops.ConstantOfShape(sizes),
            ops.Tile(x, sizes),
            *ops.TopK(x, ops.Slice(sizes, [1], [2])),
        ]

    model = Native(sized, x=f32[1, 3], sizes=i64[2])
    for sizes in [(2, 3), (0, 1), (5, 1)]:
        model(weights(1, 3), sizes)
    for sizes in [(2, 2), (-1, 3), (2, 4), (2**47, 3)]:
        model.refuses(weights(1, 3), sizes)
    for sizes in [(2**47, 0, 2**47), (2**47, 2**47, 2), (2**20, 2**20, 2)]:
        Native(lambda sizes: ops.ConstantOfShape(sizes), sizes=i64[3]).refuses(sizes)
    split = Native(lambda x, sizes: ops.Split(x, sizes, outputs=2), x=f32[5], sizes=i64[2])
    split(weights(5), (2, 3))
    split.refuses(weights(5), (-2, 7), match="size -2")


@pytest.mark.parametrize("op", [ops.RandomNormalLike, ops.RandomUniformLike])
def test_seeded_draws_are_those_of_the_reference(op, each_target):
    check(lambda x: op(x, seed=3.0) + x, [{"n": 1}, {"n": 700}], x=f32["n", 7])


@pytest.mark.skipif(sys.platform == "win32", reason="NumPy draws them there")
def test_unseeded_draws_are_new_in_each_run_and_well_distributed():
    def draws(x):
        return [ops.RandomNormalLike(x, mean=1.0, scale=2.0), ops.RandomUniformLike(x, low=-1.0, high=3.0)]

    model, feed = Native(draws, x=f32["n"]).model, {"x": np.zeros(200_000, np.float32)}
    (normal, uniform), (again, _) = model.run(feed).values(), model.run(feed).values()
    moments = [normal.mean(), normal.std(), (((normal - 1) / 2) ** 4).mean(), uniform.mean(), uniform.var()]
    np.testing.assert_allclose(moments, [1, 2, 3, 1, 4 / 3], rtol=0.06)
    assert -1 <= uniform.min() < uniform.max() <= 3
    assert abs(np.corrcoef(normal, again)[0, 1]) < 0.03


@pytest.mark.parametrize("dtype", [f16, bf16])
def test_narrow_floats_convert_exactly(dtype, each_target):
    every = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
    wide = every.astype(np.float32)
    halfway = wide.view(np.uint32) + (1 << 12 if dtype is f16 else 1 << 15)
    with np.errstate(all="ignore"):
        tiny = np.arange(4096, dtype=np.float32) * 2.0**-26
        x = np.concatenate(
            [wide, tiny, *((halfway + nudge).view(np.float32) for nudge in np.uint32([0, 1, 2**32 - 1]))]
        )
        model = Native(lambda a, x: [ops.Cast(a, to=f32), ops.Cast(x, to=dtype)], a=dtype["n"], x=f32["m"]).model
        up, down = model.run({"a": every, "x": x}).values()
        assert DType.of(down.dtype) is dtype
        np.testing.assert_array_equal(up, wide)
        np.testing.assert_array_equal(down.astype(np.float32), x.astype(dtype.numpy).astype(np.float32))


@pytest.mark.parametrize("dtype", [f16, bf16])
def test_a_narrow_model_is_computed_in_float32(dtype):
    w, gain, x = (array.astype(dtype.numpy) for array in (weights(8, 12), weights(4), weights(5, 8, seed=2)))

    def layers(x, like):
        y = ops.Reshape(ops.Gelu(x @ w.astype(like)), [-1, 3, 4])
        return ops.Softmax(ops.LayerNormalization(y, gain.astype(like)))

    model = Native(lambda x: layers(x, dtype.numpy), x=dtype["n", 8]).model
    exact = interpret(trace(lambda x: layers(x, np.float32), x=f32[5, 8]), {"x": x.astype(np.float32)})["y"]
    found = model.run({"x": x})["y"]
    assert found.dtype == dtype.numpy
    np.testing.assert_allclose(found.astype(np.float32), exact, rtol=2**-10 if dtype is f16 else 2**-7)


def test_an_explicit_cast_still_rounds():
    Native(lambda x: ops.Cast(ops.Cast(x, to=f16) * np.float16(2), to=f32), x=f32[9])(weights(9))


def test_a_size_of_zero_in_the_file_launches_nothing():
    check(lambda x: [x @ weights(4, 3), ops.Softmax(x), ops.Pad(x, [0, 1, 0, 1])], x=f32[0, 4])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.NonZero(ops.Expand(ops.ReduceSum(x), [2**32, 2**32])),
        lambda x: ops.ReduceSum(ops.Expand(x, [2**40, 2**40, 4])),
        lambda x: ops.Softmax(ops.Expand(x, [2**62, 0, 2**62, 4]), axis=0),
        lambda x: ops.Resize(ops.Expand(x, [2**62, 4]), None, None, [3, 4], mode="linear"),
        lambda x: ops.Pad(x, [MOST, MOST]),
        lambda x: ops.Tile(x, [2**62]),
    ],
)
def test_sizes_in_the_file_that_overflow_are_refused(function):
    with pytest.raises(GlassineError):
        glassine.compile(trace(function, x=f32["n"])).run({"x": weights(4)})


def test_dropping_one_element_keeps_sizes_simple_and_is_right_on_an_empty_axis():
    def shifted(x):
        return ops.Slice(ops.Pad(x, [1, 0]), [0], [-1]) + x, ops.Slice(x, [1], [MOST]) * 2.0

    first, second = check(shifted, [{"n": 5}, {"n": 0}, {"n": 1}], x=f32["n"])[-2:]
    assert "max" not in str([first.flops, second.flops])
