"""Matrix products of bytes: u8 rows times i8 panels, summed exactly in i32. Zero points are the caller's business.

The work is cut as in `gemm`. An element of a panel is a *quad*: four bytes that are neighbours along the depth.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import i32, u8
from glassine.jit import (
    In,
    Lanes,
    Number,
    Out,
    Tensor,
    accumulator,
    at_most,
    cases,
    kernel,
    lanes,
    loop,
    number,
    parallel,
    scratch,
    select,
    target,
    variable,
)
from glassine.jit.bytes import QUAD, dot, has_dot
from glassine.jit.compiler import Code
from glassine.jit.direct import aligned
from glassine.jit.launch import invoke, routine
from glassine.jit.tensor import memory
from glassine.kernels.formula import Destination
from glassine.kernels.gemm import Rows, prefetch_formula
from glassine.kernels.tiles import LINE, Pointers, cover, pieces, split

# Chosen on resnet50-int8 and minilm-int8.
_BLOCK_BYTES = 200_000
_GROUP_BYTES = 26_000
_RESIDENT_BYTES = 100_000
_GROUP_COLUMNS = 256


def height() -> int:
    """Return the rows of a full tile. Without a dot instruction, the halves of the factors need registers too."""
    return 6 if has_dot(target()) else 4


def width(columns: Dim) -> int:
    """Return the columns of a panel, for a matrix with this many."""
    vectors = dims.ceildiv(dims.estimate(columns, 256), target().lanes)
    return target().lanes * dims.estimate(dims.minimum(dims.maximum(vectors, 1), target().registers // 8))


def pack(b: np.ndarray) -> np.ndarray:
    """Lay the bytes `b[..., tap, depth, column]` out as `[..., panel, quad, column]`. Each tap ends on a whole quad."""
    *batch, taps, depth, columns = b.shape
    wide = width(columns)
    panels, quads = -(-columns // wide), -(-depth // QUAD)
    padded = np.zeros((*batch, panels * wide, taps, quads * QUAD), np.int8)
    padded[..., :columns, :, :depth] = np.moveaxis(b, -1, -3)
    packed = aligned((*batch, panels, taps * quads, wide), np.int32)
    packed[...] = padded.view(np.int32).reshape(*batch, panels, wide, taps * quads).mT
    return packed


@kernel
def pack_quads(b: In, packed: Out) -> None:
    """Do at run time what `pack` does, with the taps as an axis of their own: `[..., panel, tap, quad, column]`."""
    *batch, taps, depth, columns = b.shape
    panels, _, quads, wide = packed.shape[-4:]
    across: Any = Lanes(0, wide)
    for *outer, panel, tap in parallel(*batch, panels, taps, cost=depth * (4 if b.strides[-1] == 1 else 60)):
        source = Lanes(panel * wide, across.width, columns - number(panel) * wide)
        for quad in loop(quads):
            word: Any = 0
            for place in range(QUAD):
                k = number(quad) * QUAD + place
                row = b[(*outer, tap, at_most(k, depth - 1), source)].view(u8).to(i32)
                word = select(k < depth, row, 0) << 8 * place | word
            packed[(*outer, panel, tap, quad, across)] = word


@kernel
def interleave(x: In, y: Out) -> None:
    """Copy the bytes of `x[..., pixel, channel]`, a plane for each of at most four channels, into rows of pixels."""
    *rows, count, _ = x.shape
    channels: Any = x.shape[-1]
    picks = [i // channels * QUAD + i % channels for i in range(target().lanes * channels)]
    picks += [0] * (QUAD * target().lanes - len(picks))
    for *row, _ in parallel(*rows, 1, cost=count):
        for j in lanes(count):
            quads = sum(x[(*row, j, c)].to(i32) << 8 * c for c in range(channels))
            filled = channels * (j.width if j.count is None else j.count)
            y[(*row, j.start, Lanes(0, len(picks), filled))] = number(quads).view(u8).shuffle(picks)


@kernel
def byte_gemm(a: Rows, b: In, y: Destination, depth: Dim) -> None:
    """y[..., row, :] = a[..., row, :depth] @ b[...]. Each run of `a` is read up to the end of its last quad."""
    *batch, rows, columns = y.shape
    panels, quads = b.shape[-3:-1]
    wide: Any = b.shape[-1]
    most_rows, most_panels, streams = _blocking(a, panels, quads, wide)
    blocks, groups, span = dims.ceildiv(rows, most_rows), dims.ceildiv(panels, most_panels), most_panels * wide
    sums = scratch(i32, height(), span)
    step = target().lanes * (QUAD if y.y.dtype.itemsize == 1 else 2)
    read = a.reader(most_rows, y.shape)
    cost = dims.minimum(rows, most_rows) * span * (quads + y.cycles) // target().lanes

    for *outer, block, group in parallel(*batch, blocks, groups, cost=cost):
        first, count = split(rows, blocks, block)
        cut = read(tuple(outer), first, count)
        used = most_panels if panels % most_panels == 0 else at_most(panels - group * most_panels, most_panels)
        filled = columns if groups == 1 else span if columns % span == 0 else at_most(columns - group * span, span)
        out = y[tuple(outer)]
        out = out.over([t.sliced(0, first, count).sliced(1, group * span, filled) for t in out.tensors])
        weights = b[tuple(outer)].sliced(0, group * most_panels, used)
        tiles = (count + height() - 1) // height()
        pace = at_most((wide * QUAD + tiles - 1) // tiles, LINE) if streams else 0
        for tile, row, size in cover(count, height()):
            prefetch_formula(out, row, size)
            left: Any = cut(row, 0, depth)
            ahead = weights.address(used) + tile * pace * used * quads
            sums.mark_written()
            multiply = _tile(isinstance(left, Pointers), wide)()
            invoke(multiply, size, *pieces(left), weights.address(), used, sums.address(), span, ahead, pace)
            for i in loop(size):
                for j in lanes(filled, width=step):
                    out[row + i, j] = sums[i, j]


def _blocking(a: Rows, panels: Dim, quads: Dim, wide: int) -> tuple[int, int, bool]:
    """Return the most rows and panels of a task, and whether the weights are too large to stay in L2."""
    panel_bytes, count = max(dims.estimate(quads), 1) * wide * QUAD, max(dims.estimate(panels, 256), 1)
    most = max(1, min(_GROUP_BYTES // panel_bytes, _GROUP_COLUMNS // wide))
    streams = count * panel_bytes > _RESIDENT_BYTES
    fitting = _BLOCK_BYTES // max(dims.estimate(a.footprint, 256), 1)
    rows = min(max(fitting, 64), 204) if streams else 48
    return -(-rows // height()) * height(), -(-count // -(-count // most)), streams


@functools.cache
def _tile(indirect: bool, wide: int) -> Callable[[], Code]:
    """The register tile: `c[:rows] = a @ b`, where `a` points at rows or, if `indirect`, at a table of their taps."""

    @routine
    def tile(
        rows: Number, a: Number, a_stride: Number, taps: Number, depth: Number, b: Number, panels: Number,
        c: Number, c_stride: Number, ahead: Number, pace: Number,
    ) -> None:  # fmt: skip
        quads, prefetched = (depth + (QUAD - 1)) >> 2, variable(ahead)
        columns = [Lanes(j, target().lanes) for j in range(0, wide, target().lanes)]
        for size in cases(rows, range(1, height() + 1)):
            for panel in loop(panels):
                sums = {(i, j): accumulator(0, i32) for i in range(size) for j in columns}
                for tap in loop(taps if indirect else 1):
                    starts = [memory(a)[tap * a_stride + i] if indirect else a + i * a_stride for i in range(size)]
                    weights = Tensor(b, i32, (0, wide), (wide, 1), (panel * taps + tap) * quads * wide)
                    for k in loop(quads):
                        memory(prefetched).prefetch(level=2)
                        prefetched.set(prefetched + pace)
                        loaded = {j: weights[k, j] for j in columns}
                        for i, start in enumerate(starts):
                            quad = memory(start, u8)[Lanes(k * QUAD, QUAD)].view(i32).splat(target().lanes)
                            for j in columns:
                                sums[i, j].set(dot(sums[i, j], quad, loaded[j]))
                for (i, j), total in sums.items():
                    memory(c, i32)[j + (i * c_stride + panel * wide)] = total

    return tile
