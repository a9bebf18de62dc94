"""A model's inputs and outputs, and the checks that a feed passes before native code sees it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from glassine.dtypes import DType, MapType, OptionalType, SequenceType, TensorType, Type, string
from glassine.errors import InputError, UnsupportedError, did_you_mean

if TYPE_CHECKING:
    from glassine.runtime import Program


@dataclass(frozen=True, eq=False)
class Port:
    """An input or output of a model. An input with a `default` may be left out of a feed."""

    name: str
    type: Type | None
    default: np.ndarray | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f'"{self.name}", {self.type or "of any type"}'


@dataclass(frozen=True)
class Compiled:
    """A compiled program with its inputs and outputs, as plain data."""

    program: Program
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


Form: TypeAlias = tuple[str, np.dtype[Any], int, tuple[tuple[int, int], ...]]
"""An input's name, dtype and rank, and each axis whose size is fixed, with that size."""


def forms_of(ports: Sequence[Port]) -> list[Form] | None:
    """Return what `as_they_are` checks, if all of `ports` are tensors of known rank."""
    forms: list[Form] = []
    for port in ports:
        if not isinstance(port.type, TensorType) or port.type.known_shape is None:
            return None
        fixed = tuple((axis, size) for axis, size in enumerate(port.type.shape) if isinstance(size, int))
        forms.append((port.name, port.type.dtype.numpy, port.type.rank, fixed))
    return forms


def _holds_only_str(array: np.ndarray) -> bool:
    return type(array.item()) is str if array.size == 1 else set(map(type, array.ravel().tolist())) <= {str}


def as_they_are(feed: Any, forms: list[Form] | None) -> list[Any] | None:
    """Return the inputs in order if they need no change. This is the usual case, and takes under a microsecond."""
    if forms is None or type(feed) is not dict or len(feed) != len(forms):
        return None
    inputs = []
    for name, dtype, rank, fixed in forms:
        value = feed.get(name)
        if type(value) is not np.ndarray or value.dtype != dtype or value.ndim != rank:
            return None
        flags, shape = value.flags, value.shape
        if not (flags.c_contiguous and flags.aligned):
            return None
        for axis, size in fixed:
            if shape[axis] != size:
                return None
        if dtype.hasobject and not _holds_only_str(value):
            return None
        inputs.append(value)
    return inputs


def check_names(feed: Any, ports: Sequence[Port]) -> None:
    """Raise an error unless `feed` names every input that needs a value, and nothing else."""
    names = [port.name for port in ports]
    required = [port for port in ports if port.default is None and not isinstance(port.type, OptionalType)]
    if not isinstance(feed, Mapping):
        raise InputError(f"a feed is a dict from input names to arrays, not {type(feed).__name__}; {_takes(required)}")
    for name in feed:
        if name not in names:
            near = did_you_mean(str(name), names)
            raise InputError(f'the model has no input "{name}"{near or "; " + _takes(required)}')
    if missing := [port for port in required if port.name not in feed]:
        raise InputError("the feed lacks input " + ", and input ".join(map(str, missing)))


def _takes(ports: Iterable[Port]) -> str:
    return "the model takes " + (", and ".join(map(str, ports)) or "no inputs")


def conform(value: Any, expected: Type | None, name: str) -> Any:
    """Return `value` as the runtime needs it: tensors dense, aligned and of the right dtype."""
    match expected:
        case TensorType():
            return _tensor(value, expected, name)
        case OptionalType():
            return None if value is None else conform(value, expected.element, name)
        case SequenceType() if isinstance(value, list | tuple):
            return [conform(element, expected.element, f"{name}[{i}]") for i, element in enumerate(value)]
        case MapType() if isinstance(value, Mapping):
            return dict(value)
        case None:
            return value
    raise InputError(f'input "{name}" must be {expected}, not {type(value).__name__}')


def _tensor(value: Any, expected: TensorType, name: str) -> np.ndarray:
    try:
        array = np.asarray(value)
        found = TensorType(
            DType.of(array.dtype.newbyteorder("=") if array.dtype.kind in "fiuc" else array.dtype), array.shape
        )
    except (ValueError, TypeError, RuntimeError, UnsupportedError) as error:
        raise InputError(f'input "{name}" must be {expected}, but it is no array: {error}') from error
    is_plain_text = array.dtype.kind == "U" or (array.dtype == object and _holds_only_str(array))
    if array.dtype == object and not is_plain_text and not all(isinstance(x, str | bytes) for x in array.flat):
        stranger = next(element for element in array.flat if not isinstance(element, str | bytes))
        raise InputError(f'input "{name}" must be {expected}, but it holds {type(stranger).__name__} objects')
    misfit = f'input "{name}" must be {expected}, not {found}'
    if expected.known_shape is not None:
        if array.ndim != expected.rank:
            raise InputError(f"{misfit}: its rank is {array.ndim}, not {expected.rank}")
        for axis, (size, wanted) in enumerate(zip(array.shape, expected.shape)):
            if isinstance(wanted, int) and size != wanted:
                raise InputError(f"{misfit}: axis {axis} has size {size}, not {wanted}")
    if array.size and (found.dtype is string) != (expected.dtype is string):
        raise InputError(misfit)
    if expected.dtype is string and is_plain_text:
        return array.astype(object, order="C")
    if expected.dtype is string:
        texts = [text.decode(errors="replace") if isinstance(text, bytes) else str(text) for text in array.flat]
        return np.array(texts, object).reshape(array.shape)
    if found.dtype is not expected.dtype:
        # Python's floats have no width that their writer chose, so they may be rounded.
        rounds = expected.dtype.is_float and found.dtype.is_float and not hasattr(value, "dtype")
        if (array := _cast(array, expected.dtype, rounds)) is None:
            raise InputError(f"{misfit}, and a cast would change its values; use .astype if that is what you mean")
    return np.require(array, expected.dtype.numpy, ["C", "A", "E"])


def _cast(array: np.ndarray, dtype: DType, rounds: bool) -> Any:
    """Return `array` in `dtype`, or `None` if that loses something."""
    if array.dtype.kind == "c" and dtype.kind != "complex":
        return None
    with np.errstate(all="ignore"):
        cast = array.astype(dtype.numpy)
        if rounds:
            return cast if (np.isfinite(cast) == np.isfinite(array)).all() else None
        back = cast.astype(array.dtype)
        kept = ((back == array) | ((back != back) & (array != array))).all()
        return cast if kept and (dtype.kind == "complex" or ((cast < 0) == (array < 0)).all()) else None
