"""Recognise attention that a model spells out, whichever way its exporter placed the scale, the mask and the guards."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from glassine.dtypes import f32
from glassine.ir import Node, Op, Value, composite
from glassine.ir.op import INTERNAL
from glassine.ops import Add, Div, IsNaN, MatMul, Mul, Reshape, Softmax, Transpose, Where
from glassine.rewrite import rule

_ABSORBING = -1e30
"""Adding this or less to a score leaves the number itself, so putting it in a score's place is adding it."""


@composite(domain=INTERNAL)
def FusedAttention(
    q: Value, k: Value, v: Value, mask: Value | None = None, *, scale: float, zero_dead_rows: bool = False
) -> Value:
    """softmax(scale · q k + mask) v, with `k` as `[..., depth, key]`; `zero_dead_rows` turns NaN weights into zeros."""
    scores = MatMul(q, k) * scale
    weights = Softmax(scores if mask is None else scores + mask, axis=-1)
    return MatMul(Where(IsNaN(weights), 0.0, weights) if zero_dead_rows else weights, v)


@rule(MatMul)
def fuse_attention(node: Node) -> Value | str | None:
    """MatMul(Softmax(MatMul(q, k) · scale + mask), v) needs no score matrix."""
    weights, v = _operands(node)
    cleaned = _without_nan_guard(weights)
    softmax = (cleaned or weights).producer
    if softmax.op is not Softmax or not all(x.has_shape for x in (weights, v)):
        return None
    if weights.dtype is not f32 or v.rank < 2 or weights.rank < 2:
        return "its operands are not f32 matrices"
    if softmax.attributes["axis"] % weights.rank != weights.rank - 1:
        return f"{softmax} is not over the last axis"
    if not weights.has_one_use:
        return f"the result of {weights.producer} is needed elsewhere"

    scores, scale, mask = _operands(softmax)[0], 1.0, None
    while scores.has_one_use and scores.producer.op is not MatMul:
        if (peeled := _scaled(scores)) is not None:
            scores, scale = peeled[0], scale * peeled[1]
        elif (masked := _masked(scores)) is not None:
            term = masked[1] if scale == 1.0 else masked[1] * scale
            scores, mask = masked[0], term if mask is None else term + mask
        else:
            return f"{scores.producer} stands between the scores and the softmax"
    if not scores.has_one_use:
        return f"the result of {scores.producer} is needed elsewhere"
    factors = _operands(scores.producer)
    if min(factor.rank for factor in factors) < 2 or scores.shape[-2:] != weights.shape[-2:]:
        return "the mask enlarges the scores"
    for side in (0, 1):
        while (peeled := _scaled(factors[side])) is not None:
            factors[side], scale = peeled[0], scale * peeled[1]
    return FusedAttention(*factors, v, mask, scale=scale, zero_dead_rows=cleaned is not None)


@rule(lambda x, flat, perm, full: Reshape(Transpose(Reshape(x, flat), perm=perm), full))
def transpose_batched_matrices(x: Value, perm: Any, root: Node) -> Value | None:
    """Merging the leading axes around a swap of the last two changes nothing. Exporters transpose keys so."""
    swapped = _operands(root)[0]
    if not all(value.has_shape for value in (x, swapped, root.output)) or min(x.rank, swapped.rank) < 2:
        return None
    *batch, rows, columns = x.shape
    if perm != _swap_last(swapped.rank) or swapped.shape[-2:] != (columns, rows):
        return None
    return Transpose(x, perm=_swap_last(x.rank)) if root.output.shape == (*batch, columns, rows) else None


def _swap_last(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def _operands(node: Node) -> list[Any]:
    return list(node.inputs)


def _number(value: Value) -> float | None:
    return float(value.constant.item()) if value.constant is not None and value.constant.size == 1 else None


def _without_nan_guard(weights: Value) -> Value | None:
    """Return p if `weights` is Where(IsNaN(p), 0, p) and nothing else reads p."""
    if weights.producer.op is not Where:
        return None
    test, zero, p = _operands(weights.producer)
    guarded = test.producer.op is IsNaN and test.producer.inputs[0] is p and _number(zero) == 0
    return p if guarded and test.has_one_use and len(p.uses) == 2 and not p.exports and zero.rank <= p.rank else None


def _scaled(value: Value) -> tuple[Value, float] | None:
    """Return x and c if `value` is x · c."""
    operator: Op = value.producer.op
    if operator not in (Mul, Div):
        return None
    a, b = _operands(value.producer)
    for x, other in ((a, b), (b, a))[: 1 + (operator is Mul)]:
        if (factor := _number(other)) and math.isfinite(factor) and x.shape == value.shape:
            return x, factor if operator is Mul else 1 / factor
    return None


def _masked(value: Value) -> tuple[Value, Value] | None:
    """Return the scores and an additive mask, if `value` adds one or puts a hugely negative number in."""
    if value.producer.op is Add:
        a, b = _operands(value.producer)
        return (a, b) if _comes_from_product(a) else (b, a) if _comes_from_product(b) else None
    if value.producer.op is Where:
        keep, *choices = _operands(value.producer)
        for side, choice in enumerate(choices):
            if (low := _number(choice)) is not None and low <= _ABSORBING:
                zero = np.zeros((), np.float32)
                return choices[1 - side], Where(keep, *((choice, zero) if side == 0 else (zero, choice)))
    return None


def _comes_from_product(value: Value, depth: int = 4) -> bool:
    node = value.producer
    if not value.has_one_use or depth == 0 or node.op not in (MatMul, Add, Mul, Div, Where):
        return False
    return node.op is MatMul or any(_comes_from_product(operand, depth - 1) for operand in _operands(node))


ATTENTION = transpose_batched_matrices + fuse_attention
