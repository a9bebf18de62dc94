"""Products of bytes as 16-bit numbers, for x86 with no dot product of bytes. Their sums are exact."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from glassine.dims import Dim
from glassine.dtypes import i8, i16, i32, i64, u8
from glassine.jit import (
    Lanes,
    Number,
    Tensor,
    at_most,
    branch,
    lanes,
    loop,
    number,
    scratch,
    select,
    target,
)
from glassine.jit.bytes import QUAD, dot_shorts, widen
from glassine.jit.numbers import Index
from glassine.jit.tensor import local, memory, odd_lines
from glassine.kernels.matmul.format import Packed, Stage, Work
from glassine.kernels.matmul.rows import Cut, Rows, runs
from glassine.kernels.matmul.tile import ROWS, Prefetch, Prefetcher, Sums, Tile

_STRETCH = 64
"""How many words of each row are widened at a time."""
_FEW_ROWS = 2 * ROWS
"""A block of no more rows is not widened as a whole."""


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


class Widened(Stage):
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


def add_as_shorts(sums: Sums, line: Callable[[Index], Tensor], b: Tensor, prefetcher: Prefetcher) -> None:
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
