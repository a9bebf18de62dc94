"""Operators that read elements at indices. An index may count from the end; one out of range is an error."""

from __future__ import annotations

import numpy as np

from glassine.dtypes import TensorType
from glassine.errors import ShapeError
from glassine.ir import agree, op
from glassine.ir.sizes import common_rank, normalize_axis, require_at_most
from glassine.ops.common import INDICES, checked_indices, replaced, require_least_rank, take

_indexed = op(dtypes={"indices": INDICES})


@_indexed
def Gather(data: TensorType, indices: TensorType, *, axis: int = 0) -> TensorType:
    """The slices of `data` along `axis` at `indices`, whose axes take the place of that one."""
    return data.with_shape(replaced(data.shape, normalize_axis(axis, data.rank), *indices.shape))


Gather.reference(take)


@Gather.symbolic
def _(data: np.ndarray, indices: np.ndarray, *, axis: int) -> np.ndarray:
    return np.take(data, indices.astype(np.int64), axis)


def require_element_indices(data: TensorType, indices: TensorType, axis: int) -> None:
    """Demand that each position in `indices` is also one in `data`, on every axis but `axis`."""
    axis = normalize_axis(axis, common_rank((data, indices)))
    for i, (used, size) in enumerate(zip(indices.shape, data.shape)):
        if i != axis:
            require_at_most(used, size, f"on axis {i} the indices have size {{}}, but the data only {{}}")


def element_index(data: np.ndarray, indices: np.ndarray, axis: int) -> tuple[np.ndarray, ...]:
    """Return the NumPy index of the elements of `data` that `indices` name along `axis`."""
    axis %= data.ndim
    index: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    index[axis] = checked_indices(indices, data.shape[axis], axis)
    return tuple(index)


@_indexed
def GatherElements(data: TensorType, indices: TensorType, *, axis: int = 0) -> TensorType:
    """For each of `indices`, the element of `data` at the same position, but at that index along `axis`."""
    require_element_indices(data, indices, axis)
    return data.with_shape(indices.shape)


GatherElements.reference(lambda data, indices, *, axis: data[element_index(data, indices, axis)])


def tuple_length(data: TensorType, indices: TensorType, batch_dims: int = 0) -> int | None:
    """Return how many axes of `data` each tuple in the last axis of `indices` addresses, if that is a number."""
    require_least_rank(indices, "the index tensor", 1)
    length = indices.shape[-1]
    require_at_most(length, data.rank - batch_dims, "its index tuples have {} entries, but there are {} axes to index")
    return length if isinstance(length, int) else None


def tuple_index(data: np.ndarray, indices: np.ndarray, batch_dims: int = 0) -> tuple[np.ndarray, ...]:
    """Return the NumPy index of the slices of `data[None]` that the tuples in `indices` name.

    The extra axis gives the result one entry for each tuple even when the tuples are empty.
    """
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    columns = enumerate(np.moveaxis(indices, -1, 0), batch_dims)
    checked = (checked_indices(np.asarray(column), data.shape[axis], axis) for axis, column in columns)
    return (np.zeros(indices.shape[:-1], np.intp), *batch, *checked)


@_indexed
def GatherND(data: TensorType, indices: TensorType, *, batch_dims: int = 0) -> TensorType:
    """The slices of `data` that the tuples in the last axis of `indices` name. Both share `batch_dims` first axes."""
    if not 0 <= batch_dims < min(data.rank, indices.rank):
        raise ShapeError(f"{batch_dims} batch axes do not fit ranks {data.rank} and {indices.rank}")
    batch = [agree(sizes, "the batch sizes") for sizes in zip(data.shape[:batch_dims], indices.shape)]
    if (length := tuple_length(data, indices, batch_dims)) is None:
        return data.with_shape(None)
    return data.with_shape((*batch, *indices.shape[batch_dims:-1], *data.shape[batch_dims + length :]))


GatherND.reference(lambda data, indices, *, batch_dims: data[None][tuple_index(data, indices, batch_dims)])
