"""Pooling, channels-last: a few vectors of channels at one pixel at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from glassine import dims
from glassine.dims import Dim
from glassine.jit import In, accumulator, at_least, clamp, kernel, lanes, loop, number, parallel, target
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.reduction.reduce import COMBINE, neutral
from glassine.kernels.traversal import nested, wide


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
    """y[n, *o, c] = the "max" or the "mean" of the part of the window at `o` that lies in x[n, ..., c]."""
    *rows, width, channels = y.shape
    sizes, combine = x.shape[1:-1], "add" if how == "mean" else how
    vectors = dims.ceildiv(channels, target().lanes)
    cost = width * (10 + vectors * (2 * math.prod(slide.taps for slide in slides) + y.cycles))
    for image, *corner, _ in parallel(*rows, 1, cost=cost):
        for pixel in loop(width):
            at = (*corner, pixel)
            starts, counts = zip(*(slide.within(o, 0, size) for slide, o, size in zip(slides, at, sizes)))
            padded = (slide.within(o, -slide.begin, size + slide.end)[1] for slide, o, size in zip(slides, at, sizes))
            area = at_least(math.prod(padded if counts_padding else counts), 1)
            for c in lanes(channels, width=wide(channels)):
                total = accumulator(neutral(combine, x.dtype), width=c.width)
                for tap in nested(counts):
                    position = (start + k * slide.gap for start, k, slide in zip(starts, tap, slides))
                    total.set(COMBINE[combine](total, x[image, *position, c]))
                y[image, *at, c] = total / area.to(x.dtype) if how == "mean" else total.snapshot()
