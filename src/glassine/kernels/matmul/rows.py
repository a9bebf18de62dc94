"""The left operand of a product, and how its rows are shared out.

Depth counts 32-bit *words*: one f32, or two bf16, two i16 or four bytes that are neighbours along the depth.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from glassine import dims
from glassine.dims import Dim, Shape
from glassine.dtypes import DType, f32
from glassine.jit import Tensor, at_least, at_most, loop, select
from glassine.jit.numbers import Index

WORD = 4
"""The bytes of a word."""


def per_word(dtype: DType) -> int:
    """Return how many elements make a word."""
    return WORD // dtype.itemsize


@dataclass(frozen=True)
class Pointers:
    """Rows given in pieces: `table[tap, row]` is the address of `depth` consecutive words."""

    table: Tensor
    depth: Index
    blank: Index = 0
    """The address of a piece that is all zeros, and need not be multiplied."""


Cut: TypeAlias = Callable[[Index, Index, Index], "Tensor | Pointers"]
"""From a row of a block, a start and a length along the depth, to those words of the rows from there on."""


class Rows(Protocol):
    """The left operand of a product."""

    @property
    def depth(self) -> Dim:
        """The words of a row."""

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
    def depth(self) -> Dim:
        return dims.ceildiv(self.a.shape[-1], per_word(self.a.dtype))

    @property
    def footprint(self) -> Dim:
        return self.depth

    def reader(self, capacity: int, shape: Shape) -> Callable[[tuple[Index, ...], Index, Index], Cut]:
        each = per_word(self.a.dtype)

        def block(outer: tuple[Index, ...], first: Any, count: Index) -> Cut:
            def cut(row: Index, start: Index, depth: Index) -> Tensor:
                return self.a[outer].sliced(0, first + row, capacity).sliced(1, start * each, depth * each)

            return cut

        return block


def pieces(a: Tensor | Pointers) -> tuple[Index, Index, Index, Index]:
    """Describe contiguous rows to a routine: an address and a stride, the pieces of a row, and the length of each."""
    if isinstance(a, Pointers):
        return a.table.address(), a.table.strides[0], a.table.shape[0], a.depth
    return a.address(), a.strides[0], 1, a.shape[-1]


def runs(a: Tensor | Pointers) -> Iterator[tuple[Any, Tensor]]:
    """Loop over the pieces of the first row of `a`, as words that pass for f32, each with the word where it starts."""
    if isinstance(a, Pointers):
        for tap in loop(a.table.shape[0]):
            yield tap * a.depth, Tensor.dense(a.table[tap, 0], f32, (a.depth,))
    elif a.dtype is f32:
        yield 0, a[0]
    else:
        yield 0, Tensor.dense(a.address(), f32, (a.shape[-1] // per_word(a.dtype),))


def split(count: Index, parts: Index, part: Index, granule: int = 1) -> tuple[Any, Any]:
    """Return the start and the length of one of `parts` nearly equal pieces of `count`, cut at whole granules."""
    granules = (count + granule - 1) // granule
    each, extra = granules // parts, granules % parts
    start, stop = ((index * each + at_most(index, extra)) * granule for index in (part, part + 1))
    return start, (stop if granule == 1 else at_most(stop, count)) - start


def cover(rows: Index, most: int, granule: int = 1) -> Iterator[tuple[Any, Any, Any]]:
    """Loop over the fewest tiles that cover `rows`: each one's number, first row and height.

    Their heights are nearly equal, unless they come in granules.
    """
    tiles = (rows + most - 1) // most
    each, extra = rows // at_least(tiles, 1), rows % at_least(tiles, 1)
    for tile in loop(tiles):
        if granule > 1:
            yield tile, tile * most, at_most(rows - tile * most, most)
        else:
            yield tile, tile * each + at_most(tile, extra), each + select(tile < extra, 1, 0)
