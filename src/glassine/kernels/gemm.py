"""Matrix products over packed weights.

A task is a block of rows, which stays in L2, against a group of panels. While it runs, the next group is prefetched,
so weights can stream from main memory at no cost. Each tile goes through the output's formula while it is in L1.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from glassine import dims
from glassine.dims import Dim, Shape
from glassine.dtypes import DType, f32, i32
from glassine.jit import In, Lanes, Number, Tensor, at_most, kernel, lanes, loop, parallel, scratch, target, when
from glassine.jit.numbers import Index
from glassine.jit.tensor import memo, when_new
from glassine.kernels import tiles
from glassine.kernels.formula import Destination

# Chosen on bert-128, minilm-b16, minilm-int8 and resnet50.
_BLOCK_BYTES = 200_000
_GROUP_BYTES = {f32: 64_000, i32: 26_000}
_RESIDENT_BYTES = 200_000
_PANEL_BYTES = 100_000
_GROUP_COLUMNS = 256
_LEAST_ROWS, _MOST_ROWS = 64, 192

Cut: TypeAlias = Callable[[Index, Index, Index], tiles.Operand]
"""From a row of a block, a start and a length along the depth, to the left operand of a tile."""


class Rows(Protocol):
    """The left operand of a product. Its depth counts words, as in `tiles`."""

    @property
    def dtype(self) -> DType:
        """What the words are made of."""

    @property
    def grain(self) -> Dim:
        """The depth may be cut only at multiples of this."""

    @property
    def footprint(self) -> Dim:
        """How many words each further row brings into the cache."""

    def reader(self, capacity: int, shape: Shape) -> Callable[[tuple[Index, ...], Index, Index], Cut]:
        """Set up to read blocks of at most `capacity` rows, each given by its outer index, first row and row count."""


@dataclass(frozen=True)
class Matrix:
    """Rows that lie in memory, as `a[..., row, depth]`. Each is read up to the end of its last word."""

    a: Tensor
    grain: Dim = 16

    @property
    def dtype(self) -> DType:
        return self.a.dtype

    @property
    def footprint(self) -> Dim:
        return self.a.shape[-1] // tiles.per_word(self.dtype)

    def reader(self, capacity: int, shape: Shape) -> Callable[[tuple[Index, ...], Index, Index], Cut]:
        each = tiles.per_word(self.dtype)

        def block(outer: tuple[Index, ...], first: Any, count: Index) -> Cut:
            def cut(row: Index, start: Index, depth: Index) -> Tensor:
                return self.a[outer].sliced(0, first + row, tiles.ROWS).sliced(1, start * each, depth * each)

            return cut

        return block


@dataclass(frozen=True)
class Stage:
    """A task's own copy of a block of rows, in the form that another arithmetic than the plain one wants."""

    fill: Callable[[Cut, Index], None]
    """Copy so many rows."""
    cut: Cut
    finish: Callable[[Index, Index], Callable[[Number, Lanes], Number]]
    """For a row and a first column, the function that turns a tile's sums at some further columns into results."""


class Staging(Protocol):
    """An arithmetic that needs a `Stage`."""

    @property
    def grain(self) -> int:
        """The depth of the panels may be cut only at multiples of this."""

    def stage(self, capacity: int, pass_depth: Dim) -> Stage:
        """Set up a stage for at most `capacity` rows, which are summed `pass_depth` words at a time."""


def runs(a: tiles.Operand) -> Iterator[tuple[Any, Tensor]]:
    """Loop over the pieces of the first row of `a`, each with the place along the depth where it starts."""
    if isinstance(a, tiles.Pointers):
        for tap in loop(a.table.shape[0]):
            yield tap * a.depth, Tensor.dense(a.table[tap, 0], f32, (a.depth,))
    else:
        yield 0, a[0]  # type: ignore[index]


@dataclass(frozen=True)
class Blocking:
    """How a product is cut: the most `rows` and `panels` of a task, and the `depth` of one pass over them."""

    rows: int
    panels: int
    depth: Dim
    streams: bool
    """Whether the weights are too large to stay in L2."""

    @staticmethod
    def of(b: Tensor, footprint: Dim, grain: Dim, height: int) -> Blocking:
        panels, depth, width = b.shape[-3:]
        panel_bytes = max(dims.estimate(depth * width, 256), 1) * f32.itemsize
        count = max(dims.estimate(panels, 256), 1)
        passes = -(-panel_bytes // _PANEL_BYTES) if isinstance(depth, int) and isinstance(grain, int) else 1
        cut = dims.minimum(dims.round_up(dims.ceildiv(depth, passes), grain), depth) if passes > 1 else depth  # type: ignore[arg-type]
        most = max(1, min(_GROUP_BYTES[b.dtype] * passes // panel_bytes, _GROUP_COLUMNS // dims.estimate(width)))
        group = -(-count // -(-count // most))
        streams = count * panel_bytes > _RESIDENT_BYTES
        fitting = _BLOCK_BYTES // (max(dims.estimate(footprint, 256), 1) * f32.itemsize)
        rows = min(max(fitting, _LEAST_ROWS), _MOST_ROWS) if streams else 48
        return Blocking(-(-rows // height) * height, group, cut, streams)


@kernel
def gemm(a: Rows, b: In, y: Destination, staging: Staging | None = None, *, small: bool = False) -> None:
    """y[..., row, :] = a[..., row, :] @ b[...], with b packed as [..., panel, depth, column].

    `small` is as in `tiles.multiply`.
    """
    *batch, rows, columns = y.shape
    panels, depth, width = b.shape[-3:]
    full = tiles.height(a.dtype)
    most = Blocking.of(b, depth, staging.grain, full) if staging else Blocking.of(b, a.footprint, a.grain, full)
    blocks, groups, one_pass = dims.ceildiv(rows, most.rows), dims.ceildiv(panels, most.panels), most.depth == depth
    span, staged = most.panels * width, memo()
    sums = scratch(b.dtype, tiles.ROWS if one_pass else most.rows + tiles.ROWS, span)
    read, stage = a.reader(most.rows, y.shape), staging and staging.stage(most.rows, most.depth)
    cost = dims.minimum(rows, most.rows) * span * (depth + 2 * y.cycles) // (2 * target().lanes)

    for *outer, block, group in parallel(*batch, blocks, groups, cost=cost):
        first, count = tiles.split(rows, blocks, block)
        cut, out = read(tuple(outer), first, count), y[tuple(outer)].viewed(lambda t: t.sliced(0, first, count))  # noqa: B023
        if stage:
            with when_new(staged, (*outer, block), (*batch, blocks)):
                stage.fill(cut, count)
            cut = stage.cut
        used = most.panels if panels % most.panels == 0 else at_most(panels - group * most.panels, most.panels)
        filled = columns if groups == 1 else span if columns % span == 0 else at_most(columns - group * span, span)
        out = out.viewed(lambda t: t.sliced(1, group * span, filled))  # noqa: B023
        pace = tiles.pace((count + full - 1) // full, width) if most.streams else 0

        for start in loop(1) if one_pass else loop(0, depth, most.depth):
            length = depth if one_pass else at_most(depth - start, most.depth)
            weights = b[tuple(outer)].sliced(0, group * most.panels, used).sliced(1, start, length)
            following = weights.address(0, used * length)
            for tile, row, height in tiles.cover(count, full):
                c = sums if one_pass else sums.sliced(0, row, tiles.ROWS)
                is_last = True if one_pass else start + length == depth
                with when(is_last):
                    _prefetch_formula(out, row, height)
                ahead = following + tile * pace * (used * length // tiles.stride(width))
                by_panel = Tensor(c.base, c.dtype, (used, tiles.ROWS, width), (width, span, 1), c.offset)
                left = cut(row, start, length)
                tiles.multiply(left, height, weights, by_panel, add=start, ahead=ahead, pace=pace, small=small)
                with when(is_last):
                    for i in loop(height):
                        finish = stage and stage.finish(row + i, group * span)
                        for j in lanes(filled, width=(4 if y.y.dtype.itemsize == 1 else 2) * target().lanes):
                            out[row + i, j] = finish(c[i, j], j) if finish else c[i, j]


def _prefetch_formula(out: Destination, row: Any, height: Index) -> None:
    """Fetch what the formula will read and write for a tile, while the tile is being multiplied."""
    for i in loop(height):
        for tensor in out.tensors:
            if tensor.strides[0] != 0 and tensor.strides[1] == 1:
                for j in loop(0, out.shape[1], tiles.LINE // tensor.dtype.itemsize):
                    tensor.prefetch(row + i, j)
