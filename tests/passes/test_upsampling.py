"""Pointwise convolutions run before the upsampling that feeds them."""

import numpy as np
import pytest
from native import check, weights

from glassine import ops
from glassine.dtypes import f32

TWICE = np.array([1, 1, 2, 2], np.float32)


def products(steps):
    return sum(step.flops for step in steps if step.operator == "Conv")


def features(x):
    return ops.Relu(ops.Conv(x, weights(32, 3, 1, 1)))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_the_convolution_sees_only_the_small_image(mode):
    def decode(x):
        return ops.Conv(ops.Resize(features(x), None, TWICE, mode=mode), weights(5, 32, 1, 1), weights(5))

    assert products(check(decode, x=f32[1, 3, 4, 7])) == 2 * 28 * (3 * 32 + 32 * 5)


def test_a_concatenation_is_convolved_part_by_part_at_any_size():
    def decode(x):
        fine = features(x)
        levels = [ops.MaxPool(fine, kernel_shape=(1, 1), strides=(step, step)) for step in (2, 4)]
        near, far = (ops.Resize(level, None, None, ops.Shape(fine), mode="linear") for level in levels)
        return ops.Conv(ops.Concat(near, x, far, fine, axis=1), weights(20, 99, 1, 1), weights(20))

    steps = check(decode, [{"n": 2, "h": 9, "w": 4}, {"n": 1, "h": 1, "w": 1}], x=f32["n", 3, "h", "w"])
    assert [step.operator for step in steps].count("Conv") == 4


@pytest.mark.parametrize(
    ("before", "filters", "after"),
    [
        (features, np.rint(weights(5, 32, 1, 1)), ops.Relu),
        (features, weights(5, 32, 1, 1), lambda y: ops.Sqrt(ops.Abs(y) + 1.0)),
        (lambda x: ops.Tile(x, np.array([1, 11, 1, 1])), weights(5, 33, 1, 1), ops.Relu),
    ],
    ids=["whole weights", "a root follows", "raw data"],
)
def test_the_order_stays_where_a_model_could_tell(before, filters, after):
    def decode(x):
        return after(ops.Conv(ops.Resize(before(x), None, TWICE, mode="linear"), filters))

    assert check(decode, x=f32[1, 3, 4, 7])[-1].operator == "Conv"
