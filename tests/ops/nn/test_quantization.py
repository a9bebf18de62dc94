"""Quantisation, and arithmetic on quantised tensors."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from ops.nn.harness import Fixed, check, model_of, random, run

from glassine.errors import GlassineError
from glassine.ops.nn import packed


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((), {}), ((1,), {}), ((5,), {}), ((3,), {"axis": -3}), ((3, 3, 2), {"block_size": 2})],
    ids=str,
)
def test_each_granularity(dtype, shape, attributes):
    scale, zero_point = np.abs(random(*shape)) / np.float32(50), random(*shape, dtype=dtype)
    check("QuantizeLinear", random(3, 5, 2), scale, zero_point, rtol=0, **attributes)
    check("DequantizeLinear", random(3, 5, 2, dtype=dtype), scale, zero_point, **attributes)


def test_ties_round_to_even_before_the_zero_point_is_added():
    x = np.float32([0.5, 1.5, 2.5, -0.5, np.inf, -1e20])
    check("QuantizeLinear", x, np.float32(1), np.uint8(3), expected=[np.uint8([3, 5, 5, 3, 255, 0])])


@pytest.mark.parametrize("x", [random(4, 9), np.abs(random(5)), -np.abs(random(5)), np.zeros(3, np.float32)])
def test_dynamic_quantization(x):
    check("DynamicQuantizeLinear", x, outputs=3, rtol=0, atol=0)


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 70), (70, 4), (), (4,)),
        ((3, 70), (70, 4), (3,), (1,)),
        ((2, 3, 5), (2, 5, 4), (2, 3, 1), (2, 1, 4)),
        ((5,), (2, 5, 4), (), ()),
        ((3, 0), (0, 4), (), ()),
    ],
    ids=str,
)
def test_integer_products_are_exact(shapes):
    a, b, a_zero, b_zero = (random(*shape, dtype=dtype) for shape, dtype in zip(shapes, [np.uint8, np.int8] * 2))
    expected = (a.astype(np.int32) - (a_zero[:, None] if a_zero.ndim == 1 else a_zero)) @ (b.astype(np.int32) - b_zero)
    check("MatMulInteger", a, b, a_zero, b_zero, expected=[expected], rtol=0)


def test_quantized_product():
    a, b = random(2, 3, 9, dtype=np.uint8), random(9, 4, dtype=np.uint8)
    columns = np.float32([0.01, 0.02, 0.03, 0.04]), random(4, dtype=np.uint8)
    check("QLinearMatMul", a, np.float32(0.1), np.uint8(99), b, *columns, np.float32(0.9), np.uint8(127), rtol=0)


@pytest.mark.parametrize(("channels", "group"), [(4, 1), (4, 4), (100, 2)])
@pytest.mark.parametrize(
    "geometry",
    [{}, {"strides": [2, 3], "pads": [1, 0, 2, 1], "dilations": [1, 2]}, {"auto_pad": "SAME_LOWER", "strides": [2, 2]}],
    ids=str,
)
def test_integer_convolutions(channels, group, geometry):
    x, w = random(2, channels, 6, 7, dtype=np.uint8), random(8, channels // group, 3, 2, dtype=np.uint8)
    w_zero, attributes = random(8, dtype=np.uint8), {"group": group, **geometry}
    (exact,) = run("Conv", x - 77.0, w.astype(float) - w_zero[:, None, None, None], **attributes)
    check("ConvInteger", x, Fixed(w), np.uint8(77), w_zero, expected=[exact.astype(np.int32)], rtol=0, **attributes)
    check("ConvInteger", x, Fixed(w), rtol=0, **attributes)
    weights = Fixed(w), Fixed(np.abs(random(8)) / np.float32(100)), np.uint8(128)
    output = np.float32(0.7), np.uint8(101), np.arange(8, dtype=np.int32) * 500
    check("QLinearConv", x, np.float32(0.1), np.uint8(77), *weights, *output, rtol=0, **attributes)


@pytest.mark.parametrize("name", packed._FORMATS)
def test_packed_formats_decode_as_onnx_decodes_them(name):
    block = packed._FORMATS[name]
    x, attributes = random(6 * block.bytes, dtype=np.uint8), {"format": name, "shape": [3, 2 * block.elements]}
    model, feed = model_of("DequantizePacked", [x], opset=29, **attributes)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, feed)
    check("DequantizePacked", x, opset=29, expected=expected, rtol=0, atol=0, **attributes)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "message"),
    [
        ("QuantizeLinear", [random(2, 3), random(2)], {}, "scale"),
        ("QuantizeLinear", [random(2, 5), random(2, 2)], {"block_size": 2}, "scale"),
        ("DequantizeLinear", [np.int8([1]), np.float32(1), np.uint8(0)], {}, "zero point"),
        ("MatMulInteger", [np.int8([[1, 2]]), np.int8([[1]])], {}, "columns"),
        ("MatMulInteger", [np.int8([[1]]), np.int8([[1]]), None, np.int8([1, 2])], {}, "b_zero_point"),
        ("DequantizePacked", [np.uint8([0] * 17)], {"format": "gguf:q4_0", "shape": [32]}, "18 is needed"),
        ("DequantizePacked", [np.uint8([0] * 50)], {"format": "gguf:iq1_s", "shape": [256]}, "code book"),
    ],
)
def test_operands_that_do_not_fit_are_refused(name, inputs, attributes, message):
    with pytest.raises(GlassineError, match=message):
        run(name, *inputs, opset=29, **attributes)


def test_empty_tensors():
    x = random(0, 2, 3, dtype=np.uint8)
    check("DynamicQuantizeLinear", random(0, 2, 3), outputs=3, expected=[x, np.float32(1), np.uint8(0)])
    check("ConvInteger", x, Fixed(random(2, 2, 3, dtype=np.int8)), pads=[1, 1], expected=[x.astype(np.int32)])
    check("DequantizeLinear", x, random(0, 1, 3), block_size=2, expected=[random(0, 2, 3)])
