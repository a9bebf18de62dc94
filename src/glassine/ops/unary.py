"""Elementwise functions of one input."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import DType, TensorType, boolean
from glassine.errors import ShapeError
from glassine.ir import Op, Value, op
from glassine.ops.arithmetic import Equal, Greater, Or, Where
from glassine.ops.common import BOOLEAN, FLOATS, IN_PLACE, INTEGERS, NUMBERS, expect_at_most, tracked, widened
from glassine.ops.spelling import in_float32, like

_ERF_STEPS = 128  # grid points for each unit of x
_ERF_REACH = 6  # from here on, erf rounds to 1 even in float64


def unary(
    name: str,
    doc: str,
    reference: Callable[[np.ndarray], Any],
    dtypes: Collection[DType] = FLOATS,
    sizes: Callable[[Dim], Dim] | None = None,
) -> Op:
    """Define an elementwise operator that has one input, no attributes and a result of the same type."""

    def rule(x: TensorType) -> TensorType:
        return tracked(x.with_shape(x.known_shape), sizes, x)

    rule.__doc__ = doc
    defined = op(rule, name=name, dtypes={"x": dtypes}, elementwise=True, in_place=IN_PLACE)
    defined.reference(widened(reference))
    return defined


@functools.cache
def _erf_series() -> np.ndarray:
    """Return the first Taylor coefficients of erf at each grid point. Its derivatives obey y'' = -2xy'."""
    grid = np.arange(_ERF_STEPS * _ERF_REACH + 1) / _ERF_STEPS
    series = [np.array([math.erf(x) for x in grid]), 2 / math.sqrt(math.pi) * np.exp(-grid * grid)]
    for n in range(6):
        series.append(-2 * (grid * (n + 1) * series[n + 1] + n * series[n]) / ((n + 1) * (n + 2)))
    return np.array(series)


def erf(x: np.ndarray) -> np.ndarray:
    """Return the error function of `x` in float64, more accurately than the dtype of `x` can show."""
    magnitude = np.minimum(np.abs(x, dtype=np.float64), _ERF_REACH)
    nearest = np.rint(np.fmin(magnitude, _ERF_REACH) * _ERF_STEPS)
    offset, index = magnitude - nearest / _ERF_STEPS, nearest.astype(np.intp)
    highest, *others = _erf_series()[: 4 if x.dtype == np.float32 else None][::-1]
    total = highest.take(index)
    for coefficients in others:
        total *= offset
        total += coefficients.take(index)
    return np.copysign(total, x)


Neg = unary("Neg", "-x.", np.negative, NUMBERS, operator.neg)
Abs = unary("Abs", "|x|.", np.abs, NUMBERS, lambda x: x if expect_at_most(0, x) else dims.maximum(x, -x))
Sign = unary("Sign", "-1, 0 or 1.", np.sign, NUMBERS, lambda x: dims.minimum(dims.maximum(x, -1), 1))
Not = unary("Not", "not x.", np.logical_not, BOOLEAN, lambda x: 1 - x)
BitwiseNot = unary("BitwiseNot", "~x.", np.invert, INTEGERS)
Floor = unary("Floor", "x rounded down.", np.floor)
Ceil = unary("Ceil", "x rounded up.", np.ceil)
Round = unary("Round", "x rounded to the nearest integer, ties to even.", np.rint)
Reciprocal = unary("Reciprocal", "1 / x.", np.reciprocal)
Sqrt = unary("Sqrt", "The square root.", np.sqrt)
Exp = unary("Exp", "e to the power x.", np.exp)
Expm1 = unary("Expm1", "exp(x) - 1, accurate near zero.", np.expm1)
Log = unary("Log", "The natural logarithm.", np.log)
Log1p = unary("Log1p", "log(1 + x), accurate near zero.", np.log1p)
Erf = unary("Erf", "The error function.", erf, NUMBERS)
Sin = unary("Sin", "The sine.", np.sin)
Cos = unary("Cos", "The cosine.", np.cos)
Tan = unary("Tan", "The tangent.", np.tan)
Asin = unary("Asin", "The inverse sine.", np.arcsin)
Acos = unary("Acos", "The inverse cosine.", np.arccos)
Atan = unary("Atan", "The inverse tangent.", np.arctan)
Sinh = unary("Sinh", "The hyperbolic sine.", np.sinh)
Cosh = unary("Cosh", "The hyperbolic cosine.", np.cosh)
Tanh = unary("Tanh", "The hyperbolic tangent.", np.tanh)
Asinh = unary("Asinh", "The inverse hyperbolic sine.", np.arcsinh)
Acosh = unary("Acosh", "The inverse hyperbolic cosine.", np.arccosh)
Atanh = unary("Atanh", "The inverse hyperbolic tangent.", np.arctanh)


def _float_test(x: TensorType) -> TensorType:
    if not x.dtype.is_float:
        raise ShapeError(f"its input must be a float, not {x.dtype}")
    return x.with_dtype(boolean)


@op(elementwise=True)
def IsNaN(x: TensorType) -> TensorType:
    """Whether x is NaN."""
    return _float_test(x)


IsNaN.reference(widened(lambda x: np.isnan(x)))


@op(elementwise=True)
def IsInf(x: TensorType, *, detect_negative: int = 1, detect_positive: int = 1) -> TensorType:
    """Whether x is an infinity of a sign that is to be detected."""
    return _float_test(x)


@IsInf.reference
@widened
def _(x: np.ndarray, *, detect_negative: int, detect_positive: int) -> np.ndarray:
    return ((x == -np.inf) & bool(detect_negative)) | ((x == np.inf) & bool(detect_positive))


@BitwiseNot.decomposition
def _(x: Value) -> Value:
    return like(x, -1) - x


@Tan.decomposition
@in_float32
def _(x: Value) -> Value:
    return Sin(x) / Cos(x)


@Cosh.decomposition
@in_float32
def _(x: Value) -> Value:
    root = Exp(Abs(x) * 0.5)  # exp(|x|) overflows before its half does
    return root * 0.5 * root + 0.5 / (root * root)


@Sinh.decomposition
@in_float32
def _(x: Value) -> Value:
    return Tanh(x) * Cosh(x)  # a difference of exponentials would cancel near zero


@Expm1.decomposition
@in_float32
def _(x: Value) -> Value:
    return Tanh(x * 0.5) * (Exp(x) + 1.0)


@Log1p.decomposition
@in_float32
def _(x: Value) -> Value:
    rounded = x + 1.0
    corrected = Log(rounded) * (x / (rounded - 1.0))
    return Where(Or(Equal(rounded, 1.0), Equal(x, math.inf)), x, corrected)


_HUGE = 2.0**28  # from here on x² ± 1 rounds to x², which may overflow


@Asinh.decomposition
@in_float32
def _(x: Value) -> Value:
    size, square = Abs(x), x * x
    moderate = Log1p(size + square / (Sqrt(square + 1.0) + 1.0))
    return Sign(x) * Where(Greater(size, _HUGE), Log(size) + math.log(2), moderate)


@Acosh.decomposition
@in_float32
def _(x: Value) -> Value:
    excess = x - 1.0
    return Where(Greater(x, _HUGE), Log(x) + math.log(2), Log1p(excess + Sqrt(excess) * Sqrt(x + 1.0)))


@Atanh.decomposition
@in_float32
def _(x: Value) -> Value:
    return (Log1p(x) - Log1p(-x)) * 0.5
