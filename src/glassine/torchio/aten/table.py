"""The table of translations, and what they share.

A translation takes a `Call` and then every argument of the operator's schema, in order. A tensor arrives as a value,
and a symbolic size as an int64 value of rank 0. The caller casts each result to the type that PyTorch gives it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from glassine import ops
from glassine.dtypes import DType, i64
from glassine.errors import UnsupportedError
from glassine.ir import Constant, Value
from glassine.torchio.tensors import computed_dtype

F = TypeVar("F", bound=Callable[..., Any])

TRANSLATIONS: dict[str, Callable[..., Any]] = {}
"""By the full name of an overload, such as "aten.add.Tensor"."""


@dataclass(frozen=True)
class Call:
    """What PyTorch's tracing knows about one call: its results and its arguments, as tensors without data."""

    results: Sequence[torch.Tensor]
    arguments: Sequence[Any]
    evaluate: Callable[[Any], Any]

    @property
    def dtype(self) -> DType:
        """The type of the first result."""
        return computed_dtype(self.results[0].dtype)

    @property
    def shape(self) -> list[Any]:
        """The sizes of the first result."""
        return [self.evaluate(size) for size in self.results[0].shape]

    def typed(self, *operands: Any) -> list[Value]:
        """Return values or numbers as values of the result's type."""
        return [cast(operand, self.dtype) for operand in operands]


def translates(names: str) -> Callable[[F], F]:
    """Register a translation for overloads such as "add.Tensor relu prims.iota"."""

    def register(translation: F) -> F:
        for name in names.split():
            full = name if name.startswith("prims.") else f"aten.{name}"
            TRANSLATIONS[full if full.count(".") == 2 else f"{full}.default"] = translation
        return translation

    return register


def cast(operand: Any, dtype: DType) -> Value:
    """Return a value or a number as a value of `dtype`."""
    if isinstance(operand, Value):
        return operand if operand.dtype is dtype else ops.Cast(operand, to=dtype)
    require(not isinstance(operand, complex), "it takes a complex number")
    with np.errstate(over="ignore"):
        return Constant(value=np.asarray(operand).astype(dtype.numpy))


def vector(sizes: Iterable[Any]) -> Value:
    """Return sizes as the int64 vector that operators take."""
    sizes = list(sizes)
    if not any(isinstance(size, Value) for size in sizes):
        return cast(sizes, i64)
    return ops.Concat(*(ops.Unsqueeze(x, [0]) if isinstance(x, Value) else cast([x], i64) for x in sizes), axis=0)


def size(x: Value, axis: int) -> Any:
    """Return the size of an axis, as an `int` if it is fixed."""
    return x.shape[axis] if isinstance(x.shape[axis], int) else ops.Gather(ops.Shape(x), axis % x.rank)


def reshape(x: Value, sizes: Iterable[Any]) -> Value:
    """Return `x` with these sizes, any of which may be zero."""
    return ops.Reshape(x, vector(sizes), allowzero=1)


def at_least_1d(x: Value) -> Value:
    """Return `x` with one axis if it has none, since PyTorch lets axis 0 of a scalar be named."""
    return x if x.rank else ops.Unsqueeze(x, [0])


def fixed(numbers: Sequence[Any], count: int = 1) -> list[int]:
    """Return a setting for each of `count` axes, where one number stands for all."""
    require(not any(isinstance(number, Value) for number in numbers), "one of its settings depends on a size")
    return list(numbers) * (count if len(numbers) == 1 else 1)


def require(condition: object, otherwise: str) -> None:
    """Refuse the call unless `condition` holds."""
    if not condition:
        raise UnsupportedError(otherwise)
