"""Gathers and scatters."""

from __future__ import annotations

import functools
from typing import Any

from glassine import ops
from glassine.dtypes import boolean, i32, i64
from glassine.ir import Value
from glassine.torchio.aten.movement import count, sliced
from glassine.torchio.aten.table import Call, at_least_1d, cast, require, reshape, size, translates, vector

_OUT_OF_RANGE = 2**31 - 1


def _unwrapped(indices: Value) -> Value:
    """Return indices of which a negative one is an error, where our operators would count it from the end."""
    return ops.Where(ops.Less(indices, 0), _OUT_OF_RANGE, indices)


@translates("embedding")
def _embedding(call: Call, table: Value, indices: Value, *_: Any) -> Value:
    return ops.Gather(table, _unwrapped(indices), axis=0)


@translates("index_select")
def _index_select(call: Call, x: Value, axis: int, indices: Value) -> Value:
    return ops.Gather(x, at_least_1d(_unwrapped(indices)), axis=axis) if x.rank else x


@translates("gather")
def _gather(call: Call, x: Value, axis: int, indices: Value, *_: Any) -> Value:
    gathered = ops.GatherElements(at_least_1d(x), at_least_1d(_unwrapped(indices)), axis=axis)
    return gathered if indices.rank else reshape(gathered, [])


def _scatter(call: Call, x: Value, axis: int, indices: Value, updates: Any, reduction: str = "none") -> Value:
    require(x.rank and indices.rank == x.rank, "it scatters scalars")
    (updates,) = call.typed(updates)
    if updates.rank == 0:
        updates = ops.Expand(updates, ops.Shape(indices))
    elif updates.shape != indices.shape:
        updates = ops.Slice(updates, [0] * x.rank, ops.Shape(indices))
    return ops.ScatterElements(x, _unwrapped(indices), updates, axis=axis, reduction=reduction)


translates("scatter.src scatter.value")(_scatter)
translates("scatter_add")(functools.partial(_scatter, reduction="add"))


@translates("slice_scatter")
def _slice_scatter(call: Call, x: Value, part: Value, axis: int, start: Any, end: Any, step: Any) -> Value:
    (part,) = call.typed(part)
    if step == 1:
        before = sliced(call, x, axis, 0, start or 0, 1)
        after = sliced(call, x, axis, size(before, axis) + size(part, axis), None, 1)
        parts = [piece for piece in (before, part, after) if piece is part or piece.shape[axis] != 0]
        return ops.Concat(*parts, axis=axis)
    places = sliced(call, count(size(x, axis)), 0, start, end, step)
    return _index_put(call, x, [*[None] * (axis % x.rank), places], part, False)


def _coordinates(x: Value, indices: list[Value | None]) -> tuple[list[int], list[int], Value, int]:
    """Return the indexed axes, the others, the indices stacked on a last axis, and where their axes go in a result."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(all(index.dtype in (i32, i64) for index in given.values()), "it selects by a mask")
    axes, parts = list(given), [cast(index, i64) for index in given.values()]
    if len(parts) > 1:
        shape = ops.Shape(functools.reduce(ops.Add, parts))
        parts = [ops.Expand(part, shape) for part in parts]
    stacked = ops.Concat(*(ops.Unsqueeze(part, [-1]) for part in parts), axis=-1)
    are_adjacent = axes[-1] - axes[0] == len(axes) - 1
    return axes, [axis for axis in range(x.rank) if axis not in given], stacked, axes[0] if are_adjacent else 0


def _moved(rank: int, indexed: int, place: int) -> list[int]:
    """Return the order that moves the first `indexed` axes behind the next `place`."""
    return [*range(indexed, indexed + place), *range(indexed), *range(indexed + place, rank)]


def _is_grid(indices: list[Value], rank: int) -> bool:
    """Say whether each index varies along its own axis alone, as in `x[rows[:, None], columns]`."""
    shapes = [(1,) * (rank - index.rank) + index.shape for index in indices]
    others = (length for own, shape in enumerate(shapes) for axis, length in enumerate(shape) if axis != own)
    return rank == len(indices) and all(length == 1 for length in others)


@translates("index.Tensor _unsafe_index.Tensor")
def _index(call: Call, x: Value, indices: list[Value | None]) -> Value:
    axes, others, stacked, place = _coordinates(x, indices)
    if len(axes) == 1:
        return ops.Gather(x, indices[axes[0]], axis=axes[0])
    given = [index for index in indices if index is not None]
    if axes == list(range(place, place + len(axes))) and _is_grid(given, stacked.rank - 1):
        for axis, index in zip(axes, given):
            x = ops.Gather(x, ops.Reshape(index, [-1]), axis=axis)
        return x
    gathered = ops.GatherND(ops.Transpose(x, perm=axes + others), stacked)
    return ops.Transpose(gathered, perm=_moved(gathered.rank, stacked.rank - 1, place)) if place else gathered


@translates("index_put _unsafe_index_put")
def _index_put(call: Call, x: Value, indices: list[Value | None], updates: Value, accumulate: bool) -> Value:
    (updates,), mask = call.typed(updates), indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype is boolean and updates.rank == 0:
        mask = ops.Unsqueeze(mask, list(range(mask.rank, x.rank))) if mask.rank < x.rank else mask
        return ops.Where(mask, x + updates if accumulate else updates, x)
    axes, others, stacked, place = _coordinates(x, indices)
    sizes = [*(size(stacked, axis) for axis in range(stacked.rank - 1)), *(size(x, axis) for axis in others)]
    order = _moved(len(sizes), stacked.rank - 1, place)
    updates = ops.Expand(updates, vector(sizes[axis] for axis in order))
    updates = ops.Transpose(updates, perm=_inverse(order)) if place else updates
    reduction = "add" if accumulate else "none"
    written = ops.ScatterND(ops.Transpose(x, perm=axes + others), stacked, updates, reduction=reduction)
    return ops.Transpose(written, perm=_inverse(axes + others))


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
