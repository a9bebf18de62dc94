"""What the formats that run on tile registers share: two by two registers of sums, over staged rows."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ClassVar

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import DType, f32, u8
from glassine.jit import Lanes, Number, Tensor, branch, lanes, loop, scratch, target, variable
from glassine.jit.compiler import Code
from glassine.jit.launch import invoke, routine
from glassine.jit.numbers import Index
from glassine.jit.tensor import CACHE_LINE, memory, odd_lines
from glassine.jit.tiles import FACTORS, SIDE, SUMS, tiles, using_tiles
from glassine.kernels.matmul.format import BYTES_PER_CYCLE, Budget, Format, Packed, Product, Stage, Work
from glassine.kernels.matmul.rows import WORD, Cut, Pointers, Rows, runs
from glassine.kernels.matmul.tile import Prefetch

ROW_BYTES = SIDE * WORD
"""Of one row of a register."""

_PRODUCT_CYCLES = 24
"""Of one product of two registers, which takes 16 when nothing waits for memory."""
_STAGING_CYCLES = 4
"""Of a line of a staged row."""
_STORING_CYCLES = 1.5
"""Of a vector of sums, beyond what they cost the vector tile."""


class StagedRows(Stage):
    """Holds a block of rows, aligned and padded with zeros to whole registers. This one copies the words as they are.

    Rows past the block's last hold anything, and their sums are never read.
    """

    def __init__(self, a: Rows, b: Packed, capacity: int, pass_depth: Dim) -> None:
        super().__init__(a, b, capacity, pass_depth)
        self.words = b.panels.shape[-2]
        self.rows = scratch(f32, capacity, odd_lines(self.words))

    def running(self, rows: Dim) -> AbstractContextManager[None]:
        return using_tiles()

    def fill(self, cut: Cut, count: Index) -> None:
        for i in loop(count):
            if self.a.depth % (2 * SIDE) != 0:
                self.rows[i, Lanes(self.words - SIDE, SIDE)] = 0.0
            self.take(cut(i, 0, self.a.depth), self.rows[i])

    def take(self, rows: Tensor | Pointers, words: Tensor) -> None:
        """Stage the first of `rows`."""
        for start, line in runs(rows):
            for j in lanes(line.shape[0]):
                words[j + start] = line[j]

    def multiply(self, cut: Cut, work: Work) -> None:
        a = self.rows.sliced(0, work.row, work.height).sliced(1, work.start, work.b.shape[1])
        self.b.format.multiply(a, work.height, work.b, work.c, work.start, work.prefetch)


class TileFormat(Format):
    """A format whose tile is 32 rows by 32 columns. Its panels have a depth of whole registers."""

    note = "on AMX"
    granule = SIDE
    stage: ClassVar[type[Stage]] = StagedRows
    elements: ClassVar[int] = 2
    """In a staged word."""

    @property
    def height(self) -> int:
        return 2 * SIDE

    def width(self, columns: Dim) -> int:
        return SIDE if dims.is_at_most(columns, SIDE) else 2 * SIDE

    def obstacle(self, product: Product) -> str | None:
        if not target().has_tiles:
            return "this CPU has no tile registers"
        return "its sums are empty" if product.depth == 0 else None

    def speedup(self, product: Product) -> float:
        steps = dims.ceildiv(dims.estimate(product.depth), SIDE * self.elements)
        vectors = dims.estimate(dims.round_up(product.columns, self.width(product.columns))) // SIDE
        multiplying = steps * vectors * dims.ceildiv(product.rows, SIDE) * _PRODUCT_CYCLES
        fetching = steps * vectors * SIDE * ROW_BYTES / BYTES_PER_CYCLE
        lines = steps * self.elements * self.operand.itemsize // WORD
        cycles = max(multiplying, fetching) + product.rows * (lines * _STAGING_CYCLES + vectors * _STORING_CYCLES)
        return max(product.plain_cycles, 1) / max(dims.estimate(product.matrices) * cycles, 1)

    def budget(self) -> Budget:
        """One pass, as storing and loading the sums costs more than it saves. Chosen on resnet50 and bert-128."""
        share = target().l2_share
        return Budget(share(0.5), share(0.1), share(0.25), columns=128, rows=(64, 256), resident_rows=64)

    def cycles(self, rows: Dim, words: Dim) -> Dim:
        return dims.ceildiv(rows, SIDE) * words * _PRODUCT_CYCLES // (SIDE * SIDE)

    def grain(self, a: Rows) -> Dim:
        return SIDE

    def footprint(self, a: Rows, steps: Dim) -> Dim:
        return steps

    def multiply(
        self, a: Tensor | Pointers, rows: Index, b: Tensor, c: Tensor, add: Index = 0, prefetch: Prefetch = Prefetch()
    ) -> None:
        assert isinstance(a, Tensor)
        multiply_tiles(a, rows, b, c, add, prefetch)


def multiply_tiles(
    a: Tensor, rows: Index, b: Tensor, c: Tensor, add: Index = 0, prefetch: Prefetch = Prefetch()
) -> None:
    """c[panel, row, :] = a[row, :] @ b[panel], for 16 or, if `rows` are more, 32 rows of words; or added to c."""
    left, out = (a.address(), a.strides[0] * WORD), (c.address(), c.strides[0] * WORD, c.strides[1] * WORD)
    right = b.address(), b.shape[0], b.strides[0] * WORD, b.shape[1]
    invoke(_routine(c.dtype, b.shape[-1])(), rows, *left, *right, *out, add, *prefetch)


@functools.cache
def _routine(dtype: DType, width: int) -> Callable[[], Code]:
    @routine
    def tile(
        rows: Number, a: Number, a_stride: Number, b: Number, count: Number, b_panel: Number, depth: Number,
        c: Number, c_panel: Number, c_stride: Number, add: Number, ahead: Number, pace: Number,
    ) -> None:  # fmt: skip
        unit, pitch, fetched = tiles(dtype), width * WORD, variable(ahead)
        share = pace * (SIDE // Prefetch.interval(width))  # of the next weights, for each step
        for is_tall in branch(rows > SIDE):
            grid = list(itertools.product(range(1 + is_tall), range(width // SIDE)))
            for panel in loop(count):
                places = {SUMS[2 * i + j]: c + panel * c_panel + i * SIDE * c_stride + j * ROW_BYTES for i, j in grid}
                for continues in branch(add != 0):
                    for sums, place in places.items():
                        unit.load(sums, place, c_stride) if continues else unit.zero(sums)
                for k in loop(0, depth, SIDE):
                    left, right = a + k * WORD, b + panel * b_panel + k * pitch
                    for i, j in grid:  # each factor is loaded just before its first product
                        if j == 0:
                            unit.load(FACTORS[i], left + i * SIDE * a_stride, a_stride)
                        if i == 0:
                            unit.load(FACTORS[2 + j], right + j * ROW_BYTES, pitch, streams=True)
                        unit.multiply_add(SUMS[2 * i + j], FACTORS[i], FACTORS[2 + j])
                    for line in loop(0, share, CACHE_LINE):
                        memory(fetched + line, u8).prefetch(level=2)
                    fetched.set(fetched + share)
                for sums, place in places.items():
                    unit.store(sums, place, c_stride)

    return tile
