"""Tensors made from a few numbers."""

from __future__ import annotations

import math

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import DType, f32, f64, i32, i64, u32, u64
from glassine.jit import (
    In,
    Number,
    Out,
    Tensor,
    accumulator,
    at_least,
    ceil,
    clamp,
    fail_if,
    kernel,
    lanes,
    log,
    loop,
    maximum,
    number,
    parallel,
    scratch,
    select,
    sqrt,
    variable,
)
from glassine.jit.control import forever
from glassine.jit.emitter import emitter
from glassine.jit.math import INFINITY, exp_of_negative, polynomial
from glassine.jit.numbers import llvm_type
from glassine.jit.tensor import dense_strides
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.traversal import spans

_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))
"""sin(x) / x in powers of x², good to float32 up to a right angle."""


def scalar(x: Tensor | Dim, dtype: DType) -> Number:
    """Return a size, or the one element of a tensor."""
    return number(x[(0,) * x.rank] if isinstance(x, Tensor) else x, dtype)


@kernel
def progression(start: Tensor | Dim, step: Tensor | Dim, y: Destination, dtype: DType) -> None:
    """y[i] = start + i · step."""
    for _, first, count in spans(y.shape, y.cycles + 4):
        origin, stride = scalar(start, dtype), scalar(step, dtype)
        for i in lanes(count):
            y[i + first] = origin + (i + first).indices.to(dtype) * stride


@kernel
def count_progression(start: Tensor | Dim, limit: Tensor | Dim, step: Tensor | Dim, count: Out, dtype: DType) -> None:
    """count = how many of start, start + step, ... come before `limit`."""
    first, last, stride = (scalar(x, dtype).to(f64 if dtype.is_float else i64) for x in (start, limit, step))
    fail_if(stride == 0, "its step is 0")
    if dtype.is_float:
        steps = ceil((last - first) / stride)
        fail_if(~(abs(steps) < INFINITY), "its start, limit and step make no finite range")
    else:
        # Unsigned, the distance between any two integers fits.
        span = select(stride > 0, last - first, first - last).to(u64)
        steps = select(select(stride > 0, first < last, last < first), (span - 1) // abs(stride).to(u64) + 1, 0)
    fail_if(steps > dims.MAX_SIZE, f"its range has more than {dims.MAX_SIZE} elements")
    count[0] = at_least(steps, 0)


@kernel
def fresh_key(key: Out) -> None:
    """key = a word from the system's entropy. Nothing is kept between runs, so threads and forks never share draws."""
    key.mark_written()
    status = emitter().intrinsic("getentropy", llvm_type(i32), [key.address().ir, number(8).ir])
    fail_if(Number(status, i32) != 0, "the system gave no random bytes")


def _split_mix(key: Number, position: Number) -> Number:
    """Return word `position` of the SplitMix64 stream."""
    z = (position.to(u64) + 1) * 0x9E3779B97F4A7C15 + key
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def _uniform(word: Number) -> Number:
    return (word >> 40).to(i32).to(f32) * 2.0**-24


def _normal(word: Number) -> Number:
    """The Box-Muller transform. Half a turn gives the sine the same distribution as a whole one."""
    radius = sqrt(-2.0 * log(((word >> 32).to(u32).to(f32) + 0.5) * 2.0**-32))
    angle = (word.to(u32).to(f32) * 2.0**-32 - 0.5) * math.pi
    return radius * angle * polynomial(angle * angle, _SINE)


@kernel
def draw(key: In, y: Destination, normal: bool, shift: float, scale: float) -> None:
    """y = shift + scale · a standard normal or uniform draw, which depends only on the key and its position."""
    for row, start, count in spans(y.shape, y.cycles + (50 if normal else 20)):
        first = sum(index * stride for index, stride in zip((*row, start), dense_strides(y.shape)))
        for j in lanes(count):
            word = _split_mix(key[0], (j + first).indices)
            y[*row, j + start] = (_normal if normal else _uniform)(word) * scale + shift


def _fraction(word: Number) -> Number:
    return (word >> 11).to(i64).to(f64) * 2.0**-53


@kernel
def toss(key: In, p: In, y: Out) -> None:
    """y = 1 with probability p, else 0. Both are dense vectors."""
    for _, start, count in spans(y.shape, 30):
        for j in lanes(count):
            y[j + start] = _fraction(_split_mix(key[0], (j + start).indices)) < p[j + start].to(f64)


@kernel
def draw_classes(key: In, logits: In, y: Out) -> None:
    """Each row of y = classes drawn with the probabilities softmax(logits), by bisecting their running totals."""
    (rows, classes), samples = logits.shape, y.shape[1]
    totals = scratch(f64, classes)
    for row in parallel(rows, cost=6 * classes + 100 * samples):
        greatest = accumulator(-INFINITY, logits.dtype)
        for j in lanes(classes):
            greatest.set(maximum(greatest, logits[row, j]))
        peak, total = greatest.max(), variable(0.0, f64)
        fail_if(~(abs(peak) < INFINITY), "the greatest logit of each row must be finite")
        for j in lanes(classes):
            totals[j] = exp_of_negative(logits[row, j] - peak).to(f64)
        for i in loop(classes):
            total += totals[i]
            totals[i] = total
        for sample in loop(samples):
            drawn = _fraction(_split_mix(key[0], number(row * samples + sample))) * total
            low, high = variable(0), variable(classes - 1)
            with forever() as leave:
                leave(low >= high)
                middle = (low + high) >> 1
                is_past = totals[middle] > drawn
                low.set(select(is_past, low, middle + 1))
                high.set(select(is_past, middle, high))
            y[row, sample] = low


@kernel
def split_signs(picks: tuple[tuple[Tensor, int], ...], halves: Out, clamps: bool) -> None:
    """Write each picked element as the difference of two sizes. One that is too large fails, unless it `clamps`."""
    for place, (x, index) in enumerate(picks):
        given = x[(index,) * x.rank].to(i64)
        size = clamp(given, -dims.MAX_SIZE, dims.MAX_SIZE)
        if not clamps:
            fail_if(size != given, "{} cannot be a size", given)
        halves[2 * place], halves[2 * place + 1] = at_least(size, 0), at_least(-size, 0)
