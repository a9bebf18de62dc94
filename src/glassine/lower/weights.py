"""Constants, as the kernels that pack them see them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from glassine.ir import Constant, Value
from glassine.lower.operators import Widened

T = TypeVar("T")


def is_constant(value: Value) -> bool:
    """Say whether `value` is known while compiling."""
    return value.constant is not None or value.producer.op is Widened


def stored(value: Value) -> np.ndarray:
    """Return a constant as the model holds it, which may be in a narrower type than its own."""
    return value.producer.attributes["value"] if value.producer.op is Widened else value.array


def array_of(value: Value) -> np.ndarray:
    """Return a constant in its own type. Do not keep the result: it may be a copy."""
    return stored(value).astype(value.dtype.numpy, copy=False)


def release(value: Value) -> None:
    """Drop the graph's references to a constant that nothing will read again."""
    if value.producer.op in (Constant, Widened):
        value.producer.attributes["value"] = None
    value.type = value.tensor.with_shape(value.shape)


def memory_of(value: Value) -> Hashable:
    """Return what is equal for two constants if they are the same view of one array, while that array lives."""
    array = stored(value)
    return array.ctypes.data, array.shape, array.strides, array.dtype, value.dtype


class WeightCache:
    """Remembers functions of constants, without keeping those alive, so that tied weights are packed once."""

    def __init__(self) -> None:
        self._results: dict[Hashable, tuple[weakref.ref[np.ndarray], Any]] = {}

    def once(self, value: Value, key: Hashable, function: Callable[[np.ndarray], T]) -> T:
        """Return `function` of a constant. It is called once for each view of the same memory and each `key`."""
        array, identity = stored(value), (memory_of(value), key)
        if identity not in self._results or self._results[identity][0]() is None:  # or another array has its address
            owner = array.base if isinstance(array.base, np.ndarray) else array
            self._results[identity] = weakref.ref(owner), function(array_of(value))
        return self._results[identity][1]
