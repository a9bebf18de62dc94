"""Elementwise operators of several inputs, which broadcast: arithmetic, comparison, logic and selection."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import DType, TensorType, boolean, string
from glassine.ir import Op, Value, broadcast, op
from glassine.ir.sizes import common_dtype
from glassine.ops.common import (
    BOOLEAN,
    FLOATS,
    IN_PLACE,
    INTEGERS,
    NUMBERS,
    expect_at_most,
    require_choice,
    tracked,
    widened,
)
from glassine.ops.shapes import Identity
from glassine.ops.spelling import in_float32, like

_EITHER = ((0, 0), (1, 0))


def _binary(
    name: str,
    doc: str,
    reference: Callable[..., Any],
    dtypes: Collection[DType],
    sizes: Callable[[Dim, Dim], Dim | None] | None = None,
    *,
    result: DType | None = None,
    commutative: bool = False,
) -> Op:
    def rule(a: TensorType, b: TensorType) -> TensorType:
        dtype = common_dtype((a, b))
        return tracked(TensorType(result or dtype, broadcast(a.shape, b.shape)), sizes, a, b)

    rule.__doc__ = doc
    in_place = () if result else _EITHER
    defined = op(rule, name=name, dtypes={"a": dtypes}, elementwise=True, commutative=commutative, in_place=in_place)
    defined.reference(widened(reference))
    return defined


def _variadic(
    name: str,
    doc: str,
    reference: Callable[..., Any],
    dtypes: Collection[DType],
    sizes: Callable[..., Dim] | None = None,
) -> Op:
    def rule(*parts: TensorType) -> TensorType:
        return tracked(TensorType(common_dtype(parts), broadcast(*(part.shape for part in parts))), sizes, *parts)

    rule.__doc__ = doc
    defined = op(
        rule,
        name=name,
        inputs=(1, None),
        dtypes={"parts": dtypes},
        elementwise=True,
        commutative=True,
        in_place=IN_PLACE,
    )
    defined.reference(widened(reference))
    return defined


def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return `a / b`. Integers round toward zero, and give 0 where `b` is 0."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _divide_sizes(a: Dim, b: Dim) -> Dim | None:
    if b == 0:
        return None
    if isinstance(b, int) and b < 0:
        a, b = -a, -b
    if not expect_at_most(1, b):
        # `floordiv` cancels common factors, which is right only for a divisor that is not zero.
        return dims.if_zero(b, 0, a // b) if dims.is_at_most(0, a) and dims.is_at_most(0, b) else None
    return a // b if expect_at_most(0, a) else dims.maximum(a, 0) // b - dims.maximum(-a, 0) // b


def _equal_sizes(a: Dim, b: Dim) -> Dim:
    # Exporters compare each size with -1 before an Expand.
    if any(isinstance(x, int) and x < 0 and expect_at_most(0, y) for x, y in ((a, b), (b, a))):
        return 0
    return dims.if_zero(a - b, 1, 0)


def _at_most(a: Dim, b: Dim) -> Dim:
    return 1 if dims.is_at_most(a, b) else dims.if_zero(dims.maximum(a - b, 0), 1, 0)


Add = _binary("Add", "a + b.", np.add, NUMBERS, operator.add, commutative=True)
Sub = _binary("Sub", "a - b.", np.subtract, NUMBERS, operator.sub)
Mul = _binary("Mul", "a * b.", np.multiply, NUMBERS, operator.mul, commutative=True)
Div = _binary("Div", "a / b. Integers round toward zero, and give 0 where b is 0.", divide, NUMBERS, _divide_sizes)

_compare = functools.partial(_binary, result=boolean)
Equal = _compare("Equal", "a == b.", np.equal, (*NUMBERS, boolean, string), _equal_sizes, commutative=True)
Less = _compare("Less", "a < b.", np.less, NUMBERS, lambda a, b: _at_most(a + 1, b))
LessOrEqual = _compare("LessOrEqual", "a <= b.", np.less_equal, NUMBERS, _at_most)
Greater = _compare("Greater", "a > b.", np.greater, NUMBERS, lambda a, b: _at_most(b + 1, a))
GreaterOrEqual = _compare("GreaterOrEqual", "a >= b.", np.greater_equal, NUMBERS, lambda a, b: _at_most(b, a))

And = _binary("And", "a and b.", np.logical_and, BOOLEAN, dims.minimum, commutative=True)
Or = _binary("Or", "a or b.", np.logical_or, BOOLEAN, dims.maximum, commutative=True)
Xor = _binary("Xor", "a != b.", np.logical_xor, BOOLEAN, lambda a, b: dims.if_zero(a - b, 0, 1), commutative=True)

BitwiseAnd = _binary("BitwiseAnd", "a & b.", np.bitwise_and, INTEGERS, commutative=True)
BitwiseOr = _binary("BitwiseOr", "a | b.", np.bitwise_or, INTEGERS, commutative=True)
BitwiseXor = _binary("BitwiseXor", "a ^ b.", np.bitwise_xor, INTEGERS, commutative=True)

Min = _variadic("Min", "The minimum, or NaN.", lambda *xs: functools.reduce(np.minimum, xs), NUMBERS, dims.minimum)
Max = _variadic("Max", "The maximum, or NaN.", lambda *xs: functools.reduce(np.maximum, xs), NUMBERS, dims.maximum)
Sum = _variadic("Sum", "The sum of the inputs.", lambda *xs: functools.reduce(np.add, xs), NUMBERS)
Mean = _variadic("Mean", "The mean of the inputs.", lambda *xs: functools.reduce(np.add, xs) / len(xs), FLOATS)


@Sum.decomposition
@in_float32
def _(*parts: Value) -> Value:
    return functools.reduce(Add, parts) if len(parts) > 1 else Identity(parts[0])


@Mean.decomposition
@in_float32
def _(*parts: Value) -> Value:
    return functools.reduce(Add, parts) / like(parts[0], len(parts))


@op(dtypes={"a": NUMBERS}, elementwise=True, in_place=_EITHER)
def Mod(a: TensorType, b: TensorType, *, fmod: int = 0) -> TensorType:
    """The remainder of a / b, with the sign of b, or of a if `fmod`. Integers give 0 where b is 0."""

    def sizes(a: Dim, b: Dim) -> Dim | None:
        return a % b if expect_at_most(1, b) and (not fmod or expect_at_most(0, a)) else None

    require_choice("fmod", fmod, (0, 1))
    return tracked(TensorType(common_dtype((a, b)), broadcast(a.shape, b.shape)), sizes, a, b)


@Mod.reference
@widened
def _(a: np.ndarray, b: np.ndarray, *, fmod: int) -> np.ndarray:
    return np.fmod(a, b) if fmod else np.mod(a, b)


@op(dtypes={"x": NUMBERS, "exponent": NUMBERS}, elementwise=True, in_place=IN_PLACE)
def Pow(x: TensorType, exponent: TensorType) -> TensorType:
    """x to the power `exponent`, whose dtype may differ. An integer result rounds toward zero."""

    def sizes(x: Dim, exponent: Dim) -> Dim | None:
        return dims.prod([x] * exponent) if isinstance(exponent, int) and 0 <= exponent <= 3 else None

    return tracked(x.with_shape(broadcast(x.shape, exponent.shape)), sizes, x, exponent)


@Pow.reference
@widened
def _(x: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "f" or exponent.dtype.kind == "f":
        return np.power(x, exponent)
    # Unsigned powers wrap to the same low bits as signed ones. Only 1 and -1 survive a negative exponent.
    power = np.power(x.astype(np.uint64), np.abs(exponent).astype(np.uint64)).astype(x.dtype)
    return np.where((exponent < 0) & (np.abs(x) != 1), 0, power)


@op(dtypes={"x": INTEGERS}, elementwise=True, in_place=_EITHER)
def BitShift(x: TensorType, amount: TensorType, *, direction: str) -> TensorType:
    """x shifted "LEFT" or "RIGHT". An amount that is negative or too large shifts every bit out."""
    require_choice("direction", direction, ("LEFT", "RIGHT"))
    return TensorType(common_dtype((x, amount)), broadcast(x.shape, amount.shape))


@BitShift.reference
def _(x: np.ndarray, amount: np.ndarray, *, direction: str) -> np.ndarray:
    bits = 8 * x.itemsize
    inside = (amount >= 0) & (amount < bits)
    if direction == "LEFT":
        return np.where(inside, x << amount, 0)
    return np.where(inside, x >> amount, x >> (bits - 1) >> 1)


@op(dtypes={"condition": BOOLEAN}, elementwise=True, in_place=((1, 0), (2, 0)))
def Where(condition: TensorType, then: TensorType, otherwise: TensorType) -> TensorType:
    """`then` where `condition` holds and `otherwise` elsewhere."""
    return TensorType(common_dtype((then, otherwise)), broadcast(condition.shape, then.shape, otherwise.shape))


@Where.reference
def _(condition: np.ndarray, then: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    return np.where(condition, then, otherwise)


@Where.symbolic
def _(*arrays: np.ndarray) -> Any:
    def choose(condition: Dim | None, then: Dim | None, otherwise: Dim | None) -> Dim | None:
        if isinstance(condition, int):
            return then if condition else otherwise
        if condition is None or then is None or otherwise is None:
            return None
        return dims.if_zero(condition, otherwise + 0, then + 0)

    return np.frompyfunc(choose, 3, 1)(*arrays)
