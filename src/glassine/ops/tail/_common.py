"""What the type rules and references of this package share."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar

from glassine.dims import Dim, Shape
from glassine.dtypes import TensorType
from glassine.ir import Op
from glassine.ir.sizes import fresh, require_at_most, require_equal
from glassine.ops.common import require_rank

T = TypeVar("T")

ML = "ai.onnx.ml"


def shape_of_rank(given: TensorType, rank: int, what: str) -> Shape:
    """Return the shape of `given`, which must have `rank` axes."""
    require_rank(given, what, rank)
    return given.shape


def scalar(given: TensorType, what: str) -> Dim | None:
    """Return the one element of an integer tensor, or `None` if it depends on data."""
    if given.known_shape is not None:
        require_equal(given.size, 1, f"{what} must be one number, not {{}}", given.size)
    return given.sizes[0] if given.sizes else None


def scalar_size(given: TensorType, what: str, least: int = 0) -> Dim | None:
    """Return the size that a one-element tensor holds, or `None` if it depends on data."""
    size = scalar(given, what)
    if size is not None:
        require_at_most(least, size, f"{what} must be at least {{}}, not {{}}")
    return size


def or_fresh(size: Dim | None) -> Dim:
    """Return `size`, or a data-dependent size if it is unknown."""
    return fresh() if size is None else size


class _Attributes:
    """A node's attributes, compared by identity. Holding them keeps those identities from being reused."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self.key = tuple((name, id(value)) for name, value in values.items())

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Attributes) and self.key == other.key


def prepared(build: Callable[..., T]) -> Callable[..., T]:
    """Remember what `build` makes of a node's attributes, which may hold millions of numbers, from run to run."""
    cached = lru_cache(maxsize=64)(lambda attributes: build(**attributes.values))
    return wraps(build)(lambda **attributes: cached(_Attributes(attributes)))


def direct(operator: Op) -> Callable[[Callable[..., Any]], None]:
    """Define an operator of one input and one output by a function from its attributes to a function of the input.

    Plans call that with no checks or copies around it, so it must not write to its input, and must return a value of
    the declared type that shares no memory with anything. It is also the operator's reference.
    """

    def register(specialise: Callable[..., Any]) -> None:
        remembered = prepared(specialise)
        operator.kernel(specialise, device="direct")
        operator.reference(lambda x, **attributes: remembered(**attributes)(x))

    return register
