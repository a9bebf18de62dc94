"""Attention in bf16 on tile registers. It goes through the keys in blocks with an online softmax, as `blocks` does.

The products are so fast that the exponentials take most of the time, so those are only as exact as bf16 needs.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import f32, i32, u16
from glassine.jit import (
    In,
    Lanes,
    Number,
    Out,
    Tensor,
    accumulator,
    at_least,
    at_most,
    clamp,
    kernel,
    lanes,
    loop,
    number,
    parallel,
    scratch,
    select,
    target,
    when,
)
from glassine.jit.bfloat16 import to_bf16
from glassine.jit.math import exp_of_negative, polynomial
from glassine.jit.tensor import memo, memory, odd_lines, when_new
from glassine.jit.tiles import SIDE, using_tiles
from glassine.kernels.attention.heads import Bfloat16Head, split_scale
from glassine.kernels.attention.spans import Packing, of_sample
from glassine.kernels.matmul.amx import multiply_tiles

_QUERIES = _WIDTH = 2 * SIDE
_KEYS = 256  # so that scores and weights stay in L1

_LOWEST = float(np.finfo(np.float32).min)
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the nearest integer, as a biased exponent, in the low bits
_EXP2 = (0.99992807, 0.69326098, 0.24261112, 0.05517167)  # on [-1/2, 1/2], to 8e-5


class _TileHead(Bfloat16Head):
    """Keys and values in panels of whole registers."""

    grain = SIDE

    def stage(self, query: Tensor, words: Tensor, scale: float) -> None:
        if query.shape[0] % (2 * SIDE) != 0:
            words[Lanes(self.keys.shape[1] - SIDE, SIDE)] = 0.0
        super().stage(query, words, scale)

    def _depth_words(self, depth: Dim) -> Dim:
        return dims.maximum(dims.round_up(super()._depth_words(depth), SIDE), SIDE)

    def _width(self, columns: Dim | None) -> int:
        return _WIDTH


@kernel
def attention_on_tiles(
    q: In, k: In, v: In, bias: In | None, keep: In | None, y: Out, *, scale: float, zero_dead_rows: bool,
    packing: Packing | None = None,
) -> None:  # fmt: skip
    """Do what `blocks.attention` does, with the factors of both products rounded to bf16."""
    (*batch, queries, depth), (keys, features), size = q.shape, v.shape[-2:], target().lanes
    packed, head, (of_query, of_score) = memo(), _TileHead(keys, depth, features), split_scale(scale)
    staged = scratch(f32, _QUERIES, odd_lines(head.keys.shape[1]))
    scores, weights = scratch(f32, _QUERIES, odd_lines(_KEYS)), scratch(f32, _QUERIES, odd_lines(_KEYS // 2))
    sums = scratch(f32, _QUERIES, head.values.shape[0] * _WIDTH)
    peaks, totals = scratch(f32, _QUERIES), scratch(f32, _QUERIES, size)
    cost = dims.minimum(queries, _QUERIES) * keys * (8 + (depth + features) // 16) // size

    with using_tiles():
        for *outer, block, _ in parallel(*batch, dims.ceildiv(queries, _QUERIES), 1, cost=cost):
            at, first = tuple(outer), number(block) * _QUERIES
            q, k, v, bias, keep, y = of_sample(packing, at, q, k, v, bias, keep, y)
            queries, keys = q.shape[-2], v.shape[-2]
            height = at_most(queries - first, _QUERIES)  # a short sample has no rows for its last blocks
            with when_new(packed, at, batch):
                head.pack(k[at], v[at])
            for i in loop(height):
                head.stage(q[at][first + i], staged[i], of_query)
                peaks[i], totals[i, Lanes(0, size)] = _LOWEST, 0.0

            for key in loop(0, select(number(height) > 0, number(at_least(keys, 1)), 0), _KEYS):
                count = at_most(keys - number(key), _KEYS)
                panels = (count + _WIDTH - 1) // _WIDTH
                multiply_tiles(staged, height, head.keys.sliced(0, key // _WIDTH, panels), _by_panel(scores))
                risen = scratch(f32, _QUERIES)
                for i in loop(height):
                    for j in () if of_score == 1 else lanes(count):
                        scores[i, j] *= of_score
                    masks = (x and x[at][first + i].sliced(0, key, count) for x in (bias, keep))
                    risen[i] = at_least(peaks[i], _mask(scores[i], count, *masks))
                for i in loop(height):
                    with when((number(key) > 0) & (risen[i] != peaks[i])):
                        _fade(exp_of_negative(peaks[i] - risen[i]), sums[i], totals[i])
                    peaks[i] = risen[i]
                    totals[i, Lanes(0, size)] += _exponentiate(scores[i], risen[i], panels * _WIDTH, weights[i])
                multiply_tiles(
                    weights, height, head.values.sliced(1, key // 2, panels * SIDE), _by_panel(sums), add=key
                )

            for i in loop(height):
                total = totals[i, Lanes(0, size)].sum()
                alive, share = total > 0.0 if zero_dead_rows else (total != 0.0) | (number(keys) > 0), 1.0 / total
                for j in lanes(features):
                    y[(*at, first + i, j)] = select(alive, sums[i, j] * share, 0.0)


def _by_panel(rows: Tensor) -> Tensor:
    return Tensor(rows.base, f32, (1, _QUERIES, _WIDTH), (_WIDTH, rows.strides[0], 1))


def _mask(scores: Tensor, count: Number, bias: Tensor | None, keep: Tensor | None) -> Number:
    """Apply the masks to a row of scores, fill it with -∞ up to a whole panel, and return its greatest."""
    greatest = accumulator(_LOWEST, width=_WIDTH)
    for j in lanes(count, width=_WIDTH):
        score = scores[j] if keep is None else select(keep[j], scores[j], 0.0)
        score = score if bias is None else score + bias[j]
        if j.count is not None:
            scores[Lanes(j.start, _WIDTH)] = select(j.mask, score, -math.inf)
        elif bias is not None or keep is not None:
            scores[j] = score
        greatest.set(at_least(greatest, score))
    return greatest.fold(at_least)


def _fade(factor: Number, sums: Tensor, totals: Tensor) -> None:
    """Scale what a row has so far. Masked values may have overflowed its sums, if those are now to vanish."""
    for row in (sums, totals):
        for j in lanes(row.shape[0]):
            row[j] = select(factor == 0.0, clamp(row[j], _LOWEST, -_LOWEST), row[j]) * factor


def _exponentiate(scores: Tensor, peak: Number, count: Any, weights: Tensor) -> Number:
    """Store exp(score - peak) as bf16, and return a vector that sums to their total."""
    total, size = accumulator(0.0, width=_WIDTH), target().lanes
    for start in loop(0, count, _WIDTH):
        x = at_least(scores[Lanes(start, _WIDTH)] - peak, -88.0)
        rounded = x * math.log2(math.e) + _ROUNDER
        weight = polynomial(x * math.log2(math.e) - (rounded - _ROUNDER), _EXP2) * (rounded.view(i32) << 23).view(f32)
        memory(weights.address(), u16)[Lanes(start, _WIDTH)] = to_bf16(weight)
        total += weight
    parts = [total.shuffle(range(start, start + size)) for start in range(0, _WIDTH, size)]
    return sum(parts[1:], parts[0])
