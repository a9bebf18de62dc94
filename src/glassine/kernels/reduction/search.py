"""Finding elements by their values."""

from __future__ import annotations

from typing import Any

from glassine import dims
from glassine.dtypes import i32, i64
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
from glassine.kernels.reduction.sorting import Ranking, key_type, sort_key, threshold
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
    heap = _Heap(scratch(key_type(x.dtype), k), scratch(i64, k))
    for *row, _, _ in parallel(*outer, dims.minimum(k, 1), 1, cost=width + 100 * k):
        source = x[tuple(row)]
        for done in loop(k):
            place = k - 1 - done
            heap.sink((sort_key(source[place], largest), place), place, k)
        for j in lanes(width - k):
            # Most vectors hold nothing that beats the root.
            with when(((sort_key(source[j + k], largest) > heap.keys[0]) & j.mask).any()):
                for i in loop(j.start + k, j.start + k + (j.width if j.count is None else j.count)):
                    key = sort_key(source[i], largest)
                    with when(key > heap.keys[0]):
                        heap.sink((key, i), 0, k)
        for done in loop(k):
            place, index = k - 1 - done, heap.indices[0]
            values[*row, place], indices[*row, place] = source[index], index
            heap.sink(heap[place], 0, place)


@kernel
def top_by_sorting(x: In, values: Out, indices: Out, largest: bool) -> None:
    """Do what `top` does, by finding a threshold and sorting what reaches it. That suits many results."""
    *outer, width = x.shape
    k, dtype = values.shape[-1], key_type(x.dtype)
    keys, ranking = scratch(dtype, width), Ranking(dtype, width)
    for *row, _, _ in parallel(*outer, dims.minimum(k, 1), 1, cost=2 * width + 30 * k):
        source = x[tuple(row)]
        least, most = accumulator(neutral("min", dtype)), accumulator(neutral("max", dtype))
        for j in lanes(width):
            keys[j] = key = sort_key(source[j], largest)
            least.set(at_most(least, key))
            most.set(at_least(most, key))
        ranking.sort(ranking.collect(keys, threshold(keys, least.min(), most.max(), k), most.max()))
        for place in loop(k):
            index = ranking.indices[place]
            values[*row, place], indices[*row, place] = source[index], index


@kernel
def group_slices(x: In, groups: Out, firsts: Out, sizes: Out, count: Out, ascending: bool) -> None:
    """Number the distinct x[:, i, :], in ascending order or as they first occur.

    groups[i] = the number of slice i. For each of the `count` numbers, `firsts` has its first i and `sizes` how many.
    """
    outer, length, inner = x.shape
    ranking, found = Ranking(key_type(x.dtype), length), variable(0)
    for i in loop(length):
        ranking.indices[i], firsts[i], sizes[i] = i, 0, 0
    for a, b in nested((outer, inner)):  # the sort is stable, so the last element to be sorted by counts most
        for i in loop(length):
            ranking.keys[i] = sort_key(x[outer - 1 - a, ranking.indices[i], inner - 1 - b], largest=False)
        ranking.sort(length)
    for place in loop(length):
        i, before = ranking.indices[place], ranking.indices[at_least(number(place) - 1, 0)]
        is_new = variable(number(place) == 0)
        for a, b in nested((outer, inner)):
            is_new.set(is_new | (sort_key(x[a, i, b]) != sort_key(x[a, before, b])))
        with when(is_new):
            firsts[found] = i
            found += 1
        groups[i] = found - 1
        sizes[found - 1] += 1
    count[0] = found
    if ascending:
        return
    renumbered, met = scratch(i64, length), variable(0)
    for group in loop(found):
        renumbered[group], sizes[group] = -1, 0
    for i in loop(length):
        with when(renumbered[groups[i]] < 0):
            renumbered[groups[i]], firsts[met] = met, i
            met += 1
        groups[i] = renumbered[groups[i]]
        sizes[groups[i]] += 1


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
