"""The rows of a paired product: each is scaled, judged, and given its sum of a₀a₁."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import f32, i64
from glassine.jit import (
    Lanes,
    Number,
    Tensor,
    accumulator,
    at_least,
    at_most,
    branch,
    clamp,
    lanes,
    loop,
    scratch,
    select,
    target,
    variable,
    vector,
    when,
)
from glassine.jit.compiler import Code
from glassine.jit.control import forever, give
from glassine.jit.launch import invoke, routine
from glassine.jit.numbers import Index
from glassine.jit.tensor import memory, odd_lines
from glassine.kernels.matmul.format import Packed, Stage, Work
from glassine.kernels.matmul.formats.float32 import Float32
from glassine.kernels.matmul.formats.paired.pattern import RUN, SQUARABLE, Pattern, root
from glassine.kernels.matmul.rows import Cut, Pointers, Rows, pieces
from glassine.kernels.matmul.tile import ROWS

_MOST_ERROR = 4.0
"""Over that of a plain sum."""

_SCALE, _PAIRED, _ORIGIN, _OWN = range(4)
_NOTES = 8


class ScaledRows(Stage):
    """Holds a block of rows, scaled. The extras of B are what each element of a row is multiplied by, and for each
    column its scale and then its sum of b₀b₁."""

    def __init__(self, a: Rows, b: Packed, capacity: int, pass_depth: Dim) -> None:
        super().__init__(a, b, capacity, pass_depth)
        self.pattern = Pattern.of_target()
        self.padded = dims.round_up(a.depth, self.pattern.span)
        self.rows, self.notes = scratch(f32, capacity, odd_lines(self.padded + 1)), scratch(f32, capacity, _NOTES)
        self.paired = scratch(i64, 1)
        """How many of the rows are paired."""

    def fill(self, cut: Cut, count: Index) -> None:
        a = cut(0, 0, self.a.depth)
        # How often a term can be rounded: in its own run, as the runs are added, and as it is paired and unpaired.
        in_run = (self.pattern.period - 1) * dims.minimum(self.pass_depth, RUN) // self.pattern.period
        roundings = in_run + dims.ceildiv(self.pass_depth, RUN) + dims.ceildiv(self.a.depth, self.pass_depth) + 12
        code = _stage_windows() if isinstance(a, Pointers) else _stage_rows()
        staged = self.rows.address(), self.rows.strides[0], self.padded, self.notes.address()
        self.paired[0] = invoke(code, count, *pieces(a), self.b.extras[0].address(), *staged, roundings)

    def multiply(self, cut: Cut, work: Work) -> None:
        paired = clamp(self.paired[0] - work.row, 0, work.height)
        for tile, first, count in ((self.b.format, 0, paired), (Float32(), paired, work.height - paired)):
            with when(count > 0):
                a = self.rows.sliced(0, first + work.row, count).sliced(1, work.start, work.b.shape[1])
                tile.multiply(a, count, work.b, work.c.sliced(1, first, count), work.start, work.prefetch)

    def origin(self, row: Index) -> Index:
        return self.notes[row, _ORIGIN].to(i64)

    def finish(self, row: Index, first: Any) -> Callable[[Number, Lanes], Number]:
        scale, paired = self.notes[row, _SCALE], self.notes[row, _PAIRED]
        owns = {pair: self.notes[row, _OWN + i] for i, pair in enumerate(self.pattern.firsts)}
        scales, pairs = self.b.extras[1][0], self.b.extras[1][1]

        def finish(total: Number, j: Lanes) -> Number:
            """`j` starts where a panel does."""
            own = select(vector([self.pattern.first(lane) == 0 for lane in range(j.width)]), owns[0], owns[max(owns)])
            return (total - own - paired * pairs[j + first]) * scales[j + first] * scale

        return finish


def _staging(through_pointers: bool) -> Callable[[], Code]:
    @routine
    def stage(
        count: Number, a: Number, stride: Number, taps: Number, length: Number, of_depth: Number,
        rows: Number, pitch: Number, padded: Number, notes: Number, roundings: Number,
    ) -> None:  # fmt: skip
        """Copy and scale `count` rows, and note each one's scale, its sum of a₀a₁, and whether to pair it.

        Return how many are paired.
        """
        staged, noted = Tensor(rows, f32, (count, padded), (pitch, 1)), Tensor.dense(notes, f32, (count, _NOTES))
        width, depth, pattern = target().lanes, taps * length, Pattern.of_target()
        inverse = 1.0 / depth.to(f32)
        for first in loop(0, count, ROWS):
            stop = at_most(first + ROWS, count)
            for i in loop(first, stop):
                for start in loop(depth & -width, padded + width, width):
                    staged[i, Lanes(start, width)] = 0.0
                squares, sizes = accumulator(0.0, width=2 * width), accumulator(0.0, width=2 * width)
                for tap in loop(taps if through_pointers else 1):
                    piece = memory(a)[tap * stride + i] if through_pointers else memory(a, f32).address(i * stride)
                    for j in lanes(length, width=2 * width):
                        x = memory(piece, f32)[j] * memory(of_depth, f32)[j + tap * length]
                        staged[i, j + tap * length] = x
                        squares += x * x
                        sizes += abs(x)
                noted[i, _SCALE], noted[i, _OWN] = squares.sum(), sizes.sum()
            for i in loop(first, stop):
                square, size = noted[i, _SCALE], noted[i, _OWN]
                scale, factor = root(square * inverse)
                owns, own_squares = _scale(staged[i], padded, factor)
                # Both errors are variances. A plain sum's is least if all of the row's weight lies in its last terms.
                of_b = depth.to(f32) * (1 / pattern.period)
                ours = (square * factor * factor + own_squares + of_b) * roundings.to(f32)
                plain = 0.5 * (size * factor) * (size * factor)
                paired = (square > SQUARABLE[0]) & (square < SQUARABLE[1]) & (ours <= _MOST_ERROR**2 * plain)
                noted[i, _SCALE] = select(size == 0.0, 0.0, scale)
                noted[i, _PAIRED], noted[i, _ORIGIN] = (paired | (size == 0.0)).to(f32), i
                for place, own in enumerate(owns, _OWN):
                    noted[i, place] = select(paired, own, 0.0)
        give(_partition(staged, noted))

    return stage


_stage_rows, _stage_windows = _staging(False), _staging(True)


def _partition(rows: Tensor, notes: Tensor) -> Number:
    """Exchange rows, with their notes, until the paired ones come first. Return how many those are."""
    front, back = variable(0), variable(rows.shape[0])
    with forever() as leave:
        leave(front == back)
        for is_paired in branch(notes[front, _PAIRED] != 0.0):
            if is_paired:
                front += 1
                continue
            back -= 1
            for x in (rows, notes):
                for j in lanes(select(notes[back, _PAIRED] != 0.0, x.shape[1], 0)):
                    x[front, j], x[back, j] = x[back, j], x[front, j]
    return front.snapshot()


def _scale(row: Tensor, padded: Any, factor: Number) -> tuple[list[Number], Number]:
    """Multiply a row by `factor`. Return each kind of column's sum of a₀a₁, and the greater sum of their squares."""
    width, pattern = target().lanes, Pattern.of_target()
    phases = range(0, pattern.span, width)
    totals, squares = ([accumulator(0.0) for _ in phases] for _ in range(2))
    for k in loop(0, padded, pattern.span):
        for phase, total, square in zip(phases, totals, squares):
            j = Lanes(k + phase, width)
            x = row[j] * factor
            product = x * (row[j + 1] * factor)
            total += product
            square += product * product
            row[j] = x

    def of_pairs(sums: Sequence[Number], first: int) -> Number:
        masks = (vector([(phase + lane) % pattern.period == first for lane in range(width)]) for phase in phases)
        parts = [select(mask, x, 0.0) for mask, x in zip(masks, sums)]
        return sum(parts[1:], parts[0]).sum()

    greatest = functools.reduce(at_least, (of_pairs(squares, first) for first in pattern.firsts))
    return [of_pairs(totals, first) for first in pattern.firsts], greatest
