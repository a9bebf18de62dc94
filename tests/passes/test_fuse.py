import math

import numpy as np
import pytest
from support import assert_rewrites, random_array

from glassine import ops as o
from glassine.dtypes import f16, f32, f64

ROOT_2, SLOPE = math.sqrt(2), math.sqrt(2 / math.pi)


def w(*shape):
    return random_array(shape, seed=shape)


def cases(*rows):
    return pytest.mark.parametrize(("function", "expected"), rows, ids=map(str, range(len(rows))))


@cases(
    (lambda x: x * (o.Erf(x / ROOT_2) + 1.0) * 0.5, "Gelu"),
    (lambda x: (0.5 * x) * (1.0 + o.Erf(x * 0.70711)), "Gelu"),
    (lambda x: x * (0.5 + 0.5 * o.Erf(x / ROOT_2)), "Gelu"),
    (lambda x: 0.5 * x * (1.0 + o.Tanh(SLOPE * (x + 0.044715 * x**3.0))), "Gelu"),
    (lambda x: 0.5 * x * (1.0 + o.Tanh(x * SLOPE * (1.0 + 0.044715 * x * x))), "Gelu"),
    (lambda x: x * o.Clip(x + 3.0, 0.0, 6.0) / 6.0, "HardSwish"),
    (lambda x: o.HardSigmoid(x, alpha=1 / 6) * x, "HardSwish"),
    (lambda x: o.HardSigmoid(x) * x, None),
    (lambda x: x * o.Clip(x + 3.0, 0.0, 5.0) / 6.0, None),
    (lambda x: x * o.Clip(x + 3.0, 0.0) / 6.0, None),
    (lambda x: x * (o.Erf(x / 1.41) + 1.0) * 0.5, None),
    (lambda x: o.Abs(x) * (o.Erf(x / ROOT_2) + 1.0) * 0.5, None),
    (lambda x: x * (o.Erf(x / ROOT_2) + 1.0) * np.full((1, 1, 1), 0.5, np.float32), None),
    (lambda x: [gate := o.Erf(x / ROOT_2), x * (gate + 1.0) * 0.5], None),
)
def test_activations_are_recognised_in_every_spelling(function, expected):
    assert_rewrites(lambda x: function(x * 4.0), "fuse_activation", expected and f"Mul {expected}", x=f32["n", 37])


def test_activation_constants_are_judged_at_the_precision_of_their_dtype():
    def gelu(x):
        return x * (o.Erf(x * 0.70711) + 1.0) * 0.5

    assert_rewrites(gelu, "fuse_activation", "Gelu", rtol=1e-2, atol=2e-3, x=f16["n", 9])
    assert_rewrites(gelu, "fuse_activation", None, x=f64["n", 9])


def layer_norm(x, axes=(-1,), inner=None):
    d = x - o.ReduceMean(x, list(inner or axes))
    return d / o.Sqrt(o.ReduceMean(d**2.0, list(axes)) + 1e-3)


def mean_square(x):
    return 1e-3 + o.ReduceMean(x * x, [2])


@cases(
    (lambda x: layer_norm(x) * w(7) + w(7), "LayerNormalization"),
    (lambda x: w(1, 1, 7) + layer_norm(x), "LayerNormalization"),
    (lambda x: layer_norm(x, (2, 1)) * w(3, 1) + 2.0, "LayerNormalization"),
    (lambda x: layer_norm(x) * w(3, 1), "LayerNormalization Mul"),
    (lambda x: (layer_norm(x) + w(7)) * w(1, 7), "LayerNormalization Mul"),
    (lambda x: layer_norm(x) * w(1, 1, 1, 7), "LayerNormalization Mul"),
    (lambda x: layer_norm(x, inner=(1,)), "ReduceMean Sub RMSNormalization"),
    (lambda x: w(7) * (x * (1.0 / o.Sqrt(mean_square(x)))), "RMSNormalization"),
    (lambda x: o.Reciprocal(o.Sqrt(mean_square(x))) * x + w(7), "RMSNormalization Add"),
    (lambda x: x * mean_square(x) ** -0.5, "RMSNormalization"),
    (lambda x: layer_norm(x, (1,)), None),
    (lambda x: x * o.Sqrt(mean_square(x)), None),
    (lambda x: o.Abs(x) / o.Sqrt(mean_square(x)), None),
    (lambda x: [root := o.Sqrt(mean_square(x)), x / root], None),
    (lambda x: layer_norm(o.Cast(x, to=f64)), None),
)
def test_normalisations_are_recognised_with_their_gain_and_bias(function, expected):
    assert_rewrites(function, "fuse_normalization", expected, x=f32["n", 3, 7])


def batch_norm(x):
    c = x.shape[1]
    return o.BatchNormalization(x, w(c), w(c)[::-1], w(c) * 2, w(c) ** 2 + 0.1)


def conv(x, **attributes):
    return o.Conv(x, w(6, 2, 3, 2), w(6), group=2, **attributes)


def rows(x):
    return o.Flatten(x)


@cases(
    (lambda x: batch_norm(conv(x, pads=(1, 0, 1, 2))), "Conv"),
    (lambda x: (2.0 - o.Conv(x, w(6, 4, 1, 1)) * w(6, 1, 1)) / 3.0 + w(1, 6, 1, 1), "Conv"),
    (lambda x: batch_norm(o.ConvTranspose(x, w(4, 3, 2, 2), group=2, strides=(2, 1))), "ConvTranspose"),
    (lambda x: (x @ w(6, 5) + w(5)) * w(1, 5) - 1.0, "MatMul Add"),
    (lambda x: (x @ w(6, 5) + w(5, 1)) * w(5), "MatMul Add"),
    (lambda x: batch_norm(o.Gemm(rows(x), w(3, 120), w(1, 3), transB=1, alpha=0.1, beta=2.0)), "Flatten Gemm"),
    (lambda x: o.Conv(x, w(6, 4, 1, 1)) * w(6), None),
    (lambda x: 2.0 / conv(x), None),
    (lambda x: conv(x) * w(1, 1, 6, 1, 1), None),
    (lambda x: conv(x) * np.float32(np.inf), None),
    (lambda x: [y := conv(x), y * 2.0], None),
    (lambda x: batch_norm(x @ w(6, 4)), None),
    (lambda x: (x @ w(6)) * w(5), None),
    (lambda x: o.Conv(x, x.graph.add_input("w", f32[2, 4, 1, 1])) * 2.0, None),
)
def test_scales_and_shifts_after_a_layer_become_its_weights(function, expected):
    assert_rewrites(function, "fold_into_weights", expected, atol=1e-4, x=f32["n", 4, 5, 6])


@cases(
    (lambda x: conv(x * w(4, 1, 1) + w(1, 4, 1, 1), strides=(2, 1)), "Conv"),
    (lambda x: o.Conv(batch_norm(x), w(4, 1, 2, 2), group=4, auto_pad="VALID"), "Conv"),
    (lambda x: conv((x - 0.5) / 0.25, pads=(1, 1, 1, 1)), "Sub Conv"),
    (lambda x: conv(1.0 - x), "Conv"),
    (lambda x: conv(x + 1.0, pads=(0, 0, 0, 1)), None),
    (lambda x: conv(x + 1.0, auto_pad="SAME_UPPER"), None),
    (lambda x: conv(x - 1000.0), None),
    (lambda x: conv(x * w(6)), None),
    (lambda x: conv(o.ReduceSum(x, [1]) * w(4, 1, 1)), None),
    (lambda x: [y := x * 2.0, conv(y)], None),
)
def test_scales_and_shifts_before_a_convolution_become_its_weights(function, expected):
    assert_rewrites(function, "fold_input_into_weights", expected, atol=1e-4, x=f32["n", 4, 5, 6])


def test_shared_weights_are_scaled_for_one_layer_only():
    def twice(x):
        weights = x.graph.add_constant(w(2, 4, 1))
        return [o.Conv(x, weights) * 3.0, o.Conv(o.Abs(x), weights)]

    assert_rewrites(twice, "fold_into_weights", "Abs Conv Conv", x=f32["n", 4, 5])


@cases(
    (lambda x: conv(o.Pad(x, [0, 0, 1, 2, 0, 0, 3, 0]), pads=(0, 1, 1, 0), strides=(2, 2)), "Conv"),
    (lambda x: conv(o.Pad(x, [1, 2], 0.0, [-1]), auto_pad="VALID"), "Conv"),
    (lambda x: conv(o.Pad(x, [1, 2], 1.0, [-1])), None),
    (lambda x: conv(o.Pad(x, [1, 2], None, [-1], mode="reflect")), None),
    (lambda x: conv(o.Pad(x, [1, -1], None, [-1])), None),
    (lambda x: conv(o.Pad(x, [1, 0], None, [0])), None),
    (lambda x: conv(o.Pad(x, [1, 2], None, [-1]), auto_pad="SAME_LOWER"), None),
)
def test_only_zeros_around_the_image_become_padding(function, expected):
    assert_rewrites(function, "fold_pad_into_conv", expected, x=f32["n", 4, 5, 6])


@cases(
    (lambda x: w(3) + x @ w(5, 3), "Gemm"),
    (lambda x: o.Transpose(x) @ x + w(5, 1), "Gemm"),
    (lambda x: x @ w(5, 1) + w(3), None),
    (lambda x: x @ w(5, 3) + w(1, 1, 3), None),
    (lambda x: x @ w(2, 5, 3) + w(3), None),
)
def test_a_product_of_matrices_and_a_bias_are_a_gemm(function, expected):
    assert_rewrites(function, "make_gemm", expected, x=f32["n", 5])
