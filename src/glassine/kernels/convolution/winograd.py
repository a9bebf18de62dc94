"""Convolution by Winograd's minimal filtering, of f32 or of bytes. `toom_cook` has the algebra.

Tiles of the image are evaluated at some points, one matrix product over the channels is taken for each point, and the
results are interpolated back. One or two axes are transformed so; the taps of any other count as channels.
A NaN or an infinity spoils its whole tile.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import DType, f32, i16, i32, i64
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
from glassine.jit.direct import aligned
from glassine.jit.sharing import pieces
from glassine.jit.tensor import memo, memory, odd_lines, when_new
from glassine.kernels.convolution import toom_cook
from glassine.kernels.convolution.toom_cook import Axis
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.matmul import panels
from glassine.kernels.matmul.formats import Float32
from glassine.kernels.matmul.formats.shorts import Int16
from glassine.kernels.matmul.rows import cover, per_word, split
from glassine.kernels.matmul.tile import ROWS, Prefetch

# Parts of L2, chosen on resnet50, ocr-det and piper.
_BLOCK_SHARE = 0.2
_RESIDENT_SHARE = 0.4
_GROUP_SHARE = 0.67  # of L1

_LEAST_STREAMING_TILES, _MOST_TILES = 5, 8  # of the product, each `ROWS` of Winograd's
_TILES_AHEAD = 3
_SMALL_PRODUCT = 1 << 18
"""NumPy's BLAS takes so many multiply-adds on one thread. Its others would spin on the cores that are compiling."""


def transform_weights(w: np.ndarray, groups: int, axes: Sequence[Axis]) -> np.ndarray:
    """From `[output, input, *taps]` to `[group, panel, point, word of inputs, column]`."""
    matrix = toom_cook.of_filters(axes).astype(np.float32)
    width = panels.width(len(w) // groups, odd=w.dtype == np.float32)
    w, each = toom_cook.by_phase(w, axes), 1 if w.dtype == np.float32 else per_word(i16)
    w = np.pad(w, [(0, 0), (0, 1), *[(0, 0)] * (w.ndim - 2)]) if w.shape[1] % each else w
    by_tap = panels.pack(w.reshape(groups, len(w) // groups, -1).mT, width)
    by_tap = by_tap.reshape(-1, w.shape[1] // each, each, matrix.shape[1], width).transpose(0, 3, 1, 4, 2)
    packed = aligned((len(by_tap), len(matrix), *by_tap.shape[2:4]), np.float32 if each == 1 else np.int32)
    evaluations = packed.view(np.float32 if each == 1 else np.int16).reshape(*packed.shape[:2], -1)
    step = max(_SMALL_PRODUCT // matrix.size, 1)
    for panel, out in zip(by_tap, evaluations):
        taps = panel.reshape(len(panel), -1)
        for part in (np.s_[:, start : start + step] for start in range(0, taps.shape[1], step)):
            np.matmul(matrix, taps[part], out=out[part], dtype=np.float32, casting="unsafe")
    return packed.reshape(groups, -1, *packed.shape[1:])


def _separably(
    axes: Sequence[Axis], transform: Any, load: Callable[..., Number], store: Callable[..., None], between: Tensor
) -> None:
    """Apply a transform along each of the one or two axes that are transformed."""
    axes = toom_cook.transformed(axes)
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


def _lookahead(axes: Sequence[Axis]) -> int:
    """Return how many outputs ahead on the last axis to prefetch. The CPU follows a single row unasked."""
    return _TILES_AHEAD * axes[-1].outputs * axes[-1].gap if len(axes) > 1 else 0


def _spread(index: Sequence[Any], axes: Sequence[Axis]) -> list[Any]:
    """Turn an index over the transformed axes into one over all."""
    given = iter(index)
    return [next(given) if axis.points > 1 else 0 for axis in axes]


def _transform_tile(x: Tensor, margin: Tensor, tile: Any, v: Tensor, axes: Sequence[Axis], between: Tensor) -> None:
    """v[*point, phase and channel] = the transform of one tile of x[image, *space, channel]."""
    points, (image, starts) = v.shape[:-1], _locate(tile, x.shape[0], axes)
    sources, phases, channels = scratch(i64, *points), [axis.phases for axis in axes], x.shape[-1]
    for phase in loop(math.prod(phases)):
        for line in loop(dims.prod(points[:-1])):
            for last in range(points[-1]):
                index = (*unravel(line, points[:-1]), last)
                at = list(map(Axis.source, axes, starts, unravel(phase, phases), _spread(index, axes)))
                inside = functools.reduce(Number.__and__, ((p >= 0) & (p < n) for p, n in zip(at, x.shape[1:])))
                sources[index] = select(inside, x.address(image, *at), margin.address())
        ahead = _lookahead(axes) * axes[-1].stride * x.strides[-2]
        _evaluate(sources, ahead, x.dtype, v.sliced(v.rank - 1, phase * channels, channels), axes, between)


def _evaluate(sources: Tensor, ahead: Dim, dtype: DType, v: Tensor, axes: Sequence[Axis], between: Tensor) -> None:
    """v[*point, channel] = the transform of the pixels at these addresses. It prefetches `ahead` of them."""
    for c in lanes(v.shape[-1], width=between.shape[-1]):

        def store(value: Number, *index: Any, c: Lanes = c) -> None:
            v[(*index, c)] = value

        def load(*index: Any, c: Lanes = c) -> Number:
            if ahead != 0:
                memory(sources[index], dtype).prefetch(c.start + ahead, level=2)
            return memory(sources[index], dtype)[c].to(v.dtype)

        _separably(axes, Axis.evaluate, load, store, between)


def _finish_tile(products: Any, tile: Any, y: Destination, c: Lanes, axes: Sequence[Axis], between: Tensor) -> None:
    """Interpolate `products[*point, column]` into the channels `c` of one tile of y[image, *space, channel]."""
    image, starts = _locate(tile, y.shape[0], axes)

    def store(value: Number, *index: Any) -> None:
        at = [start + offset * axis.gap for start, offset, axis in zip(starts, _spread(index, axes), axes)]
        with when(functools.reduce(Number.__and__, (p < n for p, n in zip(at, y.shape[1:])))):
            for tensor in y.tensors if _lookahead(axes) else ():
                if tensor.strides[-2] != 0:
                    tensor.prefetch(image, *at[:-1], at[-1] + _lookahead(axes), c.start, level=2)
            y[(image, *at, c)] = toom_cook.divided(value, axes)

    _separably(axes, Axis.interpolate, lambda *index: products[(*index, Lanes(0, c.width))], store, between)


@kernel
def winograd(x: In, margin: In, u: In, y: Destination, axes: tuple[Axis, ...]) -> None:
    """Convolve x[group, image, *space, channel] with the transformed weights `u[group, panel, point, word, column]`.

    Every pixel outside the image is `margin`. A task is a block of tiles against one panel. Their transforms stay in
    its scratch for the next panel.
    """
    groups, count_of_panels, total, depth, width = u.shape
    count = x.shape[1] * dims.prod(axis.count for axis in axes)
    points = [axis.points for axis in toom_cook.transformed(axes)]
    streams = math.prod(u.shape) * u.dtype.itemsize > target().l2_share(_RESIDENT_SHARE)
    fitting = target().l2_share(_BLOCK_SHARE) // (total * (depth + width) * u.dtype.itemsize * ROWS)
    most = min(max(fitting, _LEAST_STREAMING_TILES if streams else 1), _MOST_TILES) * ROWS
    fits = max(target().l1_share(_GROUP_SHARE) // (depth * width * u.dtype.itemsize), 1)
    together = max(divisor for divisor in range(1, min(fits, total) + 1) if total % divisor == 0)
    blocks, transformed = pieces(count, most, ROWS * (1 + streams), [groups, count_of_panels]), memo()
    evaluated, product = (i16, Int16()) if u.dtype is i32 else (f32, Float32())
    each = per_word(evaluated)
    pitch = odd_lines(depth)
    v = scratch(evaluated, total, most + 1, pitch * each).sliced(2, 0, depth * each)
    products = scratch(u.dtype, most, total + 1, width).sliced(1, 0, total)
    before, after = scratch(evaluated, *points, 2 * each * target().lanes), scratch(u.dtype, *points, width)
    cost = dims.ceildiv(count, dims.maximum(blocks, 1)) * total * width * (depth + 16) // (2 * target().lanes)

    for block, group, panel in parallel(blocks, groups, count_of_panels, cost=cost):
        first, rows = split(count, blocks, block)
        with when_new(transformed, [block, group], [blocks, groups]):
            for row in loop(rows):
                own = v.transposed(1, 0, 2)[row].viewed_as(*points, depth * each)
                _transform_tile(x[group], margin, first + row, own, axes, before)

        tiles = (rows + ROWS - 1) // ROWS
        for point in loop(0, total, together):
            following = u.address(group, panel, point + together)
            for tile, row, height in cover(rows, ROWS):
                a, c = (t.sliced(0, point, together).sliced(1, row, height) for t in (v, products.transposed(1, 0, 2)))
                ahead = (
                    Prefetch.share(following, tile, tiles, together * depth, width) if streams else Prefetch(following)
                )
                product.multiply(a, height, u[group, panel].sliced(0, point, together), c, prefetch=ahead)

        rest = y.shape[-1] % width
        for whole in branch(True if rest == 0 else number(panel) < count_of_panels - 1):
            for row in loop(rows):
                channel = Lanes(panel * width, width, None if whole else rest)
                _finish_tile(products[row].reshaped(*points, width), first + row, y[group], channel, axes, after)
