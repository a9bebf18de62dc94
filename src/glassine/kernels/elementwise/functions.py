"""The elementwise functions that a formula may use, under the names and with the meaning that ONNX gives them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from glassine import jit
from glassine.dtypes import DType, f64
from glassine.jit import Number, at_least, at_most, clamp, select
from glassine.jit.bfloat16 import to_bf16
from glassine.jit.bytes import round_to_bytes
from glassine.jit.math import INFINITY, cos, exp_of_negative, library, normal_cdf, sin
from glassine.kernels.elementwise.narrow import from_bits, to_bits


def _divide(a: Number, b: Number) -> Number:
    """Integers round toward zero. Dividing by 0 gives 0 and the least integer by -1 wraps, where the CPU would trap."""
    if a.dtype.is_float:
        return a / b
    if a.dtype.kind == "uint":
        return select(b == 0, 0, a // select(b == 0, 1, b))
    trapping = (b == 0) | (b == -1)
    return select(trapping, a * b, a // select(trapping, 1, b))


def _modulo(a: Number, b: Number, *, fmod: int) -> Number:
    if a.dtype.is_float:
        rest = library("fmod", a, b)
    else:
        rest = a % select((b == 0) | (b == -1) if a.dtype.kind == "int" else b == 0, 1, b)
    if fmod:
        return rest
    rest = select((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
    return rest.intrinsic("copysign", b) if a.dtype.is_float else rest


def _power(x: Number, exponent: Number) -> Number:
    return library("pow", x, exponent) if x.dtype is exponent.dtype else library("pow", x.to(f64), exponent.to(f64))


def _whole_power(x: Number, *, exponent: int) -> Number:
    product = functools.reduce(operator.mul, [x] * abs(exponent))
    return product if exponent > 0 else 1.0 / product


def _clip(x: Number, low: Number | None = None, high: Number | None = None) -> Number:
    x = x if low is None else at_least(x, low)
    return x if high is None else at_most(x, high)


def _gelu(x: Number, *, approximate: str) -> Number:
    if approximate == "tanh":
        return x * jit.sigmoid(x * (x * x * (0.044715 * math.sqrt(8 / math.pi)) + math.sqrt(8 / math.pi)))
    return x * normal_cdf(x)


def _softplus(x: Number) -> Number:
    small = exp_of_negative(-abs(x))
    rounded = 1.0 + small
    # log(1 + small), with the rounding of the sum put back.
    return at_least(x, 0.0) + (jit.log(rounded) + (small - (rounded - 1.0)) / rounded)


def _mish(x: Number) -> Number:
    """x · tanh(softplus(x)), where the tanh is a ratio of polynomials of eˣ. From 20 on it is 1."""
    power = jit.exp(at_most(x, 20.0))
    grown = power * (power + 2.0)
    return x * (grown / (grown + 2.0))


def _is_infinite(x: Number, *, detect_negative: int, detect_positive: int) -> Number:
    return ((x == INFINITY) & bool(detect_positive)) | ((x == -INFINITY) & bool(detect_negative))


def _shift(x: Number, amount: Number, *, direction: str) -> Number:
    fits = (amount >= 0) & (amount < x.dtype.bits)
    if direction == "LEFT":
        return select(fits, x << select(fits, amount, 0), 0)
    return select(fits, x >> select(fits, amount, 0), x >> (x.dtype.bits - 1) >> 1)


def _cast(x: Number, *, to: DType, **_: Any) -> Number:
    return x.to(to)


def _on_floats(function: Callable[[Number], Number]) -> Callable[[Number], Number]:
    return lambda x: function(x) if x.dtype.is_float else x


FUNCTIONS: dict[str, Callable[..., Number]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": _modulo,
    "Pow": _power,
    "WholePower": _whole_power,
    "Neg": operator.neg,
    "Abs": abs,
    "Sign": lambda x: select(x > 0, 1, select(x < 0, -1, x)),
    "Reciprocal": lambda x: 1.0 / x,
    "Sqrt": jit.sqrt,
    "Exp": jit.exp,
    "Log": jit.log,
    "Tanh": jit.tanh,
    "Erf": jit.erf,
    "Sin": sin,
    "Cos": cos,
    "Asin": functools.partial(library, "asin"),
    "Acos": functools.partial(library, "acos"),
    "Atan": functools.partial(library, "atan"),
    "Floor": _on_floats(jit.floor),
    "Ceil": _on_floats(jit.ceil),
    "Round": _on_floats(jit.rint),
    "Min": lambda *xs: functools.reduce(jit.minimum, xs),
    "Max": lambda *xs: functools.reduce(jit.maximum, xs),
    "Clip": _clip,
    "Relu": lambda x: at_least(x, 0),
    "LeakyRelu": lambda x, *, alpha: select(x < 0.0, x * alpha, x),
    "Sigmoid": jit.sigmoid,
    "HardSigmoid": lambda x, *, alpha, beta: clamp(x * alpha + beta, 0.0, 1.0),
    "HardSwish": lambda x: x * clamp(x * (1 / 6) + 0.5, 0.0, 1.0),
    "Softplus": _softplus,
    "Mish": _mish,
    "Gelu": _gelu,
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "IsNaN": lambda x: x != x,
    "IsInf": _is_infinite,
    "Not": operator.invert,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "BitwiseNot": operator.invert,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "BitShift": _shift,
    "Where": select,
    "Cast": _cast,
    "FromBits": from_bits,
    "ToBits": to_bits,
    "RoundToBfloat16": to_bf16,
    "RoundToBytes": round_to_bytes,
}

FLOAT_ONLY = frozenset(
    (
        "Pow", "Reciprocal", "Sqrt", "Exp", "Log", "Tanh", "Erf", "Sin", "Cos", "LeakyRelu", "Sigmoid", "Softplus",
        "Mish", "Gelu",
    )
)  # fmt: skip

CYCLES = dict.fromkeys(("Exp", "Log", "Tanh", "Erf", "Sigmoid", "Gelu", "Mish"), 8) | {"Div": 4, "Sqrt": 5}
CYCLES |= dict.fromkeys(("Softplus", "Sin", "Cos"), 20)
CYCLES |= dict.fromkeys(("Asin", "Acos", "Atan", "Pow", "Mod"), 150)
"""The rough cost of a vector of each function that takes more than a cycle."""
