"""Dynamic quantisation row by row: a row is rounded while the search for its scale has it in the cache."""

from __future__ import annotations

from glassine.dtypes import u8
from glassine.jit import In, Out, accumulator, kernel, lanes, maximum, parallel, target
from glassine.jit.bytes import round_to_bytes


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
