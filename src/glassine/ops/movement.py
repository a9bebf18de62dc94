"""Operators that copy blocks of elements: joining, cutting, broadcasting and padding."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple, cast

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import TensorType
from glassine.errors import ShapeError
from glassine.ir import agree, broadcast, fresh, op
from glassine.ir.sizes import (
    assume_at_most,
    common_dtype,
    common_rank,
    normalize_axes,
    normalize_axis,
    require_at_most,
    require_equal,
)
from glassine.ops.common import (
    INDICES,
    Axes,
    block,
    elements,
    expect_at_most,
    integers,
    replaced,
    require_choice,
    require_scalar,
    standalone,
    zero,
)

_FAR = 10**9  # exporters write "to the end" as a constant at least this large


def _types(*arrays: np.ndarray | None) -> list[Any]:
    """Return the types of a reference's integer inputs, so that it can share size logic with its type rule."""
    return [None if x is None else TensorType.of(x.astype(np.int64)) for x in arrays]


def _shaped(x: np.ndarray) -> TensorType:
    return TensorType.of(x).with_shape(x.shape)


@op(inputs=(1, None))
def Concat(*parts: TensorType, axis: int) -> TensorType:
    """Join tensors end to end along `axis`."""
    axis = normalize_axis(axis, common_rank(parts))
    columns = enumerate(zip(*(part.shape for part in parts)))
    shape = (
        sum(sizes) if i == axis else agree(sizes, f"it joins on axis {axis}, but the sizes of axis {i}")
        for i, sizes in columns
    )
    return TensorType(common_dtype(parts), tuple(shape))


@Concat.reference
@Concat.symbolic
def _(*parts: np.ndarray, axis: int) -> np.ndarray:
    return np.concatenate(parts, axis)


@standalone
def split_sizes(x: TensorType, split: TensorType | None = None, *, axis: int, outputs: int) -> dims.Shape | None:
    """Return the size along `axis` of each part of a Split, or `None` if they depend on data."""
    size = x.shape[normalize_axis(axis, x.rank)]
    if split is None:
        if outputs < 1:
            raise ShapeError(f"it cannot make {outputs} parts")
        part = dims.ceildiv(size, outputs)
        require_at_most(part * (outputs - 1), size, f"an axis of size {{}} cannot be cut into {outputs} parts", size)
        return (*[part] * (outputs - 1), size - part * (outputs - 1))
    if split.sizes is None:
        return None
    for part in split.sizes:
        require_at_most(0, part, "a part has the size {}", part)
    require_equal(sum(split.sizes), size, "the parts add up to {}, but the axis has size {}")
    return split.sizes


@op(dtypes={"split": INDICES})
def Split(x: TensorType, split: TensorType | None = None, *, axis: int = 0, outputs: int = 1) -> tuple[TensorType, ...]:
    """Cut x along `axis` into parts of the sizes `split`, or into `outputs` equal parts, the last perhaps smaller."""
    listed = None if split is None else elements(split)
    if listed is not None and (not listed or outputs not in (1, len(listed))):
        raise ShapeError(f"it has {outputs} outputs, but {len(listed)} sizes")
    count = len(listed) if listed else outputs
    if x.known_shape is None:
        return (x,) * count
    sizes = split_sizes(x, split, axis=axis, outputs=outputs) or [fresh() for _ in range(count)]
    return tuple(x.with_shape(replaced(x.shape, axis % x.rank, size)) for size in sizes)


@Split.reference
@Split.symbolic
def _(x: np.ndarray, split: np.ndarray | None = None, *, axis: int, outputs: int) -> tuple[np.ndarray, ...]:
    sizes = cast(Axes, split_sizes(_shaped(x), *_types(split), axis=axis, outputs=outputs))
    return tuple(np.split(x, list(itertools.accumulate(sizes[:-1])), axis))


class AxisRange(NamedTuple):
    """The `count` indices `start`, `start + step`, ... Each lies in its axis; `start` need not if there are none."""

    start: Dim
    step: int
    count: Dim  # type: ignore[assignment]


def _from_front(index: Dim, size: Dim) -> Dim:
    """Count a slice's start or end from the front. The result may still lie outside the axis."""
    if isinstance(index, int):
        if abs(index) >= _FAR and (abs(index) > dims.MAX_SIZE or assume_at_most(size + 1, abs(index))):
            return size if index > 0 else -1
        return index + size if index < 0 else index
    # The second case counts back from the middle of a table, as `512 - n` does, and is meant for inputs that fit it.
    if index == size or expect_at_most(0, index) or (dims.estimate(index, 16) > 0 and expect_at_most(0, index, 16)):
        return index
    return index + size if expect_at_most(index, -1) else dims.if_zero(dims.minimum(index, 0), index, index + size)


def _fits_unless_empty(size: Dim, first: Dim, last: Dim) -> bool:
    """Assume that a slice needs no clamping, if only an empty axis would need it.

    That is so for `x[-1:]` and `x[1:]`, and for `x[:3]` on an axis that is padded to a multiple of 8.
    """
    if not isinstance(size, dims.Expr) or any(found.name == "?" for found in size.symbols):
        return False  # a size that depends on data is often 0
    least = math.gcd(*(factor for _, factor in size.terms))
    gaps = [gap for gap in (first, last - first, size - last) if gap != size and not dims.is_at_most(0, gap)]
    return bool(gaps) and all(dims.is_at_most(size - least, gap) for gap in gaps) and expect_at_most(least, size)


def _axis_range(size: Dim, start: Dim, end: Dim, step: int) -> AxisRange:
    if step == 0:
        raise ShapeError("a step is 0")
    step = max(-dims.MAX_SIZE, min(step, dims.MAX_SIZE))
    first, last = _from_front(start, size), _from_front(end, size)
    if step < 0:
        first = dims.minimum(dims.maximum(first, 0), size - 1)
        return AxisRange(first, step, dims.ceildiv(dims.maximum(first - dims.maximum(last, -1), 0), -step))
    # A bound that the model computes from sizes is meant to be in range. A constant one may be meant to clamp.
    computed_start, computed_end = isinstance(start, dims.Expr), isinstance(end, dims.Expr)
    if not computed_start and not computed_end and _fits_unless_empty(size, first, last):
        return AxisRange(first, step, dims.ceildiv(last - first, step))
    lows = [first] if computed_start and (expect_at_most(0, first) or expect_at_most(0, first, 16)) else [first, 0]
    highs = [last] if computed_end and (expect_at_most(last, size, 16) or expect_at_most(last, size)) else [last, size]
    span = dims.minimum(*(high - low for high in highs for low in lows))
    if not (span == size or ((computed_start or computed_end) and expect_at_most(0, span))):
        span = dims.maximum(span, 0)
    return AxisRange(dims.maximum(*lows), step, dims.ceildiv(span, step))


def _partial_ranges(
    x: TensorType, starts: TensorType, ends: TensorType, axes: TensorType | None, steps: TensorType | None
) -> list[AxisRange | None]:
    agree((t.size for t in (starts, ends, axes, steps) if t is not None), "the lengths of starts, ends, axes and steps")
    firsts, lasts = elements(starts), elements(ends)
    if firsts is None or lasts is None:
        return [None] * x.rank
    chosen = range(len(firsts)) if axes is None else integers(axes)
    strides = [1] * len(firsts) if steps is None else elements(steps)
    if chosen is None or strides is None:
        return [None] * x.rank
    ranges: list[AxisRange | None] = [AxisRange(0, 1, size) for size in x.shape]
    for axis, start, end, step in zip(normalize_axes(chosen, x.rank), firsts, lasts, strides):
        if start is None or end is None or not isinstance(step, int):
            ranges[axis] = None
        else:
            ranges[axis] = _axis_range(x.shape[axis], start, end, step)
    return ranges


@standalone
def slice_ranges(
    x: TensorType, starts: TensorType, ends: TensorType, axes: TensorType | None = None, steps: TensorType | None = None
) -> tuple[AxisRange, ...] | None:
    """Return what a Slice takes from every axis of `x`, or `None` if that depends on data."""
    ranges = _partial_ranges(x, starts, ends, axes, steps)
    return None if None in ranges else cast(tuple[AxisRange, ...], tuple(ranges))


@op(dtypes=dict.fromkeys(("starts", "ends", "axes", "steps"), INDICES))
def Slice(
    x: TensorType, starts: TensorType, ends: TensorType, axes: TensorType | None = None, steps: TensorType | None = None
) -> TensorType:
    """x[start:end:step] on each of `axes`, by default the first ones. Bounds beyond an axis are clamped."""
    ranges = _partial_ranges(x, starts, ends, axes, steps)
    return x.with_shape(tuple(fresh() if taken is None else taken.count for taken in ranges))


@Slice.reference
@Slice.symbolic
def _(x: np.ndarray, *bounds: np.ndarray | None) -> np.ndarray:
    def as_slice(start: int, step: int, count: int) -> slice:
        end = start + step * count
        return slice(start, end if end >= 0 else None, step) if count else slice(0)

    ranges = cast(Any, slice_ranges(_shaped(x), *_types(*bounds)))
    return x[block(itertools.starmap(as_slice, ranges))]


@op(dtypes={"shape": INDICES})
def Expand(x: TensorType, shape: TensorType) -> TensorType:
    """x broadcast against `shape`."""
    target = elements(shape)
    if target is None:
        return x.with_shape(None)
    for size in target:
        if size is not None:
            require_at_most(0, size, "the shape holds the size {}", size)
    known = broadcast(x.shape, [1 if size is None else size for size in target])
    unknown = [False] * (len(known) - len(target)) + [size is None for size in target]
    return x.with_shape(tuple(fresh() if is_unknown else size for size, is_unknown in zip(known, unknown)))


@Expand.reference
@Expand.symbolic
def _(x: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(map(int, shape.flat))))


def _partial_amounts(x: TensorType, pads: TensorType, axes: TensorType | None) -> list[tuple[Dim, Dim] | None]:
    count = x.rank if axes is None else axes.size
    require_equal(pads.size, 2 * count, "it has {} pad amounts, but needs {}")
    chosen, listed = range(x.rank) if axes is None else integers(axes), elements(pads)
    if chosen is None or listed is None:
        return [None] * x.rank
    amounts: list[tuple[Dim, Dim] | None] = [(0, 0)] * x.rank
    for axis, before, after in zip(normalize_axes(chosen, x.rank), listed, listed[len(chosen) :]):
        amounts[axis] = None if before is None or after is None else (before, after)
    return amounts


@standalone
def pad_amounts(x: TensorType, pads: TensorType, axes: TensorType | None = None) -> tuple[tuple[Dim, Dim], ...] | None:
    """Return what a Pad adds before and after every axis of `x`, or `None` if that depends on data."""
    amounts = _partial_amounts(x, pads, axes)
    return None if None in amounts else cast(tuple[tuple[Dim, Dim], ...], tuple(amounts))


@op(dtypes={"pads": INDICES, "axes": INDICES})
def Pad(
    x: TensorType,
    pads: TensorType,
    value: TensorType | None = None,
    axes: TensorType | None = None,
    *,
    mode: str = "constant",
) -> TensorType:
    """x with elements added before, then after, each of `axes`.

    Negative amounts crop, and do so first: "reflect", "edge" and "wrap" repeat only what is left, as often as needed.
    """

    def padded(axis: int, size: Dim, before: Dim, after: Dim) -> Dim:
        total = size + before + after
        if total != size:
            require_at_most(0, total, f"it crops axis {axis} from {{}} elements to {{}}", size, total)
        if mode != "constant" and (before, after) != (0, 0):
            left = size + dims.minimum(before, 0) + dims.minimum(after, 0)
            require_at_most(dims.minimum(total, 1), left, f"axis {axis} has no elements left to repeat")
        return total

    require_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    common_dtype((x, value))
    require_scalar(value, "the padding value")
    amounts = enumerate(_partial_amounts(x, pads, axes))
    return x.with_shape(tuple(fresh() if pair is None else padded(i, x.shape[i], *pair) for i, pair in amounts))


@Pad.reference
def _(
    x: np.ndarray, pads: np.ndarray, value: np.ndarray | None = None, axes: np.ndarray | None = None, *, mode: Any
) -> np.ndarray:
    amounts = cast(tuple[tuple[int, int], ...], pad_amounts(_shaped(x), *_types(pads, axes)))
    shape = [size + before + after for size, (before, after) in zip(x.shape, amounts)]
    kept = x[block(slice(max(-before, 0), after if after < 0 else None) for before, after in amounts)]
    added = [(max(before, 0), max(after, 0)) for before, after in amounts]
    if mode != "constant" and kept.size and kept.ndim:
        return np.pad(kept, added, mode)
    result = np.full(shape, zero(x.dtype) if value is None else value.reshape(()), x.dtype)
    if kept.size:
        result[block(slice(before, before + size) for size, (before, _) in zip(kept.shape, added))] = kept
    return result
