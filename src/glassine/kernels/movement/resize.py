"""Resampling. A small launch tabulates each axis, and `resample` applies the tables."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from glassine.dims import Dim
from glassine.dtypes import DType, f32, f64, i64
from glassine.jit import (
    In,
    Number,
    Tensor,
    accumulator,
    at_least,
    at_most,
    clamp,
    kernel,
    lanes,
    loop,
    number,
    parallel,
    rint,
    select,
    variable,
)
from glassine.jit.math import floor
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.traversal import spans


@dataclass(frozen=True)
class Line:
    """Output position `o` lies at exactly (rise · o + base) / run in the input, and never before -1."""

    rise: Dim
    base: Dim
    run: Dim


@dataclass(frozen=True)
class FloatLine:
    """Output position `o` lies at (o + before) / scale - after in the input, computed in float32."""

    scale: float
    before: float
    after: float
    is_centred: bool
    """Whether the line is shifted so that the middle of the output meets the middle of the input."""
    rounds_up_above: float
    """The fraction of a coordinate above which the next element is the nearest."""


@dataclass(frozen=True)
class Filter:
    """The weight of a neighbour by its distance: a tent, or Keys' cubic with this coefficient."""

    cubic: float | None
    squeeze: float
    """Below 1, the filter is stretched over more neighbours."""
    excludes_outside: bool

    @property
    def reach(self) -> int:
        """How many neighbours on each side have weight."""
        return math.ceil((1 if self.cubic is None else 2) / self.squeeze)

    def __call__(self, distance: Number) -> Number:
        t, a = abs(distance) * self.squeeze, self.cubic
        if a is None:
            return at_least(1.0 - t, 0.0)
        far = select(t < 2.0, a * (t - 1.0) * (t - 2.0) * (t - 2.0), 0.0)
        return select(t <= 1.0, ((a + 2) * t - (a + 3)) * t * t + 1.0, far)


@dataclass(frozen=True)
class Taps:
    """Tables of shape [taps, output]: where each tap reads, and its weight unless it is the only one."""

    indices: Tensor
    weights: Tensor | None = None

    @property
    def count(self) -> int:
        """The number of taps."""
        return cast(int, self.indices.shape[0])

    def at(self, output: Any) -> list[tuple[Any, Any]]:
        """Return the index and the weight of each tap."""
        return [(self.indices[tap, output], self.weights and self.weights[tap, output]) for tap in range(self.count)]


@kernel
def tabulate(taps: Taps, size: Dim, line: Line, shape: Filter | None) -> None:
    """Fill the tables for an axis of `size`. Whatever the line, each index lies within it."""
    for o in parallel(taps.indices.shape[1], cost=20 * taps.count):
        place = number(o) * line.rise + line.base + line.run
        left = place // line.run - 1
        if shape is None or taps.weights is None:
            taps.indices[0, o] = clamp(left, 0, size - 1)
            continue
        fraction, weights = (place % line.run).to(f64) / number(line.run, f64), []
        for tap, offset in enumerate(range(1 - shape.reach, shape.reach + 1)):
            taps.indices[tap, o] = index = clamp(left + offset, 0, size - 1)
            weight = shape(fraction - float(offset))
            weights.append(select(index == left + offset, weight, 0.0) if shape.excludes_outside else weight)
        total = functools.reduce(operator.add, weights)
        for tap, weight in enumerate(weights):
            taps.weights[tap, o] = weight / select(total == 0.0, 1.0, total)


@kernel
def tabulate_stretched(taps: Taps, size: Dim, line: Line, shape: Filter, p: Dim, q: Dim) -> None:
    """Do `tabulate` with `shape` stretched by q / p, if that is above 1, over any even number of taps."""
    (count, output), weights = taps.indices.shape, taps.weights
    assert weights is not None
    squeeze = at_most(number(p, f64) / number(q, f64), 1.0)
    for o in parallel(output, cost=30 * count):
        place = number(o) * line.rise + line.base + line.run
        left, fraction = place // line.run - 1, (place % line.run).to(f64) / number(line.run, f64)
        total = variable(0.0, f64)
        for tap in loop(count):
            offset = number(tap) + 1 - count // 2
            taps.indices[tap, o] = index = clamp(left + offset, 0, size - 1)
            weight = shape((fraction - offset) * squeeze)
            weights[tap, o] = weight = select(index == left + offset, weight, 0.0) if shape.excludes_outside else weight
            total += weight
        for tap in loop(count):
            weights[tap, o] = weights[tap, o].to(f64) / select(total == 0.0, 1.0, total)


@kernel
def tabulate_nearest(taps: Taps, size: Dim, line: FloatLine, moves: Dim) -> None:
    """Fill the table of nearest elements for an axis of `size`. If `moves` is zero, each position reads its own."""
    output = taps.indices.shape[1]
    for o in parallel(output, cost=20):
        position, scale = number(o).to(f32), number(line.scale, f32)
        if line.is_centred:
            length = number(size).to(f32)
            offset = length * 0.5 * (1.0 - number(output).to(f32) / (scale * length))
            place = (offset.to(f64) + (position.to(f64) + line.before) / scale.to(f64) - line.after).to(f32)
        else:
            place = (position + line.before) / scale - line.after
        left = floor(place)
        nearest = left.to(i64) + (place - left > line.rounds_up_above).to(i64)
        taps.indices[0, o] = clamp(select(number(moves) == 0, number(o), nearest), 0, size - 1)


def _widened(x: Number, tables: tuple[Taps | None, ...]) -> Number:
    """Convert an element to the type of the weights, if there are any."""
    return x.to(next((table.weights.dtype for table in tables if table and table.weights), x.dtype))


def _narrowed(total: Number, dtype: DType) -> Number:
    """Round and limit an interpolated value, if it is to be an integer."""
    if not (total.dtype.is_float and dtype.is_integer):
        return total
    limits = np.iinfo(dtype.numpy)
    result: Number = clamp(rint(total), float(limits.min), float(limits.max))
    return result.to(dtype)


def _product(weights: Any) -> Any:
    present = [weight for weight in weights if weight is not None]
    return functools.reduce(operator.mul, present) if present else None


@kernel
def resample(x: In, tables: tuple[Taps | None, ...], y: Destination, dtype: DType) -> None:
    """y = the sum of x over each combination of taps, times their weights. An axis that stays has `None`."""

    def taps(table: Taps | None, output: Any) -> list[tuple[Any, Any]]:
        return [(output, None)] if table is None else table.at(output)

    reads = math.prod(table.count for table in tables if table)
    for row, start, count in spans(y.shape, y.cycles + reads * (2 if tables[-1] is None else 20)):
        corners = list(itertools.product(*map(taps, tables, row)))
        rows = [(x[tuple(i for i, _ in corner)], _product(w for _, w in corner)) for corner in corners]
        for j in lanes(count):
            columns = taps(tables[-1], j + start)
            terms = (_product((_widened(source[i], tables), weight, w)) for source, weight in rows for i, w in columns)
            y[*row, j + start] = _narrowed(functools.reduce(operator.add, terms), dtype)


@kernel
def resample_axis(x: In, axis: int, taps: Taps, y: Destination, dtype: DType) -> None:
    """Do `resample` along one axis, in a loop over its taps."""
    count, weights = taps.indices.shape[0], taps.weights
    assert weights is not None
    for row, start, length in spans(y.shape, y.cycles + 8 * (20 if axis == x.rank - 1 else 2)):
        for j in lanes(length):
            at, total = (*row, j + start), accumulator(0.0, weights.dtype)
            for tap in loop(count):
                value = x[*at[:axis], taps.indices[tap, at[axis]], *at[axis + 1 :]]
                total += value.to(weights.dtype) * weights[tap, at[axis]]
            y[at] = _narrowed(total.snapshot(), dtype)
