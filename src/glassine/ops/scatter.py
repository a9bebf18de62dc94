"""Operators that write elements at indices, into a copy of their first input."""

from __future__ import annotations

import numpy as np

from glassine import dims
from glassine.dtypes import TensorType, i64, string
from glassine.errors import RunError, ShapeError
from glassine.ir import Value, agree, op
from glassine.ir.sizes import common_dtype, common_rank, normalize_axis, require_at_most, require_equal
from glassine.ops.arithmetic import Less, Mod, Where
from glassine.ops.cast import Cast
from glassine.ops.common import IN_PLACE, INDICES, NUMBERS, require_choice, require_rank, widen
from glassine.ops.gather import element_index, require_element_indices, tuple_index, tuple_length
from glassine.ops.movement import Expand
from glassine.ops.shapes import Shape, Unsqueeze
from glassine.ops.spelling import extents, positions, ranked

_COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "mean": np.add,
}


def _require_updates(data: TensorType, updates: TensorType, shape: dims.Shape, reduction: str) -> None:
    require_choice("reduction", reduction, ("none",) if data.dtype is string else ("none", *_COMBINE))
    if reduction == "mean" and data.dtype not in NUMBERS:
        raise ShapeError(f"there is no mean of {data.dtype} values")
    common_dtype((data, updates))
    require_rank(updates, "the tensor of updates", len(shape))
    for axis, (size, wanted) in enumerate(zip(updates.shape, shape)):
        require_equal(size, wanted, f"on axis {axis} the updates have size {{}}, but need {{}}")


def _scatter(data: np.ndarray, index: tuple[np.ndarray, ...], updates: np.ndarray, reduction: str) -> np.ndarray:
    if reduction == "none":
        result = data.copy()
        result[index] = updates
        return result
    # A mean lies in the range of its dtype even when the sum does not.
    exact = object if data.dtype.kind in "iu" else np.float64
    result = data.astype(exact) if reduction == "mean" else widen(data).copy()
    _COMBINE[reduction].at(result, index, updates.astype(result.dtype, copy=False))
    if reduction == "mean":
        counts = np.ones(data.shape, np.int64)
        np.add.at(counts, index, 1)
        result = result // counts if exact is object else result / counts
    return result.astype(data.dtype, copy=False)


@op(dtypes={"indices": INDICES}, in_place=IN_PLACE)
def ScatterElements(
    data: TensorType, indices: TensorType, updates: TensorType, *, axis: int = 0, reduction: str = "none"
) -> TensorType:
    """`data` with each update written, or combined by `reduction`, where GatherElements would read."""
    require_element_indices(data, indices, axis)
    _require_updates(data, updates, indices.shape, reduction)
    return data


@ScatterElements.reference
def _(data: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, axis: int, reduction: str) -> np.ndarray:
    return _scatter(data, element_index(data, indices, axis), updates, reduction)


@op(dtypes={"indices": INDICES}, in_place=IN_PLACE)
def ScatterND(data: TensorType, indices: TensorType, updates: TensorType, *, reduction: str = "none") -> TensorType:
    """`data` with each slice of `updates` written, or combined by `reduction`, where GatherND would read."""
    # The ranks fix the length of the index tuples even where its size is symbolic.
    tuple_length(data, indices)
    length = data.rank + indices.rank - 1 - updates.rank
    require_equal(indices.shape[-1], length, "its index tuples have {} entries, but the ranks call for {}")
    _require_updates(data, updates, (*indices.shape[:-1], *data.shape[length:]), reduction)
    return data


@ScatterND.reference
def _(data: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, reduction: str) -> np.ndarray:
    return _scatter(data[None], tuple_index(data, indices), updates, reduction)[0, ...]


@op(dtypes={"starts": INDICES}, in_place=IN_PLACE)
def TensorScatter(
    cache: TensorType, update: TensorType, starts: TensorType | None = None, *, axis: int = -2, mode: str = "linear"
) -> TensorType:
    """`cache` with `update` written along `axis`, from each batch entry's start on; "circular" wraps around."""
    require_choice("mode", mode, ("linear", "circular"))
    common_dtype((cache, update))
    if (axis := normalize_axis(axis, common_rank((cache, update)))) == 0:
        raise ShapeError("it cannot write along the batch axis")
    for i, (size, written) in enumerate(zip(cache.shape, update.shape)):
        if i == axis:
            require_at_most(written, size, "the update has length {}, but the cache only {}")
        else:
            agree((size, written), f"the sizes of axis {i}")
    if starts is not None:
        require_rank(starts, "the list of write indices", 1)
        agree((cache.shape[0], starts.shape[0]), "the batch sizes")
    return cache


@TensorScatter.reference
def _(cache: np.ndarray, update: np.ndarray, starts: np.ndarray | None = None, *, axis: int, mode: str) -> np.ndarray:
    size, length = cache.shape[axis], update.shape[axis]
    result = cache.copy()
    for batch, start in enumerate([0] * len(cache) if starts is None else starts.tolist()):
        if mode == "linear" and length and not 0 <= start <= size - length:
            raise RunError(f"{length} entries from index {start} on are out of range for an axis of size {size}")
        places = [(start + offset) % size for offset in range(length)]
        np.moveaxis(result, axis, 1)[batch, places] = np.moveaxis(update, axis, 1)[batch]
    return result


@TensorScatter.decomposition
@ranked
def _(cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str) -> Value:
    axis %= cache.rank
    places = positions(update, extents(update)[axis], cache.rank - 1 - axis)
    if starts is not None:
        places = places + Unsqueeze(Cast(starts, to=i64), list(range(1, cache.rank)))
        size = extents(cache)[axis]
        # A negative index must fail as one past the end does, not count from the end.
        places = Mod(places, size) if mode == "circular" else Where(Less(places, 0), size, places)
    return ScatterElements(cache, Expand(places, Shape(update)), update, axis=axis)
