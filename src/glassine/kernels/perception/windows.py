"""Sliding windows that report where their maximum lies, or that are added back into an image."""

from __future__ import annotations

from collections.abc import Sequence

from glassine import dims
from glassine.dims import Dim, Shape
from glassine.dtypes import i32, i64
from glassine.jit import In, Number, Out, accumulator, at_least, at_most, kernel, lanes, loop, number, parallel, select
from glassine.jit.numbers import Index
from glassine.jit.tensor import dense_strides
from glassine.kernels.reduction.reduce import neutral
from glassine.kernels.traversal import nested, wide


def _inside(origin: Index, step: int, count: Dim, size: Dim) -> tuple[Number, Number]:
    """Return the first i, and how many there are below `count`, for which origin + i · step lies in [0, size)."""
    origin = number(origin)
    first = (at_least(-origin, 0) + step - 1) // step
    return first, at_least(at_most((at_least(size - origin, 0) + step - 1) // step, count) - first, 0)


@kernel
def locate_maxima(
    x: In, y: Out, indices: Out, taps: Shape, strides: Sequence[int], dilations: Sequence[int], begins: Shape,
    column_major: bool,
) -> None:  # fmt: skip
    """y = the first greatest element or NaN of each window, and `indices` its flat index. All are [n, c, *image]."""
    batch, channels, *sizes = x.shape
    units = dense_strides(sizes[::-1])[::-1] if column_major else dense_strides(sizes)
    area, width = dims.prod(sizes), wide(channels, 1)
    dtype = i32 if dims.is_at_most(area, 2**31 - 1) else i64
    cost = y.shape[-1] * (20 + 2 * width + 4 * dims.prod(taps))
    for n, block, *row in parallel(batch, dims.ceildiv(channels, width), *y.shape[2:-1], cost=cost):
        for lane in lanes(at_most(channels - block * width, width), width=width):
            c = lane + block * width
            for column in loop(y.shape[-1]):
                origins = [at * stride - begin for at, stride, begin in zip((*row, column), strides, begins)]
                firsts, counts = zip(*map(_inside, origins, dilations, taps, sizes))
                best, place = accumulator(neutral("max", x.dtype), width=width), accumulator(-1, dtype, width=width)
                for tap in nested(counts):
                    at = [origin + (first + k) * gap for origin, first, k, gap in zip(origins, firsts, tap, dilations)]
                    value = x[n, c, *at]
                    wins = (place < 0) | (value > best) | ((value != value) & (best == best))
                    best.set(select(wins, value, best))
                    place.set(select(wins, number(sum(i * unit for i, unit in zip(at, units)), dtype), place))
                y[n, c, *row, column] = best
                indices[n, c, *row, column] = select(place < 0, -1, (c.indices + n * channels) * area + place.to(i64))


@kernel
def add_windows(x: In, y: Out, strides: Sequence[int], dilations: Sequence[int], begins: Shape) -> None:
    """Add x, [n, c, *taps, *windows], into its places in y, [n, c, *image]."""
    batch, channels, *sizes = y.shape
    taps, windows = x.shape[2 : y.rank], x.shape[y.rank :]
    for n, c in parallel(batch, channels, cost=dims.prod(sizes) // 4 + dims.prod(x.shape[2:])):
        for row in nested(sizes[:-1]):
            for j in lanes(sizes[-1]):
                y[n, c, *row, j] = 0
        for tap in nested(taps):
            origins = [k * gap - begin for k, gap, begin in zip(tap, dilations, begins)]
            firsts, counts = zip(*map(_inside, origins, strides, windows, sizes))
            for row in nested(counts[:-1]):
                for j in lanes(counts[-1]) if strides[-1] == 1 else loop(counts[-1]):
                    window = [i + first for i, first in zip((*row, j), firsts)]
                    at = [i * stride + origin for i, stride, origin in zip(window, strides, origins)]
                    y[n, c, *at] += x[n, c, *tap, *window]
