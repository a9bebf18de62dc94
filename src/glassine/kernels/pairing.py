"""Winograd's inner product: more products a cycle than the multipliers alone can do.

    a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) - a₀a₁ - b₀b₁

The last two terms belong to a row of A and to a column of B, so they are summed once and not for each result. Two
products then cost one multiply-add and two additions. Where a core's adders are apart from its multipliers, a tile
pairs two of every three products, keeps both kinds of unit full, and runs at up to 1.5 times the multiply-add peak.

The sums mix A with B, so the two must be of one magnitude: the rows and columns of B and the rows of A are scaled by
powers of two. The error is then that of a plain sum times about three, measured against the norms of the row and the
column. For weights with many zeros those norms say too little, so they are not paired; nor is a block of rows that
holds an infinity, a NaN, or a row too large or too small to square.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassine import dims
from glassine.dtypes import f32, i32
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
    variable,
    vector,
)
from glassine.jit.compiler import Code
from glassine.jit.direct import run
from glassine.jit.launch import invoke, routine
from glassine.jit.numbers import Index, at_most
from glassine.jit.tensor import memory
from glassine.kernels import tiles
from glassine.kernels.gemm import Cut, Stage

_ROW_SQUARE = 0.25
"""The mean square that a row of A is scaled to. It is less than B's 1, since a₀a₁ adds up where A is all positive."""
_TAME = (1e-30, 1e30)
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

    def stage(self, capacity: int) -> Stage:
        depth: Any = self.of_depth.shape[0]
        width = target().lanes
        padded = -(-depth // (3 * width)) * 3 * width
        # An odd number of cache lines keeps the rows of a tile in different sets.
        rows, notes = scratch(f32, capacity, (padded // width + 1 | 1) * width), scratch(f32, capacity + 1, 2)
        all_tame = notes[capacity]

        def fill(cut: Cut, count: Index) -> None:
            a: Any = cut(0, 0, depth)
            code = _stage_windows() if isinstance(a, tiles.Pointers) else _stage_rows()
            staged = rows.address(), rows.strides[0], padded, notes.address()
            all_tame[0] = invoke(code, count, *tiles.pieces(a), self.of_depth.address(), *staged).to(f32)

        def cut(row: Index, start: Index, length: Any) -> tiles.Pairs:
            return tiles.Pairs(rows.sliced(0, row, tiles.ROWS).sliced(1, start, length), all_tame[0] != 0.0)

        def finish(row: Index, first: Any) -> Callable[[Number, Lanes], Number]:
            paired, scale = all_tame[0], notes[row, 0]
            own = select(paired != 0.0, notes[row, 1], 0.0)
            scales, pairs = self.of_columns[0], self.of_columns[1]
            return lambda total, j: (total - own - paired * pairs[j + first]) * scale * scales[j + first]

        return Stage(fill, cut, finish)


def _staging(through_pointers: bool) -> Callable[[], Code]:
    @routine
    def stage(
        count: Number, a: Number, stride: Number, taps: Number, length: Number, of_depth: Number,
        rows: Number, pitch: Number, padded: Number, notes: Number,
    ) -> Number:  # fmt: skip
        """Copy and scale `count` rows, note each one's scale and sum of a₀a₁, and say whether all are tame."""
        staged, noted = Tensor(rows, f32, (count, padded), (pitch, 1)), Tensor(notes, f32, (count, 2), (2, 1))
        width, depth, tame = target().lanes, taps * length, variable(True)
        inverse = 1.0 / (_ROW_SQUARE * depth.to(f32))
        for first in loop(0, count, tiles.ROWS):
            stop = at_most(first + tiles.ROWS, count)
            for i in loop(first, stop):
                for start in loop(depth & -width, padded + width, width):
                    staged[i, Lanes(start, width)] = 0.0
                squares = accumulator(0.0, width=2 * width)
                for tap in loop(taps if through_pointers else 1):
                    piece = memory(a)[tap * stride + i] if through_pointers else memory(a, f32).address(i * stride)
                    for j in lanes(length, width=2 * width):
                        x = memory(piece, f32)[j] * memory(of_depth, f32)[j + tap * length]
                        staged[i, j + tap * length] = x
                        squares += x * x
                noted[i, 0] = total = squares.sum()
                tame.set(tame & (total > _TAME[0]) & (total < _TAME[1]))
            for i in loop(first, stop):
                noted[i, 0], factor = _root(noted[i, 0] * inverse)
                noted[i, 1] = _scale(staged[i], padded, factor)
        return tame

    return stage


_stage_rows, _stage_windows = _staging(False), _staging(True)


def _scale(row: Tensor, padded: Any, factor: Number) -> Number:
    """Multiply a row by `factor`, and return its sum of a₀a₁."""
    width = target().lanes
    sums = [accumulator(0.0) for _ in range(3)]
    for k in loop(0, padded, 3 * width):
        for phase, total in enumerate(sums):
            j = Lanes(k + phase * width, width)
            x = row[j]
            total += x * row[j + 1]
            row[j] = x * factor
    firsts = [vector([(phase * width + lane) % 3 == 0 for lane in range(width)]) for phase in range(3)]
    return select(firsts[0], sums[0], select(firsts[1], sums[1], sums[2])).sum() * factor * factor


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
    arrays["factors"][:] = 1 / roots
    run(_even_out.launch(views["panels"], views["factors"], views["columns"]), arrays, sizes)
    if (tiny - (padded - live.sum()))[scales > 0].mean() > _MOST_TINY * live.sum():
        return None
    greatest = roots.max()  # A's factors are at most 1, so that it cannot overflow
    return panels, (roots / greatest)[:depth].astype(np.float32), np.stack([scales * np.float32(greatest), pairs])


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
        pairs, tiny = ([accumulator(0.0) for _ in js] for _ in range(2))
        for k in loop(0, depth, 3):
            for j, factor, pair, few in zip(js, own, pairs, tiny):
                b = [panels[p, k + u, j] * factor * factors[k + u] for u in range(3)]
                pair += b[0] * b[1]
                for u, entry in enumerate(b):
                    panels[p, k + u, j] = entry
                    few += select(abs(entry) < _TINY, 1.0, 0.0)
        for j, pair, few in zip(js, pairs, tiny):
            columns[1, p, j], columns[2, p, j] = pair, few
