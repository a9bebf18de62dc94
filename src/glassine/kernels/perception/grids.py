"""Making grids of points, and sampling images at them."""

from __future__ import annotations

import functools
import itertools
import operator
from dataclasses import dataclass, replace

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import f64, i32, i64
from glassine.jit import (
    In,
    Number,
    Out,
    accumulator,
    at_least,
    at_most,
    clamp,
    fail_if,
    floor,
    kernel,
    lanes,
    loop,
    number,
    parallel,
    rint,
    scratch,
    select,
)
from glassine.jit.numbers import rounded
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.traversal import wide

_POINTS = 128
"""The points of one task."""

_UNROLLED = 8
"""Up to this many pixels of a sample are read without a loop."""

_FAR = 2.0**31


@dataclass(frozen=True)
class Sampling:
    """The attributes of GridSample."""

    mode: str
    padding_mode: str
    align_corners: bool

    def taps(self, place: Number, size: Dim) -> list[tuple[Number, Number, Number]]:
        """Return the pixels that a coordinate in [-1, 1] reads along an axis, their weights and whether they exist."""
        at = (
            rounded((place + 1.0) / 2.0 * (size - 1))
            if self.align_corners
            else (rounded((place + 1.0) * size) - 1.0) / 2.0
        )
        at = clamp(at, -_FAR, _FAR)
        if self.mode == "nearest":
            return [self._padded(rint(at), 0, number(1.0, at.dtype), size)]
        below = floor(at)
        t = at - below
        if self.mode == "linear":
            return [self._padded(below, 0, 1.0 - t, size), self._padded(below, 1, t, size)]
        a = -0.75  # Keys' cubic kernel
        near = [((a + 2) * d - (a + 3)) * d * d + 1.0 for d in (t, 1.0 - t)]
        far = [a * (((d - 5.0) * d + 8.0) * d - 4.0) for d in (1.0 + t, 2.0 - t)]
        return [self._padded(below, i, weight, size) for i, weight in enumerate((far[0], *near, far[1]), -1)]

    def _padded(self, pixel: Number, shift: int, weight: Number, size: Dim) -> tuple[Number, Number, Number]:
        pixel = pixel + float(shift)
        exists = (pixel >= 0.0) & (pixel < size) if self.padding_mode == "zeros" else number(True)
        if self.padding_mode == "reflection":
            period = dims.maximum(2 * (size - 1) if self.align_corners else 2 * size, 1)
            pixel = pixel.to(f64)
            pixel = pixel - floor(pixel / period) * period
            pixel = select(pixel < size, pixel, number(period - (not self.align_corners), f64) - pixel)
        # The integer is limited again, since a large size rounds up as a float.
        whole = select(pixel > 0.0, at_most(pixel, _FAR - 128), 0.0).to(i32)
        return at_most(whole.to(i64), size - 1), weight, exists


@kernel
def sample_grid(x: In, grid: In, y: Destination, how: Sampling, across_channels: bool) -> None:
    """y[n, c, point] = x[n, c] interpolated at grid[n, point].

    A task lists the pixels that its points read, with -1 for padding. Then it takes vectors of channels or of points.
    """
    (batch, channels, points), sizes = y.shape, x.shape[2:]
    reads = {"nearest": 1, "linear": 2, "cubic": 4}[how.mode] ** len(sizes)
    offsets, weights = scratch(i64, reads, _POINTS), scratch(x.dtype, reads, _POINTS)
    flat = replace(x, shape=(*x.shape[:2], 1), strides=(*x.strides[:2], 1))
    cost = dims.minimum(points, _POINTS) * reads * (2 + channels // (8 if across_channels else 1))
    for n, block in parallel(batch, dims.ceildiv(points, _POINTS), cost=cost):
        fail_if(number(dims.prod(sizes)) == 0, "the image has no pixels")
        first = block * _POINTS
        count = at_most(points - first, _POINTS)
        for p in lanes(count):
            axes = [how.taps(grid[n, p + first, len(sizes) - 1 - axis], size) for axis, size in enumerate(sizes)]
            for read, corner in enumerate(itertools.product(*axes)):
                pixels, factors, exist = zip(*corner)
                offset = sum(pixel * stride for pixel, stride in zip(pixels, x.strides[2:]))
                offsets[read, p] = select(functools.reduce(operator.and_, exist), offset, -1)
                weights[read, p] = functools.reduce(operator.mul, factors)
        if across_channels:
            places = ((c, p) for p in loop(count) for c in lanes(channels, width=wide(channels, 2)))
        else:
            places = ((c, p) for c in loop(channels) for p in lanes(count))
        for c, p in places:
            total = accumulator(0.0, x.dtype, width=(c if across_channels else p).width)
            for read in range(reads) if reads <= _UNROLLED else loop(reads):
                offset = offsets[read, p]
                pixel = select(offset >= 0, flat[n, c, at_least(offset, 0)], 0.0)
                total.set(pixel if reads == 1 else pixel.intrinsic("fmuladd", weights[read, p], total))
            y[n, c, p + first] = total.snapshot()


@kernel
def affine_grid(theta: In, y: Out, align_corners: bool) -> None:
    """y[n, *pixel] = theta[n] · (the pixel's coordinates in [-1, 1], last axis first, then 1). `y` is dense."""
    batch, *sizes, axes = y.shape

    def tick(index: Number, size: Dim) -> Number:
        if align_corners:
            return (2 * index).to(y.dtype) / dims.maximum(size - 1, 1) - 1.0
        return (2 * index + 1).to(y.dtype) / size - 1.0

    ticks = scratch(y.dtype, sizes[-1])
    for n, *row in parallel(batch, *sizes[:-1], cost=20 + sizes[-1] * axes):
        outer = [tick(number(index), size) for index, size in zip(row, sizes)][::-1]
        bases = [sum((theta[n, i, k] * t for k, t in enumerate(outer, 1)), theta[n, i, axes]) for i in range(axes)]
        slopes = [theta[n, i, 0] for i in range(axes)]
        for j in lanes(sizes[-1]):
            ticks[j] = tick(j.indices.to(i32), sizes[-1])
        for column in loop(sizes[-1]):
            for i in range(axes):
                y[n, *row, column, i] = ticks[column] * slopes[i] + bases[i]
