"""Winograd's inner product: more products a cycle than the multipliers alone can do.

    a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) - a₀a₁ - b₀b₁

The last two terms belong to a row of A and to a column of B, so they are summed once and not for each result. Two
products then cost one multiply-add and two additions. Where a core's adders are apart from its multipliers, a tile
pairs some of its products, keeps both kinds of unit busy, and runs at up to 1.5 times the multiply-add peak.

The sums mix A with B, so the two must be of one magnitude: the rows and columns of B and the rows of A are scaled by
powers of two. Each a₁ and b₁ also gets a fixed, random sign, or a₀a₁ would pile up where A is all positive.

The error then follows the norms of the row and the column, while a plain sum's is less where few terms count. So
weights with many tiny entries are not paired. Nor is a row of A whose error is expected to pass four times a plain
sum's, or that holds an infinity or a NaN. Each row is judged alone. The plain ones are moved to the end of their
block, so that tiles stay whole.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import f32, f64, i32, i64
from glassine.jit import (
    In,
    Lanes,
    Number,
    Out,
    Tensor,
    Variable,
    accumulator,
    at_least,
    at_most,
    branch,
    clamp,
    kernel,
    lanes,
    loop,
    number,
    parallel,
    pinned,
    scratch,
    select,
    target,
    variable,
    vector,
    when,
)  # fmt: skip
from glassine.jit.compiler import Code
from glassine.jit.control import forever, give
from glassine.jit.direct import on_this_machine, run
from glassine.jit.launch import invoke, routine
from glassine.jit.numbers import Index
from glassine.jit.tensor import local, memory, odd_lines
from glassine.kernels.matmul import panels
from glassine.kernels.matmul.format import Format, Packed, Product, Stage, Work, merge_taps
from glassine.kernels.matmul.formats.float32 import Float32
from glassine.kernels.matmul.rows import WORD, Cut, Pointers, Rows, pieces
from glassine.kernels.matmul.tile import ROWS, Prefetcher, Sums

_MOST_ERROR = 4.0
"""Over that of a plain sum."""
_SQUARABLE = (1e-30, 1e30)
"""The sums of squares that f32 can measure."""
_TINY, _MOST_TINY = 2.0**-6, 0.15
"""Weights are paired if no more than this share of them is this small once scaled. Of Gaussian ones, 1% are."""
_SAMPLED_COLUMNS = 32
_SPEEDUPS = {16: 1.15, 8: 1.08}
"""What whole layers gain, by the lanes of a vector: on Zen 4 and Zen 5, and on Zen 3."""
_MANY_ROWS, _LARGE = 48, 640
"""Zen 3 gains from so many rows on. With fewer it loses, unless the weights are so large that memory sets the pace."""

_RUN = 192
"""A tile starts its sums afresh after so many terms. They round less so, and more rows may be paired."""

_SCALE, _PAIRED, _ORIGIN, _OWN = range(4)
_NOTES = 8


class _Pattern(NamedTuple):
    """Which products are paired: of every `period` terms of a sum, the two from one of `firsts`.

    The vectors of a panel take the `firsts` in turn.
    """

    period: int
    firsts: tuple[int, ...]
    rows: int
    """Of a full tile."""
    stretch: int
    """The terms that one turn of the tile's loop adds."""

    @staticmethod
    def of_target() -> _Pattern:
        """With 16 registers there are none to add into. So a word of A first serves one vector plainly, and is then
        overwritten by its sum with the other."""
        return _Pattern(3, (0,), ROWS, 3) if target().registers > 16 else _Pattern(4, (0, 2), 5, 8)

    def first(self, column: int) -> int:
        """Return the first of the terms that a column of a panel pairs."""
        return self.firsts[column // target().lanes % len(self.firsts)]

    @property
    def span(self) -> int:
        """Terms that are whole periods, and as many vectors as hide the latency of a sum."""
        return self.period * target().lanes


class _ScaledRows(Stage):
    """Holds a block of rows, scaled. The extras of B are what each element of a row is multiplied by, and for each
    column its scale and then its sum of b₀b₁."""

    def __init__(self, a: Rows, b: Packed, capacity: int, pass_depth: Dim) -> None:
        super().__init__(a, b, capacity, pass_depth)
        self.pattern = _Pattern.of_target()
        self.padded = dims.round_up(a.depth, self.pattern.span)
        self.rows, self.notes = scratch(f32, capacity, odd_lines(self.padded + 1)), scratch(f32, capacity, _NOTES)
        self.paired = scratch(i64, 1)
        """How many of the rows are paired."""

    def fill(self, cut: Cut, count: Index) -> None:
        a = cut(0, 0, self.a.depth)
        # How often a term can be rounded: in its own run, as the runs are added, and as it is paired and unpaired.
        in_run = (self.pattern.period - 1) * dims.minimum(self.pass_depth, _RUN) // self.pattern.period
        roundings = in_run + dims.ceildiv(self.pass_depth, _RUN) + dims.ceildiv(self.a.depth, self.pass_depth) + 12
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


class Paired(Format):
    """Half of the products, or two of every three, are paired."""

    name = "paired"
    note = "with paired products"
    keeps_sums_exact = False
    stage = _ScaledRows

    @property
    def height(self) -> int:
        return _Pattern.of_target().rows

    def together(self, rows: int, width: int) -> int:
        return 1 if target().lanes == pinned.WIDTH else super().together(rows, width)

    def obstacle(self, product: Product) -> str | None:
        if not target().has("fma"):
            return "its tile needs AVX2"
        if product.matrices != 1 or product.depth == 0 or self.width(product.columns) == target().lanes:
            return "it takes one matrix of more than a vector of columns"
        return None

    def veto(self, filters: np.ndarray) -> str | None:
        if not 0 < max(float(filters.max()), -float(filters.min())) ** 2 < _SQUARABLE[1]:
            return "its weights are all zero, huge or not finite"
        sample = np.square(filters[:: max(len(filters) // _SAMPLED_COLUMNS, 1)], dtype=np.float32)
        for _ in range(2):  # even out the columns, then the rows
            means = sample.mean(1, keepdims=True) if sample.size else sample[:, :1]
            sample = (sample / np.where(means > 0, means, 1))[means.ravel() > 0].T
        return None if sample.size and (sample < _TINY**2).mean() <= _MOST_TINY else "too many of its weights are tiny"

    def speedup(self, product: Product) -> float:
        depth, columns = dims.fixed((product.depth, product.columns))
        # Cycles for each row. A full-width core saves less: it is also short of slots to issue the additions in.
        saved, spent = depth * columns / (48 if target().is_double_pumped else 128), 0.4 * depth + columns / 8 + 60
        pays = target().has_spare_adders and product.rows >= ROWS and saved > 2 * spent
        if target().lanes < pinned.WIDTH:  # the tile is short of loads too, and only whole ones gain
            pays &= saved > 4 * spent and product.rows >= _MANY_ROWS
            pays &= product.fewest_rows >= _MANY_ROWS or min(depth, columns) >= _LARGE
        return _SPEEDUPS[target().lanes] ** (1 if pays else -1)

    def pack(self, b: np.ndarray) -> tuple[np.ndarray, ...]:
        packed, *extras = _balance(merge_taps(b)[(0,) * (b.ndim - 3)])
        return packed.reshape(*b.shape[:-3], *packed.shape), *extras

    def grain(self, a: Rows) -> Dim:
        return _Pattern.of_target().stretch

    def footprint(self, a: Rows, steps: Dim) -> Dim:
        return steps

    def add_depth(self, sums: Sums, line: Callable[[Index], Tensor], b: Tensor, prefetcher: Prefetcher) -> None:
        """Two vectors of columns at a time is all that the registers hold."""
        lines, pattern = [line(i) for i in range(len(sums))], _Pattern.of_target()
        starts = [start for start in range(pattern.stretch) if start % pattern.period % 2 == 0]
        for k in _in_runs(sums, b.shape[1], pattern.stretch):
            prefetcher.sweep(pattern.stretch // prefetcher.interval)
            steps = [replace(b[p], base=pinned.opaque(b.address(p, k)), offset=0) for p in range(b.shape[0])]
            for start, stop in itertools.pairwise([*starts, pattern.stretch]):
                terms, columns = range(start, stop), list(sums[0])
                pairs = {(p, j): pattern.first(cast(int, j.start)) == start % pattern.period for p, j in columns}
                each = len(columns) if len(terms) == 1 else 2
                for some in (
                    sorted(columns[i : i + each], key=pairs.__getitem__) for i in range(0, len(columns), each)
                ):
                    weights = {(p, j): [steps[p][term, j] for term in terms] for p, j in some}
                    for row, words in zip(sums, lines):
                        a = [pinned.broadcast(words.base, k * WORD, term * WORD) for term in terms]
                        for column in some:
                            _add(row[column], a, weights[column], pairs[column])


def _in_runs(sums: Sums, depth: Any, step: int) -> Iterator[Any]:
    """Loop over the depth, and set the sums aside after each `_RUN`."""
    totals, whole = [total for row in sums for total in row.values()], Lanes(0, target().lanes)
    aside = local(f32, len(totals), target().lanes)
    for i in range(len(totals)):
        aside[i, whole] = 0.0
    for start in loop(0, depth, _RUN):
        yield from loop(start, at_most(start + _RUN, depth), step)
        for i, total in enumerate(totals):
            aside[i, whole] += total
            total.set(0.0)
    for i, total in enumerate(totals):
        total.set(aside[i, whole])


def _add(total: Variable, a: Sequence[Number], b: Sequence[Number], is_paired: bool) -> None:
    """Add (a₀ + b₁)(a₁ + b₀), or else the products themselves."""
    for left, right in [(pinned.add(a[0], b[1]), pinned.add(a[1], b[0]))] if is_paired else zip(a, b):
        total.set(pinned.multiply_add(total, left, right))


def _root(square: Number) -> tuple[Number, Number]:
    """Return a power of two near the root of `square`, and its reciprocal."""
    exponent = (((square.view(i32) >> 23) & 255) + 128) >> 1
    return (exponent << 23).view(f32), ((254 - exponent) << 23).view(f32)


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
        width, depth, pattern = target().lanes, taps * length, _Pattern.of_target()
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
                scale, factor = _root(square * inverse)
                owns, own_squares = _scale(staged[i], padded, factor)
                # Both errors are variances. A plain sum's is least if all of the row's weight lies in its last terms.
                of_b = depth.to(f32) * (1 / pattern.period)
                ours = (square * factor * factor + own_squares + of_b) * roundings.to(f32)
                plain = 0.5 * (size * factor) * (size * factor)
                paired = (square > _SQUARABLE[0]) & (square < _SQUARABLE[1]) & (ours <= _MOST_ERROR**2 * plain)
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
    width, pattern = target().lanes, _Pattern.of_target()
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


def _balance(b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the panels of `b[depth, column]` with even rows and columns, then the extras that `_ScaledRows` reads."""
    (depth, columns), pattern = b.shape, _Pattern.of_target()
    packed = panels.pack(b, panels.width(columns), dims.round_up(depth, pattern.stretch))
    count, padded, width = packed.shape
    arrays = {
        "panels": packed,
        "rows": np.zeros((count, padded), np.float32),
        "factors": np.zeros(padded, np.float32),
        "columns": np.zeros((2, count, width), np.float32),
    }
    sizes, (p, k) = {"p": count, "k": padded}, (dims.symbol("p"), dims.symbol("k"))
    shapes = {"panels": (p, k, width), "rows": (p, k), "factors": (k,), "columns": (2, p, width)}
    views = {name: Tensor.dense(name, f32, shape) for name, shape in shapes.items()}

    with on_this_machine():
        run(_survey.launch(views["panels"], views["rows"], views["columns"]), arrays, sizes)
    squares = arrays["rows"].sum(0, dtype=np.float64) / columns
    roots = np.exp2(np.rint(np.log2(np.maximum(squares, 1e-40)) / 2))
    seconds = np.isin(np.arange(padded) % pattern.period - 1, pattern.firsts)
    roots[seconds] *= np.random.default_rng(0).choice([-1, 1], seconds.sum())
    arrays["factors"][:] = 1 / roots
    firsts = tuple(map(pattern.first, range(width)))
    with on_this_machine():
        run(
            _even_out.launch(views["panels"], views["factors"], views["columns"], pattern.period, firsts), arrays, sizes
        )

    greatest = np.abs(roots).max()  # A's factors are at most 1, so that it cannot overflow
    of_depth, faint = (roots / greatest)[:depth].astype(np.float32), np.flatnonzero(squares[:depth] == 0)
    of_depth[faint[~b[faint].any(1)]] = 0  # an input that no column reads must not count in its row's scale
    scales, pairs = arrays["columns"].reshape(2, -1)
    return packed, of_depth, np.stack([scales * np.float32(greatest), pairs])


@kernel
def _survey(b: In, rows: Out, columns: Out) -> None:
    """Find the scale of each column, and each panel's part of the squares of the rows once the columns are scaled."""
    count, depth, wide = b.shape
    js = [Lanes(j, target().lanes) for j in range(0, wide, target().lanes)]
    for p in parallel(count):
        squares, sizes = ([accumulator(0.0) for _ in js] for _ in range(2))
        for k in loop(depth):
            for j, square, size in zip(js, squares, sizes):
                square += b[p, k, j] * b[p, k, j]
                size += abs(b[p, k, j])
        factors = []
        for j, square, size in zip(js, squares, sizes):
            scale, factor = _root(square / number(depth, f32))
            columns[0, p, j] = select(size == 0.0, 0.0, scale)
            factors.append(factor)
        for k in loop(depth):
            scaled = [b[p, k, j] * factor for j, factor in zip(js, factors)]
            rows[p, k] = sum((x * x for x in scaled[1:]), scaled[0] * scaled[0]).sum()


@kernel
def _even_out(b: Out, factors: In, columns: Out, period: int, firsts: tuple[int, ...]) -> None:
    """Scale the rows and the columns. Then sum each column's b₀b₁, where b₀ is at its `firsts` in each period."""
    count, depth, wide = b.shape
    js = [Lanes(j, target().lanes) for j in range(0, wide, target().lanes)]
    for p in parallel(count):
        own = [select(columns[0, p, j] == 0.0, 0.0, 1.0 / columns[0, p, j]) for j in js]
        pairs = [accumulator(0.0, f64) for _ in js]
        for k in loop(0, depth, period):
            for j, factor, pair, own_firsts in zip(js, own, pairs, np.reshape(firsts, (len(js), -1))):
                entries = [b[p, k + u, j] * factor * factors[k + u] for u in range(period)]
                for first in dict.fromkeys(firsts):
                    is_theirs = vector((own_firsts == first).tolist())
                    pair += select(is_theirs, entries[first] * entries[first + 1], 0.0).to(f64)
                for u, entry in enumerate(entries):
                    b[p, k + u, j] = entry
        for j, pair in zip(js, pairs):
            columns[1, p, j] = pair
