"""Winograd's minimal filtering: a stride-1 convolution with fewer multiplications.

A tile of m outputs of an r-tap filter needs m + r - 1 products instead of m·r, on each axis. The inputs of a tile are
evaluated at that many points, one matrix product over the channels is taken for each point, and the results are
interpolated back. It rounds a few times worse than the direct sum, and a NaN or infinity spoils its whole tile.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim, Shape
from glassine.dtypes import f32, i64
from glassine.jit import In, Lanes, Number, Out, Tensor, branch, kernel, lanes, loop, number, parallel, scratch, select
from glassine.jit import target, when  # fmt: skip
from glassine.jit.control import unravel
from glassine.jit.tensor import memory
from glassine.kernels import tiles
from glassine.kernels.formula import Destination

POINTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}
"""For each size of tile, the points beside zero and infinity; each is used with both signs. Chosen for accuracy."""

_BLOCK_BYTES = 250_000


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
    everything = Lanes(0, between.shape[-1])  # type: ignore[arg-type]
    height = 0
    for j in loop(across.points):
        results = transform(down, [load(i, j) for i in range(down.points)])
        height = len(results)
        for i, result in enumerate(results):
            between[i, j, everything] = result
    for i in loop(height):
        for j, result in enumerate(transform(across, [between[i, j, everything] for j in range(across.points)])):
            store(result, i, j)


@kernel
def winograd_input(x: In, zeros: In, v: Out, axes: tuple[Axis, ...]) -> None:
    """v[tile, point, channel] = the transform of each tile of x[image, *space, channel]."""
    points, channels, width = [axis.points for axis in axes], x.shape[-1], 2 * target().lanes
    sources, between = scratch(i64, *points), scratch(f32, *points, width)
    for tile in parallel(v.shape[0], cost=math.prod(points) * (channels // 2 + 8)):
        image, *place = unravel(tile, (x.shape[0], *(axis.count for axis in axes)))
        starts = [axis.start(index) - axis.begin for axis, index in zip(axes, place)]
        for line in loop(math.prod(points[:-1])):
            for last in range(points[-1]):
                offsets = (*unravel(line, points[:-1]), last)
                at = [start + offset * axis.gap for start, offset, axis in zip(starts, offsets, axes)]
                inside = functools.reduce(Number.__and__, ((p >= 0) & (p < n) for p, n in zip(at, x.shape[1:])))
                sources[offsets] = select(inside, x.address(image, *at), zeros.address())
        out = v[tile].reshaped(*points, channels)
        for c in lanes(channels, width=width):

            def store(value: Number, *index: Any, c: Lanes = c, out: Any = out) -> None:
                out[(*index, c)] = value

            _separably(axes, _evaluate, lambda *index, c=c: memory(sources[index], f32)[c], store, between)


@kernel
def winograd_output(v: In, u: In, y: Destination, axes: tuple[Axis, ...]) -> None:
    """Multiply `v[tile, point, channel]` by the weights `u[panel, point, channel, column]` and interpolate into y."""
    count, total, channels = v.shape
    points, width, columns = [axis.points for axis in axes], tiles.width(y.shape[-1]), y.shape[-1]
    most = min(max(_BLOCK_BYTES // dims.estimate(total * channels * f32.itemsize) // tiles.ROWS, 3), 8) * tiles.ROWS
    blocks = dims.ceildiv(count, most)
    products, between = scratch(f32, most, total, width), scratch(f32, *points, width)
    streams = dims.estimate(u.size) * f32.itemsize > _BLOCK_BYTES
    cost = dims.minimum(count, most) * total * width * (channels + 16) // (2 * target().lanes)

    for block, panel in parallel(blocks, u.shape[0], cost=cost):
        first, rows = tiles.split(count, blocks, block)
        tile_count = (rows + tiles.ROWS - 1) // tiles.ROWS
        pace = tiles.pace(tile_count, width) if streams else 0
        for tile in loop(tile_count):
            row, height = tiles.split(rows, tile_count, tile)
            a, c = v.sliced(0, first + row, height), products.sliced(0, row, height).transposed(1, 0, 2)
            ahead = u.address(panel + 1) + tile * pace * (total * channels // tiles.stride(width))
            tiles.multiply(a.transposed(1, 0, 2), height, u[panel], c, ahead=ahead, pace=pace)

        left = columns - number(panel) * width
        for whole in branch(True if columns % width == 0 else left >= width):
            c = Lanes(panel * width, width, None if whole else columns % width)
            for row in loop(rows):
                image, *place = unravel(first + row, (y.shape[0], *(axis.count for axis in axes)))
                starts = [axis.start(index) for axis, index in zip(axes, place)]
                source = products[row].reshaped(*points, width)

                def store(value: Number, *index: Any, c: Lanes = c, image: Any = image, starts: Any = starts) -> None:
                    at = [start + offset * axis.gap for start, offset, axis in zip(starts, index, axes)]
                    with when(functools.reduce(Number.__and__, (p < n for p, n in zip(at, y.shape[1:])))):
                        y[(image, *at, c)] = value

                _separably(axes, _interpolate, lambda *i, m=source: m[(*i, Lanes(0, width))], store, between)


def transformed_shape(images: Dim, channels: Dim, axes: Sequence[Axis]) -> Shape:
    """Return the shape of the transformed input."""
    return images * dims.prod(axis.count for axis in axes), math.prod(axis.points for axis in axes), channels
