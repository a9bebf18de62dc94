"""Attention in cache-sized blocks, with no score matrix in memory.

A thread packs the keys and values of a head, and keeps them for its next task. Each tile of queries then meets a block
of keys at a time: it scores them, takes an online softmax of the scores, and weighs the values by them.
The products are too shallow to pay for a call to the register tile, so they are emitted in place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from glassine import dims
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
from glassine.jit.math import exp_of_negative
from glassine.jit.sharing import pieces
from glassine.jit.tensor import CACHE_LINE, memo, when_new
from glassine.kernels.attention.heads import Head, split_scale
from glassine.kernels.attention.masks import Exclusion
from glassine.kernels.attention.spans import Packing, of_sample
from glassine.kernels.matmul import panels
from glassine.kernels.matmul.rows import split
from glassine.kernels.matmul.tile import ROWS

# Chosen on whisper-enc, vit and minilm-128.
_QUERIES = 48
_KEYS = 256
_QUERY_CYCLES = 100

_LOWEST = float(np.finfo(np.float32).min)


@kernel
def attention(
    q: In, k: In, v: In, bias: In | None, keep: In | None, y: Out, *, scale: float, zero_dead_rows: bool,
    head_kind: type[Head] = Head, packing: Packing | None = None,
) -> None:  # fmt: skip
    """y = softmax(scale · q kᵀ + bias) v over the last two axes. A row with no finite score is NaN, or else zero.

    Where `keep` is false, a score is the bias alone. `head_kind` gives the arithmetic of both products.
    """
    *batch, queries, depth = q.shape
    keys, features, size = *v.shape[-2:], target().lanes
    height = queries if queries in range(1, ROWS) else ROWS
    most = dims.ceildiv(_QUERIES, height)
    blocks = pieces(dims.ceildiv(queries, height), most, 1, batch)
    packed, head, exclusion = memo(), head_kind(keys, depth, features), Exclusion()
    of_query, of_score = split_scale(scale)
    staged = scratch(f32, most, height, dims.round_up(depth, size))
    sums = scratch(f32, most, height, dims.round_up(features, head.values.shape[-1]))
    peaks, totals = scratch(f32, most, height), scratch(f32, most, height, size)
    scores = scratch(f32, height, _KEYS + size)  # an odd number of cache lines keeps the rows in different sets
    cycles = queries * (keys * (depth + features + 12) // (2 * size) + _QUERY_CYCLES) + keys * (depth + features)
    cost = cycles // dims.maximum(blocks, 1)

    for *outer, block, _ in parallel(*batch, blocks, 1, cost=cost):
        at = tuple(outer)
        q, k, v, bias, keep, y = of_sample(packing, at, q, k, v, bias, keep, y)
        queries, keys = q.shape[-2], v.shape[-2]
        with when_new(packed, at, batch):
            head.pack(k[at], v[at])
            exclusion.forget()
        first, used = split((queries + height - 1) // height, blocks, block)

        for key in loop(0, at_least(keys, 1), _KEYS):
            count = at_most(keys - number(key), _KEYS)
            for tile in loop(used):
                start = number(first + tile) * height
                rows = [at_most(start + i, queries - 1) for i in range(height)]  # the last query fills the last tile
                for i in loop(select(key == 0, height, 0)):
                    head.stage(q[at][at_most(start + i, queries - 1)], staged[tile, i], of_query)
                    peaks[tile, i], totals[tile, i, _vector(0)] = _LOWEST, 0.0
                    following = (*at[:-1], at[-1] + 1) if at else at
                    _prefetch(q[at][start + i + height], y[at][start + i], *(x[following][start + i] for x in (k, v)))
                biases, kept = ([x[at][row].sliced(0, key, count) for row in rows] if x else [] for x in (bias, keep))
                live = exclusion.trim(q[at], k[at], v[at], scale, biases, peaks[tile], count) if biases else count
                greatest = _score(head, staged[tile], key, live, biases, kept, of_score, scores)
                fades = _exponentiate(head, scores.sliced(1, 0, live), greatest, peaks[tile], totals[tile], key > 0)
                _forget_overflow(sums[tile], fades, key > 0)
                _weigh(head, scores.sliced(1, 0, live), key, fades, sums[tile])

                for i in loop(select(key + count == keys, at_most(queries - start, height), 0)):
                    total = totals[tile, i, _vector(0)].sum()
                    alive = total > 0.0 if zero_dead_rows else (total != 0.0) | (number(keys) > 0)
                    share = 1.0 / total
                    for j in lanes(features):
                        y[(*at, start + i, j)] = select(alive, sums[tile, i, j] * share, 0.0)


def _vector(start: Any) -> Lanes:
    return Lanes(start, target().lanes)


def _prefetch(*rows: Tensor) -> None:
    """The rows of a head lie too far apart for the CPU to fetch them unasked."""
    for row in rows:
        for j in loop(0, row.shape[0], CACHE_LINE // f32.itemsize):
            row.prefetch(j, level=2)


def _score(
    head: Head, queries: Tensor, key: Any, count: Number, biases: Sequence[Tensor], kept: Sequence[Tensor],
    scale: float, scores: Tensor,
) -> list[Number]:  # fmt: skip
    """Fill in `scores[query, :count]`, and -∞ up to a whole vector. Return each row's greatest."""
    height, size, width = queries.shape[0], target().lanes, panels.width()
    greatest = scratch(f32, height, size)  # the sums leave no registers for it
    for i in range(height):
        greatest[i, _vector(0)] = _LOWEST

    def product(start: Any, vectors: int, left: Number | None = None) -> None:
        sums = [[accumulator(0.0) for _ in range(vectors)] for _ in range(height)]
        head.score(queries, key + start, sums)
        for i, row in enumerate(sums):
            peak = greatest[i, _vector(0)]
            for j, total in enumerate(row):
                place = Lanes(start + j * size, size, left)
                score = total if scale == 1 else total * scale
                score = select(kept[i][place], score, 0.0) if kept else score
                score = score + biases[i][place] if biases else score
                score = score if left is None else select(place.mask, score, -math.inf)
                scores[i, _vector(place.start)], peak = score, at_least(peak, score)
            greatest[i, _vector(0)] = peak

    whole = count & -width
    for start in loop(0, whole, width):
        product(start, width // size)
    for start in loop(whole, count, size):
        product(start, 1, count - start)
    return [greatest[i, _vector(0)].fold(at_least) for i in range(height)]


def _exponentiate(
    head: Head, scores: Tensor, greatest: Sequence[Number], peaks: Tensor, totals: Tensor, continues: Any
) -> Tensor:
    """Turn scores into weights relative to each row's peak so far, and add them to its totals.

    Return the factors by which the earlier weights fade, if this `continues` any.
    """
    (height, count), everything = scores.shape, _vector(0)
    fades, risen = scratch(f32, height), [at_least(peaks[i], peak) for i, peak in enumerate(greatest)]
    for i, peak in enumerate(risen):
        fades[i], peaks[i] = peaks[i] - peak, peak
    for i in loop(select(continues, height, 0)):
        fades[i] = fade = exp_of_negative(fades[i])
        totals[i, everything] *= fade
    added = [accumulator(totals[i, everything]) for i in range(height)]
    for start in loop(0, count, target().lanes):
        for i, (peak, total) in enumerate(zip(risen, added)):
            weight = exp_of_negative(scores[i, _vector(start)] - peak)
            head.store(scores[i], _vector(start), weight)
            total += weight
    for i, total in enumerate(added):
        totals[i, everything] = total
    return fades


def _forget_overflow(sums: Tensor, fades: Tensor, continues: Any) -> None:
    """Make sums that fade to nothing finite. Until a key that is not masked came, masked values weighed in them."""
    for i in loop(select(continues, sums.shape[0], 0)):
        with when(fades[i] == 0.0):
            for j in lanes(sums.shape[1]):
                sums[i, j] = clamp(sums[i, j], _LOWEST, -_LOWEST)


def _weigh(head: Head, weights: Tensor, key: Any, fades: Tensor, sums: Tensor) -> None:
    """Add the weighted values to `sums[query, feature]`, once those have faded."""
    (height, count), (count_of_panels, _, wide) = weights.shape, head.values.shape
    for panel in loop(count_of_panels):
        columns = [_vector(panel * wide + j) for j in range(0, wide, target().lanes)]
        tile = [[accumulator(0.0) for _ in columns] for _ in range(height)]
        places = [(total, i, j) for i, row in enumerate(tile) for total, j in zip(row, columns)]
        with when(key > 0):
            for total, i, j in places:
                total.set(sums[i, j] * fades[i])
        head.weigh(weights, key, count, panel, tile)
        for total, i, j in places:
            sums[i, j] = total
