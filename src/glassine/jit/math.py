"""Elementary functions. In f32 they are vector code, good to a few units in the last place; f64 goes to the C library.

The polynomials are minimax fits of the relative error.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from glassine.dtypes import f32, f64, i32
from glassine.jit.control import variable, when
from glassine.jit.emitter import emitter
from glassine.jit.numbers import Number, Operand, at_least, at_most, clamp, llvm_type, number, select, unify, vector

INFINITY = float("inf")
_LOG2_E = 1.4426950408889634
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469057e-4  # the first has few bits, so its multiples are exact
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_PI_HIGH, _PI_LOW = 3.1415926218032837, 3.178650954705639e-08  # split as ln 2 is

_SIN = (1.0, -0.16666659, 0.00833305149, -0.00019808524, 2.60337822e-06)
_EXP = (1.0, 0.999999707, 0.499991493, 0.166676365, 0.0418979672, 0.00829030781)
_ERF_LIMIT = 3.92
_ERF_ABOVE = (1.12837915, 0.190407308, 0.052748839, 0.00376565448, 0.000284883814, 2.05008389e-06)
_ERF_BELOW = (1.0, 0.502076824, 0.114109464, 0.0149692913, 0.00116254508, 3.80917371e-05)
_TANH_ABOVE = (1.0, 0.133810248, 0.00349558722, 2.06090686e-05, 1.33546443e-08)
_TANH_BELOW = (1.0, 0.467143404, 0.0258769787, 0.000328563339, 7.77655089e-07)


def polynomial(x: Number, coefficients: Sequence[float]) -> Number:
    """Return c[0] + c[1] x + c[2] x² + ..."""
    result = number(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def library(name: str, *operands: Operand) -> Number:
    """Apply a function of the C library to each lane."""
    first, *_ = numbers = unify(*operands)
    symbol, kind = name + "f" * (first.dtype is f32), llvm_type(first.dtype)
    calls = (emitter().intrinsic(symbol, kind, [x.lane(lane).ir for x in numbers]) for lane in range(first.width))
    return vector([Number(result, first.dtype) for result in calls])


def sqrt(x: Number) -> Number:
    """Return the square root."""
    return x.intrinsic("sqrt")


def rsqrt(x: Number) -> Number:
    """Return 1 / sqrt(x)."""
    return 1.0 / sqrt(x)


def floor(x: Number) -> Number:
    """Round down."""
    return x.intrinsic("floor")


def ceil(x: Number) -> Number:
    """Round up."""
    return x.intrinsic("ceil")


def rint(x: Number) -> Number:
    """Round to the nearest integer, ties to even."""
    return x.intrinsic("rint")


def exp(x: Number) -> Number:
    """Return eˣ."""
    if x.dtype is not f32:
        return library("exp", x)
    mantissa, biased = _split_exp(clamp(x, -104.0, 89.0), 254)
    # In two factors, since 2ⁿ alone would overflow or vanish before the product does.
    half = (biased & 0x1FF) >> 1
    return mantissa * (half << 23).view(f32) * ((biased - half) << 23).view(f32)


def exp_of_negative(x: Number) -> Number:
    """Return eˣ for x ≤ 0, faster than `exp`. What would be under 1e-38 is exactly zero."""
    if x.dtype is not f32:
        return library("exp", x)
    mantissa, biased = _split_exp(at_least(x, -88.0), 127)
    return mantissa * (biased << 23).view(f32)


def _split_exp(x: Number, bias: int) -> tuple[Number, Number]:
    """Write eˣ as m · 2ⁿ, and return m and a word whose low bits are n + bias."""
    rest, biased = _reduce(x, bias)
    return polynomial(rest, _EXP), biased


def _reduce(x: Number, bias: int, sign: float = 1.0) -> tuple[Number, Number]:
    """Write x as r + sign · n · ln 2, and return r and a word whose low bits are n + bias."""
    rounded = x * (sign * _LOG2_E) + (_ROUNDER + bias)
    n = rounded - (_ROUNDER + bias)
    return x - n * (sign * _LN2_HIGH) - n * (sign * _LN2_LOW), rounded.view(i32)


def log(x: Number) -> Number:
    """Return the natural logarithm."""
    if x.dtype is not f32:
        return library("log", x)
    tiny = x < 2.0**-126
    bits = select(tiny, x * 2.0**23, x).view(i32)
    power = (bits - 0x3F3504F3) >> 23  # x = m · 2^power with m in [√½, √2)
    m = (bits - (power << 23)).view(f32)
    n = power.to(f32) - select(tiny, 23.0, 0.0)
    s = (m - 1.0) / (m + 1.0)
    result = n * _LN2_HIGH + (s * polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)]) + n * _LN2_LOW)
    special = select(x == 0.0, -INFINITY, select(x < 0.0, float("nan"), x))
    return select((x > 0.0) & (x < INFINITY), result, special)


def sigmoid(x: Number) -> Number:
    """Return 1 / (1 + e⁻ˣ). The exponential is a Padé approximant, which shares the division."""
    if x.dtype is not f32:
        small = exp_of_negative(-abs(x))
        return select(x < 0.0, small, 1.0) / (1.0 + small)
    rest, biased = _reduce(clamp(x, -88.7, 88.0), 127, -1.0)  # at the ends, 2ⁿ is infinite and zero
    square = rest * rest
    even, odd = square * 0.1 + 1.0, square * (1 / 120) + 0.5
    below, above = rest.intrinsic("fmuladd", odd, even), (-rest).intrinsic("fmuladd", odd, even)
    return below / (above * (biased << 23).view(f32) + below)


def sin(x: Number) -> Number:
    """Return the sine."""
    return _wave(x, "sin", 0.0)


def cos(x: Number) -> Number:
    """Return the cosine."""
    return _wave(x, "cos", 0.5)


def _wave(x: Number, name: str, phase: float) -> Number:
    """Return sin(x + phase · π). The half turns come off in f64, which is exact enough for all but huge numbers."""
    if x.dtype is not f32:
        return library(name, x)
    wide = x.to(f64)
    turns = rint(wide * (1 / math.pi) + phase)
    rest = (wide - (turns - phase) * _PI_HIGH - (turns - phase) * _PI_LOW).to(f32)
    result = variable(((rest * polynomial(rest * rest, _SIN)).view(i32) ^ (turns.to(i32) << 31)).view(f32))
    huge = abs(x) > 2.0**24
    with when(huge.any()):
        result.set(select(huge, library(name, x), result))
    return select(x == 0.0, x, result) if name == "sin" else result.snapshot()


def tanh(x: Number) -> Number:
    """Return the hyperbolic tangent."""
    return _saturating(x, 9.0, _TANH_ABOVE, _TANH_BELOW) if x.dtype is f32 else library("tanh", x)


def erf(x: Number) -> Number:
    """Return the error function."""
    return _saturating(x, _ERF_LIMIT, _ERF_ABOVE, _ERF_BELOW) if x.dtype is f32 else library("erf", x)


def normal_cdf(x: Number) -> Number:
    """Return (1 + erf(x / √2)) / 2."""
    if x.dtype is not f32:
        return 0.5 + 0.5 * erf(x * math.sqrt(0.5))
    above = [math.sqrt(0.125) * c / 2**power for power, c in enumerate(_ERF_ABOVE)]
    below = [c / 2**power for power, c in enumerate(_ERF_BELOW)]
    return clamp(x * _ratio(x, _ERF_LIMIT * math.sqrt(2), above, below) + 0.5, 0.0, 1.0)


def _saturating(x: Number, limit: float, above: Sequence[float], below: Sequence[float]) -> Number:
    """An odd rational function up to `limit`, and exactly ±1 from about there on."""
    return clamp(x * _ratio(x, limit, above, below), -1.0, 1.0)


def _ratio(x: Number, limit: float, above: Sequence[float], below: Sequence[float]) -> Number:
    """Divide two polynomials of x², which keep their values beyond `limit`."""
    square = at_most(x * x, limit * limit)
    return polynomial(square, above) / polynomial(square, below)
