"""Resize."""

import numpy as np
import pytest
from ops.nn.harness import Fixed, check, random, run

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
