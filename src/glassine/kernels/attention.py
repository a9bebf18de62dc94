"""Attention in cache-sized blocks, with no score matrix in memory.

Everything is computed transposed, with queries across the lanes of a vector. Then keys and values are the left operand
of both products, read where they lie, and the softmax needs no step across lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import f32
from glassine.jit import (
    In,
    Lanes,
    Number,
    Out,
    Tensor,
    accumulator,
    at_least,
    at_most,
    branch,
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
from glassine.jit.math import exp_of_negative
from glassine.kernels import halving, tiles
from glassine.kernels.transpose import transpose_block

# Chosen on whisper-enc and bert-128: the queries, their scores and their results stay in L1 and L2.
_QUERIES = 96
_KEYS = 132
_PANEL = 32

_LOWEST = float(np.finfo(np.float32).min)


def _width() -> int:
    """Return the queries of a panel. The last panel is padded, so a narrow one wastes less on short texts."""
    return min(_PANEL, tiles.width())


@kernel
def attention(
    q: In, k: In, v: In, mask: In | None, y: Out, *, scale: float, zero_dead_rows: bool, halved: bool = False
) -> None:
    """y = softmax(scale · q kᵀ + mask) v over the last two axes. A row with no finite score is NaN, or else zero.

    If `halved`, the factors of both products are rounded to bf16.
    """
    *batch, queries, depth = q.shape
    keys, features, width = *v.shape[-2:], _width()
    panels, most = tiles.count(queries, width), max(_QUERIES // width, 1)
    blocks, key_blocks = dims.ceildiv(panels, most), dims.maximum(dims.ceildiv(keys, _KEYS), 1)
    products = _Halved(depth, features) if halved else _Plain(depth)
    packed, scores, sums = (scratch(f32, most, rows, width) for rows in (products.depth, _KEYS, features))
    peaks, totals = scratch(f32, most, width), scratch(f32, most, width)
    cost = dims.minimum(queries, _QUERIES) * keys * (depth + features + 12) // (2 * target().lanes)

    for *outer, block, _ in parallel(*batch, blocks, 1, cost=cost):
        head = tuple(outer)
        first, used = tiles.split(panels, blocks, block)
        across = Lanes(0, width)
        for panel in loop(used):
            start = (first + panel) * width
            count = at_most(queries - number(start), width)
            products.pack_queries(q[head].sliced(0, start, count), packed[panel], scale)
            peaks[panel, across], totals[panel, across] = _LOWEST, 0.0

        for key_block in loop(key_blocks):
            key, length = tiles.split(keys, key_blocks, key_block)
            products.score(k[head].sliced(0, key, length), packed.sliced(0, 0, used), scores)
            for panel in loop(used):
                start = (first + panel) * width
                bias = mask and mask[head].sliced(1, key, length).sliced(0, start, queries - number(start))
                fade = _soften(scores[panel].sliced(0, 0, length), bias, peaks[panel], totals[panel], products)
                for d in loop(select(key_block > 0, features, 0)):
                    sums[panel, d, across] = sums[panel, d, across] * fade
            products.weigh(v[head].sliced(0, key, length), scores.sliced(0, 0, used), sums, add=key_block)

        for panel in loop(used):
            total, start = totals[panel, across], (first + panel) * width
            alive = total > 0.0 if zero_dead_rows else (total != 0.0) | (number(keys) > 0)
            share = 1.0 / total
            for d in loop(features):
                sums[panel, d, across] = select(alive, sums[panel, d, across] * share, 0.0)
            count = at_most(queries - number(start), width)
            transpose_block(sums[panel].sliced(1, 0, count), y[head].sliced(0, start, count))


class _Plain:
    """The two products of attention, in f32."""

    def __init__(self, depth: Dim) -> None:
        self.depth = depth

    def pack_queries(self, q: Tensor, panel: Tensor, scale: float) -> None:
        transpose_block(q, panel, _width(), lambda x: x * scale)

    def score(self, k: Tensor, queries: Tensor, scores: Tensor) -> None:
        _product(k, queries, scores, add=0)

    def store_weights(self, scores: Tensor, weight: Callable[[Any], Number]) -> None:
        for key in loop(scores.shape[0]):
            scores[key, Lanes(0, _width())] = weight(key)

    def weigh(self, v: Tensor, weights: Tensor, sums: Tensor, add: Any) -> None:
        _product(v.transposed(1, 0), weights, sums, add)


class _Halved(_Plain):
    """The same in bf16. Each block of keys and of values is rounded into scratch."""

    def __init__(self, depth: Dim, features: Dim) -> None:
        super().__init__(dims.ceildiv(depth, 2))
        self.rows = scratch(f32, max(_KEYS, _width()), self.depth)
        self.values = scratch(f32, _KEYS // 2, features)

    def pack_queries(self, q: Tensor, panel: Tensor, scale: float) -> None:
        halving.round_rows(q, self.rows, scale)
        transpose_block(self.rows.sliced(0, 0, q.shape[0]), panel, _width())

    def score(self, k: Tensor, queries: Tensor, scores: Tensor) -> None:
        halving.round_rows(k, self.rows)
        _product(self.rows.sliced(0, 0, k.shape[0]), queries, scores, 0, tiles.Halves)

    def store_weights(self, scores: Tensor, weight: Callable[[Any], Number]) -> None:
        size = target().lanes
        for key, has_next in _in_pairs(scores.shape[0]):
            first = weight(key)
            second = weight(key + 1) if has_next else number(0.0).splat(first.width)
            for j in range(0, first.width, size):
                parts = (x.shuffle(range(j, j + size)) for x in (first, second))
                scores[key >> 1, Lanes(j, size)] = halving.interleave(*parts)

    def weigh(self, v: Tensor, weights: Tensor, sums: Tensor, add: Any) -> None:
        for key, has_next in _in_pairs(v.shape[0]):
            for j in lanes(v.shape[1]):
                second = v[key + 1, j] if has_next else number(0.0).splat(j.width)
                self.values[key >> 1, j] = halving.interleave(v[key, j], second)
        _product(self.values.sliced(0, 0, (v.shape[0] + 1) // 2).transposed(1, 0), weights, sums, add, tiles.Halves)


def _in_pairs(count: Any) -> Iterator[tuple[Any, bool]]:
    """Loop over the even indices below `count`, saying of each whether another follows it."""
    for index in loop(0, count - 1, 2):
        yield index, True
    with when(number(count) % 2 != 0):
        yield count - 1, False


def _product(a: Tensor, b: Tensor, c: Tensor, add: Any, form: Callable[[Tensor], tiles.Operand] = lambda a: a) -> None:
    for _, row, height in tiles.cover(a.shape[0]):
        tiles.multiply(form(a.sliced(0, row, height)), height, b, c.sliced(1, row, height), add=add)


def _soften(scores: Tensor, bias: Tensor | None, peak: Tensor, total: Tensor, products: _Plain) -> Number:
    """Turn a block of `scores[key, query]` into weights relative to the greatest score so far.

    Return the factor by which that makes the earlier weights fade.
    """
    length, width = scores.shape
    across = Lanes(0, width)
    greatest = accumulator(peak[across], width=across.width)
    for whole in branch(True if bias is None or bias.strides[0] == 0 else bias.shape[0] >= number(width)):
        for key in loop(length):
            score: Any = scores[key, across]
            if bias is not None:
                score += bias[across if whole else Lanes(0, across.width, bias.shape[0]), key]
                scores[key, across] = score
            greatest.set(at_least(greatest, score))
    fade = exp_of_negative(peak[across] - greatest)
    added = accumulator(total[across] * fade, width=across.width)

    def weight(key: Any) -> Number:
        found = exp_of_negative(scores[key, across] - greatest)
        added.set(added + found)
        return found

    products.store_weights(scores, weight)
    peak[across], total[across] = greatest, added
    return fade
