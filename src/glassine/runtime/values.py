"""Control write access to the tensors, sequences and maps that pass between Python and a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def owned(value: Any) -> Any:
    """Return a copy that shares no array with `value`."""
    return _each_array(value, np.ndarray.copy)


def detached(value: Any, lent: Sequence[np.ndarray]) -> Any:
    """Return `value` with a copy in place of each array that may be a view of one of `lent`."""
    return _each_array(value, lambda array: array.copy() if any(np.may_share_memory(array, x) for x in lent) else array)


def read_only(value: Any) -> Any:
    """Return a tensor as a view that cannot be written through, and any other value as it is."""
    if isinstance(value, np.ndarray) and value.flags.writeable:
        value = value.view()
        value.flags.writeable = False
    return value


def _each_array(value: Any, change: Callable[[np.ndarray], np.ndarray]) -> Any:
    if isinstance(value, np.ndarray):
        return change(value)
    if isinstance(value, list):
        return [_each_array(element, change) for element in value]
    if isinstance(value, dict):
        return {key: _each_array(element, change) for key, element in value.items()}
    return value
