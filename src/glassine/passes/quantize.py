"""Rewrite layers with constant weights in ONNX's own int8 operators.

Weights get a scale for each output channel and no zero point. Activations are bytes over a range that is either
calibrated beforehand (static) or measured in every run (dynamic).
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import TypeAlias

import numpy as np

from glassine import ops
from glassine.dtypes import f32
from glassine.ir import Node, Origin, Value
from glassine.ops.nn.spelling import along, cast, plus, times
from glassine.passes.duplicates import merge_duplicates
from glassine.rewrite import RuleSet, rule

Ranges: TypeAlias = Mapping[tuple[Origin, ...], tuple[float, float]]
"""The least and the greatest input of each layer, by the layer's origins."""

LAYERS = (ops.MatMul, ops.Gemm, ops.Conv)

_LEAST_DEPTH = 32
"""A shorter sum gains less from bytes than making them costs, and has too few terms for their errors to cancel."""

_TINY = np.finfo(np.float32).tiny


def obstacle(layer: Node) -> str | None:
    """Say why one of the `LAYERS` stays in floating point, if it does."""
    x, w = layer.inputs[:2]
    if x is None or w is None or w.constant is None or x.constant is not None:
        return "it does not multiply an activation by constant weights"
    if not x.has_shape or x.dtype is not f32 or w.dtype is not f32:
        return "its input is not an f32 tensor of known rank"
    if not w.constant.size or (layer.op is not ops.Conv and w.rank != 2) or layer.attributes.get("transA"):
        return "it does not multiply rows by one matrix"
    if layer.op is ops.Conv and layer.attributes["group"] > 1 and w.shape[1] == 1:
        return "depthwise convolutions lose much and gain little"
    if not _LEAST_DEPTH <= math.prod(_filters(layer).shape[1:]) <= 2**31 // 255**2:
        return "its sums are too short to gain, or so long that they might overflow"
    if not np.isfinite(w.constant).all():
        return "its weights are not finite"
    return None


def quantizer(keep: Collection[str] = (), ranges: Ranges | None = None) -> RuleSet:
    """Return the passes that quantise all layers but those named in `keep`: statically if they are in `ranges`."""

    @rule(*LAYERS, reach=0)
    def quantize_layer(node: Node) -> Value | str:
        """Multiply bytes by bytes."""
        if any(origin.name in keep for origin in node.origins):
            return "it is to stay in f32"
        if problem := obstacle(node):
            return problem
        if ranges and (bounds := ranges.get(tuple(node.origins))):
            return _static(node, *bounds)
        return _dynamic_convolution(node) if node.op is ops.Conv else _dynamic_product(node)

    return RuleSet(quantize_layer, merge_duplicates)


def _filters(layer: Node) -> np.ndarray:
    """Return the weights with the output channels first."""
    weights = layer.input(1).array
    return weights if layer.op is ops.Conv or layer.attributes.get("transB") else weights.T


def _quantized_weights(layer: Node) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights as i8, in the layout of Conv or MatMul, and the scale of each output channel."""
    w = _filters(layer)
    scale = np.abs(w).max(tuple(range(1, w.ndim)), keepdims=True) / np.float32(127)
    scale[scale < _TINY] = 1
    steps = np.rint(w / scale).astype(np.int8)
    return np.ascontiguousarray(steps if layer.op is ops.Conv else steps.T), scale.ravel()


def _finish_product(layer: Node, y: Value) -> Value:
    """Apply what a Gemm does after multiplying."""
    bias, attributes = layer.optional_input(2), layer.attributes
    y = times(y, attributes.get("alpha", 1))
    return plus(y, times(bias, attributes["beta"]) if bias and attributes["beta"] else None)


def _dynamic_product(layer: Node) -> Value:
    """Each row has a scale of its own, so an outlier costs only its row, and no row depends on the rest of a batch."""
    x, (w, scale), middle = layer.input(0), _quantized_weights(layer), np.uint8(128)
    step = ops.ReduceMax(ops.Abs(x), [-1], keepdims=1) * (1 / 127) + _TINY
    sums = ops.MatMulInteger(ops.QuantizeLinear(x * ops.Reciprocal(step), np.float32(1), middle), w, middle)
    return _finish_product(layer, cast(sums, f32) * scale * step)


def _dynamic_convolution(layer: Node) -> Value:
    """Each image has a scale of its own, so that none depends on the rest of a batch."""
    x, bias, (w, scale) = layer.input(0), layer.optional_input(2), _quantized_weights(layer)
    axes = list(range(1, x.rank))
    greatest = ops.ReduceMax(x, axes, keepdims=1)
    if _is_rectified(x):
        step, zero = greatest * (1 / 255) + _TINY, np.uint8(0)
    else:
        step, zero = ops.Max(greatest, -ops.ReduceMin(x, axes, keepdims=1)) * (1 / 127) + _TINY, np.uint8(128)
    sums = ops.ConvInteger(ops.QuantizeLinear(x * (1.0 / step), np.float32(1), zero), w, zero, **layer.attributes)
    factors = step * scale.reshape(-1, *[1] * (x.rank - 2))
    return plus(cast(sums, f32) * factors, bias and along(bias, 1, x.rank))


def _is_rectified(x: Value) -> bool:
    """Say whether `x` is never negative, so that bytes need no sign for it."""
    node = x.producer
    if node.op in (ops.MaxPool, ops.AveragePool, ops.GlobalAveragePool):
        return _is_rectified(node.input(0))
    low = node.optional_input(1) if node.op is ops.Clip else None
    return node.op is ops.Relu or (low is not None and low.constant is not None and bool(low.constant >= 0))


def _static(layer: Node, low: float, high: float) -> Value:
    x, bias, (w, scale) = layer.input(0), layer.optional_input(2), _quantized_weights(layer)
    low, high = min(low, 0.0), max(high, 0.0)  # padding needs an exact zero
    step = np.float32(np.maximum((high - low) / 255, _TINY) if high > low else 1)
    zero = np.uint8(round(-low / float(step)))
    x = ops.DequantizeLinear(ops.QuantizeLinear(x, step, zero), step, zero)
    steps, zeros = x.graph.add_constant(w), np.zeros(scale.shape, np.int8)
    if layer.op is ops.Conv:
        return ops.Conv(x, ops.DequantizeLinear(steps, scale, zeros, axis=0), bias, **layer.attributes)
    return _finish_product(layer, x @ ops.DequantizeLinear(steps, scale, zeros, axis=1))


@rule(ops.Add, reach=0)
def quantize_shortcut(node: Node) -> Value | None:
    """Around quantised convolutions, a shortcut reads the bytes that they read, so that no f32 copy is stored."""
    operands = node.input(0), node.input(1)
    for shortcut, branch in (operands, operands[::-1]):
        if branch.producer.op is ops.Conv and branch.producer.input(1).producer.op is ops.DequantizeLinear:
            others = [user for user in shortcut.consumers if user is not node]
            if len(others) == 1 and others[0].op is ops.QuantizeLinear and not shortcut.exports:
                return (
                    ops.DequantizeLinear(others[0].output, *others[0].inputs[1:], axis=others[0].attributes["axis"])
                    + branch
                )
    return None
