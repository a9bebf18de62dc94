"""Keys: integers that are ordered as the floats they stand for. Both zeros have one key, and NaN has the greatest."""

from __future__ import annotations

import numpy as np

from glassine.dtypes import f32, i32, i64
from glassine.jit import In, Number, Out, fail_if, kernel, lanes, loop, parallel, select, variable, when
from glassine.jit.numbers import at_most, number

_BLOCK = 1024


def key_of(x: Number) -> Number:
    """Return the keys of floats."""
    bits, greatest = (x + 0.0).view(i32 if x.dtype is f32 else i64), 2 ** (x.dtype.bits - 1) - 1
    return select(x != x, greatest, select(bits < 0, bits ^ greatest, bits))


def keys_of(x: np.ndarray) -> np.ndarray:
    """Do `key_of` in NumPy."""
    bits = (x + 0).view(f"i{x.itemsize}")
    greatest = np.iinfo(bits.dtype).max
    return np.where(np.isnan(x), greatest, np.where(bits < 0, bits ^ greatest, bits))


@kernel
def find(x: In, keys: In, places: In, y: Out, required: bool) -> None:
    """y = the place that goes with each element's key, or -1, by binary search in the sorted `keys`."""
    (size,), steps = x.shape, (keys.shape[0] - 1).bit_length()
    for block in parallel((size + _BLOCK - 1) // _BLOCK, cost=at_most(size, _BLOCK) * (2 + 2 * steps)):
        for i in lanes(at_most(size - number(block * _BLOCK), _BLOCK)):
            at = i + block * _BLOCK
            key = key_of(x[at]).to(i64) if x.dtype.is_float else x[at].to(i64)
            first, count = variable(number(0).splat(i.width)), variable(keys.shape[0])
            for _ in loop(steps):
                half = count >> 1
                first.set(select(keys[first + half] <= key, first + half, first))
                count.set(count - half)
            is_found = keys[first.snapshot()] == key
            if required:
                with when((unknown := i.mask & ~is_found).any()):
                    fail_if(unknown.any(), "{} is not one of its categories", select(unknown, key, -(2**63)).max())
            y[at] = select(is_found, places[first.snapshot()], -1)
