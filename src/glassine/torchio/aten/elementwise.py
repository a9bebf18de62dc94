"""Arithmetic, comparisons, activations and casts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from glassine import dims, ops
from glassine.dtypes import boolean, u8
from glassine.ir import Op, Value
from glassine.torchio.aten.table import Call, cast, translates
from glassine.torchio.tensors import computed_dtype, stored_dtype

_IN_RESULT_TYPE: dict[str, Callable[..., Value]] = {
    "abs": ops.Abs, "acos": ops.Acos, "acosh": ops.Acosh, "asin": ops.Asin, "asinh": ops.Asinh, "atan": ops.Atan,
    "atanh": ops.Atanh, "cos": ops.Cos, "cosh": ops.Cosh, "erf": ops.Erf, "exp": ops.Exp, "expm1": ops.Expm1,
    "hardswish": ops.HardSwish, "log": ops.Log, "log1p": ops.Log1p, "mish": ops.Mish, "neg": ops.Neg,
    "reciprocal": ops.Reciprocal, "relu": ops.Relu, "sigmoid": ops.Sigmoid, "silu": ops.Swish, "sin": ops.Sin,
    "sinh": ops.Sinh, "sqrt": ops.Sqrt, "tan": ops.Tan, "tanh": ops.Tanh, "_prelu_kernel": ops.PRelu,
    "div.Tensor div.Scalar true_divide.Tensor": ops.Div,
    "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": ops.Pow,
    "rsqrt": lambda x: ops.Reciprocal(ops.Sqrt(x)),
    "log2": lambda x: ops.Log(x) / 0.6931471805599453,
    "log10": lambda x: ops.Log(x) / 2.302585092994046,
    "hardsigmoid": lambda x: ops.HardSigmoid(x, alpha=1 / 6, beta=0.5),
    "sign": lambda x: ops.Where(ops.IsNaN(x), 0.0, ops.Sign(x)) if x.dtype.is_float else ops.Sign(x),
    "fmod.Tensor fmod.Scalar": lambda a, b: ops.Mod(a, b, fmod=1),
}  # fmt: skip

_WITH_BOOLEAN_FORM: dict[str, tuple[Op, Op]] = {
    "mul.Tensor mul.Scalar": (ops.Mul, ops.And),
    "maximum": (ops.Max, ops.Or),
    "minimum": (ops.Min, ops.And),
    "bitwise_and.Tensor bitwise_and.Scalar": (ops.BitwiseAnd, ops.And),
    "bitwise_or.Tensor bitwise_or.Scalar": (ops.BitwiseOr, ops.Or),
    "bitwise_xor.Tensor bitwise_xor.Scalar": (ops.BitwiseXor, ops.Xor),
    "bitwise_not": (ops.BitwiseNot, ops.Not),
    "logical_and": (ops.And, ops.And),
    "logical_or": (ops.Or, ops.Or),
    "logical_xor": (ops.Xor, ops.Xor),
    "logical_not": (ops.Not, ops.Not),
}

_COMPARISONS: dict[str, Callable[..., Value]] = {
    "eq": ops.Equal, "ne": lambda a, b: ops.Not(ops.Equal(a, b)), "lt": ops.Less, "le": ops.LessOrEqual,
    "gt": ops.Greater, "ge": ops.GreaterOrEqual,
}  # fmt: skip

_STAND_INS = {torch.SymInt: 0, torch.SymFloat: 0.0}
"""For `torch.result_type`, which would specialise on a symbolic number."""


def truncate(x: Value) -> Value:
    """Round floats towards zero."""
    return ops.Where(ops.Less(x, 0.0), ops.Ceil(x), ops.Floor(x))


_ROUNDINGS: dict[str, Callable[..., Value]] = {
    "floor": ops.Floor, "ceil": ops.Ceil, "round": ops.Round, "trunc": truncate,
}  # fmt: skip


def _arithmetic(numeric: Callable[..., Value], logical: Callable[..., Value] | None = None) -> Callable[..., Value]:
    return lambda call, *operands: (logical if logical and call.dtype is boolean else numeric)(*call.typed(*operands))


def _comparison(compare: Callable[..., Value]) -> Callable[..., Value]:
    def translation(call: Call, a: Value, b: Any) -> Value:
        common = torch.result_type(*(_STAND_INS.get(type(x), x) for x in call.arguments))
        ordered = u8 if common is torch.bool else computed_dtype(common)
        return compare(*(cast(cast(x, stored_dtype(common)), ordered) for x in (a, b)))

    return translation


def _rounding(rounded: Callable[..., Value]) -> Callable[..., Value]:
    return lambda call, x: rounded(x) if x.dtype.is_float else x


for _names, _function in _IN_RESULT_TYPE.items():
    translates(_names)(_arithmetic(_function))
for _names, _forms in _WITH_BOOLEAN_FORM.items():
    translates(_names)(_arithmetic(*_forms))
for _names, _function in _COMPARISONS.items():
    translates(f"{_names}.Tensor {_names}.Scalar")(_comparison(_function))
for _names, _function in _ROUNDINGS.items():
    translates(_names)(_rounding(_function))


def scaled(x: Value, factor: Any) -> Value:
    """Return `x` times a number that is usually 1."""
    return x if factor == 1 else (ops.And if x.dtype is boolean else ops.Mul)(x, cast(factor, x.dtype))


@translates("add.Tensor add.Scalar")
def _add(call: Call, a: Any, b: Any, alpha: Any) -> Value:
    a, b = call.typed(a, b)
    return (ops.Or if call.dtype is boolean else ops.Add)(a, scaled(b, alpha))


@translates("sub.Tensor sub.Scalar")
def _sub(call: Call, a: Any, b: Any, alpha: Any) -> Value:
    a, b = call.typed(a, b)
    return a - scaled(b, alpha)


@translates("remainder.Tensor remainder.Scalar")
def _remainder(call: Call, a: Any, b: Any) -> Value:
    a, b = call.typed(a, b)
    if not call.dtype.is_float:
        return ops.Mod(a, b)
    rest = ops.Mod(a, b, fmod=1)
    return ops.Where(ops.Less(ops.Sign(rest) * ops.Sign(b), 0.0), rest + b, rest)


def floor_divide(a: Value, b: Value) -> Value:
    """Divide integers and round down, where Div rounds towards zero."""
    known = [x.tensor.sizes for x in (a, b)]
    if all(sizes is not None and all(dims.is_at_most(0, size) for size in sizes) for sizes in known):
        return a / b
    return (a - ops.Mod(a, b)) / b


def _floor_divide_floats(a: Value, b: Value) -> Value:
    """Divide as Python does, for which 1 // 0.1 is 9 although 1 / 0.1 rounds to 10."""
    rest = ops.Mod(a, b, fmod=1)
    whole = ops.Round((a - rest) / b) - cast(ops.Less(ops.Sign(rest) * ops.Sign(b), 0.0), a.dtype)
    return ops.Where(ops.Equal(b, 0.0), a / b, whole)


@translates("div.Tensor_mode div.Scalar_mode floor_divide")
def _divide(call: Call, a: Any, b: Any, mode: str | None = "floor") -> Value:
    a, b = call.typed(a, b)
    if mode == "floor":
        return _floor_divide_floats(a, b) if call.dtype.is_float else floor_divide(a, b)
    return truncate(a / b) if mode and call.dtype.is_float else a / b


@translates("clamp hardtanh")
def _clamp(call: Call, x: Value, low: Any, high: Any) -> Value:
    return ops.Clip(*call.typed(x), *(None if limit is None else cast(limit, call.dtype) for limit in (low, high)))


@translates("clamp.Tensor")
def _clamp_between(call: Call, x: Value, low: Value | None, high: Value | None) -> Value:
    x = x if low is None else ops.Max(*call.typed(x, low))
    return x if high is None else ops.Min(*call.typed(x, high))


@translates("where.self")
def _where(call: Call, condition: Value, a: Value, b: Value) -> Value:
    return ops.Where(cast(condition, boolean), *call.typed(a, b))


@translates("isnan")
def _isnan(call: Call, x: Value) -> Value:
    return ops.IsNaN(x) if x.dtype.is_float else ops.Not(ops.Equal(x, x))


@translates("isinf")
def _isinf(call: Call, x: Value) -> Value:
    return ops.IsInf(x) if x.dtype.is_float else ops.Not(ops.Equal(x, x))


@translates("gelu")
def _gelu(call: Call, x: Value, approximate: str) -> Value:
    return ops.Gelu(x, approximate=approximate)


@translates("leaky_relu")
def _leaky_relu(call: Call, x: Value, slope: float) -> Value:
    return ops.LeakyRelu(x, alpha=float(slope))


@translates("elu")
def _elu(call: Call, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if input_scale == 1:
        return scaled(ops.Elu(x, alpha=float(alpha)), scale)
    return scaled(ops.Where(ops.Greater(x, 0.0), x, scaled(ops.Expm1(scaled(x, input_scale)), alpha)), scale)


@translates("softplus")
def _softplus(call: Call, x: Value, beta: float, threshold: float) -> Value:
    z = scaled(x, beta)
    return ops.Where(ops.Greater(z, float(threshold)), x, scaled(ops.Softplus(z), 1 / beta))


@translates("_to_copy prims.convert_element_type")
def _convert(call: Call, x: Any, *_: Any) -> Value:
    """Round to the result's own type, even if the graph then holds it in a wider one."""
    is_same = isinstance(x, Value) and getattr(call.arguments[0], "dtype", None) == call.results[0].dtype
    return x if is_same else cast(x, stored_dtype(call.results[0].dtype))
