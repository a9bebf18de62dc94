"""Weights of 2, 4 or 8 bits with a scale for each block of the depth. They stay packed, and are unpacked in registers.

A panel is one run of memory, block after block. A block holds a few rows of 32-bit words, one word for each column,
then the columns' scales, then perhaps their offsets. Field f of byte j of a word is at depth 4f + j, so one shift and
one mask give the quads that a dot product takes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassine import dims
from glassine.dtypes import DType, f32, i8, i32, i64, u8, u16
from glassine.jit import (
    In,
    Lanes,
    Number,
    Out,
    Tensor,
    Variable,
    accumulator,
    at_most,
    cases,
    kernel,
    lanes,
    loop,
    maximum,
    number,
    parallel,
    rint,
    scratch,
    select,
    target,
)
from glassine.jit.bytes import QUAD, dot
from glassine.jit.compiler import Code
from glassine.jit.direct import aligned
from glassine.jit.launch import invoke, routine
from glassine.jit.tensor import memory
from glassine.kernels.formula import Destination
from glassine.kernels.tiles import split

# Chosen on smollm2.
_BLOCK_ROWS = 132
_AHEAD_BYTES = 4096

_LINE = 64
_UNROLLED_WORDS = 4


@dataclass(frozen=True)
class Format:
    """How weights are packed, and how they are multiplied."""

    bits: int
    block: int
    has_offsets: bool
    """Otherwise every zero point is the middle of the range."""
    short_scales: bool
    """Every scale ends in 16 zero bits, as those of a model trained in bfloat16 do, and those are not stored."""
    rounds: bool
    """The left factor is rounded to i8, block by block."""

    @property
    def width(self) -> int:
        """The columns of a panel."""
        return target().lanes * target().registers // 16

    @property
    def height(self) -> int:
        """The rows of a full tile. Each of its elements takes two registers: a block's sum, and the total."""
        return 6 if target().registers > 16 else 4

    @property
    def words(self) -> int:
        """The words of one column of a block."""
        return self.block * self.bits // 32

    @property
    def block_bytes(self) -> int:
        """The size of a block of a panel."""
        return self.width * (4 * self.words + (2 if self.short_scales else 4) + 4 * self.has_offsets)

    @property
    def left_bytes(self) -> int:
        """The size of a block of the left factor. Rounded, it ends in its scale and in what its sum contributes."""
        return self.block + 8 if self.rounds else self.block * f32.itemsize


def are_short(scales: np.ndarray) -> bool:
    """Say whether the upper halves of float32 `scales` are all there is to them."""
    return not (scales.view(np.uint32) & 0xFFFF).any()


def fields(packed: np.ndarray, bits: int) -> np.ndarray:
    """Spread the fields of each byte, lowest first, along the last axis."""
    parts = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(*packed.shape[:-1], -1)


def pack(b: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | None, form: Format) -> np.ndarray:
    """Lay out `b[column, block, byte]`, with parameters by `[column, block]`, as `[panel, block, byte]`."""
    columns, blocks = scales.shape
    panels, each = -(-columns // form.width), 8 // form.bits
    given, words = b.reshape(columns, -1).view("<u4"), np.zeros((columns, blocks * form.words), "<u4")
    for k in range(32 // form.bits):
        words |= (given >> k * form.bits & 2**form.bits - 1) << 8 * (k % QUAD) + form.bits * (k // QUAD % each)

    def by_panel(x: np.ndarray) -> np.ndarray:
        x = np.pad(x.reshape(columns, -1), ((0, -columns % form.width), (0, 0)))
        return np.ascontiguousarray(x.reshape(panels, form.width, -1).mT).view(np.uint8).reshape(panels, blocks, -1)

    parts = [words, (scales.view(np.uint32) >> 16).astype(np.uint16) if form.short_scales else scales]
    parts += [] if zero_points is None else [-zero_points.astype(np.float32) * scales]
    return np.concatenate([by_panel(part) for part in parts], -1, out=aligned((panels, blocks, form.block_bytes)))


def _at(address: Any, dtype: DType, index: Any = 0) -> Any:
    return memory(address, dtype)[index]


@kernel
def round_blocks(a: In, rounded: Out, form: Format) -> None:
    """Round each block of `a[..., depth]` to i8 over its own range, into `rounded[..., byte]`."""
    *rows, depth = a.shape
    blocks, width = dims.ceildiv(depth, form.block), min(form.block & -form.block, target().lanes)
    rounded.mark_written()
    for *row, _ in parallel(*rows, 1, cost=2 * depth):
        for block in loop(blocks):

            def part(j: Any, row: Any = row, block: Any = block) -> Number:
                start = block * form.block + j
                if depth % form.block == 0:
                    return a[(*row, Lanes(start, width))]
                real = Lanes(start, width, depth - number(start))
                return select(real.mask, a[(*row, real)], 0.0)  # a broadcast element would fill the idle lanes too

            peak, total = accumulator(0.0, width=width), accumulator(0, i32, width=width)
            for j in loop(0, form.block, width):
                peak.set(maximum(peak, abs(part(j))))
            # Magnitudes order as their bits do, with NaN on top.
            greatest = peak.view(i32).max().view(f32)
            scale, inverse = greatest / 127.0, select(greatest > 1e-36, 127.0 / greatest, 0.0)
            out = rounded.address(*row, block * form.left_bytes)
            for j in loop(0, form.block, width):
                whole = rint(part(j) * inverse).to(i32)
                memory(out, i8)[Lanes(j, width)] = whole
                total += whole
            share = total.sum().to(f32) * scale if form.has_offsets else total.sum() * -(1 << form.bits - 1)
            memory(out + form.block, f32)[0], memory(out + form.block, share.dtype)[1] = scale, share


@kernel
def blockwise_gemm(a: In, b: In, y: Destination, form: Format) -> None:
    """y[..., row, :] = a[..., row, :] @ b, where the rows of `a` are contiguous and end on a whole block."""
    *batch, rows, columns = y.shape
    (panels, depth, _), width = b.shape, form.width
    blocks, sums = dims.ceildiv(rows, _BLOCK_ROWS), scratch(f32, form.height, width)
    cycles = depth * form.block * width // (target().lanes * (QUAD if form.rounds else 1))
    for *outer, block, panel in parallel(*batch, blocks, panels, cost=(dims.minimum(rows, _BLOCK_ROWS) + 4) * cycles):
        first, count = split(rows, blocks, block)
        tiles = (count + form.height - 1) // form.height
        filled = width if columns % width == 0 else at_most(columns - panel * width, width)
        for tile in loop(tiles):
            row, size = split(count, tiles, tile)
            left = a.address(*outer, first + row), a.strides[-2] * a.dtype.itemsize
            invoke(_tile(form)(), size, *left, b.address(panel), depth, sums.address())
            for i in loop(size):
                for j in lanes(filled):
                    y[(*outer, first + row + i, j + panel * width)] = sums[i, j]


@functools.cache
def _tile(form: Format) -> Callable[[], Code]:
    @routine
    def tile(rows: Number, a: Number, a_stride: Number, b: Number, blocks: Number, c: Number) -> None:
        columns = [Lanes(j, target().lanes) for j in range(0, form.width, target().lanes)]
        for size in cases(rows, range(1, form.height + 1)):
            totals = [[accumulator(0.0) for _ in columns] for _ in range(size)]
            for block in loop(blocks):
                weights = b + block * form.block_bytes
                for line in range(0, form.block_bytes, _LINE) if size <= 2 else ():
                    memory(weights, u8).prefetch(_AHEAD_BYTES + line)
                lefts = [a + i * a_stride + block * form.left_bytes for i in range(size)]
                (_add_rounded if form.rounds else _add_real)(totals, lefts, weights, columns, form)
            for i, row in enumerate(totals):
                for j, total in zip(columns, row):
                    memory(c, f32)[j + i * form.width] = total

    return tile


def _parameters(weights: Number, j: Lanes, form: Format) -> tuple[Number, Number]:
    """Return the scales and the offsets of some columns of a block: a weight is field * scale + offset."""
    start = weights + 4 * form.words * form.width
    scale = (_at(start, u16, j).to(i32) << 16).view(f32) if form.short_scales else _at(start, f32, j)
    if form.has_offsets:
        return scale, _at(weights + (form.block_bytes - 4 * form.width), f32, j)
    return scale, scale * -float(1 << form.bits - 1)


def _add_rounded(
    totals: list[list[Variable]], lefts: list[Number], weights: Number, columns: Any, form: Format
) -> None:
    """Add one block's products, summed in integers."""
    each, mask = 8 // form.bits, 2**form.bits - 1
    starts = [0 if form.has_offsets else _at(left + form.block, i32, 1) for left in lefts]
    sums = [[accumulator(start, i32) for _ in columns] for start in starts]
    for word in range(form.words) if form.words <= _UNROLLED_WORDS else loop(form.words):
        loaded = [_at(weights, i32, j + word * form.width) for j in columns]
        for field in range(each):
            quads = [(x >> field * form.bits).view(u8) & mask for x in loaded]
            for left, row in zip(lefts, sums):
                quad = _at(left, i32, word * each + field).splat(target().lanes)
                for total, right in zip(row, quads):
                    total.set(dot(total, right, quad, small=form.bits < 8))
    for index, j in enumerate(columns):
        scale, offset = _parameters(weights, j, form)
        for left, row, exact in zip(lefts, totals, sums):
            row[index] += exact[index].to(f32) * (scale * _at(left + form.block, f32))
            if form.has_offsets:
                row[index] += offset * _at(left + form.block, f32, 1)


def _add_real(totals: list[list[Variable]], lefts: list[Number], weights: Number, columns: Any, form: Format) -> None:
    """Add one block's products, with each weight turned into float32."""
    parameters, count = [_parameters(weights, j, form) for j in columns], 32 // form.bits
    for word in loop(form.words):
        loaded = [_at(weights, i32, j + word * form.width) for j in columns]
        for k in range(count):
            picked = [x >> 8 * (k % QUAD) + form.bits * (k // QUAD) & 2**form.bits - 1 for x in loaded]
            reals = [x.to(f32) * scale + offset for x, (scale, offset) in zip(picked, parameters)]
            for left, row in zip(lefts, totals):
                element = _at(left, f32, word * count + k).splat(target().lanes)
                for total, real in zip(row, reals):
                    total += element * real


@dataclass(frozen=True)
class Table:
    """Rows of fields, lowest first in each byte, that stand for `(field - zero_point) * scale` block by block."""

    data: Tensor
    scales: Tensor
    zero_points: Tensor | int
    """Packed as the data is, or one number."""
    bits: int
    block: int


@kernel
def gather_blocks(table: Table, indices: In, y: Out) -> None:
    """y[i] = row `indices[i]` of the table, or zeros if there is none."""
    (count, width), rows, each = y.shape, table.data.shape[0], 8 // table.bits

    def field(packed: Tensor, k: Any) -> Number:
        return packed[k // each].to(i32) >> number(k % each * table.bits, i32) & 2**table.bits - 1

    for i in parallel(count, cost=2 * width):
        index = number(indices[i], i64)
        exists = (index >= -rows) & (index < rows)
        row = select(exists, select(index < 0, index + rows, index), 0)
        for block in loop(dims.ceildiv(width, table.block)):
            zero = table.zero_points if isinstance(table.zero_points, int) else field(table.zero_points[row], block)
            scale, start = table.scales[row, block], block * table.block
            for j in lanes(at_most(width - number(start), table.block)):
                packed = Lanes(
                    (start + j.start) // each,
                    j.width // each,
                    None if j.count is None else (j.count + each - 1) // each,
                )
                spread = table.data[row, packed].shuffle([lane // each for lane in range(j.width)]).to(i32)
                shifts = Lanes(0, j.width).indices.to(i32) % each * table.bits
                real = ((spread >> shifts & 2**table.bits - 1) - zero).to(f32) * scale
                y[i, j + start] = select(exists, real, 0.0)
