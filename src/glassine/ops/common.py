"""What the operator families share: sets of element types, and helpers for type rules and references."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import DType, TensorType, bf16, boolean, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64
from glassine.errors import RunError, SchemaError, ShapeError
from glassine.ir import Value
from glassine.ir.sizes import Facts, Scope, assume_at_most, require_equal, scope
from glassine.ir.typecheck import MAX_TRACKED

F = TypeVar("F", bound=Callable[..., Any])
Axes: TypeAlias = tuple[int, ...]

FLOATS = (f32, f64, f16, bf16)
INTEGERS = (i64, i32, i16, i8, u64, u32, u16, u8)
NUMBERS = (*FLOATS, *INTEGERS)
INDICES = (i64, i32)
BOOLEAN = (boolean,)
IN_PLACE = ((0, 0),)

_NEARBY = (1, 0.9351, 1.0708, 1.1873, 1.3111)

MAX_LISTED = 1 << 16
"""The longest list of sizes, axes or amounts that a rule will spell out."""


def elements(t: TensorType) -> list[Dim | None] | None:
    """Return the entries of a list of sizes or axes, with `None` for each unknown one; `None` if its length is."""
    if t.known_shape is not None and t.rank > 1:
        raise ShapeError(f"a list of sizes or axes must have one axis, but is {t}")
    if not t.is_static or not isinstance(count := t.size, int):
        return None
    if count > MAX_LISTED:
        raise ShapeError(f"a list of sizes or axes cannot have {count} entries")
    return [None] * count if t.contents is None else t.contents.ravel().tolist()


def integers(t: TensorType) -> Axes | None:
    """Return the entries of a list of integers, if they are the same in every run."""
    listed = elements(t)
    return None if listed is None or not all(isinstance(entry, int) for entry in listed) else cast(Axes, tuple(listed))


def require_scalar(t: TensorType | None, what: str) -> None:
    """Demand that `t`, unless it is left out, have one element. Exporters often give a scalar the shape [1]."""
    if t is not None:
        require_equal(t.size, 1, f"{what} must be one value, but has {{}}", t.size)


def scalar(t: TensorType, what: str) -> Dim | None:
    """Demand that the integer or boolean `t` have one element, and return that if it is known."""
    require_scalar(t, what)
    return t.sizes[0] if t.sizes else None


def require_rank(x: TensorType | Value, what: str, *ranks: int) -> None:
    """Demand that `x` have one of `ranks`."""
    if x.rank not in ranks:
        raise ShapeError(f"{what} must have rank {' or '.join(map(str, ranks))}, not {x.rank}")


def require_least_rank(x: TensorType | Value, what: str, rank: int) -> None:
    """Demand that `x` have at least `rank` axes."""
    if x.rank < rank:
        raise ShapeError(f"{what} must have at least {rank} axes, not {x.rank}")


def require_choice(name: str, given: Any, choices: Collection[Any]) -> None:
    """Demand that the attribute `name` be one of `choices`."""
    if given not in choices:
        raise SchemaError(f'its attribute "{name}" is {given!r}, but must be one of {", ".join(map(repr, choices))}')


def expect_at_most(a: Dim, b: Dim, typical: int = 4096) -> bool:
    """Assume `a <= b` if that holds whenever the symbols are near `typical`. A failed assumption costs a second plan.

    Several sizes are tried, since a round one alone would hide remainders and padding.
    """
    if dims.is_at_most(a, b):
        return True
    return all(dims.estimate(b - a, round(typical * ratio)) >= 0 for ratio in _NEARBY) and assume_at_most(a, b)


def replaced(shape: dims.Shape, axis: int, *sizes: Dim) -> dims.Shape:
    """Return `shape` with `sizes` in place of the size of `axis`, which is counted from the front."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def standalone(function: F) -> F:
    """Let size logic be called outside a type rule too. There it assumes nothing: the node's guards already stand."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        token = scope.set(scope.get(Scope(cast(Any, None), Facts())))
        try:
            return function(*arguments, **keywords)
        finally:
            scope.reset(token)

    return cast(F, wrapper)


def tracked(result: TensorType, formula: Callable[..., Dim | None] | None, *inputs: TensorType) -> TensorType:
    """Give an elementwise `result` the contents that `formula` computes from sizes, one element at a time.

    Unlike a `symbolic` rule this runs inside the type rule, so the formula may assume. The reference folds constants.
    """
    integral = all(t.dtype in (i64, i32, boolean) for t in (result, *inputs))
    if formula is None or not integral or all(t.constant is not None for t in inputs):
        return result
    if not result.is_static or not dims.is_at_most(result.size, MAX_TRACKED) or all(t.contents is None for t in inputs):
        return result
    columns = np.broadcast(*(np.array(None) if t.contents is None else t.contents.astype(object) for t in inputs))
    found = [None if any(entry is None for entry in row) else formula(*(entry + 0 for entry in row)) for row in columns]
    contents = np.array(found, object).reshape(columns.shape)
    return result.with_contents(np.broadcast_to(contents, cast(Axes, result.shape)))


def is_narrow(dtype: DType) -> bool:
    """Say whether `dtype` is a float that is computed as float32."""
    return dtype.is_float and dtype.bits < 32


def widen(x: np.ndarray) -> np.ndarray:
    """Return `x` as float32 if it is a narrower float."""
    return x.astype(np.float32) if x.itemsize < 4 and DType.of(x.dtype).is_float else x


def widened(reference: F) -> F:
    """Make a reference compute narrow floats in float32, and round a float result to the dtype of its first input."""

    @functools.wraps(reference)
    def wrapper(*arrays: Any, **attributes: Any) -> np.ndarray:
        result = np.asarray(reference(*(x if x is None else widen(x) for x in arrays), **attributes))
        return result.astype(arrays[0].dtype, copy=False) if result.dtype.kind == "f" else result

    return cast(F, wrapper)


def checked_indices(indices: np.ndarray, size: int, axis: int) -> np.ndarray:
    """Return `indices` counted from the front of an axis of `size` elements. One out of range is an error."""
    indices = indices.astype(np.int64, copy=False)
    outside = (indices < -size) | (indices >= size)
    if outside.any():
        raise RunError(f"index {indices[outside].flat[0]} is out of range for axis {axis}, which has size {size}")
    return np.where(indices < 0, indices + size, indices)


def block(slices: Iterable[Any]) -> Any:
    """Return the NumPy index that applies `slices` to the first axes, and gives an array even if it has no axes."""
    return (*slices, ...)


def take(x: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
    """Return the slices of `x` along `axis` at `indices`. One out of range is an error."""
    axis %= x.ndim
    return x[block([*[slice(None)] * axis, checked_indices(indices, x.shape[axis], axis)])]


def zero(dtype: np.dtype[Any]) -> np.ndarray:
    """Return what pads a tensor of `dtype`: zero, or the empty string."""
    return np.array("", object) if dtype.kind == "O" else np.zeros((), dtype)
