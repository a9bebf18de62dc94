"""Attention in cache-sized blocks, with no score matrix in memory.

Everything is computed transposed, with queries across the lanes of a vector. Then keys and values are the left operand
of both products, read where they lie, and the softmax needs no step across lanes.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from glassine import dims
from glassine.dtypes import f32
from glassine.jit import (
    In,
    Lanes,
    Out,
    Tensor,
    accumulator,
    at_least,
    at_most,
    branch,
    kernel,
    loop,
    number,
    parallel,
    scratch,
    select,
    target,
)  # fmt: skip
from glassine.jit.math import exp_of_negative
from glassine.kernels import tiles
from glassine.kernels.transpose import transpose_block

# Chosen on whisper-enc and bert-128: the queries, their scores and their results stay in L1 and L2.
_QUERIES = 64
_KEYS = 132

_LOWEST = float(np.finfo(np.float32).min)


@kernel
def attention(q: In, k: In, v: In, mask: In | None, y: Out, *, scale: float, zero_dead_rows: bool) -> None:
    """y = softmax(scale · q kᵀ + mask) v over the last two axes. A row with no finite score is NaN, or else zero."""
    *batch, queries, depth = q.shape
    keys, width = v.shape[-2], tiles.width()
    panels, most = tiles.count(queries), max(_QUERIES // width, 1)
    blocks, key_blocks = dims.ceildiv(panels, most), dims.ceildiv(keys, _KEYS)
    packed, scores, sums = (scratch(f32, most, rows, width) for rows in (depth, _KEYS, v.shape[-1]))
    peaks, totals = scratch(f32, most, width), scratch(f32, most, width)
    cost = dims.minimum(queries, _QUERIES) * keys * (depth + v.shape[-1] + 12) // (2 * target().lanes)

    for *outer, block, _ in parallel(*batch, blocks, 1, cost=cost):
        head = tuple(outer)
        first, used = tiles.split(panels, blocks, block)
        across = Lanes(0, width)
        for panel in loop(used):
            start = (first + panel) * width
            count = at_most(queries - number(start), width)
            transpose_block(q[head].sliced(0, start, count), packed[panel], width, lambda x: x * scale)
            peaks[panel, across], totals[panel, across] = _LOWEST, 0.0
            for d in loop(v.shape[-1]):
                sums[panel, d, across] = 0.0

        for key_block in loop(key_blocks):
            key, length = tiles.split(keys, key_blocks, key_block)
            _product(k[head].sliced(0, key, length), packed.sliced(0, 0, used), scores, add=0)
            for panel in loop(used):
                start = (first + panel) * width
                bias = mask and mask[head].sliced(1, key, length).sliced(0, start, queries - number(start))
                _soften(scores[panel].sliced(0, 0, length), bias, peaks[panel], totals[panel], sums[panel])
            _product(v[head].sliced(0, key, length).transposed(1, 0), scores.sliced(0, 0, used), sums, add=1)

        for panel in loop(used):
            total, start = totals[panel, across], (first + panel) * width
            alive = total > 0.0 if zero_dead_rows else (total != 0.0) | (number(keys) > 0)
            share = 1.0 / total
            for d in loop(v.shape[-1]):
                sums[panel, d, across] = select(alive, sums[panel, d, across] * share, 0.0)
            count = at_most(queries - number(start), width)
            transpose_block(sums[panel].sliced(1, 0, count), y[head].sliced(0, start, count))


def _product(a: Tensor, b: Tensor, c: Tensor, add: int) -> None:
    for _, row, height in tiles.cover(a.shape[0]):
        tiles.multiply(a.sliced(0, row, height), height, b, c.sliced(1, row, height), add=add)


def _soften(scores: Tensor, bias: Tensor | None, peak: Tensor, total: Tensor, sums: Tensor) -> None:
    """Turn a block of `scores[key, query]` into weights relative to the greatest score so far, and rescale the past."""
    length, width = scores.shape
    across = Lanes(0, width)  # type: ignore[arg-type]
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
    for key in loop(length):
        scores[key, across] = weight = exp_of_negative(scores[key, across] - greatest)
        added += weight
    peak[across], total[across] = greatest, added
    for d in loop(sums.shape[0]):
        sums[d, across] = sums[d, across] * fade
