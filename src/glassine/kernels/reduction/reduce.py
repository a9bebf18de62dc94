"""Reductions, and the kernels that rescale each fibre by one."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import DType, boolean
from glassine.jit import (
    In,
    Number,
    Out,
    accumulator,
    at_least,
    at_most,
    kernel,
    log,
    loop,
    maximum,
    minimum,
    number,
    rsqrt,
    select,
    target,
)
from glassine.jit.math import INFINITY, exp_of_negative
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.traversal import Fibres, Position

COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "max": maximum,
    "min": minimum,
}


def neutral(how: str, dtype: DType) -> Number:
    """Return the number that changes nothing when combined in this way."""
    if how in ("add", "mul"):
        return number(int(how == "mul"), dtype)
    if dtype.is_integer:
        return number(getattr(np.iinfo(dtype.numpy), "min" if how == "max" else "max"), dtype)
    return number(how == "min" if dtype is boolean else INFINITY if how == "min" else -INFINITY, dtype)


@kernel
def reduce(x: In, y: Destination, fibres: Fibres, how: str, dtype: DType, divisor: Dim | None) -> None:
    """y = the elements of each fibre, combined in `dtype`, over `divisor`."""
    for at in fibres.each(cycles=2):
        total = fibres.fold(at, lambda i: x[i].to(dtype), COMBINE[how], neutral(how, dtype))
        if divisor is not None:
            total = total / number(divisor if dtype.is_float else dims.maximum(divisor, 1), dtype)
        y[at] = total


@kernel
def reduce_pieces(x: In, y: Out, fibres: Fibres, how: str, whole: Dim) -> None:
    """The first stage of a long reduction. The first kept axis counts the pieces of an axis of size `whole`."""
    step = fibres.length[0]
    for at in fibres.each(cycles=2):
        piece = fibres.shortened(at_most(whole - at[0] * step, step))
        y[at] = piece.fold(at, lambda i: x[i].to(y.dtype), COMBINE[how], neutral(how, y.dtype))


@kernel
def softmax(x: In, y: Out, fibres: Fibres) -> None:
    """y = exp(x - max x) / Σ exp(x - max x)."""
    for at in fibres.each(cycles=14):
        # A NaN is passed over here, and reaches every result through the sum.
        peak = fibres.fold(at, x.__getitem__, at_least, neutral("max", x.dtype))

        def weight(i: Position, peak: Number = peak) -> Number:
            y[i] = value = exp_of_negative(x[i] - peak)
            return value

        scale = 1.0 / fibres.fold(at, weight, operator.add, neutral("add", x.dtype))
        for i in fibres.walk(at):
            y[i] = y[i] * scale


@kernel
def spread_nan(y: Out, fibres: Fibres) -> None:
    """Fill each fibre of probabilities that holds a NaN with NaN."""
    for at in fibres.each(cycles=3):
        total = fibres.fold(at, y.__getitem__, operator.add, neutral("add", y.dtype))
        for i in fibres.walk(at):
            y[i] = select(total != total, total, y[i])


@kernel
def log_softmax(x: In, y: Destination, fibres: Fibres) -> None:
    """y = d - log Σ exp(d), where d = x - max x."""
    zero = neutral("add", x.dtype)
    for at in fibres.each(cycles=14 + y.cycles):
        peak = fibres.fold(at, x.__getitem__, at_least, neutral("max", x.dtype))

        def lesser(i: Position, peak: Number = peak) -> Number:
            return select(x[i] - peak == 0.0, 0.0, exp_of_negative(x[i] - peak))

        def greatest(i: Position, peak: Number = peak) -> Number:
            return (x[i] == peak).to(x.dtype)

        # The peak's own 1 is kept out of the sum, where it would swallow what a near certainty falls short by.
        rest = fibres.fold(at, lesser, operator.add, zero) + (fibres.fold(at, greatest, operator.add, zero) - 1.0)
        rounded = 1.0 + rest
        shift = log(rounded) + (rest - (rounded - 1.0)) / rounded
        for i in fibres.walk(at):
            y[i] = x[i] - peak - shift


@kernel
def accumulate(x: In, y: Destination, fibres: Fibres, how: str, exclusive: bool) -> None:
    """y[i] = the elements of the fibre up to i, combined in order."""
    for at in fibres.each(cycles=4 if fibres.across else 4 * target().lanes):
        total = accumulator(neutral(how, x.dtype), width=fibres.width)
        for i in loop(fibres.length[0]):
            before = total.snapshot()
            total.set(COMBINE[how](before, x[*at, i]))
            y[*at, i] = before if exclusive else total.snapshot()


@kernel
def standardize(x: In, y: Destination, fibres: Fibres, epsilon: float, centred: bool) -> None:
    """y = d / sqrt(mean(d²) + epsilon), where d is x less its mean if `centred`, and else x."""
    count, zero = number(dims.prod(fibres.length), x.dtype), neutral("add", x.dtype)
    for at in fibres.each(cycles=3 + y.cycles):
        mean = fibres.fold(at, x.__getitem__, operator.add, zero) / count if centred else zero

        def square(i: Position, mean: Number = mean) -> Number:
            deviation = x[i] - mean
            return deviation * deviation

        scale = rsqrt(fibres.fold(at, square, operator.add, zero) / count + epsilon)
        for i in fibres.walk(at):
            y[i] = (x[i] - mean) * scale
