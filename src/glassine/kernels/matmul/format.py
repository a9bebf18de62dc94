"""What a number format tells the GEMM driver: how to pack, stage, accumulate and finish, and what its tile costs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import DType, f32
from glassine.jit import Kernel, Lanes, Number, Tensor, target
from glassine.jit.numbers import Index
from glassine.kernels.matmul import panels
from glassine.kernels.matmul.rows import WORD, Cut, Rows
from glassine.kernels.matmul.tile import Prefetch, Tile

BYTES_PER_CYCLE = 3.5
"""The rate at which one core gets weights from main memory. Fitted on resnet50 and piper."""


@dataclass(frozen=True)
class Product:
    """The sizes of a product, as a format judges it."""

    rows: int
    """In a typical run."""
    depth: Dim
    columns: Dim
    matrices: Dim = 1
    """How many right operands there are, each for rows of its own."""
    is_constant: bool = True
    """Whether the right operand is known while compiling."""
    fewest_rows: int = 1
    """In a small run."""

    @property
    def padded_columns(self) -> int:
        """The columns of all panels, in a typical run."""
        return dims.estimate(dims.round_up(self.columns, panels.width(self.columns)))

    @property
    def plain_cycles(self) -> float:
        """The cycles that one core takes in plain f32, at two multiply-adds a cycle or waiting for the weights."""
        words = dims.estimate(self.depth * self.matrices) * self.padded_columns
        return words * max(self.rows / (2 * target().lanes), WORD / BYTES_PER_CYCLE)


@dataclass(frozen=True)
class Packed:
    """The right operand of a product, as its format has packed it."""

    format: Format
    panels: Tensor
    """As `[..., panel, step, word]`, where a step along the depth is one row of words unless the format says more."""
    width: int
    """The columns of a panel."""
    extras: tuple[Tensor, ...] = ()
    """Whatever else `Format.pack` gave."""


@dataclass(frozen=True)
class Budget:
    """The limits of a task. The bytes are parts of the caches, chosen on bert-128, minilm-b16 and resnet50."""

    pass_bytes: int
    """Of one panel, in one pass along the depth."""
    group_bytes: int
    """Of all its panels, in one pass."""
    block_bytes: int
    """Of its rows."""
    columns: int = 256
    rows: tuple[int, int] = (64, 192)
    """The least and the most that share weights which stream from memory."""
    resident_rows: int = 48
    """The most, if the weights stay in L2."""


class Work(NamedTuple):
    """One call of a tile: `height` rows of a block from `row`, and the steps of `b`, which begin at `start`."""

    row: Index
    height: Index
    start: Index
    b: Tensor
    c: Tensor
    prefetch: Prefetch


class Stage:
    """How a task reads a block of rows. This one reads them where they lie; a subclass may keep a copy in scratch."""

    def __init__(self, a: Rows, b: Packed, capacity: int, pass_depth: Dim) -> None:
        """Set up for at most `capacity` rows, which are summed `pass_depth` steps at a time."""
        self.a, self.b, self.capacity, self.pass_depth = a, b, capacity, pass_depth

    def reserve(self, panels: int) -> None:
        """Set up for tasks of at most so many panels."""

    def running(self, rows: Dim) -> AbstractContextManager[None]:
        """Return the context in which a thread does its tasks, of a product of so many rows."""
        return nullcontext()

    def fill(self, cut: Cut, count: Index) -> None:
        """Take in a new block of so many rows."""

    def multiply(self, cut: Cut, work: Work) -> None:
        """Run one tile."""
        a = cut(work.row, work.start, work.b.shape[1])
        self.b.format.multiply(a, work.height, work.b, work.c, work.start, work.prefetch)

    def origin(self, row: Index) -> Index:
        """Return which row of the block a row of its tiles is."""
        return row

    def finish(self, row: Index, first: Index) -> Callable[[Number, Lanes], Number]:
        """Return the function from a row's sums, at some columns counted from `first`, to its results."""
        return lambda total, columns: total


@dataclass(frozen=True)
class Format(Tile):
    """A way to multiply: a tile, and all around it. The defaults are those of plain f32."""

    name: ClassVar[str]
    precision: ClassVar[str] = "f32"
    """What the factors are rounded to, as `compile` spells it."""
    note: ClassVar[str] = ""
    """What a step's description says of it, beyond the precision."""
    units: ClassVar[str] = ""
    """The format whose peak rate bounds it, unless that is the one named like its precision."""
    operand: ClassVar[DType] = f32
    """The type of the left operand in memory."""
    keeps_sums_exact: ClassVar[bool] = True
    """Whether it adds up the products themselves, so that sums which are exact in any order come out exact.

    If not, it must still keep out an input whose weights are all zero.
    """
    reads_strided_rows: ClassVar[bool] = False
    packer: ClassVar[Kernel[Any] | None] = None
    """Does what `pack` does at run time, into `[..., panel, tap, word, column]`, if the format can."""
    driver: ClassVar[Kernel[Any] | None] = None
    """Stands in for `gemm`, if the product is not one of panels."""
    granule: ClassVar[int] = 1
    """A tile costs as much as if its rows were rounded up to a multiple of this."""

    @property
    def stage(self) -> type[Stage]:
        """How its tasks read their rows."""
        return Stage

    def obstacle(self, product: Product) -> str | None:
        """Say why it cannot take a product of these sizes on this target, if so."""
        return None

    def veto(self, filters: np.ndarray) -> str | None:
        """Say why it cannot take the constant weights `[column, depth]`, if so. Only a would-be winner is asked."""
        return None

    def speedup(self, product: Product) -> float:
        """Return how many times as fast as plain f32 it is expected to be."""
        return 1.0

    def budget(self) -> Budget:
        """Return how large a task may be."""
        return Budget(target().l2_share(0.1), target().l1_share(1.33), target().l2_share(0.2))

    def cycles(self, rows: Dim, words: Dim) -> Dim:
        """Return roughly how long its tiles take for so many rows against so many words of panels."""
        return rows * words // (2 * target().lanes)

    def width(self, columns: Dim) -> int:
        """Return the columns of a panel."""
        return panels.width(columns)

    def pack(self, b: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the panels of `b[..., tap, depth, column]`, then any extras."""
        return (panels.pack(merge_taps(b), self.width(b.shape[-1])),)

    def grain(self, a: Rows) -> Dim:
        """Return the steps at whose multiples the depth may be cut into passes."""
        return a.grain

    def footprint(self, a: Rows, steps: Dim) -> Dim:
        """Return how many words each further row of a block brings into the cache."""
        return a.footprint


def merge_taps(b: np.ndarray) -> np.ndarray:
    """View `b[..., tap, depth, column]` with one axis for the whole depth."""
    *batch, taps, depth, columns = b.shape
    return b.reshape(*batch, taps * depth, columns)
