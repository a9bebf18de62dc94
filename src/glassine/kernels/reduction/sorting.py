"""Selecting and sorting by integer keys, which TopK, Unique and NonMaxSuppression share."""

from __future__ import annotations

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import DType, i32, i64, u32, u64
from glassine.jit import Number, Tensor, accumulator, branch, lanes, loop, number, scratch, select, variable, when
from glassine.jit.control import forever
from glassine.jit.numbers import Index

_FEW = 48
"""Up to this many entries are sorted by counting, for each, those that come before it."""

_DIGIT = 8
_BUCKETS = 1 << _DIGIT


def key_type(dtype: DType) -> DType:
    """Return the type of the keys of values of `dtype`."""
    return i64 if dtype.bits == 64 else i32


def sort_key(x: Number, largest: bool = True) -> Number:
    """Return a signed integer that is greater the earlier `x` is to be listed. NaN counts as the largest number."""
    dtype = key_type(x.dtype)
    top = 2 ** (dtype.bits - 1) - 1
    if x.dtype.is_float:
        bits = (x + 0.0).view(dtype)  # the sum makes the two zeros equal
        key: Number = select(x != x, top, select(bits < 0, bits ^ top, bits))
    else:
        key = x.to(dtype) ^ ~top if x.dtype in (u32, u64) else x.to(dtype)
    return key if largest else ~key


def count_from(keys: Tensor, least: Number) -> Number:
    """Return how many of `keys` are at least `least`."""
    total = accumulator(0, i32 if dims.is_at_most(keys.shape[0], 2**31 - 1) else i64)
    for j in lanes(keys.shape[0]):
        total += (keys[j] >= least).to(total.dtype)
    return total.sum().to(i64)


def threshold(keys: Tensor, least: Number, most: Number, wanted: Index) -> Number:
    """Bisect for a key that `wanted` of `keys` reach, and few more. That many reach `least`, and none passes `most`."""
    low, high = variable(least), variable(most)
    with forever() as leave:
        leave(low >= high)
        middle = (low | high) - ((low ^ high) >> 1)  # the mean, rounded up, without overflow
        found = count_from(keys, middle)
        low.set(select(found >= wanted, middle, low))
        high.set(select(found >= wanted, high, middle - 1))
        leave((found >= wanted) & (found <= wanted + wanted // 4 + 8))
    return low.snapshot()


class Ranking:
    """Pairs of a key and an index in a task's scratch, which can be sorted from the greatest key down."""

    def __init__(self, dtype: DType, capacity: Dim) -> None:
        self._keys, self._indices = scratch(dtype, 2, capacity + 1), scratch(i64, 2, capacity + 1)
        self._places = scratch(i64, _BUCKETS)
        self._side = variable(0)

    @property
    def keys(self) -> Tensor:
        """The keys in their present order."""
        keys: Tensor = self._keys[self._side]
        return keys

    @property
    def indices(self) -> Tensor:
        """The indices in their present order."""
        indices: Tensor = self._indices[self._side]
        return indices

    def collect(self, keys: Tensor, least: Number, most: Number) -> Number:
        """Hold the `keys` from `least` to `most` with their positions, and return how many there are."""
        count, held, indices = variable(0), self.keys, self.indices
        for j in lanes(keys.shape[0]):
            with when(((keys[j] >= least) & (keys[j] <= most) & j.mask).any()):
                for i in loop(j.start, j.start + (j.width if j.count is None else j.count)):
                    held[count] = key = keys[i]
                    indices[count] = i
                    count += ((key >= least) & (key <= most)).to(i64)
        return count.snapshot()

    def sort(self, count: Index) -> None:
        """Sort the first `count` pairs. Equal keys keep their order."""
        for is_few in branch(number(count) <= _FEW):
            (self._sort_by_counting if is_few else self._sort_by_digits)(count)

    def _sort_by_counting(self, count: Index) -> None:
        keys, indices, other = self.keys, self.indices, 1 - self._side
        for i in loop(count):
            key, before = keys[i], accumulator(0, i32)
            for j in lanes(count):
                before += ((keys[j] > key) | ((keys[j] == key) & (j.indices < i))).to(i32)
            place = before.sum().to(i64)
            self._keys[other, place], self._indices[other, place] = key, indices[i]
        self._side.set(other)

    def _sort_by_digits(self, count: Index) -> None:
        """A radix sort from the least significant digit, which skips the digits that all keys share."""
        places, dtype = self._places, self._keys.dtype
        differences = accumulator(0, dtype)
        for j in lanes(count):
            differences.set(differences | (self.keys[j] ^ self.keys[0]))
        varying = differences.fold(lambda a, b: a | b)
        for bit in loop(0, dtype.bits, _DIGIT):
            shift = bit.to(dtype)

            def digit(key: Number, shift: Number = shift) -> Number:
                return (((key ^ (2 ** (dtype.bits - 1) - 1)) >> shift) & (_BUCKETS - 1)).to(i64)

            with when((varying >> shift) & (_BUCKETS - 1) != 0):
                keys, indices, other = self.keys, self.indices, 1 - self._side
                for j in lanes(_BUCKETS):
                    places[j] = 0
                for i in loop(count):
                    places[digit(keys[i])] += 1
                start = variable(0)
                for bucket in loop(_BUCKETS):
                    size, places[bucket] = places[bucket], start
                    start += size
                for i in loop(count):
                    key = keys[i]
                    place = places[digit(key)]
                    places[digit(key)] = place + 1
                    self._keys[other, place], self._indices[other, place] = key, indices[i]
                self._side.set(other)
