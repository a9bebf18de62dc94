"""Recognise attention that a model spells out, whichever way its exporter placed the scale, the mask and the guards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from glassine.dtypes import f32
from glassine.ir import Node, Op, Value, composite
from glassine.ir.op import INTERNAL
from glassine.ops import Add, And, Div, IsNaN, MatMul, Mul, Not, Reshape, Softmax, Transpose, Where
from glassine.passes.heads import RepeatedHeads, repeat_heads, swap_last
from glassine.rewrite import rule


@composite(domain=INTERNAL)
def FusedAttention(
    q: Value, k: Value, v: Value, bias: Value | None = None, keep: Value | None = None, *, scale: float,
    zero_dead_rows: bool = False, sharing: int = 1,
) -> Value:  # fmt: skip
    """softmax(scale · q k + bias) v, with `k` as `[..., depth, key]`.

    Where `keep` is false, a score is the bias alone. `zero_dead_rows` turns NaN weights into zeros. Each
    head of `k` and `v` serves `sharing` heads of `q`.
    """
    k, v = (x if sharing == 1 else repeat_heads(x, sharing) for x in (k, v))
    scores = MatMul(q, k) * scale
    scores = scores if keep is None else Where(keep, scores, 0.0)
    weights = Softmax(scores if bias is None else scores + bias, axis=-1)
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

    scores = softmax.input(0)
    chain: list[tuple[Node, Value]] = []
    while scores.has_one_use and scores.producer.op is not MatMul:
        peeled = _scaled(scores)
        if (inner := peeled[0] if peeled else _masked(scores)) is None:
            return f"{scores.producer} stands between the scores and the softmax"
        chain.insert(0, (scores.producer, inner))
        scores = inner
    if not scores.has_one_use:
        return f"the result of {scores.producer} is needed elsewhere"
    factors = _operands(scores.producer)
    if min(factor.rank for factor in factors) < 2 or scores.shape[-2:] != weights.shape[-2:]:
        return "the mask enlarges the scores"
    scale, bias, keep = _summarize(chain)
    for side in (0, 1):
        while (peeled := _scaled(factors[side])) is not None:
            factors[side], scale = peeled[0], scale * peeled[1]
    (q, k), sharing = factors, 1
    keys, values = RepeatedHeads.behind(k), RepeatedHeads.behind(v)
    if keys and values and keys.times == values.times and k.shape[:-2] == v.shape[:-2] == weights.shape[:-2]:
        k, v, sharing = keys.once(), values.once(), keys.times
    return FusedAttention(q, k, v, bias, keep, scale=scale, zero_dead_rows=cleaned is not None, sharing=sharing)


def _summarize(chain: Sequence[tuple[Node, Value]]) -> tuple[float, Value | None, Value | None]:
    """Return the scale, the bias and the kept places of a chain of nodes, each given with the scores that it reads.

    The bias is what the chain makes of a score of zero. That is also what it gives where a Where replaces the score.
    """
    scale, zero = 1.0, np.zeros((), np.float32)
    bias = keep = None
    for node, scores in chain:
        if (peeled := _scaled(node.output)) is not None:
            scale *= peeled[1]
        if node.op is Where:
            kept = node.input(0) if node.input(1) is scores else Not(node.input(0))
            keep = kept if keep is None else And(keep, kept)
        if bias is None and node.op is Add:
            bias = node.input(node.input(0) is scores)
        elif bias is not None or node.op is Where:
            bias = node.op(*((bias or zero) if x is scores else x for x in node.inputs))
    return scale, bias, keep


@rule(lambda x, flat, perm, full: Reshape(Transpose(Reshape(x, flat), perm=perm), full))
def transpose_batched_matrices(x: Value, perm: Any, root: Node) -> Value | None:
    """Merging the leading axes around a swap of the last two changes nothing. Exporters transpose keys so."""
    swapped = _operands(root)[0]
    if not all(value.has_shape for value in (x, swapped, root.output)) or min(x.rank, swapped.rank) < 2:
        return None
    *batch, rows, columns = x.shape
    if perm != swap_last(swapped.rank) or swapped.shape[-2:] != (columns, rows):
        return None
    return Transpose(x, perm=swap_last(x.rank)) if root.output.shape == (*batch, columns, rows) else None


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


def _masked(value: Value) -> Value | None:
    """Return the scores, if `value` adds something to them or replaces some of them."""
    node = value.producer
    choices = _operands(node)[-2:] if node.op in (Add, Where) else []
    return next((x for x in choices if _comes_from_product(x)), None)


def _comes_from_product(value: Value, depth: int = 6) -> bool:
    node = value.producer
    if not value.has_one_use or depth == 0 or node.op not in (MatMul, Add, Mul, Div, Where):
        return False
    return node.op is MatMul or any(_comes_from_product(operand, depth - 1) for operand in _operands(node))
