"""Attention's parts, spelled in standard operators on tensors of `[batch, heads, length, width]`."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from glassine.dtypes import boolean
from glassine.errors import ShapeError
from glassine.ir import Value
from glassine.ops.arithmetic import And, GreaterOrEqual, LessOrEqual, Where
from glassine.ops.common import require_rank
from glassine.ops.movement import Concat
from glassine.ops.nn.checks import require_count
from glassine.ops.nn.spelling import cast, constant, expand, scalar, section, size, times
from glassine.ops.reduce import Softmax
from glassine.ops.shapes import Transpose, Unsqueeze
from glassine.ops.spelling import Extent, extents, positions, quotient, reshape
from glassine.ops.unary import IsNaN, Sqrt, Tanh

SWAP_HEADS = (0, 2, 1, 3)
"""The transposition between `[batch, length, heads, width]` and `[batch, heads, length, width]`."""


def cut_heads(x: Value, heads: Extent) -> Value:
    """From `[batch, length, heads * width]` to `[batch, length, heads, width]`."""
    require_rank(x, "a tensor of packed heads", 3)
    batch, length, packed = extents(x)
    if (
        not isinstance(heads, Value)
        and isinstance(packed, int)
        and packed % require_count(heads, "the number of heads")
    ):
        raise ShapeError(f"{packed} features cannot be split into {heads} heads")
    return reshape(x, batch, length, heads, quotient(packed, heads))


def split_heads(x: Value, heads: Any, what: str = "the number of heads") -> Value:
    """From `[batch, length, heads * width]` to `[batch, heads, length, width]`."""
    return Transpose(cut_heads(x, require_count(heads, what)), perm=SWAP_HEADS)


def merge_heads(x: Value) -> Value:
    """From `[batch, heads, length, width]` to `[batch, length, heads * width]`."""
    batch, heads, length, width = extents(x)
    return reshape(Transpose(x, perm=SWAP_HEADS), batch, length, heads * width)


def share_heads(x: Value, q: Value) -> Value:
    """Repeat each head of the keys or values `x` for the adjacent heads of `q` that share it."""
    if x.shape[1] == q.shape[1]:
        return x
    (batch, heads, length, width), wanted = extents(x), size(q, 1)
    if isinstance(heads, int) and isinstance(wanted, int) and (not heads or wanted % heads):
        raise ShapeError(f"{wanted} query heads cannot share {heads} key heads evenly")
    repeated = expand(Unsqueeze(x, [2]), batch, heads, quotient(wanted, heads), length, width)
    return reshape(repeated, batch, wanted, length, width)


def after(past: Value | None, new: Value) -> Value:
    """Append the `new` keys or values to the `past` ones, if there are any."""
    return new if past is None else Concat(past, new, axis=2)


def scores(q: Value, k: Value, scale: float | None) -> Value:
    """Return each query's product with each key, times `scale`: by default 1 / sqrt(width)."""
    products, width = q @ Transpose(share_heads(k, q), perm=(0, 1, 3, 2)), size(q, 3)
    if scale is None and isinstance(width, Value):
        return products / Sqrt(cast(scalar(width), q.dtype))
    return times(products, 1 / math.sqrt(max(width, 1)) if scale is None else scale)


def capped(logits: Value, softcap: float) -> Value:
    """Squash `logits` smoothly into ±`softcap`, unless that is zero."""
    return Tanh(logits / float(softcap)) * float(softcap) if softcap else logits


def penalty(allowed: Value, beside: Value, value: float = -np.inf) -> Value:
    """Return what to add to scores like `beside`: zero where `allowed`, and `value` elsewhere."""
    return Where(cast(allowed, boolean), constant(0, beside), constant(value, beside))


def masked(logits: Value, penalties: list[Value]) -> Value:
    """Add all `penalties` to `logits` as one mask, which is the form that fuses."""
    return logits + functools.reduce(operator.add, penalties) if penalties else logits


def band(logits: Value, offset: Extent, behind: int, ahead: int) -> Value:
    """Say which keys lie at most `behind` before and `ahead` after each query; a negative bound is no bound.

    Query 0 stands at key position `offset`, which may differ by batch entry if it is `[batch, 1, 1, 1]`.
    """
    keys, queries = positions(logits, size(logits, 3)), Unsqueeze(positions(logits, size(logits, 2)), [1]) + offset
    limits = [GreaterOrEqual(keys, queries - behind)] if behind >= 0 else []
    if ahead >= 0:
        limits.append(LessOrEqual(keys, queries + ahead if ahead else queries))
    return functools.reduce(And, limits)


def by_batch(values: Value) -> Value:
    """Shape a vector with an element for each batch entry so that it broadcasts against scores."""
    require_rank(values, "a vector of lengths", 1)
    return Unsqueeze(values, [1, 2, 3])


def probabilities(logits: Value, rows_may_be_empty: bool) -> Value:
    """Take the softmax over the keys. A row whose every key is masked gives zeros."""
    p = Softmax(logits, axis=-1)
    return Where(IsNaN(p), 0.0, p) if rows_may_be_empty else p


def rotate(x: Value, cos: Value, sin: Value, interleaved: int, width: Extent) -> Value:
    """Turn the first `width` features of each head of `x`, in pairs, by angles that broadcast against them."""
    *outer, whole = extents(x)
    half = quotient(width, 2)
    if isinstance(width, int) and (width % 2 or (isinstance(whole, int) and width > whole)):
        raise ShapeError(f"it cannot rotate {width} features in pairs, in heads of {x.shape[-1]}")
    for table in (cos, sin):
        if isinstance(half, int) and isinstance(table.shape[-1], int) and table.shape[-1] != half:
            raise ShapeError(f"its caches hold {table.shape[-1]} angles for each position, where {half} are needed")
    bounds = ((0, width, 2), (1, width, 2)) if interleaved else ((0, half), (half, width))
    a, b = (section(x, 3, *bound) for bound in bounds)
    parts = [a * cos - b * sin, a * sin + b * cos]
    if interleaved:
        parts = [reshape(Concat(*(Unsqueeze(part, [4]) for part in parts), axis=4), *outer, width)]
    if not (isinstance(width, int) and width == whole):
        parts.append(section(x, 3, width, whole))
    return reshape(Concat(*parts, axis=3), *outer, whole) if len(parts) > 1 else parts[0]
