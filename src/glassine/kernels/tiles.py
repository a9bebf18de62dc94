"""The register tile: the inner loop of every matrix product, convolution and attention.

B comes in *panels*: a few vectors of columns, stored row after row. A is read where it lies, an element at a time. The
loop is one routine that all kernels call, so it is compiled once and a layer's own code stays small.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassine import dims
from glassine.dtypes import f32
from glassine.jit import In, Lanes, Number, Out, Tensor, accumulator, cases, kernel, loop, parallel, target, variable
from glassine.jit.compiler import Code
from glassine.jit.control import when
from glassine.jit.direct import aligned
from glassine.jit.launch import invoke, routine
from glassine.jit.numbers import Index, at_most, number, select
from glassine.jit.tensor import memory

ROWS = 6
"""The rows of a full tile. With `width()` columns, its sums take three quarters of the vector registers."""

_UNROLL = 4
_CHAINS = 8
_LINE = 64


def width() -> int:
    """Return the columns of a panel."""
    return target().lanes * target().registers // 8


def pack(b: np.ndarray) -> np.ndarray:
    """Lay `b[..., depth, columns]` out as `[..., panels, depth, width()]`, padded with zeros."""
    *batch, depth, columns = b.shape
    whole, rest = divmod(columns, width())
    packed = aligned((*batch, whole + bool(rest), depth, width()), b.dtype)
    packed[..., :whole, :, :] = b[..., : columns - rest].reshape(*batch, depth, whole, width()).swapaxes(-2, -3)
    if rest:
        packed[..., whole, :, :rest] = b[..., columns - rest :]
    return packed


@kernel
def pack_panels(b: In, packed: Out) -> None:
    """Do what `pack` does, at run time."""
    *batch, depth, columns = b.shape
    for *outer, panel, _ in parallel(*batch, packed.shape[-3], 1, cost=depth * (4 if b.strides[-1] == 1 else 20)):
        for k in loop(depth):
            row, count = (*outer, k), None if columns % width() == 0 else columns - number(panel) * width()
            packed[(*outer, panel, k, Lanes(0, width()))] = b[(*row, Lanes(panel * width(), width(), count))]


@dataclass(frozen=True)
class Pointers:
    """Rows of A given in pieces: `table[tap, row]` is the address of `depth` consecutive elements."""

    table: Tensor
    depth: Index


def multiply(
    a: Tensor | Pointers, rows: Index, b: Tensor, c: Tensor, *, add: Any = 0, ahead: Index = 0, pace: Index = 0
) -> None:
    """c[panel, row, :] = a[row, :] @ b[panel], for 1 to `ROWS` rows; with `add`, on top of what is in c.

    `a` may have a leading axis too, with other rows for each panel. Meanwhile memory from the address `ahead` is
    prefetched, `pace` bytes for each `stride()` rows of B.
    """
    source: tuple[Any, ...]
    if isinstance(a, Pointers):
        form, source = "pointers", (a.table.address(), 0, a.table.strides[0], a.table.shape[0], a.depth)
    else:
        form = "rows" if isinstance(a.strides[-1], int) and a.strides[-1] == 1 else "strided"
        source = (a.address(), *(0, *a.strides)[-3:], a.shape[-1])
    c.mark_written()
    panels = (b.address(), b.shape[0], b.strides[0])
    invoke(_tile(form)(), rows, *source, *panels, c.address(), *c.strides[:2], add, ahead, pace)


def stride() -> int:
    """Return how many rows of B go by between two prefetches."""
    return max(1, 2 * _LINE // (width() * f32.itemsize))


def pace(tiles: Index) -> Any:
    """Return the pace at which `tiles` passes over some panels prefetch as many bytes as those hold."""
    return at_most((stride() * width() * f32.itemsize + tiles - 1) // tiles, _LINE)


def split(count: Index, parts: Index, part: Index) -> tuple[Any, Any]:
    """Return the start and the length of one of `parts` nearly equal pieces of `count`."""
    each, extra = count // parts, count % parts
    start, stop = (index * each + at_most(index, extra) for index in (part, part + 1))
    return start, stop - start


@functools.cache
def _tile(form: str) -> Callable[[], Code]:
    @routine
    def tile(
        rows: Number, a: Number, a_panel: Number, a_stride: Number, step_or_taps: Number, depth: Number,
        b: Number, panels: Number, b_stride: Number, c: Number, c_panel: Number, c_row: Number,
        add: Number, ahead: Number, pace: Number,
    ) -> None:  # fmt: skip
        step = step_or_taps if form == "strided" else 1
        prefetched = variable(ahead)

        def across(panel: Number, count: int, height: int) -> None:
            """Multiply `height` rows by `count` panels at once."""
            out = Tensor(c, f32, (count, height, width()), (c_panel, c_row, 1), panel * c_panel)
            columns = [(p, Lanes(j, target().lanes)) for p in range(count) for j in range(0, width(), target().lanes)]
            sums = {(p, i, j): accumulator(0.0) for i in range(height) for p, j in columns}
            with when(add != 0):
                for index, total in sums.items():
                    total.set(out[index])

            def accumulate(lines: list[Tensor], weights: Tensor, k: Number) -> None:
                loaded = {(p, j): weights[p, k, j] for p, j in columns}
                for i, line in enumerate(lines):
                    element = line[k * step].splat(target().lanes)
                    for p, j in columns:
                        sums[p, i, j] += element * loaded[p, j]

            for tap in loop(step_or_taps if form == "pointers" else 1):
                if form == "pointers":
                    starts = [memory(a)[tap * a_stride + i] for i in range(height)]
                else:
                    starts = [memory(a, f32).address(panel * a_panel + i * a_stride) for i in range(height)]
                lines, first = [memory(start, f32) for start in starts], panel * b_stride + tap * depth * width()
                weights = Tensor(b, f32, (count, depth, width()), (b_stride, width(), 1), first)
                unrolled = depth & -_UNROLL if count == 1 else 0
                for k in loop(0, unrolled, _UNROLL):
                    for u in range(_UNROLL):
                        if u % stride() == 0:
                            memory(prefetched).prefetch(level=2)
                            prefetched.set(prefetched + pace)
                        accumulate(lines, weights, k + u)
                for k in loop(unrolled, depth):
                    accumulate(lines, weights, k)
            for index, total in sums.items():
                out[index] = total

        for height in cases(rows, range(1, ROWS + 1)):
            # One or two rows have too few sums to hide the latency of a multiply-add, so they take several panels.
            count = max(_CHAINS // (height * width() // target().lanes), 1)
            together = select(a_panel == 0, panels - panels % count, 0) if count > 1 else 0
            for panel in loop(0, together, count):
                across(panel, count, height)
            for panel in loop(together, panels):
                across(panel, 1, height)

    return tile


def count(size: dims.Dim) -> dims.Dim:
    """Return how many panels hold `size` columns."""
    return dims.ceildiv(size, width())
