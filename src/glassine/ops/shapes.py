"""Operators that read a shape, or give the same elements another one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import TensorType, Type, boolean, i64
from glassine.errors import ShapeError
from glassine.ir import Value, fresh, op
from glassine.ir.sizes import normalize_axes, require_at_most, require_equal
from glassine.ops.common import IN_PLACE, INDICES, NUMBERS, Axes, elements, expect_at_most, integers, standalone


@op(in_place=IN_PLACE, elementwise=True)
def Identity(x: Type) -> Type:
    """x itself, of any type."""
    return x


Identity.reference(Identity.symbolic(lambda x: x))


@op(dtypes={"x": (*NUMBERS, boolean)}, outputs=(1, 1), output_names=("y",), in_place=IN_PLACE, elementwise=True)
def StopGradient(x: TensorType) -> TensorType:
    """x itself. In training, no gradient would flow back through it."""
    return x


StopGradient.reference(StopGradient.symbolic(lambda x: x))


@StopGradient.decomposition
def _(x: Value) -> Value:
    return Identity(x)


@op
def Shape(x: TensorType, *, start: int = 0, end: int | None = None) -> TensorType:
    """The sizes of the axes of x from `start` up to `end`."""
    if x.known_shape is None:
        return i64[fresh()]
    sizes = x.shape[start:end]
    return i64[len(sizes)].with_contents(np.array(sizes, object))


Shape.reference(lambda x, *, start, end: np.array(x.shape[start:end], np.int64))


@op
def Size(x: TensorType) -> TensorType:
    """The number of elements of x."""
    return i64[()].with_contents(None if x.known_shape is None else np.array(x.size, object))


Size.reference(lambda x: np.array(x.size, np.int64))


@op(dtypes={"shape": INDICES}, in_place=IN_PLACE)
def Reshape(x: TensorType, shape: TensorType, *, allowzero: int = 0) -> TensorType:
    """x with another shape. One size may be -1 for "the rest"; unless `allowzero`, 0 copies the size of that axis."""
    target = elements(shape)
    if target is None:
        return x.with_shape(None)
    if x.known_shape is not None and None not in target:
        return x.with_shape(_resolve_target(x.shape, cast(list[Dim], target), allowzero))
    least = 0 if allowzero else 1
    return x.with_shape(
        tuple(size if size is not None and dims.is_at_most(least, size) else fresh() for size in target)
    )


@standalone
def _resolve_target(source: dims.Shape, target: Sequence[Dim], allowzero: int) -> dims.Shape:
    """Return the shape that a Reshape's target stands for, and demand that it hold as many elements as `source`."""
    sizes = list(target)
    may_be_rest = []
    for axis, size in enumerate(target):
        if source[axis : axis + 1] == (size,) or expect_at_most(0 if allowzero else 1, size):
            continue
        if size not in source and not dims.is_at_most(0, size):
            require_at_most(-1, size, "the shape holds the size {}", size)
            may_be_rest.append(axis)
        if not allowzero and axis < len(source):
            sizes[axis] = dims.if_zero(size, source[axis], size)
        elif not allowzero:
            require_equal(dims.if_zero(size, 1, 0), 0, f"the shape copies axis {axis}, which the input lacks")
    problem = f"[{', '.join(['{}'] * len(source))}] cannot be reshaped to [{', '.join(['{}'] * len(target))}]"
    shown = (*source, *target)
    if may_be_rest:
        wildcards = sum(dims.if_zero(target[axis] + 1, 1, 0) for axis in may_be_rest)
        require_at_most(wildcards, 1, "the shape holds -1 {} times", wildcards)
        # Axes that stay as they are cancel first, so that an empty batch leaves the rest well defined.
        old, new = list(source), list(sizes)
        for axis, size in enumerate(target):
            if source[axis : axis + 1] == (size,):
                old[axis] = new[axis] = 1
            elif sizes[axis] != size:
                old[axis], new[axis] = dims.if_zero(size, 1, source[axis]), dims.if_zero(size, 1, size)
            if axis in may_be_rest:
                new[axis] = dims.if_zero(size + 1, 1, new[axis])
        whole, part = dims.prod(old), dims.prod(new)
        require_at_most(wildcards, part, problem, *shown)
        rest = 0 if part == 0 else dims.floordiv(whole, part)
        for axis in may_be_rest:
            sizes[axis] = dims.if_zero(target[axis] + 1, rest, sizes[axis])
    require_equal(dims.prod(source), dims.prod(sizes), problem, *shown)
    return tuple(sizes)


@Reshape.reference
@Reshape.symbolic
def _(x: np.ndarray, shape: np.ndarray, *, allowzero: int) -> np.ndarray:
    return x.reshape(cast(Axes, _resolve_target(x.shape, _listed(shape), allowzero)))


@op(in_place=IN_PLACE)
def Flatten(x: TensorType, *, axis: int = 1) -> TensorType:
    """x as a matrix whose rows span the axes before `axis`."""
    if x.known_shape is None:
        return x.with_shape((fresh(), fresh()))
    if not -x.rank <= axis <= x.rank:
        raise ShapeError(f"axis {axis} is out of range for rank {x.rank}")
    return x.with_shape((dims.prod(x.shape[:axis]), dims.prod(x.shape[axis:])))


@Flatten.reference
@Flatten.symbolic
def _(x: np.ndarray, *, axis: int) -> np.ndarray:
    return x.reshape(cast(Axes, (dims.prod(x.shape[:axis]), dims.prod(x.shape[axis:]))))


def with_more_axes(x: TensorType, axes: TensorType, sign: int) -> TensorType:
    """Return the type of `x` once axes that are known only at run time are added (`sign` 1) or removed (-1)."""
    listed = elements(axes)
    if listed is None:
        return x.with_shape(None)
    if x.rank + sign * len(listed) < 0:
        raise ShapeError(f"it names {len(listed)} axes of an input that has {x.rank}")
    return x.with_shape(tuple(fresh() for _ in range(x.rank + sign * len(listed))))


@op(dtypes={"axes": INDICES}, in_place=IN_PLACE)
def Squeeze(x: TensorType, axes: TensorType | None = None) -> TensorType:
    """x without `axes`, which must have size 1; by default, without every axis of size 1."""
    if axes is None:
        if any(isinstance(dims.if_zero(size - 1, 0, 1), dims.Expr) for size in x.shape):
            return x.with_shape(None)
        return x.with_shape(tuple(size for size in x.shape if size != 1))
    if (listed := integers(axes)) is None:
        return with_more_axes(x, axes, -1)
    dropped = normalize_axes(listed, x.rank)
    for axis in dropped:
        require_equal(x.shape[axis], 1, f"axis {axis} has size {{}}, not 1", x.shape[axis])
    return x.with_shape(tuple(size for axis, size in enumerate(x.shape) if axis not in dropped))


@Squeeze.reference
@Squeeze.symbolic
def _(x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
    return np.squeeze(x, None if axes is None else _listed(axes))


@op(dtypes={"axes": INDICES}, in_place=IN_PLACE)
def Unsqueeze(x: TensorType, axes: TensorType) -> TensorType:
    """x with new axes of size 1, at the positions `axes` of the result."""
    if (listed := integers(axes)) is None:
        return with_more_axes(x, axes, 1)
    shape = list(x.shape)
    for axis in sorted(normalize_axes(listed, x.rank + len(listed))):
        shape.insert(axis, 1)
    return x.with_shape(tuple(shape))


@Unsqueeze.reference
@Unsqueeze.symbolic
def _(x: np.ndarray, axes: np.ndarray) -> np.ndarray:
    return np.expand_dims(x, _listed(axes))


def permutation(perm: Axes | None, rank: int) -> Axes:
    """Return the input axis that each axis of a Transpose's result comes from."""
    if perm is not None and len(perm) != rank:
        raise ShapeError(f"the permutation {list(perm)} does not fit rank {rank}")
    return tuple(reversed(range(rank))) if perm is None else normalize_axes(perm, rank)


@op
def Transpose(x: TensorType, *, perm: Axes | None = None) -> TensorType:
    """x with its axes in the order `perm`, by default reversed."""
    return x.with_shape(tuple(x.shape[axis] for axis in permutation(perm, x.rank)))


Transpose.reference(Transpose.symbolic(lambda x, *, perm: x.transpose(perm)))


def _listed(array: np.ndarray) -> Axes:
    return tuple(map(int, array.flat))
