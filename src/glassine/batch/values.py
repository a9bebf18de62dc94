"""Convert a column's values to an input's element type: round floats, parse text, and say what does not fit."""

from __future__ import annotations

import math
from contextlib import suppress
from decimal import Decimal, InvalidOperation

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from glassine.dtypes import DType, string

NULL = "is null or holds a null"
Problems = dict[int, str]
"""What is wrong with some elements, or rows, by their index."""

_MISSING = pa.array([*pyarrow.csv.ConvertOptions().null_values, "None", "<NA>", "\\N"], pa.large_string())
_BOOLEANS = {"true": 1, "false": 0}
_FOR_DECIMAL = str.maketrans({"\N{MINUS SIGN}": "-", "_": "?"})
"""`Decimal` refuses the typographic minus, and would read "1_0" as 10."""


def convert(values: pa.Array, dtype: DType) -> tuple[np.ndarray, Problems]:
    """Return values that `astype` turns into `dtype` with at most a rounding. A null is NaN where there is one."""
    kind, types = values.type, pa.types
    is_text = types.is_string(kind) or types.is_large_string(kind)
    is_bytes = types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind)
    problems: Problems = {}
    if dtype is string and (is_text or is_bytes or types.is_integer(kind) or types.is_null(kind)):
        array = (values if is_text or is_bytes else values.cast(pa.string())).to_numpy(zero_copy_only=False)
    elif dtype is not string and (is_text or types.is_decimal(kind) or types.is_null(kind)):
        values = pc.utf8_trim_whitespace(values.cast(pa.large_string()))
        values = pc.if_else(pc.is_in(values, _MISSING), None, values)
        array, problems = _parse(values, dtype)
    elif dtype is not string and (types.is_floating(kind) or types.is_integer(kind) or types.is_boolean(kind)):
        is_filled = values.null_count and not types.is_floating(kind)
        filled = values.fill_null(False if types.is_boolean(kind) else 0) if is_filled else values
        array, problems = _fit(filled.to_numpy(zero_copy_only=False), dtype)
    else:
        reason = f"holds {kind}, but the input takes {dtype}"
        return np.zeros(len(values), dtype.numpy), dict.fromkeys(range(len(values)), reason)
    if values.null_count:
        is_null = values.is_null().to_numpy(zero_copy_only=False)
        if dtype.is_float:
            array = array.astype(dtype.numpy)
            array[is_null] = np.nan
        else:
            problems |= dict.fromkeys(np.flatnonzero(is_null).tolist(), NULL)
    return array, problems


def _fit(array: np.ndarray, dtype: DType) -> tuple[np.ndarray, Problems]:
    if array.dtype == dtype.numpy or (dtype.bits >= 32 and np.can_cast(array.dtype, dtype.numpy)):
        return array, {}  # it is widened one batch at a time, which saves memory
    with np.errstate(all="ignore"):
        cast = array.astype(dtype.numpy)
        if dtype.is_float:
            is_lost = np.isfinite(array) & ~np.isfinite(cast)
        else:
            is_lost = (cast.astype(array.dtype) != array) | ((cast < 0) != (array < 0))
            if array.dtype.kind == "f" and dtype.is_integer:  # some CPUs saturate, and the largest int64 rounds back up
                is_lost |= array >= 2.0 ** (dtype.bits - (dtype.kind == "int"))
    cast[is_lost] = 0
    return cast, {index: _misfit(array[index], dtype) for index in np.flatnonzero(is_lost).tolist()}


def _misfit(value: object, dtype: DType) -> str:
    return f"holds {value}, which does not fit {dtype}"


def _parse(texts: pa.Array, dtype: DType) -> tuple[np.ndarray, Problems]:
    wide = np.dtype(np.float64 if dtype.is_float else np.uint64 if dtype.kind == "uint" else np.int64)
    with suppress(pa.ArrowInvalid):
        array = texts.cast(pa.from_numpy_dtype(wide)).fill_null(0).to_numpy()
        if not np.isinf(array).any():
            return _fit(array, dtype)
    # Arrow does not say which values it refused, or which overflowed.
    array, problems = np.zeros(len(texts), wide), {}
    for index, text in enumerate(texts.fill_null("0").to_pylist()):
        try:
            number = Decimal(_BOOLEANS.get(text.lower(), text.translate(_FOR_DECIMAL)))
            rounded = float(number)
        except (InvalidOperation, ValueError):
            problems[index] = f'holds "{text[:40]}", which is not a number'
            continue
        if dtype.is_float and (math.isfinite(rounded) or not number.is_finite()):
            array[index] = rounded
        elif not dtype.is_float and rounded.is_integer() and number == int(number) and _is_within(int(number), wide):
            array[index] = int(number)
        else:
            problems[index] = _misfit(text[:40], dtype)
    array, misfits = _fit(array, dtype)
    return array, problems | misfits


def _is_within(number: int, dtype: np.dtype[np.generic]) -> bool:
    limits = np.iinfo(dtype.name)
    return limits.min <= number <= limits.max
