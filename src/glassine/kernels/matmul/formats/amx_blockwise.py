"""Blockwise weights on tile registers, for prompts: a task turns its panel into bf16, once for all its rows.

That rounds less than the int8 activations which the file allows. A product of few rows, as in decoding, waits for
memory anyway, and runs on vectors over the same packed weights.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace

from glassine.dims import Dim
from glassine.dtypes import f32, i32
from glassine.jit import Lanes, Number, Tensor, branch, loop, number, scratch, select, target, when
from glassine.jit.bfloat16 import interleave
from glassine.jit.numbers import Index
from glassine.jit.tensor import memory, odd_lines
from glassine.jit.tiles import SIDE, using_tiles
from glassine.kernels.matmul.amx import multiply_tiles
from glassine.kernels.matmul.format import Budget, Packed, Work
from glassine.kernels.matmul.formats.bfloat16 import round_row
from glassine.kernels.matmul.formats.blockwise import Blockwise, RowsInBlocks, block_parameters, real_weight
from glassine.kernels.matmul.rows import Cut, Rows, runs
from glassine.kernels.matmul.tile import Prefetch

LEAST_ROWS = 24
"""Fewer do not pay for turning the weights into bf16."""
_PACE = 32
"""A row of bf16 stands for about so many bytes of the packed weights, whose next ones the first tile fetches."""


class _Prompt(RowsInBlocks):
    def __init__(self, a: Rows, b: Packed, capacity: int, pass_depth: Dim) -> None:
        super().__init__(a, b, capacity, pass_depth)
        self.each = self.form.block // 2  # the words of a block in bf16
        self.words = b.panels.shape[-2] * self.each
        self.rounded = scratch(f32, capacity, odd_lines(self.words))
        self.weights = scratch(f32, 1, pass_depth * self.each, b.width)
        self.is_tall: Number | bool = False

    def running(self, rows: Dim) -> AbstractContextManager[None]:
        self.is_tall = rows >= LEAST_ROWS if isinstance(rows, int) else number(rows) >= LEAST_ROWS
        return using_tiles(self.is_tall)

    def fill(self, cut: Cut, count: Index) -> None:
        for is_tall in branch(self.is_tall):
            if not is_tall:
                super().fill(cut, count)
                continue
            for i in loop(count):
                for start in loop(self.words - self.each, self.words, SIDE) if self.a.depth % self.form.block else ():
                    self.rounded[i, Lanes(start, SIDE)] = 0.0
                round_row(runs(cut(i, 0, self.a.depth)), self.rounded[i], self.a.depth)

    def multiply(self, cut: Cut, work: Work) -> None:
        for is_tall in branch(self.is_tall):
            if not is_tall:
                super().multiply(cut, work)
                continue
            with when(number(work.row) == 0):
                self._unpack(work.b[0])
            words = work.b.shape[1] * self.each
            a = self.rounded.sliced(0, work.row, work.height).sliced(1, work.start * self.each, words)
            following = Prefetch(work.b.address(0, work.b.shape[1]), select(number(work.row) == 0, _PACE, 0))
            multiply_tiles(a, work.height, self.weights.sliced(1, 0, words), work.c, work.start, following)

    def _unpack(self, blocks: Tensor) -> None:
        form, lanes, pairs = self.form, target().lanes, 16 // self.form.bits
        for block in loop(blocks.shape[0]):
            for j in (Lanes(start, lanes) for start in range(0, form.columns, lanes)):
                parameters = block_parameters(blocks.address(block), j, form)
                for word in loop(form.words):
                    fields = memory(blocks.address(block), i32)[j + word * form.columns]
                    for pair in range(pairs):
                        reals = (real_weight(fields, 2 * pair + half, parameters, form) for half in (0, 1))
                        self.weights[0, block * self.each + word * pairs + pair, j] = interleave(*reals)


class AmxBlockwise(Blockwise):
    """For a file that allows int8 activations, in blocks of whole registers."""

    name, units = "blockwise tiles", "bf16 tiles"
    granule = SIDE
    stage = _Prompt

    @property
    def columns(self) -> int:
        return 2 * SIDE

    @property
    def height(self) -> int:
        return 2 * SIDE

    def budget(self) -> Budget:
        pass_bytes = target().l2_share(0.2) * self.bits // 16  # so that its bf16 stay in L2
        return replace(super().budget(), pass_bytes=pass_bytes, rows=(128, 256), resident_rows=256)
