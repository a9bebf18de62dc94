"""Padding, in one pass over the result."""

from __future__ import annotations

from typing import Any

from glassine import dims
from glassine.dims import Dim
from glassine.jit import In, Number, Tensor, at_most, clamp, kernel, lanes, loop, number, select
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.elementwise.generate import scalar
from glassine.kernels.traversal import spans


def _source(position: Any, size: Dim, mode: str) -> Any:
    """Return the index that a position, which may lie outside an axis of `size`, repeats."""
    position = number(position)
    if mode == "edge":
        return clamp(position, 0, size - 1)
    period = dims.maximum(size if mode == "wrap" else 2 * size - 2, 1)
    phase = position % period
    phase = select(phase < 0, phase + period, phase)
    return phase if mode == "wrap" else at_most(phase, period - phase)


@kernel
def pad(x: In, y: Destination, margins: tuple[Dim | None, ...], mode: str, value: Tensor | int) -> None:
    """y holds x from `margins` on, and around it `value` or more of x. An axis that is not padded has `None`."""
    before, width = 0 if margins[-1] is None else margins[-1], x.shape[-1]
    for row, start, count in spans(y.shape, y.cycles + 2):
        at: list[Any] = list(row)
        inside: Number | bool = True
        for axis, margin in enumerate(margins[:-1]):
            if margin is not None and mode == "constant":
                at[axis] = number(row[axis] - margin)
                inside = (at[axis] >= 0) & (at[axis] < x.shape[axis]) & inside
            elif margin is not None:
                at[axis] = _source(row[axis] - margin, x.shape[axis], mode)
        end = start + count
        low, high = (start, end) if margins[-1] is None else (clamp(b, start, end) for b in (before, before + width))
        high = select(inside, high, low)
        for j in lanes(high - low):
            y[*row, j + low] = x[*at, j + (low - before)]
        for first, last in ((start, low), (high, end)):
            if first is last:
                continue
            if mode == "constant":
                for j in lanes(last - first):
                    y[*row, j + first] = scalar(value, x.dtype)
            else:
                for i in loop(first, last):
                    y[*row, i] = x[*at, _source(i - before, width, mode)]
