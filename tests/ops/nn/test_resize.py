"""Resize."""

import numpy as np
import pytest
from ops.nn.harness import Fixed, check, model_of, random, run
from ops.peer import check_model

from glassine import dims, ops
from glassine.dtypes import f32
from glassine.errors import GlassineError
from glassine.ir import trace

TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_every_mode_by_scales_and_by_sizes(mode, transformation):
    x, attributes = random(1, 2, 5, 7), {"mode": mode, "coordinate_transformation_mode": transformation}
    check("Resize", x, None, Fixed([1, 1, 2, 0.5], np.float32), **attributes)
    check("Resize", x, None, np.float32([1, 1, 0.75, 1.5]), **attributes)
    check("Resize", x, None, None, Fixed([1, 2, 3, 11]), **attributes)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("exclude_outside", [0, 1])
def test_antialiasing(mode, exclude_outside):
    sizes = Fixed([1, 2, 4, 5])
    check("Resize", random(1, 2, 11, 13), None, None, sizes, mode=mode, antialias=1, exclude_outside=exclude_outside)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_keeping_the_aspect_ratio(policy):
    check("Resize", random(1, 1, 4, 6), None, None, Fixed([7, 8]), axes=[2, 3], keep_aspect_ratio_policy=policy)


def test_cropping_extrapolates():
    roi, attributes = Fixed([0, 0, 0.25, -0.5, 1, 1, 1.5, 0.75], np.float32), {"extrapolation_value": 9.0}
    attributes |= {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
    check("Resize", random(1, 1, 5, 6), roi, None, Fixed([1, 1, 4, 5]), **attributes)


@pytest.mark.parametrize(("nearest_mode", "middle"), [("round_prefer_floor", 12), ("round_prefer_ceil", 13)])
def test_ties_are_exact(nearest_mode, middle):
    (y,) = run("Resize", np.arange(26.0), None, None, Fixed([7]), nearest_mode=nearest_mode)
    assert y[3] == middle


def test_constant_scales_keep_sizes_symbolic():
    graph = trace(lambda x: ops.Resize(x, None, np.float32([2, 0.5, 0.7])), x=f32["a", "b", 10])
    assert graph.outputs["y"].shape == (2 * dims.symbol("a"), dims.symbol("b") // 2, 7)


def check_scale(scale, sizes, opset=19, name="Resize", symbolic=True, **attributes):
    scales = Fixed([1, 1, 1, scale], np.float32)
    feeds = [{"x0": np.arange(size, dtype=np.float32).reshape(1, 1, 1, size)} for size in sizes]
    inputs = (feeds[0]["x0"], *[None] * (opset > 10), scales)
    model, _ = model_of(name, inputs, opset=opset, symbolic=symbolic, **attributes)
    check_model(model, *feeds, atol=1e-3)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(("scale", "size"), [(224 / 706, 706), (0.7, 10), (1.05, 10), (13 / 11, 11), (1 / 41, 41 * 3)])
def test_sizes_are_floored_from_a_float32_product(mode, scale, size):
    check_scale(scale, [size], symbolic=False, mode=mode)
    check_scale(scale, [size, size + 1, 2 * size, 3 * size, 10 * size], mode=mode)


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("nearest_mode", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("scale", [7 / 6, 2.4, 7 / 33, 0.6])
def test_a_rounded_scale_picks_the_neighbours_that_onnx_runtime_does(transformation, nearest_mode, scale):
    check_scale(scale, [5, 11, 142, 195], coordinate_transformation_mode=transformation, nearest_mode=nearest_mode)


@pytest.mark.parametrize(("name", "opset", "scale"), [("Upsample", 9, 13 / 11), ("Resize", 10, 224 / 706)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_older_versions_floor_alike(name, opset, scale, mode):
    check_scale(scale, [11, 55, 706], opset, name, mode=mode)


def test_empty_axes():
    check("Resize", random(0, 3), None, Fixed([2, 2], np.float32), mode="linear", expected=[random(0, 6)])
    check("Resize", random(2, 3), None, None, Fixed([2, 0]), mode="cubic", expected=[random(2, 0)])


@pytest.mark.parametrize(
    ("scales", "sizes", "message"),
    [
        (np.float32([1, 0]), None, "positive"),
        (np.float32([1, np.nan]), None, "positive"),
        (np.float32([1]), None, "scales"),
        (None, np.int64([0, -1]), "not a size"),
        (None, np.int64([1, 3]), "empty axis"),
        (np.float32([1, 1]), np.int64([0, 3]), "not both"),
        (None, None, "either"),
    ],
)
def test_bad_targets_are_refused(scales, sizes, message):
    with pytest.raises(GlassineError, match=message):
        run("Resize", random(0, 3), None, scales, sizes)
