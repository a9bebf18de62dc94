"""Finding elements by their values."""

from __future__ import annotations

from typing import Any

from glassine import dims
from glassine.dtypes import f32, i32, i64
from glassine.jit import (
    In,
    Lanes,
    Number,
    Out,
    Tensor,
    at_least,
    at_most,
    kernel,
    lanes,
    loop,
    number,
    parallel,
    scratch,
    select,
    variable,
    when,
)
from glassine.jit.control import accumulator, forever
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.reduction.reduce import COMBINE, neutral
from glassine.kernels.traversal import Fibres, Position, nested


@kernel
def locate(x: In, y: Destination, fibres: Fibres, how: str, last: bool) -> None:
    """y = the index of the first, or `last`, "max" or "min" of each fibre. A NaN beats every number."""
    dtype = i32 if dims.is_at_most(fibres.length[0], 2**31 - 1) else i64
    passed = number(0 if last else fibres.length[0] - 1, dtype)
    for at in fibres.each(cycles=6):
        best = fibres.fold(at, x.__getitem__, COMBINE[how], neutral(how, x.dtype))

        def candidate(i: Position, best: Number = best) -> Number:
            index = number(i[-1].indices if isinstance(i[-1], Lanes) else i[-1], dtype)
            return select((x[i] == best) | (x[i] != x[i]), index, passed)

        y[at] = fibres.fold(at, candidate, at_least if last else at_most, passed).to(i64)


def _key(x: Number, largest: bool) -> Number:
    """Return an integer that is greater the earlier `x` is to be listed."""
    if x.dtype.is_float:
        top = 2 ** (x.dtype.bits - 1) - 1
        bits = (x + 0.0).view(i32 if x.dtype is f32 else i64)  # the sum makes the two zeros equal
        x = select(x != x, top, select(bits < 0, bits ^ top, bits))
    return x if largest else ~x


class _Heap:
    """Pairs of a key and an index, with the worst at the root: the least key and, among those, the last index."""

    def __init__(self, keys: Tensor, indices: Tensor) -> None:
        self.keys, self.indices = keys, indices

    def __getitem__(self, place: Any) -> tuple[Number, Number]:
        return self.keys[place], self.indices[place]

    def __setitem__(self, place: Any, entry: tuple[Any, Any]) -> None:
        self.keys[place], self.indices[place] = entry

    def sink(self, entry: tuple[Any, Any], start: Any, count: Any) -> None:
        """Put `entry` in the place `start`, or as far below it as it belongs, in a heap of `count` entries."""
        place = variable(start)
        with forever() as leave:
            left = place * 2 + 1
            leave(left >= count)
            right = at_most(left + 1, count - 1)
            child = select(_is_worse(self[right], self[left]), right, left)
            leave(~_is_worse(self[child], entry))
            self[place] = self[child]
            place.set(child)
        self[place] = entry


def _is_worse(a: tuple[Any, Any], b: tuple[Any, Any]) -> Number:
    return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] > b[1]))


@kernel
def top(x: In, values: Out, indices: Out, largest: bool) -> None:
    """The largest or least elements of each row in order, and their indices. There must be no fewer than are wanted."""
    *outer, width = x.shape
    k = values.shape[-1]
    heap = _Heap(scratch(_key(number(0, x.dtype), largest).dtype, k), scratch(i64, k))
    for *row, _, _ in parallel(*outer, dims.minimum(k, 1), 1, cost=width + 100 * k):
        source = x[tuple(row)]
        for done in loop(k):
            place = k - 1 - done
            heap.sink((_key(source[place], largest), place), place, k)
        for j in lanes(width - k):
            # Most vectors hold nothing that beats the root.
            with when(((_key(source[j + k], largest) > heap.keys[0]) & j.mask).any()):
                for i in loop(j.start + k, j.start + k + (j.width if j.count is None else j.count)):
                    key = _key(source[i], largest)
                    with when(key > heap.keys[0]):
                        heap.sink((key, i), 0, k)
        for done in loop(k):
            place, index = k - 1 - done, heap.indices[0]
            values[*row, place], indices[*row, place] = source[index], index
            heap.sink(heap[place], 0, place)


@kernel
def count_nonzero(x: In, count: Out) -> None:
    """count = how many elements are not zero."""
    total = accumulator(0)
    for row in nested(x.shape[:-1]):
        for j in lanes(x.shape[-1]):
            total += (x[*row, j] != 0).to(i64)
    count[0] = total.sum()


@kernel
def nonzero(x: In, y: Out) -> None:
    """The columns of y are the positions of the elements that are not zero, in row-major order."""
    found = variable(0)
    for at in nested(x.shape):
        # The count is checked again, since another thread may have changed the caller's array.
        with when((x[at] != 0) & (found < y.shape[1])):
            for axis, index in enumerate(at):
                y[axis, found] = index
            found += 1
