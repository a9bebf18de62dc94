"""Spellings in several nodes for what an old opset cannot say in one. They are tried before an op's decomposition.

The fused operators are spelled as exporters spell them. So fusing and then writing never adds a node, and other
runtimes recognise them again.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from glassine import ops
from glassine.dims import MAX_SIZE
from glassine.ir import After, Node, Op, Value
from glassine.ops.common import is_narrow
from glassine.ops.nn.microsoft_quantized import MatMulBnb4, packed_bnb4_product
from glassine.ops.spelling import like

Spelling: TypeAlias = Callable[..., Any]
"""Takes the node and its inputs. Returns the values that stand for its outputs, or `None` to decline."""

SPELLINGS: dict[Op, Spelling] = {}


def spells(*operators: Op) -> Callable[[Spelling], Spelling]:
    """Register a spelling for these operators."""

    def register(spelling: Spelling) -> Spelling:
        SPELLINGS.update(dict.fromkeys(operators, spelling))
        return spelling

    return register


def _must_widen(node: Node, x: Value) -> bool:
    """Say whether `node` promises float32 arithmetic on narrower numbers. One that a pass fused never did."""
    was_fused = bool(node.origins) and all(origin.op != node.op.name for origin in node.origins)
    return is_narrow(x.dtype) and not (was_fused and len(node.origins) > 1)


@spells(ops.Gelu)
def _gelu(node: Node, x: Value) -> Any:
    if _must_widen(node, x):
        return None
    if node.attributes["approximate"] == "tanh":
        return x * 0.5 * (ops.Tanh((x + x**3.0 * 0.044715) * math.sqrt(2 / math.pi)) + 1.0)
    return x * (ops.Erf(x / math.sqrt(2)) + 1.0) * 0.5


@spells(ops.HardSwish)
def _hard_swish(node: Node, x: Value) -> Any:
    return None if _must_widen(node, x) else x * ops.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@spells(ops.LayerNormalization, ops.RMSNormalization)
def _normalization(node: Node, x: Value, gain: Value, bias: Value | None = None) -> Any:
    axis = node.attributes["axis"]
    if len(node.outputs) > 1 or _must_widen(node, x) or gain.dtype is not x.dtype:
        return None
    axes = list(range(axis - x.rank if axis >= 0 else axis, 0))
    d = x - ops.ReduceMean(x, axes) if node.op is ops.LayerNormalization else x
    y = d / ops.Sqrt(ops.ReduceMean(d**2.0, axes) + float(node.attributes["epsilon"]))
    y = y if gain.constant is not None and (gain.constant == 1).all() else y * gain
    return y if bias is None else y + bias


@spells(After)
def _after(node: Node, *inputs: Any) -> Any:
    if not inputs:
        return None
    passed = ops.Identity(inputs[0])
    for other in inputs[1:]:
        passed.producer.add_control_predecessor(other.producer)
    return passed


@spells(ops.Clip)
def _clip(node: Node, x: Value, low: Value | None = None, high: Value | None = None) -> Any:
    y = x if low is None else ops.Max(x, low)
    return y if high is None else ops.Min(y, high)


@spells(ops.ConstantOfShape)
def _constant_of_shape(node: Node, shape: Value) -> Any:
    fill = node.attributes["value"]
    return ops.Expand(np.zeros((), np.float32) if fill is None else fill.reshape(()), shape)


@spells(ops.GreaterOrEqual, ops.LessOrEqual)
def _or_equal(node: Node, a: Value, b: Value) -> Any:
    strict, opposite = (ops.Greater, ops.Less) if node.op is ops.GreaterOrEqual else (ops.Less, ops.Greater)
    return ops.Or(strict(a, b), ops.Equal(a, b)) if a.dtype.is_float else ops.Not(opposite(a, b))  # NaN is neither


@spells(ops.Mod)
def _floored_remainder(node: Node, a: Value, b: Value) -> Any:
    if node.attributes["fmod"] or not a.dtype.is_float:
        return None
    rest = ops.Mod(a, b, fmod=1)
    return ops.Where(ops.Less(ops.Sign(rest) * ops.Sign(b), 0.0), rest + b, rest)


@spells(ops.Relu)
def _relu(node: Node, x: Value) -> Any:
    return ops.Max(x, like(x, 0))


@spells(ops.ReduceMax, ops.ReduceMean, ops.ReduceMin, ops.ReduceProd, ops.ReduceSum, ops.Squeeze, ops.Unsqueeze)
def _over_no_axes(node: Node, x: Value, axes: Value | None = None) -> Any:
    is_empty = axes is not None and axes.has_shape and axes.shape == (0,)
    return x if node.attributes.get("noop_with_empty_axes", is_empty) and (axes is None or is_empty) else None


@spells(ops.Reshape)
def _empty_reshape(node: Node, x: Value, shape: Value) -> Any:
    is_empty = shape.constant is not None and node.attributes["allowzero"] and not shape.constant.all()
    return ops.Constant(value=np.zeros(shape.constant, x.dtype.numpy)) if is_empty else None


@spells(ops.Shape)
def _part_of_shape(node: Node, x: Value) -> Any:
    start, end = node.attributes["start"], node.attributes["end"]
    return ops.Slice(ops.Shape(x), [start], [MAX_SIZE if end is None else end]) if start or end is not None else None


@spells(ops.Softmax, ops.LogSoftmax, ops.Hardmax)
def _along_the_last_axis(node: Node, x: Value) -> Any:
    perm, axis = list(range(x.rank)), node.attributes["axis"] % x.rank
    perm[axis], perm[-1] = perm[-1], perm[axis]
    return None if axis == x.rank - 1 else ops.Transpose(node.op(ops.Transpose(x, perm=perm), axis=-1), perm=perm)


@spells(MatMulBnb4)
def _bitsandbytes_product(node: Node, a: Value, b: Value, scales: Value) -> Value:
    return packed_bnb4_product(a, b, scales, **node.attributes)
