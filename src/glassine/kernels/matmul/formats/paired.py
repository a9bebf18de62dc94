"""Winograd's inner product: more products a cycle than the multipliers alone can do.

    a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) - a₀a₁ - b₀b₁

The last two terms belong to a row of A and to a column of B, so they are summed once and not for each result. Two
products then cost one multiply-add and two additions. Where a core's adders are apart from its multipliers, a tile
pairs two of every three products, keeps both kinds of unit full, and runs at up to 1.5 times the multiply-add peak.

The sums mix A with B, so the two must be of one magnitude: the rows and columns of B and the rows of A are scaled by
powers of two. Each a₁ and b₁ also gets a fixed, random sign, or a₀a₁ would pile up where A is all positive.

The error then follows the norms of the row and the column, while a plain sum's is less where few terms count. So
weights with many tiny entries are not paired. Nor is a row of A whose error is expected to pass four times a plain
sum's, or that holds an infinity or a NaN. Each row is judged alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import f32, f64, i32
from glassine.jit import (
    In,
    Lanes,
    Number,
    Out,
    Tensor,
    accumulator,
    at_most,
    branch,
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
from glassine.jit.direct import on_this_machine, run
from glassine.jit.launch import invoke, routine
from glassine.jit.numbers import Index
from glassine.jit.tensor import memory, odd_lines
from glassine.kernels.matmul import panels
from glassine.kernels.matmul.format import Format, Packed, Product, Stage, Work, merge_taps
from glassine.kernels.matmul.formats.float32 import Float32
from glassine.kernels.matmul.rows import Cut, Pointers, Rows, pieces
from glassine.kernels.matmul.tile import ROWS, Prefetcher, Sums

_MOST_ERROR = 4.0
"""Over that of a plain sum."""
_SQUARABLE = (1e-30, 1e30)
"""The sums of squares that f32 can measure."""
_TINY, _MOST_TINY = 2.0**-6, 0.15
"""Weights are paired if no more than this share of them is this small once scaled. Of Gaussian ones, 1% are."""
_SAMPLED_COLUMNS = 32
_MOST_SPEEDUP = 1.15
"""What whole layers gain, on Zen 4 and Zen 5."""

_SCALE, _OWN, _PAIRED, _NOTES = range(4)


class _ScaledRows(Stage):
    """Holds a block of rows, scaled. The extras of B are what each element of a row is multiplied by, and for each
    column its scale and then its sum of b₀b₁."""

    def __init__(self, a: Rows, b: Packed, capacity: int, pass_depth: Dim) -> None:
        super().__init__(a, b, capacity, pass_depth)
        self.padded = dims.round_up(a.depth, 3 * target().lanes)
        self.rows, self.notes = scratch(f32, capacity, odd_lines(self.padded + 1)), scratch(f32, capacity + 1, _NOTES)

    def fill(self, cut: Cut, count: Index) -> None:
        a = cut(0, 0, self.a.depth)
        # How often a term can be rounded: in its own pass, as the passes are added, and as it is paired and unpaired.
        roundings = 2 * self.pass_depth // 3 + dims.ceildiv(self.a.depth, self.pass_depth) + 12
        code = _stage_windows() if isinstance(a, Pointers) else _stage_rows()
        staged = self.rows.address(), self.rows.strides[0], self.padded, self.notes.address()
        invoke(code, count, *pieces(a), self.b.extras[0].address(), *staged, roundings)

    def multiply(self, cut: Cut, work: Work) -> None:
        """Run each stretch of paired rows, or of plain ones, as a tile."""
        first, paired = variable(0), self.notes.transposed(1, 0)[_PAIRED].sliced(0, work.row, work.height)
        for i in loop(work.height):
            with when((i == number(work.height) - 1) | (paired[i] != paired[i + 1])):
                count = i + 1 - first
                a = self.rows.sliced(0, first + work.row, count).sliced(1, work.start, work.b.shape[1])
                for is_paired in branch(paired[i] != 0.0):
                    tile = self.b.format if is_paired else Float32()
                    tile.multiply(a, count, work.b, work.c.sliced(1, first, count), work.start, work.prefetch)
                first.set(i + 1)

    def finish(self, row: Index, first: Any) -> Callable[[Number, Lanes], Number]:
        scale, own, paired = (self.notes[row, note] for note in (_SCALE, _OWN, _PAIRED))
        scales, pairs = self.b.extras[1][0], self.b.extras[1][1]
        return lambda total, j: (total - own - paired * pairs[j + first]) * scales[j + first] * scale


class Paired(Format):
    """Two of every three products are paired."""

    name = "paired"
    note = "with paired products"
    keeps_sums_exact = False
    stage = _ScaledRows
    spans_panels = False

    def obstacle(self, product: Product) -> str | None:
        if target().lanes != pinned.WIDTH:
            return "its tile needs AVX-512"
        if product.matrices != 1 or product.depth == 0 or self.width(product.columns) == pinned.WIDTH:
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
        return _MOST_SPEEDUP if pays else 1 / _MOST_SPEEDUP

    def pack(self, b: np.ndarray) -> tuple[np.ndarray, ...]:
        packed, *extras = _balance(merge_taps(b)[(0,) * (b.ndim - 3)])
        return packed.reshape(*b.shape[:-3], *packed.shape), *extras

    def grain(self, a: Rows) -> Dim:
        return 3

    def footprint(self, a: Rows, steps: Dim) -> Dim:
        return steps

    def add_depth(self, sums: Sums, line: Callable[[Index], Tensor], b: Tensor, prefetcher: Prefetcher) -> None:
        """Add (a₀ + b₁)(a₁ + b₀) + a₂b₂. Two vectors of columns at a time is all that the registers hold."""
        lines, columns = [line(i) for i in range(len(sums))], list(sums[0])
        for k in loop(0, b.shape[1], 3):
            prefetcher.fetch(3)
            offset = k * 4
            for some in (columns[:2], columns[2:]) if len(columns) == 4 else (columns,):
                b0, b1 = ({(p, j): b[p, k + u, j] for p, j in some} for u in (0, 1))
                for row, words in zip(sums, lines):
                    a0, a1 = (pinned.broadcast(words.base, offset, u * 4) for u in (0, 1))
                    for j in some:
                        row[j].set(pinned.multiply_add(row[j], pinned.add(a0, b1[j]), pinned.add(a1, b0[j])))
            b2 = {(p, j): b[p, k + 2, j] for p, j in columns}
            for row, words in zip(sums, lines):
                a2 = pinned.broadcast(words.base, offset, 8)
                for j in columns:
                    row[j].set(pinned.multiply_add(row[j], a2, b2[j]))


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
        """Copy and scale `count` rows, and note each one's scale, its sum of a₀a₁, and whether to pair it."""
        staged, noted = Tensor(rows, f32, (count, padded), (pitch, 1)), Tensor.dense(notes, f32, (count, _NOTES))
        width, depth = target().lanes, taps * length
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
                own, own_squares = _scale(staged[i], padded, factor)
                # Both errors are variances. A plain sum's is least if all of the row's weight lies in its last terms.
                ours = (square * factor * factor + own_squares + depth.to(f32) * (1 / 3)) * roundings.to(f32)
                plain = 0.5 * (size * factor) * (size * factor)
                paired = (square > _SQUARABLE[0]) & (square < _SQUARABLE[1]) & (ours <= _MOST_ERROR**2 * plain)
                noted[i, _SCALE] = select(size == 0.0, 0.0, scale)
                noted[i, _OWN], noted[i, _PAIRED] = select(paired, own, 0.0), (paired | (size == 0.0)).to(f32)

    return stage


_stage_rows, _stage_windows = _staging(False), _staging(True)


def _scale(row: Tensor, padded: Any, factor: Number) -> tuple[Number, Number]:
    """Multiply a row by `factor`, and return the sum of its a₀a₁ and that of their squares."""
    width = target().lanes
    firsts = [vector([(phase * width + lane) % 3 == 0 for lane in range(width)]) for phase in range(3)]
    total, squares = accumulator(0.0), accumulator(0.0)
    for k in loop(0, padded, 3 * width):
        places = [Lanes(k + phase * width, width) for phase in range(3)]
        scaled = [row[j] * factor for j in places]
        # Three vectors hold one a₀ in each lane.
        a0, a1 = (
            select(firsts[0], x[0], select(firsts[1], x[1], x[2])) for x in (scaled, [row[j + 1] for j in places])
        )
        product = a0 * a1 * factor
        total += product
        squares += product * product
        for j, x in zip(places, scaled):
            row[j] = x
    return total.sum(), squares.sum()


def _balance(b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the panels of `b[depth, column]` with even rows and columns, then the extras that `_ScaledRows` reads."""
    depth, columns = b.shape
    packed = panels.pack(b, panels.width(columns), dims.round_up(depth, 3))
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
    roots[1::3] *= np.random.default_rng(0).choice([-1, 1], padded // 3)
    arrays["factors"][:] = 1 / roots
    with on_this_machine():
        run(_even_out.launch(views["panels"], views["factors"], views["columns"]), arrays, sizes)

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
def _even_out(b: Out, factors: In, columns: Out) -> None:
    """Scale the rows and the columns. Then sum each column's b₀b₁."""
    count, depth, wide = b.shape
    js = [Lanes(j, target().lanes) for j in range(0, wide, target().lanes)]
    for p in parallel(count):
        own = [select(columns[0, p, j] == 0.0, 0.0, 1.0 / columns[0, p, j]) for j in js]
        pairs = [accumulator(0.0, f64) for _ in js]
        for k in loop(0, depth, 3):
            for j, factor, pair in zip(js, own, pairs):
                three = [b[p, k + u, j] * factor * factors[k + u] for u in range(3)]
                pair += (three[0] * three[1]).to(f64)
                for u, entry in enumerate(three):
                    b[p, k + u, j] = entry
        for j, pair in zip(js, pairs):
            columns[1, p, j] = pair
