"""Demands that the type rules of several layers share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from glassine.dims import Dim, Shape
from glassine.dtypes import DType, TensorType, i8, i64, u8
from glassine.errors import SchemaError, ShapeError, UnsupportedError
from glassine.ir import Value, fresh
from glassine.ir.sizes import require_at_most, require_equal
from glassine.ops.common import require_rank

BYTES = (u8, i8)

ATTRIBUTE_LIMIT = 2**31 - 1
"""The greatest count or step that an attribute may give, so that the product of two cannot overflow 64 bits."""


def require_shape(x: TensorType | None, what: str, *shape: Dim) -> None:
    """Demand that `x`, unless it is left out, have exactly `shape`."""
    if x is not None:
        require_rank(x, what, len(shape))
        for axis, (size, wanted) in enumerate(zip(x.shape, shape)):
            require_equal(size, wanted, f"{what} has size {{}} on axis {axis}, where {{}} is needed")


def require_per_tensor(x: TensorType | None, what: str) -> None:
    """Demand that `x`, unless it is left out, be one value with at most one axis, so that it changes no rank."""
    if x is not None and x.rank:
        require_shape(x, what, 1)


def require_dtype(x: TensorType | Value | None, what: str, *allowed: DType) -> None:
    """Demand that `x`, unless it is left out, have one of the `allowed` element types."""
    if x is not None and x.dtype not in allowed:
        raise ShapeError(f"{what} must be {' or '.join(map(str, allowed))}, not {x.dtype}")


def require_count(value: Any, name: str, least: int = 1, most: int = ATTRIBUTE_LIMIT) -> int:
    """Demand that the attribute `name` be a whole number from `least` to `most`, and return it."""
    if not hasattr(value, "__index__") or not least <= value <= most:
        raise SchemaError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return int(value)


def require_numbers(**attributes: Any) -> None:
    """Demand that each attribute be one real number."""
    for name, value in attributes.items():
        if not hasattr(value, "__float__") or hasattr(value, "__len__"):
            raise SchemaError(f"{name} must be a number, not {value!r}")


def per_axis(values: Sequence[int] | None, name: str, count: int, default: int) -> tuple[int, ...]:
    """Return the `count` entries of the attribute `name`. Their `default` is also the least that they may be."""
    if not values:
        return (default,) * count
    if len(values) != count:
        raise SchemaError(f"{name} has {len(values)} entries, where {count} are needed")
    return tuple(require_count(value, f"each of {name}", default) for value in values)


def divide_evenly(size: Dim, parts: int, what: str) -> Dim:
    """Demand that `size` split into `parts` equal parts, and return the size of one."""
    require_equal(size % parts, 0, f"{what} ({{}}) cannot be split into {parts} equal parts", size)
    return size // parts


def first(results: tuple[Any, ...], outputs: int, least: int = 1) -> tuple[Any, ...]:
    """Return as many of an operator's `results` as its node asks for."""
    return results[: require_count(outputs, "the number of outputs", least, len(results))]


def listed_sizes(x: TensorType, what: str, count: int) -> Shape:
    """Return the `count` sizes that the int64 vector `x` holds, with a fresh one for each that depends on data."""
    require_dtype(x, what, i64)
    require_shape(x, what, count)
    sizes = tuple(fresh() if size is None else size for size in known_elements(x, count))
    for size in sizes:
        require_at_most(0, size, f"{what} holds {{}}, which is not a size", size)
    return sizes


def known_elements(x: TensorType, count: int) -> list[Dim | None]:
    """Return the `count` elements of an integer tensor, with `None` for each that depends on data."""
    return [None] * count if x.contents is None else x.contents.ravel().tolist()


def refuse(**features: Any) -> None:
    """Raise if any of these inputs or attributes, which glassine lacks, is in use."""
    for name, used in features.items():
        if used:
            raise UnsupportedError(f"{name} is not supported")
