"""Identities of elementwise arithmetic."""

from __future__ import annotations

import numpy as np

from glassine.dtypes import DType, bf16, boolean, f16, f32, f64
from glassine.ir import Node, Value
from glassine.ops import (
    Add,
    And,
    Cast,
    CastLike,
    Clip,
    Div,
    Max,
    Mean,
    Min,
    Mul,
    Neg,
    Not,
    Or,
    Pow,
    Relu,
    Sub,
    Sum,
    Where,
)
from glassine.passes.movement import same_shape
from glassine.rewrite import rule

_NEUTRAL = {Add: 0, Sub: 0, Or: 0, Mul: 1, Div: 1, Pow: 1, And: 1}
_SIGNIFICANT_BITS = {f64: 53, f32: 24, f16: 11, bf16: 8}


def is_all(value: Value | None, number: float) -> bool:
    """Say whether `value` is a constant whose every element is exactly `number`."""
    array = value and value.constant
    return array is not None and array.size > 0 and array.flat[0] == number and bool((array == number).all())


@rule(*_NEUTRAL, reach=1)
def remove_neutral_operand(node: Node) -> Value | str | None:
    """x + 0 and x * 1 are x, unless the constant broadcasts it to a larger shape."""
    for x, other in [node.inputs, node.inputs[::-1]][: 1 + node.op.has("commutative")]:
        if x is not None and other is not None and is_all(other, _NEUTRAL[node.op]):
            return x if not other.rank or same_shape(x, node.output) else "the constant enlarges the result"
    return None


@rule(Sum, Mean, Max, Min, reach=0)
def remove_lone_operand(node: Node) -> Value | None:
    """The sum, mean, greatest and least of one value are that value."""
    return node.inputs[0] if len(node.inputs) == 1 else None


@rule(Neg, Not, reach=1)
def cancel_negations(node: Node) -> Value | None:
    """Two negations are none."""
    inner = node.inputs[0] and node.inputs[0].producer
    return inner.inputs[0] if inner and inner.op is node.op else None


@rule(lambda condition, then, otherwise: Where(condition, then, otherwise), reach=2)
def simplify_where(condition: Value, then: Value, otherwise: Value, root: Node) -> Value | None:
    """A choice that always falls one way is no choice, and a negated one is the opposite choice."""
    chosen = then if then is otherwise or is_all(condition, 1) else otherwise if is_all(condition, 0) else None
    if chosen is not None and same_shape(chosen, root.output):
        return chosen
    if condition.producer.op is Not and condition.has_one_use:
        return Where(condition.producer.inputs[0], otherwise, then)
    return None


@rule(Cast, CastLike, reach=1)
def simplify_cast(node: Node) -> Value | None:
    """A cast to the same type is none, and a cast that loses nothing need not come before another."""
    x = node.inputs[0]
    if x is None or x.type is None or node.output.type is None:
        return None
    to = node.output.dtype
    if x.dtype is to:
        return x
    if node.op is CastLike:
        return Cast(x, to=to, **node.attributes)
    source = x.producer.inputs[0] if x.producer.op is Cast else None
    if source is None or source.type is None or not _holds(x.dtype, source.dtype):
        return None
    if source.dtype is to:
        return source
    # From an integer a narrower integer wraps, and from a float it need not.
    is_plain = to is boolean or to in _SIGNIFICANT_BITS or (to.is_integer and to.bits >= 8)
    is_alike = x.dtype.is_float == source.dtype.is_float or not to.is_integer or source.dtype is boolean
    return Cast(source, **node.attributes) if is_plain and is_alike else None


@rule(Clip, Relu, reach=1)
def merge_clips(node: Node) -> Value | None:
    """Two clips are one, whose bounds are those of the first as the second clips them. Relu is a clip from 0."""
    middle = node.inputs[0]
    if middle is None or middle.producer.op not in (Clip, Relu):
        return None
    if node.op is middle.producer.op is Relu:
        return middle
    inner, outer = _limits(middle.producer), _limits(node)
    if inner is None or outer is None or not middle.has_one_use:
        return None
    low, high = (min(max(limit, outer[0]), outer[1]) for limit in (min(inner), inner[1]))
    if low == np.inf or high == -np.inf:
        return None
    bounds = (None if np.isinf(float(limit)) else np.array(limit, middle.dtype.numpy) for limit in (low, high))
    return Clip(middle.producer.inputs[0], *bounds)


def _limits(node: Node) -> tuple[float, float] | None:
    if node.output.type is None:
        return None
    if node.op is Relu:
        return 0, np.inf
    limits = [-np.inf, np.inf]
    for index, bound in enumerate(node.inputs[1:]):
        if bound is not None:
            if bound.constant is None or np.isnan(float(bound.constant.item())):
                return None
            limits[index] = bound.constant.item()
    return limits[0], limits[1]


def _holds(wide: DType, narrow: DType) -> bool:
    """Say whether `wide` has every value of `narrow`."""
    if narrow is boolean:
        return wide.is_integer or wide in _SIGNIFICANT_BITS
    if narrow.is_integer and wide.is_integer:
        return wide.bits > narrow.bits and (wide.kind == "int" or narrow.kind == "uint")
    if narrow.is_integer:
        return narrow.bits <= _SIGNIFICANT_BITS.get(wide, 0)
    return narrow in _SIGNIFICANT_BITS and wide in (f32, f64) and wide.bits > narrow.bits
