"""Recognise LayerNormalization and RMSNormalization: first the division by the deviation, then gain and bias."""

from __future__ import annotations

import math

import numpy as np

from glassine import dims
from glassine.dtypes import bf16, f16, f32
from glassine.ir import Node, Op, Value
from glassine.ops import Add, Div, LayerNormalization, Mul, Pow, Reciprocal, ReduceMean, RMSNormalization, Sqrt, Sub
from glassine.ops.common import integers
from glassine.passes.algebra import is_all
from glassine.passes.exactness import sensitive_reader
from glassine.passes.movement import same_shape
from glassine.rewrite import rule

_MAX_GAIN = 1 << 22  # elements; a file can declare any size at no cost


@rule(Div, Mul)
def fuse_normalization(node: Node) -> Value | str | None:
    """d / sqrt(mean(d²) + ε) is RMSNormalization of d, and LayerNormalization of x if d is x - mean(x)."""
    for d, factor in [node.inputs, node.inputs[::-1]][: 1 + (node.op is Mul)]:
        radicand = _operand(factor, Sqrt) if node.op is Div else _under_inverse_root(factor)
        if d is not None and radicand is not None and radicand.producer.op is Add:
            for variance, epsilon in (radicand.producer.inputs, radicand.producer.inputs[::-1]):
                if variance and epsilon and epsilon.constant is not None and epsilon.constant.size == 1:
                    return _normalize(node.output, d, variance, float(epsilon.constant.item()))
    return None


@rule(Mul, Add, reach=1)
def fold_into_normalization(node: Node) -> Value | None:
    """A constant gain or bias after a normalisation that has none becomes its own."""
    for y, other in (node.inputs, node.inputs[::-1]):
        if y is None or (norm := y.producer).op not in (LayerNormalization, RMSNormalization):
            continue
        x, gain, bias = (*norm.inputs, None)[:3]
        constant = other and other.constant
        if constant is None or bias is not None or len(norm.outputs) > 1 or not y.has_one_use:
            continue
        if not same_shape(y, node.output) or (row := _along_row(constant, y, norm.attributes["axis"])) is None:
            continue
        if sensitive_reader(node.output):
            return None
        if node.op is Mul and is_all(gain, 1) and x is not None and x.dtype is y.dtype:
            return norm.op(x, other if row is constant else row, **norm.attributes)
        if node.op is Add and norm.op is LayerNormalization:
            return LayerNormalization(x, gain, other if row is constant else row, **norm.attributes)
    return None


def _normalize(result: Value, d: Value, variance: Value, epsilon: float) -> Value | str | None:
    square = _operand(variance, ReduceMean)
    if square is None or not same_shape(d, result) or not _is_square(square.producer, d):
        return None
    axis = _first_of_last_axes(variance.producer)
    if axis is None:
        return f"{variance.producer} is not over the last axes, or does not keep them"
    if not all(isinstance(size, int) for size in d.shape[axis:]):
        return f"the axes that {variance.producer} reduces vary in size"
    if d.dtype not in (f32, f16, bf16) or not epsilon >= 0:
        return "the fused operator computes in f32, with an epsilon that is not negative"
    if not square.has_one_use:
        return f"the result of {square.producer} is needed elsewhere too"
    if math.prod(row := dims.fixed(d.shape[axis:])) > _MAX_GAIN:
        return "a gain of ones for rows this long would take too much memory"
    if reader := sensitive_reader(result, poles=False):
        return f"one operator would round differently on the way to {reader}"
    gain = np.ones(row, d.dtype.numpy)
    x, mean = d.producer.inputs if d.producer.op is Sub else (None, None)
    is_private = not d.exports and set(d.consumers) <= {square.producer, result.producer}
    if x and mean and _operand(mean, ReduceMean) is x and _first_of_last_axes(mean.producer) == axis and is_private:
        return LayerNormalization(x, gain, axis=axis, epsilon=epsilon)
    return RMSNormalization(d, gain, axis=axis, epsilon=epsilon)


def _operand(value: Value | None, op: Op) -> Value | None:
    """Return the first input of the producer of `value`, if that applies `op` for one reader alone."""
    return value.producer.inputs[0] if value is not None and value.producer.op is op and value.has_one_use else None


def _under_inverse_root(value: Value | None) -> Value | None:
    """Return `v` if `value` is some spelling of 1 / sqrt(v)."""
    if value is None or not value.has_one_use:
        return None
    op, inputs = value.producer.op, value.producer.inputs
    if op is Pow:
        return inputs[0] if is_all(inputs[1], -0.5) else None
    return _operand(inputs[-1], Sqrt) if op is Reciprocal or (op is Div and is_all(inputs[0], 1)) else None


def _is_square(node: Node, d: Value) -> bool:
    if node.op is Pow:
        return node.inputs[0] is d and is_all(node.inputs[1], 2) and same_shape(node.output, d)
    return node.op is Mul and node.inputs == (d, d)


def _first_of_last_axes(mean: Node) -> int | None:
    """Return `-n` if `mean` reduces exactly the last `n` axes and keeps them."""
    x, axes = (*mean.inputs, None)[:2]
    listed = () if axes is None else integers(axes.tensor)
    if x is None or not x.has_shape or listed is None or not mean.attributes["keepdims"]:
        return None
    chosen = sorted(axis % x.rank for axis in listed or range(0 if mean.attributes["noop_with_empty_axes"] else x.rank))
    return -len(chosen) if chosen and chosen == list(range(x.rank - len(chosen), x.rank)) else None


def _along_row(constant: np.ndarray, y: Value, axis: int) -> np.ndarray | None:
    """Return `constant` in the shape of the normalised axes, if it is the same for every row."""
    row = y.shape[axis:]
    if constant.shape == row:
        return constant
    if not all(isinstance(size, int) for size in row) or any(size != 1 for size in constant.shape[: -len(row)]):
        return None
    return np.broadcast_to(constant.reshape(constant.shape[-len(row) :]), dims.fixed(row)).copy()
