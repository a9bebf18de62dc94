"""Views, copies, joins, padding and new tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from glassine import ops
from glassine.dtypes import f64, i64
from glassine.ir import Value
from glassine.torchio.aten.table import Call, cast, fixed, require, reshape, size, translates, vector
from glassine.torchio.tensors import stored_dtype

_END = np.iinfo(np.int64).max


@translates("alias clone detach lift_fresh_copy")
def _same(call: Call, x: Value, *_: Any) -> Value:
    return x


@translates("view _unsafe_view")
def _view(call: Call, x: Value, *_: Any) -> Value:
    return reshape(x, call.shape)


@translates("unsqueeze")
def _unsqueeze(call: Call, x: Value, axis: int) -> Value:
    return ops.Unsqueeze(x, [axis])


@translates("squeeze.dim squeeze.dims")
def _squeeze(call: Call, x: Value, axes: Any) -> Value:
    if x.rank == call.results[0].ndim:
        return x
    ones = [axis for axis in ([axes] if isinstance(axes, int) else axes) if x.shape[axis] == 1]
    return ops.Squeeze(x, ones) if x.rank - len(ones) == call.results[0].ndim else reshape(x, call.shape)


@translates("permute")
def _permute(call: Call, x: Value, order: list[int]) -> Value:
    return ops.Transpose(x, perm=[axis % x.rank for axis in order]) if x.rank > 1 else x


@translates("expand")
def _expand(call: Call, x: Value, *_: Any) -> Value:
    example = call.arguments[0]
    is_same = str(example.shape) == str(call.results[0].shape)  # `==` would make PyTorch specialise on sizes
    return x if is_same else ops.Expand(x, vector(call.shape))


@translates("copy")
def _copy(call: Call, target: Value, source: Any, *_: Any) -> Value:
    return ops.Expand(cast(source, stored_dtype(call.results[0].dtype)), vector(call.shape))


@translates("repeat")
def _repeat(call: Call, x: Value, counts: list[Any]) -> Value:
    x = ops.Unsqueeze(x, list(range(len(counts) - x.rank))) if len(counts) > x.rank else x
    return ops.Tile(x, vector(counts)) if counts else x


@translates("slice.Tensor")
def sliced(call: Call, x: Value, axis: int, start: Any, end: Any, step: Any) -> Value:
    """Return `x[start:end:step]` along `axis`."""
    start, end = start or 0, _END if end is None else end
    if (start, end, step) == (0, _END, 1):
        return x
    return ops.Slice(x, vector([start]), vector([end]), [axis], vector([step]))


@translates("select.int")
def _select(call: Call, x: Value, axis: int, index: Any) -> Value:
    return ops.Gather(x, cast(index, i64), axis=axis)


@translates("split_with_sizes")
def _split(call: Call, x: Value, sizes: list[Any], axis: int) -> Any:
    return ops.Split(x, vector(sizes), axis=axis, outputs=len(sizes))


@translates("cat")
def _cat(call: Call, parts: list[Value], axis: int) -> Value:
    parts = [part for part in parts if part.shape != (0,)] or parts[:1]  # such a part may join tensors of any rank
    return ops.Concat(*call.typed(*parts), axis=axis) if len(parts) > 1 else parts[0]


@translates("flip")
def _flip(call: Call, x: Value, axes: list[int]) -> Value:
    count = len(axes)
    return ops.Slice(x, [-1] * count, [-_END] * count, list(axes), [-1] * count) if count and x.rank else x


def _pads(x: Value, pairs: list[Any]) -> Value:
    """Turn pairs that start from the last axis into all the beginnings and then all the ends."""
    pairs = [*pairs, *[0] * (2 * x.rank - len(pairs))]
    return vector([*pairs[-2::-2], *pairs[::-2]])


@translates("constant_pad_nd")
def _pad(call: Call, x: Value, pairs: list[Any], fill: Any) -> Value:
    return ops.Pad(x, _pads(x, pairs), *call.typed(fill)) if pairs else x


def _pad_from_edge(mode: str) -> Any:
    def translation(call: Call, x: Value, pairs: list[Any]) -> Value:
        require(all(isinstance(count, Value) or count >= 0 for count in pairs), "it crops as it pads")
        return ops.Pad(x, _pads(x, pairs), mode=mode)

    return translation


translates("reflection_pad1d reflection_pad2d reflection_pad3d")(_pad_from_edge("reflect"))
translates("replication_pad1d replication_pad2d replication_pad3d")(_pad_from_edge("edge"))


def _filled(call: Call, fill: Any) -> Value:
    return ops.Expand(cast(cast(fill, stored_dtype(call.results[0].dtype)), call.dtype), vector(call.shape))


@translates("full full_like fill.Scalar")
def _full(call: Call, like: Any, fill: Any, *_: Any) -> Value:
    return _filled(call, fill)


@translates("scalar_tensor")
def _scalar(call: Call, number: Any, *_: Any) -> Value:
    return cast(number, stored_dtype(call.results[0].dtype))


@translates("empty.memory_format empty_strided empty_permuted")
def _empty(call: Call, *_: Any) -> Value:
    return _filled(call, 0)


@translates("arange.start_step")
def _arange(call: Call, start: Any, end: Any, step: Any, *_: Any) -> Value:
    if not any(isinstance(number, float) for number in (start, end, step)):
        return ops.Range(*(cast(number, i64) for number in (start, end, step)))
    require(call.dtype.is_float, "it counts integers in fractional steps")
    return cast(count(call.shape[0]), f64) * cast(step, f64) + cast(start, f64)


def count(length: Any) -> Value:
    """Return 0, 1, ... up to `length`."""
    return ops.Range(*(cast(number, i64) for number in (0, length, 1)))


@translates("unfold")
def _unfold(call: Call, x: Value, axis: int, *window: int) -> Value:
    require(x.rank, "it unfolds a scalar")
    axis, (length, step) = axis % x.rank, fixed(window)
    windows = ops.Gather(x, ops.Unsqueeze(count(call.shape[axis]) * step, [1]) + count(length), axis=axis)
    return ops.Transpose(windows, perm=[*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1])


@translates("diagonal")
def _diagonal(call: Call, x: Value, offset: int, first: int, second: int) -> Value:
    first, second = first % x.rank, second % x.rank
    others = [axis for axis in range(x.rank) if axis not in (first, second)]
    *outer, length = call.shape
    width = cast(size(x, second), i64)
    flat = reshape(ops.Transpose(x, perm=[*others, first, second]), [*outer, size(x, first) * width])
    return ops.Gather(flat, (count(length) + max(-offset, 0)) * width + count(length) + max(offset, 0), axis=-1)
