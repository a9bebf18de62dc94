"""The driver of all matrix products, whatever their number format and wherever their rows come from.

A task is a block of rows, which stays in L2, against a group of panels. While it runs, the next group is prefetched,
so weights can stream from main memory at no cost. Each tile goes through the output's formula while it is in L1.

One or two rows only wait for memory. Their task is a *bundle* of groups, whose panels are read side by side and are
not prefetched: two cores of a Zen 3 read four streams so at up to 45 GB/s, and one prefetched stream at 29.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from glassine import dims
from glassine.dims import Dim
from glassine.jit import Tensor, at_most, kernel, lanes, loop, number, parallel, scratch, select, target, when
from glassine.jit.launch import Launch
from glassine.jit.numbers import Index
from glassine.jit.sharing import pieces, planned_threads
from glassine.jit.tensor import CACHE_LINE, memo, when_new
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.matmul.format import BYTES_PER_CYCLE, Packed, Stage, Work
from glassine.kernels.matmul.rows import WORD, Cut, Rows, cover, split
from glassine.kernels.matmul.tile import Prefetch

_RESIDENT_SHARE = 0.2
"""Weights that take no more than this part of L2 stay there."""
_RESIDENT_RATE = 16
"""The bytes a cycle at which those arrive, although a large model's other layers have pushed them out."""

_TYPICAL = 256
_TYPICAL_ROWS = 16, 128, 1024
_LEAST_ROWS = 8
"""Threads share out the rows of a group of panels in blocks of at least so many."""
_FEW_ROWS = 2
"""With more rows, the sums of several panels do not fit in the registers."""
_REREADING = 0.1
"""What a task pays for bringing in its rows, in panels."""


@dataclass(frozen=True)
class Blocking:
    """How a product is cut: the most `rows` and `panels` of a task, and the `depth` of one pass over them."""

    rows: int
    panels: int
    depth: Dim
    streams: bool
    """Whether the weights are too large to stay in L2."""
    least_rows: int
    is_even: bool
    """Whether the last group has as many columns as the others."""

    @staticmethod
    def of(a: Rows, b: Packed, batch: Sequence[Dim], all_rows: Dim, columns: Dim) -> Blocking:
        """Fit a product to the target's cache, and to the threads."""
        (panels, depth, pitch), form, budget = b.panels.shape[-3:], b.format, b.format.budget()
        panel_bytes = max(dims.estimate(depth * pitch, _TYPICAL), 1) * WORD
        count, grain = max(dims.estimate(panels, _TYPICAL), 1), form.grain(a)

        passes, pass_depth = 1, depth
        if isinstance(depth, int) and isinstance(grain, int) and panel_bytes > budget.pass_bytes:
            passes = dims.ceildiv(panel_bytes, budget.pass_bytes)
            pass_depth = min(dims.round_up(dims.ceildiv(depth, passes), grain), depth)

        most_panels = max(1, min(budget.group_bytes * passes // panel_bytes, budget.columns // b.width))
        groups = dims.ceildiv(count, most_panels)

        streams = count * panel_bytes > target().l2_share(_RESIDENT_SHARE)
        fitting = budget.block_bytes // (max(dims.estimate(form.footprint(a, depth), _TYPICAL), 1) * WORD)
        rows = min(max(fitting, budget.rows[0]), budget.rows[1]) if streams else budget.resident_rows
        height = dims.round_up(rows, form.height)
        sizes = dict.fromkeys(dims.ceildiv(count, more) for more in range(groups, count + 1))
        least = max(_LEAST_ROWS, form.granule)
        choices = [
            Blocking(height, size, pass_depth, streams, least, columns % (size * b.width) == 0) for size in sizes
        ]
        matrices, cases = dims.estimate(dims.prod(batch), 1), [all_rows] if isinstance(all_rows, int) else _TYPICAL_ROWS
        if planned_threads() == 1 or all_rows == 0:
            return choices[0]
        return min(choices, key=lambda choice: sum(choice._makespan(matrices, rows, count) / rows for rows in cases))

    def tasks(self, batch: Sequence[Dim], rows: Dim, panels: Dim) -> tuple[Dim, Dim]:
        """Return the number of blocks of rows, and of groups of panels."""
        groups = dims.ceildiv(panels, self.panels)
        return pieces(rows, self.rows, self.least_rows, (*batch, groups)), groups

    def bundle(self, b: Packed, batch: Sequence[Dim]) -> int:
        """Return how many groups a task of few rows takes: what fills the tile, if each thread still has two tasks."""
        groups = dims.estimate(dims.prod(batch), 1) * dims.estimate(b.panels.shape[-3], _TYPICAL) // self.panels
        most = min(b.format.together(1, b.width) // self.panels, groups // (2 * planned_threads()))
        return max(most, 1) if self.streams else 1

    def _makespan(self, matrices: int, rows: int, panels: int) -> float:
        """Return the work of the busiest thread. A block pays for fetching its weights as for `least_rows` more."""
        blocks, groups = dims.fixed(self.tasks([matrices], rows, panels))
        rounds = dims.ceildiv(matrices * blocks * groups, planned_threads())
        return rounds * (self.panels + _REREADING) * (rows / blocks + self.least_rows)


def launch_product(a: Rows, b: Packed, y: Destination) -> Launch:
    """Launch y = a @ b. The leading axes of the panels broadcast against those of `y`."""
    panels = b.panels.expanded((*y.shape[:-2], *b.panels.shape[-3:]))
    return (b.format.driver or gemm).launch(a, replace(b, panels=panels), y)


@kernel
def gemm(a: Rows, b: Packed, y: Destination) -> None:
    """y[..., row, :] = a[..., row, :] @ b[...]."""
    *batch, rows, columns = y.shape
    (panels, depth, pitch), form, most = b.panels.shape[-3:], b.format, Blocking.of(a, b, batch, rows, columns)
    widest, span = most.bundle(b, batch), most.panels * b.width
    bundle = 1 + (widest - 1) * dims.minimum(dims.maximum(_FEW_ROWS + 1 - rows, 0), 1)
    blocks, groups = most.tasks(batch, rows, panels)
    staged = memo()
    sums = scratch(form.sums, form.height + (0 if most.depth == depth else most.rows), widest * span)
    read, stage = a.reader(most.rows, y.shape), form.stage(a, b, most.rows, most.depth)
    stage.reserve(most.panels)
    height = dims.ceildiv(rows, dims.maximum(blocks, 1))
    cost = form.cycles(height, most.panels * depth * pitch) + height * span * y.cycles // target().lanes
    fetching = most.panels * depth * pitch * WORD // (math.ceil(BYTES_PER_CYCLE) if most.streams else _RESIDENT_RATE)
    cost = bundle * dims.maximum(cost, fetching)  # a few rows wait for their weights

    with stage.running(rows):
        for *outer, block, task in parallel(*batch, blocks, dims.ceildiv(groups, bundle), cost=cost):
            first, count = split(rows, blocks, block, form.granule)
            cut = read(tuple(outer), first, count)
            with when_new(staged, (*outer, block), (*batch, blocks)):
                stage.fill(cut, count)
            weights = b.panels[tuple(outer)].sliced(0, *_part(panels, bundle * most.panels, task))
            column, filled = _part(columns, bundle * span, task)
            out = y[tuple(outer)].sliced(0, first, count).sliced(1, column, filled)
            _task(stage, cut, weights, sums, out, column, most, bundle)


def _part(total: Dim, size: Dim, index: Index) -> tuple[Index, Index]:
    """Return the start and the length of one part of `total`. The length is fixed if it can be."""
    if dims.ceildiv(total, size) == 1:
        return index * size, total
    return index * size, size if total % size == 0 else at_most(total - index * size, size)


def _task(
    stage: Stage, cut: Cut, panels: Tensor, sums: Tensor, out: Destination, column: Index, most: Blocking, bundle: Dim
) -> None:
    """Multiply a block of rows by a bundle of groups of panels, which begins at `column`."""
    count, (used, depth, _), form, width = out.y.shape[0], panels.shape, stage.b.format, stage.b.width
    one_pass, tiles = most.depth == depth, (count + form.height - 1) // form.height
    for start in loop(1) if one_pass else loop(0, depth, most.depth):
        length = depth if one_pass else at_most(depth - start, most.depth)
        weights, is_last = panels.sliced(1, start, length), True if one_pass else start + length == depth
        following = weights.address(0, used * length)
        for tile, row, height in cover(count, form.height, form.granule):
            c = sums if one_pass else sums.sliced(0, row, form.height)
            with when(is_last):
                for i in loop(height):
                    _prefetch_formula(out, stage.origin(row + i))
            ahead = (
                Prefetch.share(following, tile, tiles, used * length, width) if most.streams else Prefetch(following)
            )
            ahead = ahead if bundle == 1 else ahead._replace(pace=select(number(bundle) == 1, ahead.pace, 0))
            by_panel = Tensor(c.base, c.dtype, (used, form.height, width), (width, c.strides[0], 1), c.offset)
            stage.multiply(cut, Work(row, height, start, weights, by_panel, ahead))
            with when(is_last):
                for first, filled in _groups(out.y.shape[1], most.panels * width, bundle, most.is_even):
                    totals, results = c.sliced(1, first, filled), out.sliced(1, first, filled)
                    for i in loop(height):
                        finish, origin = stage.finish(row + i, column + first), stage.origin(row + i)
                        for j in lanes(filled, width=(4 if out.y.dtype.itemsize == 1 else 2) * target().lanes):
                            results[origin, j] = finish(totals[i, j], j)


def _groups(filled: Index, span: int, bundle: Dim, is_even: bool) -> Iterator[tuple[Index, Index]]:
    """Loop over the groups of a task, giving their columns. A fixed length spares the formula its masked tail."""
    if bundle == 1:
        yield 0, filled
        return
    for first in loop(0, filled, span):
        yield first, span if is_even else at_most(filled - first, span)


def _prefetch_formula(out: Destination, row: Index) -> None:
    """Fetch what the formula will read and write for a row, while its tile is being multiplied."""
    for tensor in out.tensors:
        if tensor.strides[0] != 0 and tensor.strides[1] == 1:
            for j in loop(0, out.shape[1], CACHE_LINE // tensor.dtype.itemsize):
                tensor.prefetch(row, j)
