"""The register tile: the inner loop of every matrix product and convolution.

B comes in *panels*: a few vectors of columns, stored row after row. A is read where it lies, an element at a time. The
loop is one routine that all kernels call, so it is compiled once and a layer's own code stays small.

Depth counts 32-bit *words*. A word is one f32, or the two bf16, two i16 or four bytes that are neighbours along the
depth. Integers are summed in i32; unsigned bytes in A go with signed ones in B.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import DType, f32, i8, i16, i32, u8
from glassine.jit import (
    In,
    Lanes,
    Number,
    Out,
    Tensor,
    Variable,
    accumulator,
    cases,
    kernel,
    lanes,
    loop,
    parallel,
    pinned,
    target,
    variable,
)
from glassine.jit.bytes import dot, dot_shorts, dot_small, has_dot, widen
from glassine.jit.compiler import Code
from glassine.jit.control import branch, when
from glassine.jit.direct import aligned
from glassine.jit.launch import invoke, routine
from glassine.jit.numbers import Index, at_least, at_most, number, select
from glassine.jit.tensor import local, memory

ROWS = 6
"""The rows of a full tile. With `width()` columns, its sums take three quarters of the vector registers."""

_CHAINS = 8
_STRETCH = 64  # how many words of each row are widened at a time
LINE = 64


def height(dtype: DType) -> int:
    """Return the rows of a full tile. On Arm without a dot instruction, partial products need registers too."""
    return 4 if dtype is u8 and not (target().is_x86 or has_dot(target())) else ROWS


def per_word(dtype: DType) -> int:
    """Return how many elements make a word."""
    return i32.itemsize // dtype.itemsize


def width(columns: Dim | None = None) -> int:
    """Return the columns of the widest panel, or of the one that covers `columns` at the least cost."""
    lanes, most = target().lanes, target().registers // 8
    if not isinstance(columns, int):
        return lanes * most
    # A narrow panel loads A as often as a wide one, which costs about a third of a vector of columns.
    return lanes * min(range(most, 0, -1), key=lambda vectors: -(-columns // (vectors * lanes)) * (vectors + 0.35))


def pack(b: np.ndarray, panel: int = 0, depth: int = 0) -> np.ndarray:
    """Lay `b[..., rows, columns]` out as `[..., panels, depth, panel]`, padded with zeros."""
    *batch, rows, columns = b.shape
    panel = panel or width()
    whole, rest = divmod(columns, panel)
    packed = aligned((*batch, whole + bool(rest), depth or rows, panel), b.dtype)
    packed[..., :whole, :rows, :] = b[..., : columns - rest].reshape(*batch, rows, whole, panel).swapaxes(-2, -3)
    if rest:
        packed[..., whole, :rows, :rest] = b[..., columns - rest :]
    return packed


@kernel
def pack_panels(b: In, packed: Out) -> None:
    """Do what `pack` does, at run time."""
    *batch, depth, columns = b.shape
    wide: Any = packed.shape[-1]
    for *outer, panel, _ in parallel(*batch, packed.shape[-3], 1, cost=depth * (4 if b.strides[-1] == 1 else 20)):
        for k in loop(depth):
            row, count = (*outer, k), None if columns % wide == 0 else columns - number(panel) * wide
            packed[(*outer, panel, k, Lanes(0, wide))] = b[(*row, Lanes(panel * wide, wide, count))]


@dataclass(frozen=True)
class Pointers:
    """Rows of A given in pieces: `table[tap, row]` is the address of `depth` consecutive words."""

    table: Tensor
    depth: Index
    dtype: DType = f32


@dataclass(frozen=True)
class Pairs:
    """Rows of A, of a depth that 3 divides, to be summed as `kernels.pairing` describes where `paired` is not 0."""

    rows: Tensor
    paired: Tensor


@dataclass(frozen=True)
class Halves:
    """Rows of A in which, as in B, each word is two bf16."""

    rows: Tensor


Operand: TypeAlias = Tensor | Pointers | Pairs | Halves


def pieces(a: Tensor | Pointers) -> tuple[Any, ...]:
    """Describe rows to a routine: an address and a stride, the pieces of a row, and the length of each."""
    if isinstance(a, Pointers):
        return a.table.address(), a.table.strides[0], a.table.shape[0], a.depth
    return a.address(), a.strides[0], 1, a.shape[-1]


def multiply(
    a: Operand, rows: Index, b: Tensor, c: Tensor, *, add: Any = 0, ahead: Index = 0, pace: Index = 0,
    small: bool = False,
) -> None:  # fmt: skip
    """c[panel, row, :] = a[row, :] @ b[panel], for 1 to `ROWS` rows; with `add`, on top of what is in c.

    `a` may have a leading axis too, with other rows for each panel. Meanwhile memory from the address `ahead` is
    prefetched, `pace` bytes for each `stride` rows of B. `small` promises that the bytes of B suit `dot_small`.
    """

    def run(form: str, dtype: DType, *source: Any, first: Index = 0, count: Index = rows) -> None:
        panels, sums = (b.address(), b.shape[0], b.strides[0]), (c.address(0, first), *c.strides[:2])
        invoke(_tile(form, dtype, b.shape[-1], small)(), count, *source, *panels, *sums, add, ahead, pace)

    def described(matrix: Tensor) -> tuple[Any, ...]:
        return matrix.dtype, matrix.address(), *(0, *matrix.strides)[-3:], matrix.shape[-1] // per_word(matrix.dtype)

    c.mark_written()
    match a:
        case Pointers(table, depth, dtype):
            run("pointers", dtype, table.address(), 0, table.strides[0], table.shape[0], depth)
        case Pairs(matrix, paired):
            first = variable(0)
            for row in loop(rows):  # each run of rows of one kind is a tile
                with when((row == number(rows) - 1) | (paired[row] != paired[row + 1])):
                    part = described(matrix.sliced(0, first, ROWS))
                    for is_paired in branch(paired[row] != 0.0):
                        run("pairs" if is_paired else "rows", *part, first=first, count=row + 1 - first)
                    first.set(row + 1)
        case Halves(matrix):
            run("halves", *described(matrix))
        case Tensor():
            run("rows" if isinstance(a.strides[-1], int) and a.strides[-1] == 1 else "strided", *described(a))


def stride(panel: Any = 0) -> int:
    """Return how many rows of B go by between two prefetches."""
    return max(1, 2 * LINE // ((panel or width()) * f32.itemsize))


def pace(tiles: Index, panel: Any = 0) -> Any:
    """Return the pace at which `tiles` passes over some panels prefetch as many bytes as those hold."""
    return at_most((stride(panel) * (panel or width()) * f32.itemsize + tiles - 1) // tiles, 2 * LINE)


def split(count: Index, parts: Index, part: Index) -> tuple[Any, Any]:
    """Return the start and the length of one of `parts` nearly equal pieces of `count`."""
    each, extra = count // parts, count % parts
    start, stop = (index * each + at_most(index, extra) for index in (part, part + 1))
    return start, stop - start


def cover(rows: Index, most: int = ROWS) -> Iterator[tuple[Any, Any, Any]]:
    """Loop over the fewest tiles of nearly equal height that cover `rows`: each one's number, first row and height."""
    tiles = (rows + most - 1) // most
    each, extra = rows // at_least(tiles, 1), rows % at_least(tiles, 1)
    for tile in loop(tiles):
        yield tile, tile * each + at_most(tile, extra), each + select(tile < extra, 1, 0)


def count(size: Dim, panel: int = 0) -> Dim:
    """Return how many panels hold `size` columns."""
    return dims.ceildiv(size, panel or width())


Sums: TypeAlias = list[dict[tuple[int, Lanes], Variable]]
"""For each row of a tile, the sum of each vector of columns of each panel."""


def add_products(
    sums: Iterable[Iterable[Variable]],
    words: Iterable[Number],
    vectors: list[Number],
    accumulate: Callable[..., Number],
) -> None:
    """Add one step along the depth: each row's word of A times the vectors of B."""
    for row, word in zip(sums, words):
        everywhere = word.splat(target().lanes)
        for total, vector in zip(row, vectors):
            total.set(accumulate(total, everywhere, vector))


_ACCUMULATE: dict[DType, Callable[..., Number]] = {f32: lambda total, a, b: total + a * b, u8: dot, i16: dot_shorts}


def _small_product(total: Number, a: Number, b: Number) -> Number:
    return pinned.settled(dot_small(total, a, b))


def _widen_rows(line: Callable[[Index], Tensor], rows: int, start: Any, length: Any, shorts: Tensor) -> None:
    """shorts[row, parity, :] = the even or the odd bytes in so many words of a row, as i16."""
    for row in loop(rows):
        words = line(row).sliced(0, start, length)
        for j in lanes(length):
            for parity in (0, 1):
                shorts[row, parity, Lanes(j.start, j.width)] = widen(words[j].view(u8), parity).view(i32)


def _widened_products(sums: Sums, shorts: Tensor, b: Tensor, k: Any) -> None:
    """Add the products of bytes as those of i16. Only B is widened here, once for all the rows."""
    for parity in (0, 1):
        vectors = [widen(b[p, k, j].view(i8), parity) for p, j in sums[0]]
        add_products(map(dict.values, sums), (shorts[i, parity, k] for i in range(len(sums))), vectors, dot_shorts)


def _paired_products(sums: Sums, lines: list[Tensor], b: Tensor, k: Any) -> None:
    """Add (a₀ + b₁)(a₁ + b₀) + a₂b₂. Two vectors of columns at a time is all that the registers hold."""
    columns, offset = list(sums[0]), k * 4
    for some in (columns[:2], columns[2:]) if len(columns) == 4 else (columns,):
        b0, b1 = ({(p, j): b[p, k + u, j] for p, j in some} for u in (0, 1))
        for row, line in zip(sums, lines):
            a0, a1 = (pinned.broadcast(line.base, offset, u * 4) for u in (0, 1))
            for j in some:
                row[j].set(pinned.multiply_add(row[j], pinned.add(a0, b1[j]), pinned.add(a1, b0[j])))
    b2 = {(p, j): b[p, k + 2, j] for p, j in columns}
    for row, line in zip(sums, lines):
        a2 = pinned.broadcast(line.base, offset, 8)
        for j in columns:
            row[j].set(pinned.multiply_add(row[j], a2, b2[j]))


@functools.cache
def _tile(form: str, dtype: DType, wide: int, small: bool) -> Callable[[], Code]:
    word = f32 if dtype is f32 else i32
    accumulate = pinned.dot_bf16 if form == "halves" else _small_product if small else _ACCUMULATE[dtype]

    @routine
    def tile(
        rows: Number, a: Number, a_panel: Number, a_stride: Number, step_or_taps: Number, depth: Number,
        b: Number, panels: Number, b_stride: Number, c: Number, c_panel: Number, c_row: Number,
        add: Number, ahead: Number, pace: Number,
    ) -> None:  # fmt: skip
        lanes, prefetched = target().lanes, variable(ahead)
        widens = accumulate is dot and target().is_x86 and not has_dot(target())
        shorts = local(i32, ROWS, 2, _STRETCH) if widens else None

        def prefetch(steps: int = 1) -> None:
            """Fetch the share of so many steps. A second line each costs 1%, so only a pace that needs it pays."""
            with when(pace > LINE):
                for step in range(steps):
                    memory(prefetched + step * pace, u8).prefetch(LINE, level=2)
            for _ in range(steps):
                memory(prefetched).prefetch(level=2)
                prefetched.set(prefetched + pace)

        def steps(length: Number) -> Iterator[Any]:
            """Loop over so many rows of B, unrolled from one prefetch to the next."""
            unroll = stride(wide)
            unrolled = length - length % unroll if unroll > 1 else length
            for k in loop(0, unrolled, unroll):
                prefetch()
                yield from (k + u for u in range(unroll))
            yield from loop(unrolled, length) if unroll > 1 else ()

        def line(panel: Number, tap: Index, row: Index) -> Tensor:
            """Return the words of one piece of a row of A."""
            if form == "pointers":
                start = memory(a)[tap * a_stride + row]
            else:
                start = memory(a, dtype).address(panel * a_panel + row * a_stride)
            start = pinned.opaque(start)  # or each step adds up the row's address again
            return Tensor(start, word, (depth,), (step_or_taps if form == "strided" else 1,))

        def along(sums: Sums, line: Callable[[Index], Tensor], weights: Tensor) -> None:
            """Add up the whole depth."""
            if shorts is not None and len(sums) > 1:  # one row shares nothing that would pay for the copy
                for start in loop(0, depth, _STRETCH):
                    length = number(at_most(depth - start, _STRETCH))
                    _widen_rows(line, len(sums), start, length, shorts)
                    for k in steps(length):
                        _widened_products(sums, shorts, weights.sliced(1, start, length), k)
                return
            lines = [line(i) for i in range(len(sums))]
            if form == "pairs":
                for k in loop(0, depth, 3):
                    prefetch(3)
                    _paired_products(sums, lines, weights, k)
            else:
                for k in steps(depth):
                    vectors = [weights[p, k, j] for p, j in sums[0]]
                    add_products(map(dict.values, sums), (words[k] for words in lines), vectors, accumulate)

        def across(panel: Number, count: int, height: int) -> None:
            """Multiply `height` rows by `count` panels at once."""
            out = Tensor(c, word, (count, height, wide), (c_panel, c_row, 1), panel * c_panel)
            columns = [(p, Lanes(j, lanes)) for p in range(count) for j in range(0, wide, lanes)]
            sums = [{column: accumulator(0, word) for column in columns} for _ in range(height)]
            places = [(total, (p, i, j)) for i, row in enumerate(sums) for (p, j), total in row.items()]
            for tap in loop(step_or_taps if form == "pointers" else 1):
                first = panel * b_stride + tap * depth * wide
                weights = Tensor(b, word, (count, depth, wide), (b_stride, wide, 1), first)
                along(sums, functools.partial(line, panel, tap), weights)
            with when(add != 0):  # last, since a sum of short sums rounds less than one long sum
                for total, index in places:
                    total += out[index]
            for total, index in places:
                out[index] = total

        for size in cases(rows, range(1, height(dtype) + 1)):
            # One or two rows have too few sums to hide the latency of a multiply-add, so they take several panels.
            count = max(_CHAINS // (size * wide // lanes), 1) if wide == width() and form != "pairs" else 1
            together = select(a_panel == 0, panels - panels % count, 0) if count > 1 else 0
            for panel in loop(0, together, count):
                across(panel, count, size)
            for panel in loop(together, panels):
                across(panel, 1, size)

    return tile
