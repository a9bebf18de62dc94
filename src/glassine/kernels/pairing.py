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

import math
from collections.abc import Callable
from dataclasses import dataclass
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
    kernel,
    lanes,
    loop,
    number,
    parallel,
    scratch,
    select,
    target,
    vector,
)
from glassine.jit.compiler import Code
from glassine.jit.direct import run
from glassine.jit.launch import invoke, routine
from glassine.jit.numbers import Index, at_most
from glassine.jit.tensor import memory
from glassine.kernels import tiles
from glassine.kernels.gemm import Cut, Stage

_SQUARABLE = (1e-30, 1e30)
"""The sums of squares for which a row can be measured."""
_MOST_ERROR = 4.0
_SCALE, _OWN, _PAIRED, _NOTES = range(4)
_TINY, _MOST_TINY = 2.0**-6, 0.15
"""Weights are paired if no more than this share of them is this small once scaled. Of Gaussian ones, 1% are."""


def pays(depth: int, columns: int) -> bool:
    """Say whether pairing is expected to make a product faster on this CPU."""
    # Cycles for each row. A full-width core saves less: it is also short of slots to issue the additions in.
    saved, spent = depth * columns / (48 if target().is_double_pumped else 128), 0.4 * depth + columns / 8 + 60
    return target().has_spare_adders and tiles.width(columns) > target().lanes and saved > 2 * spent


def _root(square: Number) -> tuple[Number, Number]:
    """Return a power of two near the root of `square`, and its reciprocal."""
    exponent = (((square.view(i32) >> 23) & 255) + 128) >> 1
    return (exponent << 23).view(f32), ((254 - exponent) << 23).view(f32)


@dataclass(frozen=True)
class Pairing:
    """Stages rows for weights that `balance` has scaled."""

    of_depth: Tensor
    """What each element of a row of A is multiplied by."""
    of_columns: Tensor
    """For each column of B, its scale and then its sum of b₀b₁."""

    grain: int = 3

    def stage(self, capacity: int, pass_depth: Dim) -> Stage:
        depth: Any = self.of_depth.shape[0]
        width = target().lanes
        padded = -(-depth // (3 * width)) * 3 * width
        # An odd number of cache lines keeps the rows of a tile in different sets.
        rows, notes = scratch(f32, capacity, (padded // width + 1 | 1) * width), scratch(f32, capacity + 1, _NOTES)
        # How often a term can be rounded: in its own pass, as the passes are added, and as it is paired and unpaired.
        roundings = 2 * pass_depth // 3 + dims.ceildiv(depth, pass_depth) + 12

        def fill(cut: Cut, count: Index) -> None:
            a: Any = cut(0, 0, depth)
            code = _stage_windows() if isinstance(a, tiles.Pointers) else _stage_rows()
            staged = rows.address(), rows.strides[0], padded, notes.address()
            invoke(code, count, *tiles.pieces(a), self.of_depth.address(), *staged, roundings)

        def cut(row: Index, start: Index, length: Any) -> tiles.Pairs:
            paired = notes.transposed(1, 0)[_PAIRED].sliced(0, row, tiles.ROWS)
            return tiles.Pairs(rows.sliced(0, row, tiles.ROWS).sliced(1, start, length), paired)

        def finish(row: Index, first: Any) -> Callable[[Number, Lanes], Number]:
            scale, own, paired = (notes[row, note] for note in (_SCALE, _OWN, _PAIRED))
            scales, pairs = self.of_columns[0], self.of_columns[1]
            return lambda total, j: (total - own - paired * pairs[j + first]) * scales[j + first] * scale

        return Stage(fill, cut, finish)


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
        for first in loop(0, count, tiles.ROWS):
            stop = at_most(first + tiles.ROWS, count)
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


def balance(b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Return the panels of `b[depth, column]` with even rows and columns, then the two operands of `Pairing`.

    Return `None` if these weights should not be paired.
    """
    depth, columns = b.shape
    panels = tiles.pack(b, tiles.width(columns), -(-depth // 3) * 3)
    count, padded, wide = panels.shape
    arrays = {
        "panels": panels,
        "rows": np.zeros((count, padded), np.float32),
        "factors": np.zeros(padded, np.float32),
        "columns": np.zeros((3, count, wide), np.float32),
    }
    sizes, (p, k) = {"p": count, "k": padded}, (dims.symbol("p"), dims.symbol("k"))
    shapes = {"panels": (p, k, wide), "rows": (p, k), "factors": (k,), "columns": (3, p, wide)}
    views = {name: Tensor.dense(name, f32, shape) for name, shape in shapes.items()}

    run(_survey.launch(views["panels"], views["rows"], views["columns"]), arrays, sizes)
    scales, pairs, tiny = arrays["columns"].reshape(3, -1)
    squares = arrays["rows"].sum(0, dtype=np.float64) / columns
    if not np.isfinite(squares).all() or not (live := squares > 0).any():
        return None
    roots = np.exp2(np.rint(np.log2(np.maximum(squares, 1e-40)) / 2))
    roots[1::3] *= np.random.default_rng(0).choice([-1, 1], padded // 3)
    arrays["factors"][:] = 1 / roots
    run(_even_out.launch(views["panels"], views["factors"], views["columns"]), arrays, sizes)
    if (tiny - (padded - live.sum()))[scales > 0].mean() > _MOST_TINY * live.sum():
        return None
    greatest = np.abs(roots).max()  # A's factors are at most 1, so that it cannot overflow
    of_depth = (roots / greatest)[:depth].astype(np.float32)
    dead = np.flatnonzero(~live[:depth])
    of_depth[dead[~b[dead].any(1)]] = 0  # an input that no column reads must not count in its row's scale
    return panels, of_depth, np.stack([scales * np.float32(greatest), pairs])


@kernel
def _survey(panels: In, rows: Out, columns: Out) -> None:
    """Find the scale of each column, and each panel's part of the squares of the rows once the columns are scaled."""
    count, depth, wide = panels.shape
    js = [Lanes(j, target().lanes) for j in range(0, wide, target().lanes)]
    for p in parallel(count):
        squares, sizes = ([accumulator(0.0) for _ in js] for _ in range(2))
        for k in loop(depth):
            for j, square, size in zip(js, squares, sizes):
                square += panels[p, k, j] * panels[p, k, j]
                size += abs(panels[p, k, j])
        factors = []
        for j, square, size in zip(js, squares, sizes):
            scale, factor = _root(square / number(depth, f32))
            columns[0, p, j] = select(size == 0.0, 0.0, scale)
            factors.append(select(square < math.inf, factor, math.nan))
        for k in loop(depth):
            scaled = [panels[p, k, j] * factor for j, factor in zip(js, factors)]
            rows[p, k] = sum((x * x for x in scaled[1:]), scaled[0] * scaled[0]).sum()


@kernel
def _even_out(panels: Out, factors: In, columns: Out) -> None:
    """Scale the rows and the columns. Then sum each column's b₀b₁, and count its tiny entries."""
    count, depth, wide = panels.shape
    js = [Lanes(j, target().lanes) for j in range(0, wide, target().lanes)]
    for p in parallel(count):
        own = [select(columns[0, p, j] == 0.0, 0.0, 1.0 / columns[0, p, j]) for j in js]
        pairs, tiny = ([accumulator(0.0, dtype) for _ in js] for dtype in (f64, f32))
        for k in loop(0, depth, 3):
            for j, factor, pair, few in zip(js, own, pairs, tiny):
                b = [panels[p, k + u, j] * factor * factors[k + u] for u in range(3)]
                pair += (b[0] * b[1]).to(f64)
                for u, entry in enumerate(b):
                    panels[p, k + u, j] = entry
                    few += select(abs(entry) < _TINY, 1.0, 0.0)
        for j, pair, few in zip(js, pairs, tiny):
            columns[1, p, j], columns[2, p, j] = pair, few
