import numpy as np
import pytest
from native import assert_close, check, weights
from plan_check import PlanCheck

import glassine
from glassine import ops
from glassine.dtypes import DType, f32, f64, i64, u8
from glassine.errors import GlassineError
from glassine.ir import interpret, trace


class Native:
    """An all-native model. Calling it asserts that it gives what the reference does."""

    def __init__(self, function, **inputs):
        self.graph = trace(function, **inputs)
        self.model = glassine.compile(self.graph, backend="jit", threads=2)
        assert [step.detail for step in self.model.plan.walk() if step.kind == "numpy"] == []

    def __call__(self, **feed):
        found = self.model.run(feed, observers=[PlanCheck()])
        for name, expected in interpret(self.graph, feed).items():
            if expected.dtype.kind == "f":
                assert_close(found[name], expected)
            else:
                np.testing.assert_array_equal(found[name], expected, strict=True)
        return found


def channels_last(x):
    return ops.Transpose(x, perm=(0, x.rank - 1, *range(1, x.rank - 1)))


def suppression(centred):
    return Native(
        lambda boxes, scores, limit, iou, floor: ops.NonMaxSuppression(
            boxes, scores, limit, iou, floor, center_point_box=centred
        ),
        boxes=f32["b", "n", 4], scores=f32["b", "c", "n"], limit=i64[1], iou=f32[1], floor=f32["given"],
    )  # fmt: skip


def assert_suppresses(model):
    random = np.random.default_rng(0)
    for count, limit, iou, floor in [
        (0, 5, 0.5, []), (1, 5, 0.5, []), (37, 0, 0.5, []), (37, -1, 0.5, []), (37, 2**62, 0.25, [0.5]),
        (37, 9, -1, []), (700, 2**62, 0.25, []), (700, 12, 0.0, [0.1]), (700, 3, 0.5, [2]),
    ]:  # fmt: skip
        # Whole coordinates and few scores give ties, empty boxes and overlaps right at the threshold.
        boxes = random.integers(0, 12, (2, count, 4)).astype(np.float32)
        scores = (random.integers(-20, 60, (2, 2, count)) / 60).astype(np.float32)
        scores[0, 0, 5:8], boxes[1, 3:4, 1] = np.float32([np.nan, np.inf, -np.inf])[: max(count - 5, 0)], np.nan
        model(boxes=boxes, scores=scores, limit=np.array([limit]), iou=np.float32([iou]), floor=np.float32(floor))


def test_suppression_keeps_the_boxes_that_the_reference_keeps(each_target):
    assert_suppresses(suppression(0))


def test_suppression_of_boxes_given_by_their_centres():
    assert_suppresses(suppression(1))


@pytest.mark.parametrize(
    ("mode", "ratio", "transformation"),
    [("avg", 0, "half_pixel"), ("avg", 2, "output_half_pixel"), ("max", 0, "output_half_pixel")],
)
def test_roi_align(mode, ratio, transformation):
    model = Native(
        lambda x, rois, images: ops.Relu(ops.RoiAlign(
            x, rois, images, mode=mode, sampling_ratio=ratio, coordinate_transformation_mode=transformation,
            output_height=3, output_width=2, spatial_scale=0.5,
        )),
        x=f32[2, 19, "h", 9], rois=f32["n", 4], images=i64["n"],
    )  # fmt: skip
    for height, count in (7, 30), (1, 3), (7, 0):
        model(x=weights(2, 19, height, 9), rois=weights(count, 4) * 9 + 6, images=np.arange(count) % 2)
    with pytest.raises(GlassineError, match="image 2, but the batch has 2"):
        model(x=weights(2, 19, 7, 9), rois=weights(1, 4), images=np.array([2]))


def test_max_roi_pool(each_target):
    model = Native(
        lambda x, rois: ops.MaxRoiPool(x, rois, pooled_shape=(3, 2), spatial_scale=0.5),
        x=f32[2, 19, 7, 9], rois=f32["n", 5],
    )  # fmt: skip
    rois = weights(40, 5) * 9 + 6
    rois[:, 0] = np.arange(40) % 2
    model(x=weights(2, 19, 7, 9), rois=rois)
    with pytest.raises(GlassineError, match="image -1"):
        model(x=weights(2, 19, 7, 9), rois=-np.ones((1, 5), np.float32))


@pytest.mark.parametrize(
    ("mode", "padding", "corners", "image", "last"),
    [
        ("linear", "zeros", 0, (5, 7), False), ("linear", "reflection", 1, (1, 7), True),
        ("nearest", "zeros", 1, (5, 7), True), ("nearest", "reflection", 0, (3, 4, 5), False),
        ("cubic", "border", 0, (5, 7), True), ("cubic", "reflection", 0, (6,), False),
        ("linear", "border", 1, (3, 4, 5), True),
    ],
)  # fmt: skip
def test_grid_sample(mode, padding, corners, image, last):
    shape, points = (2, *image, 5) if last else (2, 5, *image), (3,) * (len(image) - 1)
    model = Native(
        lambda x, grid: ops.GridSample(
            channels_last(x) if last else x, grid, mode=mode, padding_mode=padding, align_corners=corners
        ),
        x=f32[shape], grid=f32[2, "n", *points, len(image)],
    )  # fmt: skip
    for count in 0, 1, 150:
        grid = weights(2, count, *points, len(image))
        grid.flat[3:6] = [np.nan, np.inf, -1e30] if padding != "reflection" else [np.nan, 9, -9]
        model(x=weights(*shape), grid=grid)


def test_sampling_a_reversed_image_on_an_affine_grid(each_target):
    def warp(x, theta):
        grid = ops.AffineGrid(theta, ops.Shape(x))
        return ops.GridSample(ops.Slice(x, [-1], [-99], [3], [-1]), grid), grid

    check(warp, [{"h": 1}, {"h": 6}], x=f32[2, 3, "h", 19], theta=f32[2, 2, 3])


def test_affine_grid_of_a_volume():
    check(lambda theta: ops.AffineGrid(theta, [2, 1, 3, 1, 5], align_corners=1), theta=f64[2, 3, 4])


@pytest.mark.parametrize(
    ("given", "length", "parts", "inverse", "onesided"),
    [
        (1, 1, 2, 0, 0), (32, 32, 1, 0, 1), (50, 105, 2, 1, 0), (30, 22, 2, 0, 0), (17, 17, 2, 1, 0),
        (9, 16, 2, 1, 1), (30, 37, 2, 1, 1),
    ],
)  # fmt: skip
def test_dft(given, length, parts, inverse, onesided):
    check(
        lambda x: ops.DFT(x, np.int64(length), np.int64(1), inverse=inverse, onesided=onesided),
        [{"n": 0}, {"n": 1}, {"n": 7}], x=f32["n", given, 3, parts],
    )  # fmt: skip


@pytest.mark.parametrize("shape", [("n", 2), (3, "n", 1)])
def test_dft_of_a_length_that_only_the_run_knows(shape):
    check(lambda x: ops.DFT(x), [{"n": n} for n in (1, 2, 5, 64, 331)], x=(f32 if len(shape) == 2 else f64)[shape])


def test_stft(each_target):
    window = weights(20)
    check(lambda x: ops.STFT(x, np.int64(7), window), [{"n": 20}, {"n": 300}], x=f32[2, "n"])


def test_stft_of_a_complex_signal_without_a_window():
    check(lambda x: ops.STFT(x, np.int64(3), None, np.int64(8), onesided=0), x=f32[2, 30, 2])


@pytest.mark.parametrize(
    ("dtype", "image", "attributes"),
    [
        (f32, (7, 8), {"kernel_shape": (3, 2), "strides": (2, 2), "pads": (1, 0, 1, 1), "ceil_mode": 1}),
        (u8, (4, 5, 3), {"kernel_shape": (2, 2, 2), "dilations": (1, 2, 1), "storage_order": 1}),
        (f32, (9,), {"kernel_shape": (3,), "auto_pad": "SAME_LOWER"}),
    ],
)
def test_max_pool_finds_the_first_maximum(dtype, image, attributes):
    model = Native(lambda x: ops.MaxPool(x, outputs=2, **attributes), x=dtype[2, "c", *image])
    for channels in 1, 19:
        x = np.random.default_rng(0).integers(0, 4, (2, channels, *image)).astype(dtype.numpy)
        if dtype.is_float:
            x.flat[::11], x.flat[1:6] = np.nan, -np.inf
        model(x=x)


def test_max_unpool_follows_max_pool():
    window = {"kernel_shape": (2, 2), "strides": (2, 2)}
    check(lambda x: ops.MaxUnpool(*ops.MaxPool(x, outputs=2, **window), **window), x=f32[2, 3, 6, 8])


@pytest.mark.parametrize(("strides", "windows"), [((1, 1), 6 * 21), ((2, 3), 3 * 7)])
def test_col2im(strides, windows):
    check(
        lambda x: ops.Col2Im(x, [7, 20], [2, 3], strides=strides, dilations=(2, 1), pads=(1, 2, 0, 1)),
        [{"n": 0}, {"n": 2}], x=f32["n", 12, windows],
    )  # fmt: skip


def awkward(dtype, *shape, distinct=40):
    """Few distinct values, the extremes of `dtype` among them."""
    if dtype.is_float:
        pool = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, *weights(distinct)], dtype.numpy)
    else:
        limits = np.iinfo(dtype.numpy)
        pool = np.array([limits.min, limits.max, *range(distinct)], dtype.numpy)
    return np.random.default_rng(0).choice(pool, shape)


@pytest.mark.parametrize(
    ("dtype", "k", "largest"), [("float32", 20, 1), ("float64", 300, 0), ("uint32", 300, 1), ("int8", 7, 0)]
)
def test_top_k_by_sorting_gives_ties_to_the_lower_index(dtype, k, largest):
    dtype = DType.of(dtype)
    model = Native(lambda x: ops.TopK(x, [k], largest=largest), x=dtype[2, 301])
    assert model.model.plan.steps[0].detail == "threshold and sort"
    model(x=awkward(dtype, 2, 301))
    model(x=np.ones((2, 301), dtype.numpy))


@pytest.mark.parametrize(("dtype", "axis", "ascending"), [(f32, None, 1), (i64, None, 0), (i64, 1, 1), (u8, 1, 0)])
def test_unique(dtype, axis, ascending):
    model = Native(lambda x: ops.Unique(x, axis=axis, sorted=ascending, outputs=4), x=dtype[2, "n", 2])
    for count in 0, 1, 9, 200:
        model(x=awkward(dtype, 2, count, 2, distinct=40 if axis is None else 1))


@pytest.mark.parametrize(("group", "offset_group", "is_constant"), [(1, 1, True), (2, 3, False)])
def test_deformable_convolution(group, offset_group, is_constant):
    def convolve(x, w, offset, mask):
        w, mask = (weights(*w.shape), None) if is_constant else (w, mask)
        geometry = {"pads": (1, 0, 1, 2), "strides": (2, 1), "dilations": (1, 2)}
        return ops.Relu(
            ops.DeformConv(x, w, offset, weights(10), mask, group=group, offset_group=offset_group, **geometry)
        )

    check(
        convolve, [{"n": 0}, {"n": 2}], x=f32["n", 18, 5, 7], w=f32[10, 18 // group, 3, 2],
        offset=f32["n", offset_group * 12, 3, 7], mask=f32["n", offset_group * 6, 3, 7],
    )  # fmt: skip


@pytest.mark.parametrize(
    ("dtype", "a", "b"),
    [(f64, (2, 1, "n", 9), (3, 9, 37)), (i64, ("n",), ("n", 5)), (DType.of("int32"), (55, "n"), ("n",))],
)
def test_products_of_f64_and_of_integers(dtype, a, b):
    check(lambda a, b: ops.Neg(a @ b), [{"n": n} for n in (0, 1, 53)], a=dtype[a], b=dtype[b])


def test_seeded_draws_are_those_of_the_reference():
    model = Native(
        lambda x: (ops.Multinomial(x, sample_size=9, seed=3.0), ops.Bernoulli(x, seed=4.0)), x=f32["n", "classes"]
    )
    for shape in (0, 3), (2, 1), (3, 37):
        x = weights(*shape)
        x[:, 1::2] = -np.inf
        model(x=x)
    with pytest.raises(GlassineError, match="must be finite"):
        model(x=np.full((1, 2), np.nan, np.float32))


@pytest.mark.parametrize(("window", "periodic"), [(ops.HannWindow, 1), (ops.HammingWindow, 0), (ops.BlackmanWindow, 0)])
def test_a_window_as_long_as_its_signal(window, periodic):
    check(lambda x: x + window(ops.Size(x), periodic=periodic), [{"n": n} for n in (0, 1, 19)], x=f32["n"])


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_scatter_combines_booleans(reduction):
    flags = DType.of("bool")
    check(lambda x, new: ops.ScatterND(x, [[0], [2], [0]], new, reduction=reduction), x=flags[3, 19], new=flags[3, 19])


@pytest.mark.parametrize("k", [2, -3])
def test_eye_like(k):
    check(lambda x: ops.EyeLike(x, k=k), [{"n": n} for n in (0, 2, 21)], x=f32["n", 5])


def test_the_last_of_repeated_indices_is_the_one_scattered(each_target):
    model = Native(
        lambda x, at, new: ops.ScatterElements(x, at, new, axis=1), x=f32[2, 5], at=i64[2, 37], new=f32[2, 37]
    )
    model(x=weights(2, 5), at=np.random.default_rng(0).integers(-5, 5, (2, 37)), new=weights(2, 37))


@pytest.mark.parametrize(("mode", "excludes"), [("linear", 0), ("cubic", 1)])
def test_antialiased_resize_of_an_image_of_any_size(mode, excludes):
    check(
        lambda x: ops.Resize(x, None, None, [4, 19], axes=(1, 2), mode=mode, antialias=1, exclude_outside=excludes),
        [{"h": 1, "w": 19}, {"h": 3, "w": 50}, {"h": 131, "w": 7}], x=f32[2, "h", "w"],
    )  # fmt: skip


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_interpolated_bytes_are_rounded_and_limited(mode):
    model = Native(lambda x: ops.Resize(x, None, np.float32([2, 2, 0.5]), mode=mode), x=u8[3, 5, 38])
    model(x=np.random.default_rng(0).choice(np.uint8([0, 255, 17, 100]), (3, 5, 38)))
