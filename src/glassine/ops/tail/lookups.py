"""Internal operators between strings and numbers, which the encoders and the classifiers' labels are spelled in."""

from __future__ import annotations

from collections.abc import Callable
from itertools import repeat
from typing import Any

import numpy as np

from glassine.dtypes import TensorType, i64, string
from glassine.errors import RunError
from glassine.ir import op
from glassine.ir.op import INTERNAL
from glassine.ops.tail._common import direct


@op(domain=INTERNAL)
def Positions(x: TensorType, *, keys: tuple[Any, ...], required: int = 0) -> TensorType:
    """Where each element last occurs in `keys`. If nowhere, that is -1 or, if it is `required`, an error."""
    return x.with_dtype(i64)


@direct(Positions)
def _(*, keys: tuple[Any, ...], required: int) -> Callable[[np.ndarray], np.ndarray]:
    find = {key if key == key else None: place for place, key in enumerate(keys)}.get

    def positions(x: np.ndarray) -> np.ndarray:
        listed = x.ravel().tolist()
        if x.dtype.kind == "f":
            listed = [key if key == key else None for key in listed]
        places = np.fromiter(map(find, listed, repeat(-1)), np.int64, len(listed))
        if required and listed and places[at := places.argmin()] < 0:
            raise RunError(f"{listed[at]!r} is not one of its categories")
        return places.reshape(x.shape)

    return positions


@op(domain=INTERNAL, dtypes={"places": (i64,)})
def Words(places: TensorType, *, words: tuple[str, ...]) -> TensorType:
    """The word at each of `places`. A negative one counts from the end."""
    return places.with_dtype(string)


@direct(Words)
def _(*, words: tuple[str, ...]) -> Callable[[np.ndarray], np.ndarray]:
    table = np.array(words, object)
    return lambda places: table[places, ...] if places.ndim else table[places, ...].copy()
