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

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import f32
from glassine.jit import (
    Lanes,
    Number,
    Tensor,
    Variable,
    at_most,
    loop,
    pinned,
    target,
)
from glassine.jit.numbers import Index
from glassine.jit.tensor import local
from glassine.kernels.matmul.format import Format, Product, merge_taps
from glassine.kernels.matmul.formats.paired.packing import balance
from glassine.kernels.matmul.formats.paired.pattern import RUN, SQUARABLE, Pattern
from glassine.kernels.matmul.formats.paired.staging import ScaledRows
from glassine.kernels.matmul.rows import WORD, Rows
from glassine.kernels.matmul.tile import ROWS, Prefetcher, Sums

_TINY, _MOST_TINY = 2.0**-6, 0.15
"""Weights are paired if no more than this share of them is this small once scaled. Of Gaussian ones, 1% are."""
_SAMPLED_COLUMNS = 32
_SPEEDUPS = {16: 1.15, 8: 1.08}
"""What whole layers gain, by the lanes of a vector: on Zen 4 and Zen 5, and on Zen 3."""
_MANY_ROWS, _LARGE = 48, 640
"""Zen 3 gains from so many rows on. With fewer it loses, unless the weights are so large that memory sets the pace."""


class Paired(Format):
    """Half of the products, or two of every three, are paired."""

    name = "paired"
    note = "with paired products"
    keeps_sums_exact = False
    stage = ScaledRows

    @property
    def height(self) -> int:
        return Pattern.of_target().rows

    def together(self, rows: int, width: int) -> int:
        return 1 if target().lanes == pinned.WIDTH else super().together(rows, width)

    def obstacle(self, product: Product) -> str | None:
        if not target().has("fma"):
            return "its tile needs AVX2"
        if product.matrices != 1 or product.depth == 0 or self.width(product.columns) == target().lanes:
            return "it takes one matrix of more than a vector of columns"
        return None

    def veto(self, filters: np.ndarray) -> str | None:
        if not 0 < max(float(filters.max()), -float(filters.min())) ** 2 < SQUARABLE[1]:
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
        packed, *extras = balance(merge_taps(b)[(0,) * (b.ndim - 3)])
        return packed.reshape(*b.shape[:-3], *packed.shape), *extras

    def grain(self, a: Rows) -> Dim:
        return Pattern.of_target().stretch

    def footprint(self, a: Rows, steps: Dim) -> Dim:
        return steps

    def add_depth(self, sums: Sums, line: Callable[[Index], Tensor], b: Tensor, prefetcher: Prefetcher) -> None:
        """Two vectors of columns at a time is all that the registers hold."""
        lines, pattern = [line(i) for i in range(len(sums))], Pattern.of_target()
        starts = [start for start in range(pattern.stretch) if start % pattern.period % 2 == 0]
        for k in _in_runs(sums, b.shape[1], pattern.stretch):
            prefetcher.sweep(pattern.stretch // prefetcher.interval)
            steps = [replace(b[p], base=pinned.opaque(b.address(p, k)), offset=0) for p in range(b.shape[0])]
            for start, stop in itertools.pairwise([*starts, pattern.stretch]):
                terms, columns = range(start, stop), list(sums[0])
                pairs = {(p, j): pattern.first(cast(int, j.start)) == start % pattern.period for p, j in columns}
                each = 2 if len(terms) == 2 and len(columns) % 2 == 0 else len(columns)
                for first in range(0, len(columns), each):
                    some = sorted(columns[first : first + each], key=pairs.__getitem__)
                    weights = {(p, j): [steps[p][term, j] for term in terms] for p, j in some}
                    for row, words in zip(sums, lines):
                        a = [pinned.broadcast(words.base, k * WORD, term * WORD) for term in terms]
                        for column in some:
                            _add(row[column], a, weights[column], pairs[column])


def _in_runs(sums: Sums, depth: Any, step: int) -> Iterator[Any]:
    """Loop over the depth, and set the sums aside after each `RUN`."""
    totals, whole = [total for row in sums for total in row.values()], Lanes(0, target().lanes)
    aside = local(f32, len(totals), target().lanes)
    for i in range(len(totals)):
        aside[i, whole] = 0.0
    for start in loop(0, depth, RUN):
        yield from loop(start, at_most(start + RUN, depth), step)
        for i, total in enumerate(totals):
            aside[i, whole] += total
            total.set(0.0)
    for i, total in enumerate(totals):
        total.set(aside[i, whole])


def _add(total: Variable, a: Sequence[Number], b: Sequence[Number], is_paired: bool) -> None:
    """Add (a₀ + b₁)(a₁ + b₀), or else the products themselves."""
    for left, right in [(pinned.add(a[0], b[1]), pinned.add(a[1], b[0]))] if is_paired else zip(a, b):
        total.set(pinned.multiply_add(total, left, right))
