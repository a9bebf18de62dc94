"""The register tile: the inner loop of every matrix product and convolution.

B comes in panels. A is read where it lies, a word at a time. The loop is one routine that all kernels call, so it is
compiled once and a layer's own code stays small.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from glassine.dtypes import DType, f32, u8
from glassine.jit import Lanes, Number, Tensor, Variable, accumulator, cases, loop, pinned, target, variable, when
from glassine.jit.compiler import Code
from glassine.jit.launch import invoke, routine
from glassine.jit.numbers import Index, at_most, number, select
from glassine.jit.tensor import CACHE_LINE, memory
from glassine.kernels.matmul import panels
from glassine.kernels.matmul.rows import WORD, Pointers, per_word

ROWS = 6
"""The rows of a full tile. With the widest panel, its sums take three quarters of the vector registers."""

_CHAINS = 8
"""So many independent sums hide the latency of a multiply-add."""

Sums: TypeAlias = list[dict[tuple[int, Lanes], Variable]]
"""For each row of a tile, the sum of each vector of columns of each panel."""
Accumulate: TypeAlias = Callable[[Number, Number, Number], Number]


class Prefetch(NamedTuple):
    """Memory to fetch while a tile runs: from `address` on, `pace` bytes for each `interval` rows of a panel."""

    address: Index = 0
    pace: Index = 0

    @staticmethod
    def interval(width: int) -> int:
        """Return how many rows of a panel go by between two prefetches."""
        return max(1, 2 * CACHE_LINE // (width * WORD))

    @staticmethod
    def share(address: Any, tile: Index, tiles: Index, rows: Any, width: int) -> Prefetch:
        """Return one tile's share, if `tiles` passes over so many `rows` of panels are to fetch as many again."""
        interval = Prefetch.interval(width)
        pace = at_most((interval * width * WORD + tiles - 1) // tiles, 2 * CACHE_LINE)
        return Prefetch(address + tile * pace * (rows // interval), pace)


class Prefetcher:
    """Carries out a `Prefetch`, inside the tile's routine."""

    def __init__(self, address: Number, pace: Number, width: int) -> None:
        self._next, self._pace, self.interval = variable(address), pace, Prefetch.interval(width)

    def fetch(self, shares: int = 1) -> None:
        """Fetch so many shares. A second line for each costs 1%, so only a pace that needs it pays."""
        with when(self._pace > CACHE_LINE):
            for share in range(shares):
                memory(self._next + share * self._pace, u8).prefetch(CACHE_LINE, level=2)
        for _ in range(shares):
            memory(self._next).prefetch(level=2)
            self._next.set(self._next + self._pace)

    def sweep(self, shares: int) -> None:
        """Do `fetch` with one instruction for each line, for a loop that has no slots to spare."""
        memory(self._next).prefetch(level=2)
        for byte in loop(CACHE_LINE, shares * self._pace, CACHE_LINE):
            memory(self._next, u8).prefetch(byte, level=2)
        self._next.set(self._next + shares * self._pace)

    def steps(self, count: Number) -> Iterator[Any]:
        """Loop over so many rows of a panel, unrolled from one prefetch to the next."""
        unroll = self.interval
        unrolled = count - count % unroll if unroll > 1 else count
        for k in loop(0, unrolled, unroll):
            self.fetch()
            yield from (k + u for u in range(unroll))
        yield from loop(unrolled, count) if unroll > 1 else ()


@dataclass(frozen=True)
class Tile:
    """The tile in plain f32. A subclass changes the arithmetic."""

    sums: ClassVar[DType] = f32
    """The type of the sums. Words of A and B are loaded as this too."""

    @property
    def height(self) -> int:
        """The rows of a full tile."""
        return ROWS

    def together(self, rows: int, width: int) -> int:
        """Return how many panels of this width a tile of so many rows takes at once."""
        spans = width == panels.width()
        return max(_CHAINS // (rows * width // target().lanes), 1) if spans else 1

    def accumulate(self, total: Number, a: Number, b: Number) -> Number:
        """Return `total` plus the products of the words of two vectors."""
        return total + a * b

    def add_depth(self, sums: Sums, line: Callable[[Index], Tensor], b: Tensor, prefetcher: Prefetcher) -> None:
        """Add up the products of each row's `line` of words with `b[panel, word, column]`."""
        lines = [line(i) for i in range(len(sums))]
        is_contiguous = isinstance(step := lines[0].strides[0], int) and step == 1
        add = add_by_lane if is_contiguous and not target().is_x86 else add_by_word
        add(sums, lines, b, prefetcher, self.accumulate)

    def multiply(
        self, a: Tensor | Pointers, rows: Index, b: Tensor, c: Tensor, add: Index = 0, prefetch: Prefetch = Prefetch()
    ) -> None:
        """c[panel, row, :] = a[row, :] @ b[panel], for 1 to `height` rows; unless `add` is 0, on top of what is in c.

        `a` may have a leading axis too, with other rows for each panel.
        """
        left: list[Index]
        if isinstance(a, Pointers):
            access, left = "pointers", [a.table.address(), a.blank, a.table.strides[0], a.table.shape[0], a.depth]
        else:
            access = "rows" if isinstance(a.strides[-1], int) and a.strides[-1] == 1 else "strided"
            *outer, step = (0, *a.strides)[-3:]
            left = [
                a.address(),
                *(stride * a.dtype.itemsize for stride in outer),
                step,
                a.shape[-1] // per_word(a.dtype),
            ]
        c.mark_written()
        right, out = (b.address(), b.shape[0], b.strides[0]), (c.address(), *c.strides[:2])
        invoke(_routine(self, access, b.shape[-1])(), rows, *left, *right, *out, add, *prefetch)


def add_products(
    sums: Iterable[Iterable[Variable]],
    words: Iterable[Number],
    vectors: list[Number],
    accumulate: Accumulate,
) -> None:
    """Add one step along the depth: each row's word of A times the vectors of B."""
    for row, word in zip(sums, words):
        everywhere = word.splat(target().lanes)
        for total, vector in zip(row, vectors):
            total.set(accumulate(total, everywhere, vector))


def add_by_word(sums: Sums, lines: list[Tensor], b: Tensor, prefetcher: Prefetcher, accumulate: Accumulate) -> None:
    """Add up the whole depth, loading each word of A into all lanes."""
    for k in prefetcher.steps(b.shape[1]):
        vectors = [b[p, k, j] for p, j in sums[0]]
        add_products(map(dict.values, sums), (words[k] for words in lines), vectors, accumulate)


def add_by_lane(
    sums: Sums,
    lines: list[Tensor],
    b: Tensor,
    prefetcher: Prefetcher,
    accumulate: Accumulate,
    prepare: Callable[[list[Number]], list[Number]] = list,
) -> None:
    """Add up the whole depth on Arm, which multiplies by one lane of a register, so that A is loaded in vectors.

    `prepare` turns the vectors of the rows of A into one for each row of `sums`. Only one vector of B is needed at a
    time, which leaves registers for six of A.
    """
    lanes, depth = target().lanes, number(b.shape[1])

    def add(k: Number, vectors: list[Number], lane: int) -> None:
        words = [vector.shuffle([lane] * lanes) for vector in vectors]
        for p, j in sums[0]:
            weights = b[p, k + lane, j]
            for row, word in zip(sums, words):
                row[p, j].set(accumulate(row[p, j], word, weights))

    unroll = max(lanes, prefetcher.interval)
    unrolled = depth - depth % unroll
    for first in loop(0, unrolled, unroll):
        prefetcher.fetch(unroll // prefetcher.interval)
        for k in (first + step for step in range(0, unroll, lanes)):
            vectors = prepare([words[Lanes(k, lanes)] for words in lines])
            for lane in range(lanes):
                add(k, vectors, lane)
    for k in loop(unrolled, depth):
        add(k, prepare([words[k].splat(lanes) for words in lines]), 0)


@functools.cache
def _routine(kind: Tile, access: str, width: int) -> Callable[[], Code]:
    """Return the native tile for rows that are contiguous ("rows"), "strided", or listed by "pointers"."""

    @routine
    def tile(
        rows: Number, a: Number, panel_or_blank: Number, a_stride: Number, step_or_taps: Number, depth: Number,
        b: Number, count: Number, b_stride: Number, c: Number, c_panel: Number, c_row: Number,
        add: Number, ahead: Number, pace: Number,
    ) -> None:  # fmt: skip
        lanes, prefetcher = target().lanes, Prefetcher(ahead, pace, width)
        is_listed = access == "pointers"

        def line(panel: Number, tap: Index, top: int, below: Index) -> Tensor:
            """Return the words of one piece of a row of A."""
            row = top + below
            start = memory(a)[tap * a_stride + row] if is_listed else a + panel * panel_or_blank + row * a_stride
            start = pinned.opaque(start)  # or each step adds up the row's address again
            return Tensor(start, kind.sums, (depth,), (step_or_taps if access == "strided" else 1,))

        def across(panel: Number, together: int, top: int, height: int) -> None:
            """Multiply `height` rows from `top` by so many panels at once."""
            out = Tensor(c, kind.sums, (together, height, width), (c_panel, c_row, 1), panel * c_panel + top * c_row)
            columns = [(p, Lanes(j, lanes)) for p in range(together) for j in range(0, width, lanes)]
            sums = [{column: accumulator(0, kind.sums) for column in columns} for _ in range(height)]
            places = [(total, (p, i, j)) for i, row in enumerate(sums) for (p, j), total in row.items()]
            for tap in loop(step_or_taps if is_listed else 1):
                first = panel * b_stride + tap * depth * width
                weights = Tensor(b, kind.sums, (together, depth, width), (b_stride, width, 1), first)
                are_real = (memory(a)[tap * a_stride + top + i] != panel_or_blank for i in range(height))
                with when(functools.reduce(operator.or_, are_real) if is_listed else True):
                    kind.add_depth(sums, functools.partial(line, panel, tap, top), weights, prefetcher)
            with when(add != 0):  # last, since a sum of short sums rounds less than one long sum
                for total, index in places:
                    total += out[index]
            for total, index in places:
                out[index] = total

        most = max(ROWS * panels.width() // width, 1) if width > panels.width() else kind.height
        for height in cases(rows, range(1, kind.height + 1)):
            together = kind.together(height, width)
            spanned = select(is_listed or panel_or_blank == 0, count - count % together, 0) if together > 1 else 0
            for panel in loop(0, spanned, together):
                across(panel, together, 0, height)
            for panel in loop(spanned, count):
                for part in np.array_split(range(height), math.ceil(height / most)):
                    across(panel, 1, int(part[0]), len(part))

    return tile
