"""Read the columns that feed an input as an array for each row."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glassine.batch.values import NULL, Problems, convert
from glassine.dtypes import DType, TensorType, i64

Cell = np.ndarray | str
"""One row of an input, or what is wrong with it."""

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def is_scalar(kind: pa.DataType) -> bool:
    """Say whether a cell of this type is one value."""
    return not pa.types.is_nested(kind) and not isinstance(kind, pa.BaseExtensionType)


def cells_of(table: pa.Table, names: Sequence[str], kind: TensorType) -> list[Cell]:
    """Return each row's value of an input. Several columns are joined end to end, and flat values fill its shape."""
    cells: list[Cell]
    if all(is_scalar(table.field(name).type) for name in names):
        converted = [convert(_plain(table[name]), kind.dtype) for name in names]
        block = np.stack([array.astype(kind.dtype.numpy, copy=False) for array, _ in converted], axis=1)
        cells = list(block)
        for name, (_, problems) in reversed(list(zip(names, converted))):
            for row, problem in problems.items():
                cells[row] = f'column "{name}" {problem}'
    else:
        columns = [_tensors(table.field(name), table[name], kind.dtype) for name in names]
        cells = columns[0] if len(names) == 1 else [_joined(row, kind.dtype) for row in zip(*columns)]
    if kind.rank == 2 or not all(isinstance(size, int) for size in kind.shape[1:]):
        return cells
    shape = [size for size in kind.shape[1:] if isinstance(size, int)]
    flat = (math.prod(shape),)
    return [x.reshape(shape) if not isinstance(x, str) and x.shape == flat else x for x in cells]


def _joined(cells: Sequence[Cell], dtype: DType) -> Cell:
    problem = next((cell for cell in cells if isinstance(cell, str)), None)
    return problem or np.concatenate(cells, axis=None, dtype=dtype.numpy, casting="unsafe")


def _plain(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return one array of the same values, with no encoding at its outermost level."""
    if isinstance(array, pa.ChunkedArray):
        chunks = [_plain(chunk) for chunk in array.chunks] or [_plain(pa.nulls(0, array.type))]
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    if isinstance(array, pa.ExtensionArray):
        return _plain(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return _plain(array.dictionary).take(array.indices)
    if isinstance(array, pa.RunEndEncodedArray):
        return _plain(pc.run_end_decode(array))
    return array.cast(_VIEWS[array.type]) if array.type in _VIEWS else array


def _tensors(field: pa.Field, column: pa.ChunkedArray, dtype: DType) -> list[Cell]:
    """Return the rows of a column of lists or tensors."""
    shape, order = _tensor_shape(field), getattr(field.type, "permutation", None)
    cells: list[Cell] = []
    for chunk in map(_plain, column.chunks):
        if isinstance(chunk, pa.StructArray) and {part.name for part in chunk.type} == {"data", "shape"}:
            data, shapes = pc.struct_field(chunk, "data"), pc.struct_field(chunk, "shape")
            cells += map(_reshaped, _nested(data, dtype), _nested(shapes, i64))
        else:
            cells += _nested(chunk, dtype) if shape is None else (_reshaped(x, shape) for x in _nested(chunk, dtype))
    return [f'column "{field.name}" {x}' if isinstance(x, str) else x.transpose(order) if order else x for x in cells]


def _tensor_shape(field: pa.Field) -> np.ndarray | None:
    """Return the shape of Arrow's or Ray's tensors. Where Ray is not imported, its type is only a field's metadata."""
    if isinstance(field.type, pa.BaseExtensionType):
        shape = getattr(field.type, "shape", None)
        return None if shape is None or None in shape else np.array(shape, np.int64)
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name", b"").startswith(b"ray.data.arrow_tensor"):
        with suppress(ValueError, TypeError):  # some versions pickle the shape, and data must not run code
            return np.array(json.loads(metadata.get(b"ARROW:extension:metadata", b"")), np.int64)
    return None


def _reshaped(cell: Cell, shape: Cell) -> Cell:
    if isinstance(cell, str) or isinstance(shape, str):
        return cell if isinstance(cell, str) else shape
    fits = cell.size == shape.prod() and shape.ndim == 1 and (shape >= 0).all()
    return cell.reshape(shape) if fits else f"holds {cell.size} values for the shape {shape.tolist()}"


def _nested(array: pa.Array, dtype: DType) -> list[Cell]:
    """Return the rows of lists nested to any depth. It peels off one level at a time, for all rows at once."""
    count = len(array)
    bounds = np.arange(count + 1)  # row i owns the elements from bounds[i] to bounds[i + 1] of this level
    shapes = np.zeros((count, 0), np.int64)
    problems: Problems = {}

    def blame(elements: Problems) -> None:
        rows = np.searchsorted(bounds, list(elements), side="right") - 1
        for row, problem in zip(rows.tolist(), elements.values()):
            problems.setdefault(row, problem)

    while isinstance(array.type, _LISTS):
        blame(dict.fromkeys(np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False)).tolist(), NULL))
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        sizes = np.where(np.diff(bounds) > 0, np.append(lengths, 0)[bounds[:-1]], 0)
        uneven = np.flatnonzero(lengths != np.repeat(sizes, np.diff(bounds)))
        blame(dict.fromkeys(uneven.tolist(), "holds lists of unequal lengths"))
        shapes, bounds = np.column_stack([shapes, sizes]), np.append(0, np.cumsum(lengths))[bounds]
        array = _plain(array.flatten())
    values, misfits = convert(array, dtype)
    blame(misfits)
    rows = enumerate(zip(bounds.tolist(), bounds[1:].tolist(), shapes.tolist()))
    return [problems.get(row) or values[start:stop].reshape(shape or 1) for row, (start, stop, shape) in rows]
