"""Weights of 2, 4 or 8 bits with a scale for each block of the depth. They stay packed, and are unpacked in registers.

A panel is one run of memory, block after block. A block holds a few rows of 32-bit words, one word for each column,
then the columns' scales, then perhaps their offsets. Field f of byte j of a word is at depth 4f + j, so one shift and
one mask give the quads that a dot product takes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import DType, f32, i8, i32, u8, u16
from glassine.jit import (
    Lanes,
    Number,
    Tensor,
    Variable,
    accumulator,
    cases,
    loop,
    maximum,
    number,
    rint,
    scratch,
    select,
    target,
    when,
)  # fmt: skip
from glassine.jit.bytes import QUAD, dot
from glassine.jit.compiler import Code
from glassine.jit.direct import aligned
from glassine.jit.launch import invoke, routine
from glassine.jit.numbers import Index
from glassine.jit.tensor import CACHE_LINE, memory
from glassine.kernels.matmul.format import Budget, Format, Packed, Stage, Work
from glassine.kernels.matmul.rows import WORD, Cut, Rows, cover, runs

_AHEAD_BYTES = 4096  # chosen on smollm2
_UNROLLED_WORDS = 4
_UNPACKING_ROWS = 4
"""Unpacking the weights takes as long as multiplying them by so many rows."""


class RowsInBlocks(Stage):
    """Holds rows that end on a whole block: as they are, or rounded to i8 over each block's own range."""

    def __init__(self, a: Rows, b: Packed, capacity: int, pass_depth: Dim) -> None:
        super().__init__(a, b, capacity, pass_depth)
        assert isinstance(b.format, Blockwise)
        self.form = b.format
        self.rows = scratch(u8, capacity, b.panels.shape[-2], self.form.left_bytes)

    def fill(self, cut: Cut, count: Index) -> None:
        depth, size = self.a.depth, self.form.block
        width = min(size & -size, target().lanes)
        for i in loop(count):
            for _, row in runs(cut(i, 0, depth)):
                for block in loop(self.rows.shape[1]):

                    def part(j: Any, row: Tensor = row, block: Any = block) -> Number:
                        start = block * size + j
                        if depth % size == 0:
                            return row[Lanes(start, width)]
                        real = Lanes(start, width, depth - number(start))
                        return select(real.mask, row[real], 0.0)  # a broadcast element would fill the idle lanes too

                    if self.form.rounds:
                        _round_block(part, width, self.rows.address(i, block), self.form)
                    else:
                        for j in loop(0, size, width):
                            memory(self.rows.address(i, block), f32)[Lanes(j, width)] = part(j)

    def multiply(self, cut: Cut, work: Work) -> None:
        for panel in loop(work.b.shape[0]):
            for _, row, height in cover(work.height, _vector_height()):
                left = self.rows.address(work.row + row, work.start), self.rows.strides[0]
                right, out = (work.b.address(panel), work.b.shape[1]), (work.c.address(panel, row), work.c.strides[1])
                invoke(_tile(self.form)(), height, *left, *right, *out, work.start)


@dataclass(frozen=True)
class Blockwise(Format):
    """A step along the depth is one block."""

    bits: int
    block: int
    has_offsets: bool
    """Otherwise every zero point is the middle of the range."""
    short_scales: bool
    """Every scale ends in 16 zero bits, as those of a model trained in bfloat16 do, and those are not stored."""
    rounds: bool
    """The left factor is rounded to i8, block by block."""

    name = "blockwise"
    reads_strided_rows = True
    stage: ClassVar[type[Stage]] = RowsInBlocks

    @property
    def columns(self) -> int:
        """The columns of a panel."""
        return target().lanes * target().registers // 16

    @property
    def height(self) -> int:
        return _vector_height()

    @property
    def words(self) -> int:
        """The words of one column of a block."""
        return self.block * self.bits // 32

    @property
    def block_bytes(self) -> int:
        """The size of a block of a panel."""
        return self.columns * (4 * self.words + (2 if self.short_scales else 4) + 4 * self.has_offsets)

    @property
    def left_bytes(self) -> int:
        """The size of a block of the left factor. Rounded, it ends in its scale and in what its sum contributes."""
        return self.block + 8 if self.rounds else self.block * f32.itemsize

    def budget(self) -> Budget:
        return replace(super().budget(), group_bytes=0)  # one panel, so that threads share even a product of one row

    def cycles(self, rows: Dim, words: Dim) -> Dim:
        return (rows + _UNPACKING_ROWS) * words * (32 // self.bits) // (target().lanes * (QUAD if self.rounds else 1))

    def width(self, columns: Dim) -> int:
        return self.columns

    def grain(self, a: Rows) -> Dim:
        return 1

    def footprint(self, a: Rows, steps: Dim) -> Dim:
        return steps * self.left_bytes // WORD

    def pack_blocks(self, b: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | None) -> np.ndarray:
        """Lay out `b[column, block, byte]`, with parameters by `[column, block]`, as `[panel, block, word]`."""
        (columns, blocks), bits, width = scales.shape, self.bits, self.columns
        panels, each = dims.ceildiv(columns, width), 8 // bits
        given, words = b.reshape(columns, -1).view("<u4"), np.zeros((columns, blocks * self.words), "<u4")
        for k in range(32 // bits):
            words |= (given >> k * bits & 2**bits - 1) << 8 * (k % QUAD) + bits * (k // QUAD % each)

        def by_panel(x: np.ndarray) -> np.ndarray:
            x = np.pad(x.reshape(columns, -1), ((0, -columns % width), (0, 0)))
            return np.ascontiguousarray(x.reshape(panels, width, -1).mT).view(np.uint8).reshape(panels, blocks, -1)

        parts = [words, (scales.view(np.uint32) >> 16).astype(np.uint16) if self.short_scales else scales]
        parts += [] if zero_points is None else [-zero_points.astype(np.float32) * scales]
        packed = aligned((panels, blocks, self.block_bytes))
        return np.concatenate([by_panel(part) for part in parts], -1, out=packed).view(np.int32)


def _vector_height() -> int:
    """Each element of a tile takes two registers: a block's sum, and the total."""
    return 6 if target().registers > 16 else 4


def are_short(scales: np.ndarray) -> bool:
    """Say whether the upper halves of float32 `scales` are all there is to them."""
    return not (scales.view(np.uint32) & 0xFFFF).any()


def fields(packed: np.ndarray, bits: int) -> np.ndarray:
    """Spread the fields of each byte, lowest first, along the last axis."""
    parts = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(*packed.shape[:-1], -1)


def _at(address: Any, dtype: DType, index: Any = 0) -> Any:
    return memory(address, dtype)[index]


def _round_block(part: Callable[[Any], Number], width: int, out: Number, form: Blockwise) -> None:
    """Round the block whose vectors `part` gives, and store it at `out`."""
    peak, total = accumulator(0.0, width=width), accumulator(0, i32, width=width)
    for j in loop(0, form.block, width):
        peak.set(maximum(peak, abs(part(j))))
    greatest = peak.view(i32).max().view(f32)  # magnitudes order as their bits do, with NaN on top
    scale, inverse = greatest / 127.0, select(greatest > 1e-36, 127.0 / greatest, 0.0)
    for j in loop(0, form.block, width):
        whole = rint(part(j) * inverse).to(i32)
        memory(out, i8)[Lanes(j, width)] = whole
        total += whole
    share = total.sum().to(f32) * scale if form.has_offsets else total.sum() * -(1 << form.bits - 1)
    memory(out + form.block, f32)[0], memory(out + form.block, share.dtype)[1] = scale, share


@functools.cache
def _tile(form: Blockwise) -> Callable[[], Code]:
    @routine
    def tile(
        rows: Number, a: Number, a_stride: Number, b: Number, blocks: Number, c: Number, c_row: Number, add: Number
    ) -> None:
        columns = [Lanes(j, target().lanes) for j in range(0, form.columns, target().lanes)]
        for size in cases(rows, range(1, _vector_height() + 1)):
            totals = [[accumulator(0.0) for _ in columns] for _ in range(size)]
            for block in loop(blocks):
                weights = b + block * form.block_bytes
                for line in range(0, form.block_bytes, CACHE_LINE) if size <= 2 else ():
                    memory(weights, u8).prefetch(_AHEAD_BYTES + line)
                lefts = [a + i * a_stride + block * form.left_bytes for i in range(size)]
                (_add_rounded if form.rounds else _add_real)(totals, lefts, weights, columns, form)
            places = [(total, j + i * c_row) for i, row in enumerate(totals) for j, total in zip(columns, row)]
            with when(add != 0):
                for total, place in places:
                    total += memory(c, f32)[place]
            for total, place in places:
                memory(c, f32)[place] = total

    return tile


def block_parameters(weights: Number, j: Lanes, form: Blockwise) -> tuple[Number, Number]:
    """Return the scales and the offsets of some columns of a block: a weight is field * scale + offset."""
    start = weights + 4 * form.words * form.columns
    scale = (_at(start, u16, j).to(i32) << 16).view(f32) if form.short_scales else _at(start, f32, j)
    if form.has_offsets:
        return scale, _at(weights + (form.block_bytes - 4 * form.columns), f32, j)
    return scale, scale * -float(1 << form.bits - 1)


def _add_rounded(
    totals: list[list[Variable]], lefts: list[Number], weights: Number, columns: Any, form: Blockwise
) -> None:
    """Add one block's products, summed in integers."""
    each, mask = 8 // form.bits, 2**form.bits - 1
    starts = [0 if form.has_offsets else _at(left + form.block, i32, 1) for left in lefts]
    sums = [[accumulator(start, i32) for _ in columns] for start in starts]
    for word in range(form.words) if form.words <= _UNROLLED_WORDS else loop(form.words):
        loaded = [_at(weights, i32, j + word * form.columns) for j in columns]
        for field in range(each):
            quads = [(x >> field * form.bits).view(u8) & mask for x in loaded]
            for left, row in zip(lefts, sums):
                quad = _at(left, i32, word * each + field).splat(target().lanes)
                for total, right in zip(row, quads):
                    total.set(dot(total, right, quad, small=form.bits < 8))
    for index, j in enumerate(columns):
        scale, offset = block_parameters(weights, j, form)
        for left, row, exact in zip(lefts, totals, sums):
            row[index] += exact[index].to(f32) * (scale * _at(left + form.block, f32))
            if form.has_offsets:
                row[index] += offset * _at(left + form.block, f32, 1)


def _add_real(
    totals: list[list[Variable]], lefts: list[Number], weights: Number, columns: Any, form: Blockwise
) -> None:
    """Add one block's products, with each weight turned into float32."""
    parameters = [block_parameters(weights, j, form) for j in columns]
    for word in loop(form.words):
        loaded = [_at(weights, i32, j + word * form.columns) for j in columns]
        for k in range(count := 32 // form.bits):
            reals = [real_weight(x, k, each, form) for x, each in zip(loaded, parameters)]
            for left, row in zip(lefts, totals):
                element = _at(left, f32, word * count + k).splat(target().lanes)
                for total, real in zip(row, reals):
                    total += element * real


def real_weight(word: Number, k: int, parameters: tuple[Number, Number], form: Blockwise) -> Number:
    """Return the weight at depth `k` of each word."""
    field = word >> 8 * (k % QUAD) + form.bits * (k // QUAD) & 2**form.bits - 1
    return field.to(f32) * parameters[0] + parameters[1]
