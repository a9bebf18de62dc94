"""Conversions between element types."""

from __future__ import annotations

from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import DType, TensorType, boolean, f8e8m0, i32, string
from glassine.errors import RunError, ShapeError
from glassine.ir import Value, op
from glassine.ops.common import IN_PLACE, require_choice, tracked, widen

_LARGEST = {"f8e4m3fn": 448, "f8e4m3fnuz": 240, "f8e5m2": 57344, "f8e5m2fnuz": 57344}


def convert(x: np.ndarray, to: DType, *, saturate: int = 1, round_mode: str = "up") -> np.ndarray:
    """Return `x` as `to`. A float rounds to nearest, or toward zero for an integer; an integer keeps its low bits."""
    source = DType.of(x.dtype)
    if source is to:
        return x
    if to is string:
        return _print(x, source)
    if source is string:
        x = _parse(x, to)
    x = x.astype(np.int8) if source.is_integer and source.bits < 8 else widen(x)
    if to is f8e8m0:
        return _power_of_two(x, saturate, round_mode).view(to.numpy)
    if saturate and to.name in _LARGEST:
        x = np.clip(x.astype(np.result_type(x, np.float32)), -_LARGEST[to.name], _LARGEST[to.name])
    if to.is_integer and 8 <= to.bits < 64 and x.dtype.kind == "f":
        x = x.astype(np.int64)  # out of range, a direct conversion would differ from one CPU to the next
    return np.asarray(x).astype(to.numpy)


def _print(x: np.ndarray, source: DType) -> np.ndarray:
    def text(number: Any) -> str:
        if not source.is_float:
            return str(int(number))
        if np.isfinite(number):
            return np.format_float_positional(number, trim="-")
        return "NaN" if np.isnan(number) else "INF" if number > 0 else "-INF"

    return np.array([text(number) for number in widen(x).flat], object).reshape(x.shape)


def _parse(x: np.ndarray, to: DType) -> np.ndarray:
    def number(text: str) -> float | int:
        try:
            if not to.is_integer:
                return float(text)
            return (int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))) % 2**64
        except (ValueError, OverflowError):
            raise RunError(f"cannot read {text!r} as {to}") from None

    return np.array([number(text) for text in x.flat], np.uint64 if to.is_integer else np.float64).reshape(x.shape)


def _power_of_two(x: np.ndarray, saturate: int, round_mode: str) -> np.ndarray:
    """Return the bits of |x| as an E8M0 number: a biased exponent, with 255 for NaN."""
    size = np.abs(x.astype(np.float64))
    fraction, exponent = np.frexp(size)
    carry = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    biased = np.where(size == 0, -1, np.where(np.isinf(size), 255, exponent + 126 + carry))
    lost = np.isnan(size) if saturate else np.isnan(size) | (biased < 0) | (biased > 254)
    return np.where(lost, 255, np.clip(biased, 0, 254)).astype(np.uint8)


def _converted(x: TensorType, to: DType, round_mode: str) -> TensorType:
    def sizes(size: Dim) -> Dim:
        if to is boolean:
            return size if x.dtype is boolean else dims.if_zero(size, 0, 1)
        return (size + 2**31) % 2**32 - 2**31 if to is i32 and isinstance(size, int) else size

    require_choice("round_mode", round_mode, ("up", "down", "nearest"))
    if x.dtype is not to and "complex" in (x.dtype.kind, to.kind):
        raise ShapeError(f"{x.dtype} cannot be cast to {to}")
    return tracked(x.with_dtype(to), sizes, x)


@op(elementwise=True)
def Cast(x: TensorType, *, to: DType, saturate: int = 1, round_mode: str = "up") -> TensorType:
    """x converted to the element type `to`. The other attributes concern only 8-bit floats."""
    return _converted(x, to, round_mode)


Cast.reference(convert)


@op
def CastLike(x: TensorType, target: TensorType, *, saturate: int = 1, round_mode: str = "up") -> TensorType:
    """x converted to the element type of `target`."""
    return _converted(x, target.dtype, round_mode)


CastLike.reference(lambda x, target, **attributes: convert(x, DType.of(target.dtype), **attributes))


@CastLike.decomposition
def _(x: Value, target: Value, **attributes: Any) -> Value:
    return Cast(x, to=target.dtype, **attributes)


@op(elementwise=True, in_place=IN_PLACE)
def BitCast(x: TensorType, *, to: DType) -> TensorType:
    """The bits of x, read as another element type of the same width."""
    if x.dtype.bits != to.bits or string in (x.dtype, to):
        raise ShapeError(f"the bits of {x.dtype} cannot be read as {to}")
    return x.with_dtype(to)


@BitCast.reference
def _(x: np.ndarray, *, to: DType) -> np.ndarray:
    return x.view(np.uint8) != 0 if to is boolean else x.view(to.numpy)
