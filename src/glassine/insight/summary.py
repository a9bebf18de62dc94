"""Summary statistics of a value."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassine.dtypes import DType, TensorType
from glassine.ir import Value


@dataclass(frozen=True)
class Statistics:
    """Statistics of a value. The range and the mean are those of its finite elements, if it has any."""

    name: str
    type: str
    min: float | None = None
    mean: float | None = None
    max: float | None = None
    nans: int = 0
    infinities: int = 0

    @staticmethod
    def of(value: Value, held: Any) -> Statistics:
        """Summarise what `value` held."""
        if not isinstance(held, np.ndarray):
            return Statistics(value.name, str(value.type))
        if DType.of(held.dtype).kind in ("string", "complex"):
            return Statistics(value.name, str(TensorType.of(held)))
        numbers = held.astype(np.float64)
        finite, nans = numbers[np.isfinite(numbers)], int(np.isnan(numbers).sum())
        low, mean, high = (float(f(finite)) if finite.size else None for f in (np.min, np.mean, np.max))
        return Statistics(value.name, str(TensorType.of(held)), low, mean, high, nans, held.size - finite.size - nans)


def statistics_of(values: Iterable[Value | None], held: Iterable[Any]) -> tuple[Statistics, ...]:
    """Summarise the operands or the results of a node."""
    return tuple(Statistics.of(value, array) for value, array in zip(values, held) if value is not None)
