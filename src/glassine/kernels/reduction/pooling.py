"""Pooling, channels-last: a few vectors of channels at one pixel at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from glassine import dims
from glassine.dims import Dim
from glassine.jit import (
    In,
    Lanes,
    Number,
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
    target,
)
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.matmul.rows import split
from glassine.kernels.reduction.reduce import COMBINE, neutral
from glassine.kernels.traversal import nested, wide

_MOST_PIXELS = 64
"""Of one task. Their columns fit in L1."""


@dataclass(frozen=True)
class Slide:
    """A window on one axis: at output `o`, tap `k` is at `o*stride + k*gap - begin`."""

    taps: int
    stride: int
    gap: int
    begin: Dim
    end: Dim

    def within(self, output: Any, low: Dim, high: Dim) -> tuple[Any, Any]:
        """Return the position of the first tap in [low, high), and how many taps are."""
        start = number(output * self.stride - self.begin)
        first, last = (clamp((bound - start + self.gap - 1) // self.gap, 0, self.taps) for bound in (low, high))
        return start + first * self.gap, last - first


@kernel
def pool(x: In, y: Destination, slides: tuple[Slide, ...], how: str, counts_padding: bool) -> None:
    """y[n, *o, c] = the "max" or the "mean" of the part of the window at `o` that lies in x[n, ..., c].

    A task is a piece of one row. Where windows overlap much, it pools each column once, and then across the columns.
    """
    (*rows, width, channels), (*outer, last) = y.shape, slides
    sizes, combine, vector = x.shape[1:-1], "add" if how == "mean" else how, wide(channels)
    depth = math.prod(slide.taps for slide in outer)
    by_columns = depth > 1 and last.gap == 1 and last.taps > last.stride + 1
    pieces = dims.ceildiv(width, _MOST_PIXELS)
    columns = scratch(x.dtype, (_MOST_PIXELS - 1) * last.stride + last.taps if by_columns else 0, vector)
    reads = depth * last.stride + last.taps if by_columns else depth * last.taps
    cost = dims.minimum(width, _MOST_PIXELS) * (10 + dims.ceildiv(channels, target().lanes) * (2 * reads + y.cycles))

    def pooled(image: Tensor, spans: Sequence[tuple[Any, Any]], over: Sequence[Slide], c: Lanes) -> Number:
        total = accumulator(neutral(combine, x.dtype), width=c.width)
        for tap in nested([count for _, count in spans]):
            position = (start + k * slide.gap for (start, _), k, slide in zip(spans, tap, over))
            total.set(COMBINE[combine](total, image[*position, c]))
        return total.snapshot()

    def store(image: Any, at: Sequence[Any], c: Lanes, total: Number) -> None:
        bounds = ((-s.begin, size + s.end) if counts_padding else (0, size) for s, size in zip(slides, sizes))
        area = math.prod(slide.within(o, *bound)[1] for slide, o, bound in zip(slides, at, bounds))
        y[image, *at, c] = total / at_least(area, 1).to(x.dtype) if how == "mean" else total

    for image, *corner, piece in parallel(*rows, pieces, cost=cost):
        first, count = split(width, pieces, piece)
        spans = [slide.within(o, 0, size) for slide, o, size in zip(outer, corner, sizes)]
        if not by_columns:
            for pixel in loop(first, first + count):
                window = [*spans, last.within(pixel, 0, sizes[-1])]
                for c in lanes(channels, width=vector):
                    store(image, (*corner, pixel), c, pooled(x[image], window, slides, c))
            continue
        left = number(first * last.stride - last.begin)
        right = at_most(left + (count - 1) * last.stride + last.taps, sizes[-1])
        for c in lanes(channels, width=vector):
            for column in loop(at_least(left, 0), right):
                columns[column - left, Lanes(0, vector)] = pooled(x[image], [*spans, (column, 1)], slides, c)
            for pixel in loop(first, first + count):
                start, taps = last.within(pixel, 0, sizes[-1])
                store(image, (*corner, pixel), c, pooled(columns, [(start - left, taps)], [last], Lanes(0, vector)))
