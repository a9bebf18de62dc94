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
    at_least,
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


def pieces(size: Dim) -> Dim:
    """Return into how many pieces a tensor is cut, for threads to share."""
    return dims.minimum(size // _PIECE + 1, _MOST_PIECES)


def _piece(x: In, count: Dim, index: Any) -> tuple[Any, Any]:
    each = dims.round_up(dims.ceildiv(x.size, count), 64)
    start = at_most(number(index) * each, x.size)
    return start, at_most(x.size - start, each)


@kernel
def find_ranges(x: In, ranges: Out) -> None:
    """ranges[piece] = the least and the greatest of zero and that piece of the vector `x`."""
    count, width = ranges.shape[0], 4 * target().lanes
    for piece in parallel(count, cost=x.size // (count * target().lanes)):
        start, length = _piece(x, count, piece)
        low, high = accumulator(0.0, width=width), accumulator(0.0, width=width)
        for j in lanes(length, width=width):
            value = x[j + start]
            low.set(at_most(value, low))
            high.set(maximum(high, value))  # a NaN stays here, and reaches the scale
        ranges[piece, 0], ranges[piece, 1] = low.min(), high.max()


@kernel
def quantize_to_range(x: In, ranges: In, y: Out, scale: Out, zero_point: Out) -> None:
    """Map the union of `ranges` onto 0 to 255, and `x` with it."""
    count = ranges.shape[0]
    low, high = accumulator(0.0, width=1), accumulator(0.0, width=1)
    for piece in loop(count):
        low.set(minimum(low, ranges[piece, 0]))
        high.set(maximum(high, ranges[piece, 1]))
    step = select(low == high, 1.0, (high - low) / 255.0)
    zero = rint(clamp(-low / step, 0.0, 255.0))
    for piece in parallel(count, cost=6 * x.size // (count * target().lanes)):
        with when(number(piece) == 0):
            scale[()], zero_point[()] = step, zero.to(u8)
        start, length = _piece(x, count, piece)
        for j in lanes(length):
            y[j + start] = at_most(at_least(rint(x[j + start] / step) + zero, 0.0), 255.0).to(u8)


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
