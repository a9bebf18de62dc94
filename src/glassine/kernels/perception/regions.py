"""Pooling regions of interest, a vector of channels at a time. Images are [batch, height, width, channels]."""

from __future__ import annotations

from glassine.dims import Dim
from glassine.dtypes import f32, i64
from glassine.jit import (
    In,
    Number,
    accumulator,
    at_least,
    at_most,
    ceil,
    clamp,
    fail_if,
    floor,
    kernel,
    lanes,
    loop,
    maximum,
    number,
    parallel,
    scratch,
    select,
)
from glassine.jit.math import INFINITY
from glassine.jit.numbers import rounded
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.traversal import nested, wide

_MOST_SAMPLES = 1 << 15
"""A region that needs more samples than this along a side of one cell is taken for a mistake."""


def _check_image(index: Number, images: Dim) -> None:
    outside = ~((index >= 0) & (index < images))
    fail_if(outside, "a region lies in image {}, but the batch has {}", index.to(i64), images)


def _neighbours(at: Number, size: Dim) -> list[tuple[Number, Number]]:
    """Return the pixels on either side of `at`, with their weights. Beyond the image's rim, both weights are zero."""
    inside = (at >= -1.0) & (at <= size)
    at = clamp(select(inside, at, 0.0), 0.0, size - 1)
    below = at_most(at.to(i64), size - 1)
    part = at - below.to(at.dtype)
    return [(below, select(inside, 1.0 - part, 0.0)), (at_most(below + 1, size - 1), part)]


@kernel
def align(
    x: In, rois: In, images: In, y: Destination, scale: float, ratio: int, centred: bool, takes_max: bool
) -> None:
    """y[region, i, j] = the mean of the bilinear samples in a cell, or the greatest of their weighted terms."""
    (count, *cells, channels), sizes = y.shape, x.shape[1:3]
    total = scratch(x.dtype, channels)
    for region, i in parallel(count, cells[0], cost=cells[1] * (ratio or 2) ** 2 * (40 + channels // 2)):
        image = images[region].to(i64)
        _check_image(image, x.shape[0])
        fail_if(number(sizes[0] * sizes[1]) == 0, "the image has no pixels")
        starts, steps, samples = [], [], []
        for axis in range(2):
            start, end = (rounded(rois[region, at - axis].to(x.dtype) * scale) - 0.5 * centred for at in (1, 3))
            step = (end - start if centred else at_least(end - start, 1.0)) / cells[axis]
            if ratio <= 0:
                fail_if(~(step <= _MOST_SAMPLES), "region {} is too large to sample, or not finite", region)
            starts.append(start)
            steps.append(step)
            samples.append(number(ratio) if ratio > 0 else ceil(at_least(step, 0.0)).to(i64))
        taken = samples[0] * samples[1]
        for j in loop(cells[1]):
            for c in lanes(channels):
                total[c] = select(taken > 0, -INFINITY, 0.0) if takes_max else 0.0
            for sample in nested(samples):
                rows, columns = (
                    _neighbours(start + rounded(step * cell) + (number(k, x.dtype) + 0.5) * step / n, size)
                    for start, step, cell, k, n, size in zip(starts, steps, (i, j), sample, samples, sizes)
                )
                for c in lanes(channels):
                    result = total[c]
                    for term in (x[image, row, column, c] * (a * b) for row, a in rows for column, b in columns):
                        result = maximum(result, term) if takes_max else result + term
                    total[c] = result
            share = 1.0 if takes_max else 1.0 / at_least(taken, 1).to(x.dtype)
            for c in lanes(channels):
                y[region, i, j, c] = total[c] * share


def _span(first: Number, last: Number, cell: Number, cells: Dim, size: Dim) -> tuple[Number, Number]:
    """Return where a cell starts and stops, in a region that runs from pixel `first` to pixel `last`."""
    step = at_least(last - first + 1, 1).to(f32) / cells
    start, stop = floor(step * cell).to(i64), ceil(step * (cell + 1)).to(i64)
    return clamp(first + start, 0, size), clamp(first + stop, 0, size)


@kernel
def pool_regions(x: In, rois: In, y: Destination, scale: float) -> None:
    """y[region, i, j] = the greatest pixel of a cell, or zero if it has none."""
    count, height, width, channels = y.shape
    for region, i in parallel(count, height, cost=width * (40 + channels)):
        _check_image(rois[region, 0], x.shape[0])
        image, corners = rois[region, 0].to(i64), []
        for at in range(1, 5):
            corner = rounded(rois[region, at] * scale)
            fail_if(~(abs(corner) < INFINITY), "region {} is not finite", region)
            corners.append(
                clamp(corner + select(corner < 0.0, -0.5, 0.5).to(corner.dtype), -(2.0**40), 2.0**40).to(i64)
            )
        top, bottom = _span(corners[1], corners[3], number(i), height, x.shape[1])
        for j in loop(width):
            left, right = _span(corners[0], corners[2], number(j), width, x.shape[2])
            for c in lanes(channels, width=wide(channels)):
                best = accumulator(select((top < bottom) & (left < right), -INFINITY, 0.0), x.dtype, width=c.width)
                for row in loop(top, bottom):
                    for column in loop(left, right):
                        best.set(maximum(best, x[image, row, column, c]))
                y[region, i, j, c] = best.snapshot()
