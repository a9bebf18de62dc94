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
    at_least,
    ceil,
    clamp,
    fail_if,
    kernel,
    lanes,
    log,
    number,
    select,
    sqrt,
)
from glassine.jit.emitter import emitter
from glassine.jit.math import INFINITY, polynomial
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


@kernel
def split_signs(picks: tuple[tuple[Tensor, int], ...], halves: Out, clamps: bool) -> None:
    """Write each picked element as the difference of two sizes. One that is too large fails, unless it `clamps`."""
    for place, (x, index) in enumerate(picks):
        given = x[(index,) * x.rank].to(i64)
        size = clamp(given, -dims.MAX_SIZE, dims.MAX_SIZE)
        if not clamps:
            fail_if(size != given, "{} cannot be a size", given)
        halves[2 * place], halves[2 * place + 1] = at_least(size, 0), at_least(-size, 0)
