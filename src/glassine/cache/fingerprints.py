"""Digests of the user's rules and operators: of their code, and of everything that the code can read.

Only pure code has one: code that reaches nothing but plain data, Python functions, and the parts of glassine, NumPy and
the standard library that read no outside state.
"""

from __future__ import annotations

import builtins
import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from glassine.cache import digests
from glassine.ir.op import Op, find

_SCALARS = (str, bytes, int, float, complex, bool, type(None), type(...), range)
_LIBRARIES = ("glassine", "numpy", "math", "operator", "_operator", "itertools", "functools")
_BUILT_INS = {
    "abs", "all", "any", "bool", "bytes", "complex", "dict", "divmod", "enumerate", "filter", "float", "frozenset",
    "int", "isinstance", "iter", "len", "list", "map", "max", "min", "next", "pow", "range", "reversed", "round", "set",
    "slice", "sorted", "str", "sum", "tuple", "zip",
}  # fmt: skip
_IMPURE_NAMES = {
    "random", "datetime64", "load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "DataSource", "save",
    "savez", "savez_compressed", "savetxt", "tofile", "dump", "ctypes", "ctypeslib", "testing", "attrgetter",
    "methodcaller", "os", "sys", "time", "environ", "importlib", "Path", "onnxio", "cache", "compile", "insight",
    "batch", "ort", "onednn",
}  # fmt: skip
"""Names in those libraries that lead to files, clocks, chance or reflection."""
_IMPURE_OPCODES = ("IMPORT_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_BUILD_CLASS")
_CODE_FIELDS = (
    "co_name", "co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_argcount",
    "co_posonlyargcount", "co_kwonlyargcount", "co_flags", "co_exceptiontable",
)  # fmt: skip


class _NoFingerprint(Exception):
    """A value may depend on something that no digest covers."""


def fingerprint(value: Any) -> str | None:
    """Return a digest of all that `value` is and reads, or `None` if that cannot be known.

    A registered operator counts by its name alone: the caller must cover those that the user has touched.
    """
    try:
        return digests.of_value(_Describer().describe(value))
    except Exception:  # also an empty cell, too deep a structure, or an object that will not be taken apart
        return None


class _Describer:
    """Turns objects into nested tuples of text and numbers."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}
        """Each object's number, and the object, so that its id is not used again."""

    def describe(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return ascii(value)
        if type(value) is tuple:
            return tuple(map(self.describe, value))
        if isinstance(value, Op) and find(value.name, value.domain) is value:
            return "operator", value.domain, value.name
        if id(value) in self._seen:
            return "again", self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return type(value).__name__, self.describe(self._parts(value))

    def _parts(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if kind is list:
            return tuple(value)
        if kind in (dict, MappingProxyType):
            return tuple(value.items())
        if kind in (set, frozenset):
            return tuple(sorted(value, key=repr))
        if kind is slice:
            return value.start, value.stop, value.step
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            return repr(value.dtype), value.shape, digests.of_bytes(value.tobytes())
        if isinstance(value, np.dtype):
            return (repr(value),)
        if kind is CodeType:
            return tuple(getattr(value, field) for field in _CODE_FIELDS)
        if kind is FunctionType:
            return _function_parts(value)
        if kind is ModuleType and _is_pure(value.__name__):
            return (value.__name__,)
        if name := _library_name(value):
            return (name,)
        if kind is Op:
            return (vars(value),)
        if kind is functools.partial or (_library_name(kind) and kind.__module__.startswith("glassine.")):
            if isinstance(reduced := value.__reduce_ex__(4), str):  # one of our constants, by its name
                return kind, reduced
            _, arguments, *state = reduced
            return kind, arguments, *(tuple(part) if isinstance(part, Iterator) else part for part in state)
        raise _NoFingerprint


def _function_parts(function: FunctionType) -> tuple[Any, ...]:
    cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
    held = function.__name__, function.__defaults__, function.__kwdefaults__, vars(function), cells
    home, code = function.__globals__.get("__name__", ""), function.__code__
    if _is_pure(home) and vars(sys.modules[home]) is function.__globals__:  # it may still wrap one of the user's
        if function.__name__.lstrip("_") in _IMPURE_NAMES:
            raise _NoFingerprint
        return home, code.co_qualname, code.co_firstlineno, held
    read = tuple(
        (name, function.__globals__[name] if name in function.__globals__ else getattr(builtins, name))
        for name in dict.fromkeys(_globals_read(code))
    )
    return code, repr(function.__annotations__), held, read


def _globals_read(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname in _IMPURE_OPCODES:
            raise _NoFingerprint
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield name
        elif instruction.opcode in dis.hasname and (name in _IMPURE_NAMES or name.startswith("__")):
            raise _NoFingerprint
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant)


def _library_name(value: Any) -> str | None:
    """Return the name of a class or a native function that is a fixed part of a library."""
    name = getattr(value, "__name__", None)
    home = getattr(value, "__module__", None) or type(value).__module__
    if not isinstance(name, str) or name in _IMPURE_NAMES or getattr(sys.modules.get(home), name, None) is not value:
        return None
    is_error = isinstance(value, type) and issubclass(value, Exception)
    is_known = name in _BUILT_INS or is_error if home == "builtins" else _is_pure(home)
    is_wrapper = not isinstance(value, type) and type(value).__module__.startswith(("glassine.", "functools"))
    return f"{home}.{name}" if is_known and not is_wrapper else None


def _is_pure(module: str) -> bool:
    parts = module.split(".")
    return parts[0] in _LIBRARIES and _IMPURE_NAMES.isdisjoint(parts)
