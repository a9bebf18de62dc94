"""Serialise a compiled program as records of a closed set of types.

The encoding is a format version and then pickle's opcodes, which Python decodes natively. Only the names listed here
can be written or loaded. A change to a listed type's name or fields needs a new `Program.FORMAT_VERSION`.
"""

from __future__ import annotations

import copyreg
import dataclasses
import functools
import io
import pickle
from collections.abc import Mapping
from enum import IntEnum
from types import FunctionType
from typing import Any

import numpy as np

from glassine.cache.image import Arrays, Image, import_operator, read_only_view
from glassine.dtypes import DType
from glassine.ir.op import find
from glassine.runtime.program import Program

RECORDS = {
    "glassine.api.inputs": ("Compiled", "Port"),
    "glassine.dtypes": ("MapType", "OptionalType", "SequenceType", "TensorType"),
    "glassine.guards": ("Guard",),
    "glassine.origin": ("Origin",),
    "glassine.jit.launch": ("Address", "Launch", "Resident"),
    "glassine.jit.targets": ("Target",),
    "glassine.jit.tensor": ("Tensor",),
    "glassine.onednn.problems": ("Function", "Operation"),
    "glassine.runtime.calls": ("OperatorCall", "Region", "RegionNode", "ValueInfo"),
    "glassine.runtime.decision": ("Bid", "Decision"),
    "glassine.runtime.plan": ("IfStep", "LoopStep", "NativeStep", "Plan", "PythonStep", "Slot"),
    "glassine.runtime.program": (
        "Compute", "Edge", "FilledSlot", "Grow", "GuardFailure", "LaunchFailure", "Member", "Poll", "Program",
        "SizeMismatch", "Stretch",
    ),
}  # fmt: skip
"""Frozen dataclasses and named tuples, by module. They are written field by field."""

CONSTRUCTORS = {
    "builtins": ("Ellipsis", "complex", "int", "range", "slice"),
    "glassine.cache.records": ("_array", "_dtype", "_object_array", "_operator", "_scalar"),
    "glassine.dims": ("Apply", "Expr", "Symbol"),
    "glassine.dtypes": ("DType.of",),
    "glassine.jit.compiler": ("_shared",),
    "glassine.onednn.site": ("Site",),
}
"""What rebuilds the other values from plain arguments: arrays, sizes, element types, native code and oneDNN's sites."""


class StaleFormat(pickle.UnpicklingError):
    """The records were written in another version of the format."""


def dump(root: object) -> Image:
    """Serialise `root`. Raise `PicklingError` if it holds anything but records, arrays and Python's plain values."""
    stream = io.BytesIO()
    stream.write(_version())
    pickler = _Pickler(stream)
    pickler.dump(root)
    return Image(stream.getvalue(), pickler.arrays)


def load(encoded: bytes, data: np.ndarray) -> Any:
    """Return what `dump` was given. Its arrays are read-only views of `data`."""
    stream = io.BytesIO(encoded)
    if stream.read(len(_version())) != _version():
        raise StaleFormat(f"the program is not in version {Program.FORMAT_VERSION} of the format")
    unpickler = _Unpickler(stream)
    unpickler.data = read_only_view(data)
    return unpickler.load()


def _version() -> bytes:
    return Program.FORMAT_VERSION.to_bytes(4, "little")


def _is_in(table: Mapping[str, tuple[str, ...]], named: Any) -> bool:
    return getattr(named, "__qualname__", None) in table.get(getattr(named, "__module__", ""), ())


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=5)
        self.arrays = Arrays()

    def reducer_override(self, item: Any) -> Any:
        """Reduce an object. Pickle asks about all but `None`, numbers, strings, bytes and the built-in containers."""
        kind = type(item)
        if _is_in(RECORDS, kind):
            if isinstance(item, tuple):
                return _new, (kind, *item)
            return _new, (kind,), {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        if isinstance(item, type | FunctionType) and (_is_in(RECORDS, item) or _is_in(CONSTRUCTORS, item)):
            return NotImplemented
        if isinstance(item, np.ndarray):
            if item.dtype == object:
                return _object_array, (item.shape, item.ravel().tolist())
            return _array, (self.arrays.add(np.asarray(item, order="C")), item.dtype, item.shape)
        if isinstance(item, np.generic):
            return _scalar, (item.dtype, item.tobytes())
        if isinstance(item, np.dtype) and item.names is None:
            return _dtype, (item.str if item.type.__module__ == "numpy" else DType.of(item),)
        if (kind.__module__, kind.__name__) == ("glassine.runtime.calls", "OperatorName"):
            if find(item.name, item.domain) is not item.op:
                raise pickle.PicklingError(f"{item.op} is not registered, so another process could not find it")
            return _operator, (item.domain, item.name)
        if isinstance(item, IntEnum) and kind.__module__.startswith("glassine."):  # the number of a register
            return int, (int(item),)
        if kind is complex:
            return complex, (item.real, item.imag)
        if item is Ellipsis:
            return "Ellipsis"
        if kind.__module__.startswith("glassine.") or _is_in(CONSTRUCTORS, kind):
            reduced = item.__reduce_ex__(5)
            if len(reduced) == 2 and _is_in(CONSTRUCTORS, reduced[0]):
                return reduced
        raise pickle.PicklingError(f"a compiled program cannot hold a {kind.__module__}.{kind.__qualname__}")


class _Unpickler(pickle.Unpickler):
    data: np.ndarray

    def find_class(self, module: str, name: str) -> Any:
        if name not in RECORDS.get(module, ()) and name not in CONSTRUCTORS.get(module, ()):
            raise pickle.UnpicklingError(f"a compiled program cannot hold a {module}.{name}")
        found = super().find_class(module, name)
        return functools.partial(_array, self.data) if found is _array else found


_new = vars(copyreg)["__newobj__"]
"""Pickle writes a call of this as one opcode, which makes the object without running `__init__`."""


def _array(data: np.ndarray, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray:
    if dtype.hasobject:
        raise pickle.UnpicklingError("an array of objects cannot be a view of bytes")
    return np.ndarray(shape, dtype, data, offset)


def _object_array(shape: tuple[int, ...], elements: list[object]) -> np.ndarray:
    return np.fromiter(elements, object, len(elements)).reshape(shape)


def _scalar(dtype: np.dtype[Any], data: bytes) -> np.generic:
    return np.frombuffer(data, dtype)[0] if dtype.itemsize else dtype.type()


def _dtype(described: str | DType) -> np.dtype[Any]:
    return np.dtype(described) if isinstance(described, str) else described.numpy


def _operator(domain: str, name: str) -> object:
    from glassine.runtime.calls import OperatorName  # takes as long to import as a native plan takes to load

    return OperatorName.of(import_operator(name, domain))
