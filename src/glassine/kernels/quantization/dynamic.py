"""Dynamic quantisation: find the range of a tensor or of each row, then round it to bytes."""

from __future__ import annotations

from typing import Any

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import u8
from glassine.jit import (
    In,
    Out,
    accumulator,
    at_most,
    clamp,
    kernel,
    lanes,
    loop,
    maximum,
    minimum,
    number,
    parallel,
    rint,
    select,
    target,
    when,
)
from glassine.jit.bytes import round_to_bytes

_PIECE = 4096
_MOST_PIECES = 64


def pieces(x: In) -> Dim:
    """Return into how many pieces each run of `x[run, element]` is cut, for threads to share."""
    return dims.minimum(x.shape[1] // _PIECE + 1, dims.ceildiv(_MOST_PIECES, max(dims.estimate(x.shape[0], 1), 1)))


def _piece(size: Dim, count: Dim, index: Any) -> tuple[Any, Any]:
    each = dims.round_up(dims.ceildiv(size, count), 64)
    start = at_most(number(index) * each, size)
    return start, at_most(size - start, each)


@kernel
def find_ranges(x: In, ranges: Out) -> None:
    """ranges[run, piece] = the least and the greatest of zero and that piece of `x[run]`."""
    (runs, size), count, width = x.shape, ranges.shape[1], 4 * target().lanes
    for run, piece in parallel(runs, count, cost=size // (count * target().lanes)):
        start, length = _piece(size, count, piece)
        low, high = accumulator(0.0, width=width), accumulator(0.0, width=width)
        for j in lanes(length, width=width):
            value = x[run, j + start]
            low.set(at_most(value, low))
            high.set(maximum(high, value))  # a NaN stays here, and reaches the scale
        ranges[run, piece, 0], ranges[run, piece, 1] = low.min(), high.max()


@kernel
def quantize_to_range(x: In, ranges: In, y: Out, scale: Out, zero_point: Out) -> None:
    """Map the union of `ranges` onto 0 to 255, and `x` with it."""
    (runs, size), count = x.shape, ranges.shape[1]
    low, high = accumulator(0.0, width=1), accumulator(0.0, width=1)
    for run in loop(runs):
        for piece in loop(count):
            low.set(minimum(low, ranges[run, piece, 0]))
            high.set(maximum(high, ranges[run, piece, 1]))
    step = select(low == high, 1.0, (high - low) / 255.0)
    zero = rint(clamp(-low / step, 0.0, 255.0))
    for run, piece in parallel(dims.maximum(runs, 1), count, cost=5 * size // (count * target().lanes)):
        with when(number(run) + piece == 0):
            scale[()], zero_point[()] = step, zero.to(u8)
        start, length = _piece(size, count, piece)
        for j in lanes(select(number(run) < runs, length, 0), width=4 * target().lanes):
            y[run, j + start] = round_to_bytes(rint(x[run, j + start] / step) + zero, zero=0, to=u8)


@kernel
def quantize_rows(x: In, y: Out, steps: Out, *, factor: float, least: float, zero: int) -> None:
    """step = factor * max |x| + least, and y = round(x / step) + zero, for each row."""
    rows, length = x.shape
    width = 4 * target().lanes
    for i in parallel(rows, cost=6 * length // target().lanes):
        greatest = accumulator(0.0, width=width)
        for j in lanes(length, width=width):
            greatest.set(maximum(greatest, abs(x[i, j])))  # a NaN stays here, and reaches the step
        steps[i] = step = greatest.max() * factor + least
        inverse = 1.0 / step
        for j in lanes(length):
            y[i, j] = round_to_bytes(x[i, j] * inverse, zero=zero, to=u8)
