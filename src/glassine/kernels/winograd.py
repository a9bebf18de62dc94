"""Winograd's minimal filtering: a stride-1 convolution with fewer multiplications.

A tile of m outputs of an r-tap filter needs m + r - 1 products instead of m·r, on each axis. The inputs of a tile are
evaluated at that many points, one matrix product over the channels is taken for each point, and the results are
interpolated back. It rounds a few times worse than the direct sum, and a NaN or infinity spoils its whole tile.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import f32, i64
from glassine.jit import (  # fmt: skip
    In,
    Lanes,
    Number,
    Tensor,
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
from glassine.jit.control import unravel
from glassine.jit.tensor import memo, memory
from glassine.kernels import tiles
from glassine.kernels.formula import Destination

POINTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}
"""For each size of tile, the points beside zero and infinity; each is used with both signs. Chosen for accuracy."""

# Chosen on resnet50, ocr-det and piper.
_BLOCK_BYTES = 200_000
_RESIDENT_BYTES = 400_000
_GROUP_BYTES = 32_000
_LEAST_STREAMING_TILES, _MOST_TILES = 5, 8  # of the product, each `tiles.ROWS` of Winograd's


@dataclass(frozen=True)
class Axis:
    """How one spatial axis is tiled. With dilation, a tile's outputs lie `gap` apart and tiles interleave."""

    points: int
    taps: int
    gap: int
    begin: Dim
    size: Dim  # of the output

    @property
    def outputs(self) -> int:
        """The outputs of one tile."""
        return self.points - self.taps + 1

    @property
    def count(self) -> Dim:
        """The number of tiles."""
        return dims.ceildiv(self.size, self.outputs * self.gap) * self.gap

    def start(self, tile: Any) -> Any:
        """Return the first output of a tile."""
        run, phase = unravel(number(tile), (dims.MAX_SIZE, self.gap))
        return run * (self.outputs * self.gap) + phase


@functools.cache
def _matrices(points: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the Toom-Cook transforms of the input, the filter and the output."""
    finite = np.array([0.0, *(sign * point for point in POINTS[points] for sign in (1, -1))])
    others = [np.delete(finite, index) for index in range(len(finite))]
    of_input = np.array([*(np.append(np.poly(rest)[::-1], 0) for rest in others), np.poly(finite)[::-1]])
    scales = np.array([*(np.prod(point - rest) for point, rest in zip(finite, others)), 1])

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(finite, count, increasing=True), np.eye(count)[-1]])

    return of_input.round(12), powers(taps) / scales[:, None], powers(points - taps + 1).T


def transform_weights(w: np.ndarray, axes: Sequence[Axis]) -> np.ndarray:
    """From `[output, input, *taps]` to `[panel, point, input, column]`."""
    matrix = functools.reduce(np.kron, (_matrices(axis.points, axis.taps)[1] for axis in axes)).astype(np.float32)
    width = tiles.width(len(w))
    by_tap = tiles.pack(w.reshape(len(w), -1).T, width)
    by_tap = by_tap.reshape(len(by_tap), w.shape[1], -1, width).swapaxes(1, 2)
    packed = tiles.aligned((len(by_tap), len(matrix), w.shape[1], width), np.float32)
    np.matmul(matrix, by_tap.reshape(*by_tap.shape[:2], -1), out=packed.reshape(*packed.shape[:2], -1))
    return packed


def _combine(weights: Sequence[float], values: Sequence[Number]) -> Number:
    terms = sorted(((float(w), x) for w, x in zip(weights, values) if w), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for weight, value in terms[1:]:
        total = total + value if weight == 1 else total + value * weight
    return total


def _evaluate(axis: Axis, x: Sequence[Number]) -> list[Number]:
    """Transform inputs. The rows for p and -p differ only in the sign of their odd terms."""
    matrix = _matrices(axis.points, axis.taps)[0]
    results = [_combine(matrix[0], x)]
    for row in matrix[1:-1:2]:
        even, odd = _combine(row[0::2], x[0::2]), _combine(row[1::2], x[1::2])
        results += [even + odd, even - odd]
    return [*results, _combine(matrix[-1], x)]


def _interpolate(axis: Axis, x: Sequence[Number]) -> list[Number]:
    """Transform products. Even outputs need only the sum of those at p and -p, and odd ones their difference."""
    pairs = list(zip(x[1:-1:2], x[2:-1:2]))
    folded = [[x[0], *(a + b for a, b in pairs), x[-1]], [x[0], *(a - b for a, b in pairs), x[-1]]]
    rows = _matrices(axis.points, axis.taps)[2]
    return [_combine([row[0], *row[1:-1:2], row[-1]], folded[index % 2]) for index, row in enumerate(rows)]


def _separably(
    axes: Sequence[Axis], transform: Any, load: Callable[..., Number], store: Callable[..., None], between: Tensor
) -> None:
    """Apply a transform along each of one or two axes."""
    if len(axes) == 1:
        for i, result in enumerate(transform(axes[0], [load(i) for i in range(axes[0].points)])):
            store(result, i)
        return
    down, across = axes
    everything = Lanes(0, between.shape[-1])
    height = 0
    for j in loop(across.points):
        results = transform(down, [load(i, j) for i in range(down.points)])
        height = len(results)
        for i, result in enumerate(results):
            between[i, j, everything] = result
    for i in loop(height):
        for j, result in enumerate(transform(across, [between[i, j, everything] for j in range(across.points)])):
            store(result, i, j)


def _locate(tile: Any, images: Dim, axes: Sequence[Axis]) -> tuple[Any, list[Any]]:
    """Return a tile's image and its first output along each axis."""
    image, *place = unravel(tile, (images, *(axis.count for axis in axes)))
    return image, [axis.start(index) for axis, index in zip(axes, place)]


def _transform_tile(x: Tensor, zeros: Tensor, tile: Any, v: Tensor, axes: Sequence[Axis], between: Tensor) -> None:
    """v[*point, channel] = the transform of one tile of x[image, *space, channel]."""
    points, (image, starts) = v.shape[:-1], _locate(tile, x.shape[0], axes)
    sources = scratch(i64, *points)
    for line in loop(dims.prod(points[:-1])):
        for last in range(axes[-1].points):
            offsets = (*unravel(line, points[:-1]), last)
            at = [start - axis.begin + offset * axis.gap for start, offset, axis in zip(starts, offsets, axes)]
            inside = functools.reduce(Number.__and__, ((p >= 0) & (p < n) for p, n in zip(at, x.shape[1:])))
            sources[offsets] = select(inside, x.address(image, *at), zeros.address())
    for c in lanes(x.shape[-1], width=between.shape[-1]):

        def store(value: Number, *index: Any, c: Lanes = c) -> None:
            v[(*index, c)] = value

        _separably(axes, _evaluate, lambda *index, c=c: memory(sources[index], f32)[c], store, between)


def _finish_tile(products: Any, tile: Any, y: Destination, c: Lanes, axes: Sequence[Axis], between: Tensor) -> None:
    """Interpolate `products[*point, column]` into the channels `c` of one tile of y[image, *space, channel]."""
    image, starts = _locate(tile, y.shape[0], axes)

    def store(value: Number, *index: Any) -> None:
        at = [start + offset * axis.gap for start, offset, axis in zip(starts, index, axes)]
        with when(functools.reduce(Number.__and__, (p < n for p, n in zip(at, y.shape[1:])))):
            y[(image, *at, c)] = value

    _separably(axes, _interpolate, lambda *index: products[(*index, Lanes(0, c.width))], store, between)


@kernel
def winograd(x: In, zeros: In, u: In, y: Destination, axes: tuple[Axis, ...]) -> None:
    """Convolve x[image, *space, channel] with the transformed weights `u[panel, point, channel, column]`.

    A task is a block of tiles against one panel. Their transforms stay in its scratch for the next panel.
    """
    panels, total, channels, width = u.shape
    count, points = x.shape[0] * dims.prod(axis.count for axis in axes), [axis.points for axis in axes]
    streams = u.size * f32.itemsize > _RESIDENT_BYTES  # type: ignore[operator]
    fitting = _BLOCK_BYTES // (total * (channels + width) * f32.itemsize * tiles.ROWS)
    most = min(max(fitting, _LEAST_STREAMING_TILES if streams else 1), _MOST_TILES) * tiles.ROWS
    fits = max(_GROUP_BYTES // (channels * width * f32.itemsize), 1)
    together = max(divisor for divisor in range(1, min(fits, total) + 1) if total % divisor == 0)
    blocks, transformed = dims.ceildiv(count, most), memo()
    # Odd numbers of cache lines spread the rows and the points over the sets of the cache.
    pitch = (-(-channels // 16) | 1) * 16
    v = scratch(f32, total, most + 1, pitch).sliced(2, 0, channels)
    products = scratch(f32, most, total + 1, width).sliced(1, 0, total)
    before, after = scratch(f32, *points, 2 * target().lanes), scratch(f32, *points, width)
    cost = dims.minimum(count, most) * total * width * (channels + 16) // (2 * target().lanes)

    for block, panel in parallel(blocks, panels, cost=cost):
        first, rows = tiles.split(count, blocks, block)
        with when(transformed[0] != block + 1):
            transformed[0] = block + 1
            for row in loop(rows):
                own: Any = v.transposed(1, 0, 2)[row].reshaped(*points, channels)
                _transform_tile(x, zeros, first + row, own, axes, before)

        pace = tiles.pace((rows + tiles.ROWS - 1) // tiles.ROWS, width) if streams else 0
        for point in loop(0, total, together):
            for tile, row, height in tiles.cover(rows):
                a, c = (t.sliced(0, point, together).sliced(1, row, height) for t in (v, products.transposed(1, 0, 2)))
                ahead = u.address(panel, point + together) + tile * pace * (together * channels // tiles.stride(width))
                tiles.multiply(a, height, u[panel].sliced(0, point, together), c, ahead=ahead, pace=pace)

        rest = y.shape[-1] % width
        for whole in branch(True if rest == 0 else number(panel) < panels - 1):
            for row in loop(rows):
                channel = Lanes(panel * width, width, None if whole else rest)
                _finish_tile(products[row].reshaped(*points, width), first + row, y, channel, axes, after)
