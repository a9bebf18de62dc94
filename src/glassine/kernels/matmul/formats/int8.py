"""Unsigned bytes in A times signed ones in B, summed exactly in i32. A word is a *quad*: four neighbours in a row."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import i8, i16, i32, i64, u8
from glassine.jit import (
    In,
    Lanes,
    Number,
    Out,
    Tensor,
    accumulator,
    at_most,
    branch,
    kernel,
    lanes,
    loop,
    number,
    parallel,
    pinned,
    scratch,
    select,
    target,
)
from glassine.jit.bytes import QUAD, SMALL, dot, dot_shorts, dot_small, has_dot, rewards_small, signed_dot, widen
from glassine.jit.direct import aligned
from glassine.jit.numbers import Index
from glassine.jit.tensor import local, memory, odd_lines
from glassine.kernels.matmul.format import Budget, Format, Packed, Product, Stage, Work
from glassine.kernels.matmul.rows import Cut, Rows, runs
from glassine.kernels.matmul.tile import ROWS, Prefetch, Prefetcher, Sums, Tile, add_by_lane, add_by_word

_STRETCH = 64
"""How many words of each row are widened at a time."""
_FEW_ROWS = 2 * ROWS


def pack_bytes(b: np.ndarray, width: int, grain: int = 1) -> np.ndarray:
    """Lay `b[..., tap, depth, column]` out as `[..., panel, quad, column]`, with a multiple of `grain` quads.

    Each tap ends on a whole quad.
    """
    *batch, taps, depth, columns = b.shape
    panels, quads = dims.ceildiv(columns, width), dims.ceildiv(depth, QUAD)
    padded = np.zeros((*batch, panels * width, taps, quads * QUAD), np.int8)
    padded[..., :columns, :, :depth] = np.moveaxis(b, -1, -3)
    packed = aligned((*batch, panels, dims.round_up(taps * quads, grain), width), np.int32)
    packed[..., : taps * quads, :] = padded.view(np.int32).reshape(*batch, panels, width, taps * quads).mT
    return packed


@kernel
def pack_quads(b: In, packed: Out) -> None:
    """Pack the bytes `b[..., tap, depth, column]` as `[..., panel, tap, quad, column]` at run time."""
    *batch, taps, depth, columns = b.shape
    panels, _, quads, width = packed.shape[-4:]
    for *outer, panel, tap in parallel(*batch, panels, taps, cost=depth * (4 if b.strides[-1] == 1 else 60)):
        source = Lanes(panel * width, width, columns - number(panel) * width)
        for quad in loop(quads):
            word = number(0, i32)
            for place in range(QUAD):
                k = number(quad) * QUAD + place
                row = b[(*outer, tap, at_most(k, depth - 1), source)].view(u8).to(i32)
                word = select(k < depth, row, 0) << 8 * place | word
            packed[(*outer, panel, tap, quad, Lanes(0, width))] = word


class _Widened(Stage):
    """Holds a block of rows and a task's panels as i16. A quad becomes two words: its even bytes, and its odd ones.

    A block of few rows would not repay that, and is left to the tile of bytes.
    """

    def __init__(self, a: Rows, b: Packed, capacity: int, pass_depth: Dim) -> None:
        super().__init__(a, b, capacity, pass_depth)
        self.rows, self.count = scratch(i32, capacity, odd_lines(2 * a.depth + target().lanes)), scratch(i64, 1)
        self.panels: Tensor

    def reserve(self, panels: int) -> None:
        self.panels = scratch(i32, panels, 2 * self.pass_depth, self.b.width)

    def fill(self, cut: Cut, count: Index) -> None:
        self.count[0], size = count, 2 * target().lanes
        order = [quad + place for quad in range(0, size, QUAD) for place in (0, 2, 1, 3)]
        for i in loop(select(self.count[0] > _FEW_ROWS, count, 0)):
            for start, words in runs(cut(i, 0, self.a.depth)):
                source, shorts = memory(words.address(), i32), memory(self.rows.address(i, 2 * start), i16)
                for j in lanes(words.shape[0], width=size // QUAD):
                    shorts[Lanes(j.start * QUAD, size)] = source[j].view(u8).shuffle(order).to(i16)

    def multiply(self, cut: Cut, work: Work) -> None:
        (used, depth, width), ahead = work.b.shape, work.prefetch
        for is_widened in branch(self.count[0] > _FEW_ROWS):
            if not is_widened:
                super().multiply(cut, work)
                continue
            b = Tensor.dense(self.panels.base, i32, (used, 2 * depth, width))
            for panel in loop(select(number(work.row) == 0, used, 0)):
                for k in loop(depth):
                    for j, parity in itertools.product(range(0, width, target().lanes), (0, 1)):
                        columns = Lanes(j, target().lanes)
                        b[panel, 2 * k + parity, columns] = widen(work.b[panel, k, columns].view(i8), parity).view(i32)
            a = self.rows.sliced(0, work.row, work.height).sliced(1, 2 * work.start, 2 * depth)
            Int16().multiply(a, work.height, b, work.c, work.start, Prefetch(ahead.address, (ahead.pace + 1) // 2))


class Int8(Format):
    """Any bytes. Where x86 has no dot product of them, they are widened to 16 bits."""

    name = precision = "int8"
    operand, sums = u8, i32
    packer = pack_quads

    @property
    def height(self) -> int:
        """On Arm without a mixed dot product, the sums of B or partial products need registers too."""
        if target().is_x86 or has_dot(target()):
            return ROWS
        return 5 if target().has("dotprod") else 4

    def speedup(self, product: Product) -> float:
        if has_dot(target()):
            return 4
        return 3.2 if target().has("dotprod") else Int16.SPEEDUP  # by tests/arm_tiles.py

    def budget(self) -> Budget:
        """Chosen on minilm-int8 and resnet50-int8. More rows share the widening of a panel."""
        budget = replace(super().budget(), group_bytes=target().l1_share(0.54))
        return replace(budget, rows=(144, 204), resident_rows=144) if self.stage is _Widened else budget

    @property
    def stage(self) -> type[Stage]:
        return _Widened if target().is_x86 and not has_dot(target()) else Stage

    def footprint(self, a: Rows, steps: Dim) -> Dim:
        return 2 * steps if self.stage is _Widened else a.footprint

    def pack(self, b: np.ndarray) -> tuple[np.ndarray, ...]:
        return (pack_bytes(b, self.width(b.shape[-1])),)

    def accumulate(self, total: Number, a: Number, b: Number) -> Number:
        return dot(total, a, b)

    def add_depth(self, sums: Sums, line: Callable[[Index], Tensor], b: Tensor, prefetcher: Prefetcher) -> None:
        if has_dot(target()):
            super().add_depth(sums, line, b, prefetcher)
        elif target().has("dotprod"):
            _add_as_signed(sums, line, b, prefetcher)
        elif target().is_x86 and len(sums) > 1:  # one row shares nothing that would pay
            _add_as_shorts(sums, line, b, prefetcher)
        else:
            add_by_word(sums, [line(i) for i in range(len(sums))], b, prefetcher, dot)


class Int7(Int8):
    """Weights of seven bits, as a quantiser's `reduce_range` leaves them. Two of their products fit in 16 bits."""

    name = "int7"
    stage = Stage

    def obstacle(self, product: Product) -> str | None:
        if not product.is_constant:
            return "its weights are not constant"
        return None if rewards_small(target()) else "this CPU gains nothing from small weights"

    def veto(self, filters: np.ndarray) -> str | None:
        return (
            None if filters.min(initial=0) >= -SMALL and filters.max(initial=0) <= SMALL else "its weights need 8 bits"
        )

    def speedup(self, product: Product) -> float:
        return 2.8

    def accumulate(self, total: Number, a: Number, b: Number) -> Number:
        return pinned.settled(dot_small(total, a, b))

    add_depth = Tile.add_depth


class Int16(Tile):
    """The tile for pairs of i16, on x86. Winograd's transforms turn bytes into those."""

    SPEEDUP = 2
    sums = i32

    def add_depth(self, sums: Sums, line: Callable[[Index], Tensor], b: Tensor, prefetcher: Prefetcher) -> None:
        lines = [line(i) for i in range(len(sums))]
        for k in prefetcher.steps(b.shape[1]):
            _add_shorts(sums, (words[k] for words in lines), [b[p, k, j] for p, j in sums[0]])


def _add_shorts(sums: Sums, words: Iterable[Number], vectors: list[Number]) -> None:
    """Add one step along the depth, two vectors at a time."""
    for row, word in zip(sums, words):
        totals, everywhere = list(row.values()), word.splat(target().lanes)
        for first in range(0, len(totals), 2):
            some = totals[first : first + 2]
            for total, added in zip(some, dot_shorts(some, everywhere, vectors[first : first + 2])):
                total.set(added)


def _add_as_signed(sums: Sums, line: Callable[[Index], Tensor], b: Tensor, prefetcher: Prefetcher) -> None:
    """Add a · b = (a − 128) · b − (−128) · b, in products of signed bytes. The last term is one more row."""
    lines, least = [line(i) for i in range(len(sums))], number(-128, i8).splat(QUAD * target().lanes).view(i32)
    offsets = {column: accumulator(0, i32) for column in sums[0]}
    add_by_lane([*sums, offsets], lines, b, prefetcher, signed_dot, lambda rows: [*(a ^ least for a in rows), least])
    for row in sums:
        for column, total in row.items():
            total -= offsets[column]


def _add_as_shorts(sums: Sums, line: Callable[[Index], Tensor], b: Tensor, prefetcher: Prefetcher) -> None:
    """Add the products of the even bytes and of the odd ones, each widened to 16 bits."""
    shorts, depth = local(i32, len(sums), 2, _STRETCH), b.shape[1]
    for start in loop(0, depth, _STRETCH):
        length = number(at_most(depth - start, _STRETCH))
        _widen_rows(line, start, length, shorts)
        for k in prefetcher.steps(length):
            for parity in (0, 1):  # B is widened here, once for all the rows
                vectors = [widen(b.sliced(1, start, length)[p, k, j].view(i8), parity) for p, j in sums[0]]
                _add_shorts(sums, (shorts[i, parity, k] for i in range(len(sums))), vectors)


def _widen_rows(line: Callable[[Index], Tensor], start: Any, length: Any, shorts: Tensor) -> None:
    """shorts[row, parity, :] = the even or the odd bytes in so many words of a row, as i16."""
    for row in loop(shorts.shape[0]):
        words = line(row).sliced(0, start, length)
        for j in lanes(length):
            for parity in (0, 1):
                shorts[row, parity, Lanes(j.start, j.width)] = widen(words[j].view(u8), parity).view(i32)
