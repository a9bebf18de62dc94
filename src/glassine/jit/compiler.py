"""Native functions: shared, compiled on first need, and loaded."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections import OrderedDict
from typing import Any

from glassine.errors import UnsupportedError
from glassine.jit import codegen, loader
from glassine.jit.emitter import ENTRY, Emitter
from glassine.jit.targets import Target, can_run

KEPT = 512
"""How many recent functions stay cached when unused. Compiling again is not free: LLVM leaks for each module."""

# All that code may call. Anything else is refused at link time, where a missing symbol would otherwise crash later.
_ANGLES = ("sin", "cos", "sincos", "asin", "acos", "atan")
_MATH = (*_ANGLES, "pow", "fmod", "exp", "exp2", "log", "tanh", "erf", "erfc", "floor", "ceil", "trunc", "rint")
_IMPORTS = ("memcpy", "memmove", "memset", "getentropy", *_MATH, *(f"{name}f" for name in _MATH))

_lock = threading.RLock()
_recent: OrderedDict[str, Code] = OrderedDict()

if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from another thread
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Code:
    """One native function. It is compiled and loaded on first need, and unloaded when the last reference goes."""

    def __init__(self, key: str, target: Target, callees: tuple[Code, ...], text: str, image: bytes) -> None:
        self.key, self.target, self.callees, self._text, self._image = key, target, callees, text, image
        self._loaded: tuple[Any, int] | None = None

    @staticmethod
    def of(active: Emitter) -> Code:
        """Finish a trace and return its code, shared with every equal one."""
        import hashlib  # it loads OpenSSL, which code from a file does without

        text, target = active.finish(), active.target
        key = hashlib.blake2b(f"{target}{text}".encode(), digest_size=16).hexdigest()
        return _shared(key, target, tuple(active.callees), text, b"")

    @property
    def symbol(self) -> str:
        """The name by which other code calls this."""
        return f"routine_{self.key}"

    @property
    def image(self) -> bytes:
        """The object file: ELF on every system, unless the target is `for_linker`."""
        if text := self._text:  # two threads may both compile it, to the same result
            if self.target.for_linker:
                text = text.replace(f"define i64 @{ENTRY}(", f"define hidden i64 @{self.symbol}(", 1)
            self._image, self._text = codegen.object_code(text, self.target), ""
        return self._image

    @property
    def address(self) -> int:
        """The function's address, which is valid for as long as this object lives."""
        if self._loaded is None:
            if self.target.for_linker or not can_run(self.target):
                raise UnsupportedError(f"this code is for {self.target.full_name}, and this process cannot run it")
            image, imports = self.image, _imports() | {code.symbol: code.address for code in self.callees}
            with _lock:
                self._loaded = self._loaded or loader.load(image, ENTRY, imports)
        return self._loaded[1]

    def pin(self) -> int:
        """Return the address, and keep the code loaded to the very end: a thread may be in it as Python shuts down."""
        address = self.address
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        return address

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.key, self.target, self.callees, "", self.image)


def _shared(key: str, target: Target, callees: tuple[Code, ...], text: str, image: bytes) -> Code:
    # Each step is atomic, and a race only loses some sharing.
    code = _recent.pop(key, None) or Code(key, target, callees, text, image)
    _recent[key] = code
    if len(_recent) > KEPT:
        _recent.popitem(last=False)
    return code


@functools.cache
def _imports() -> dict[str, int]:
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    found = {name: getattr(library, name) for name in _IMPORTS if hasattr(library, name)}
    if sys.platform == "win32":  # a function with a large frame calls this to grow the stack
        found["__chkstk"] = ctypes.CDLL("ntdll")["__chkstk"]
    return {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in found.items()}
