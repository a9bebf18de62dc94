"""Finding and loading oneDNN, calling it, and owning what it creates."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glassine.errors import UnsupportedError
from glassine.onednn.header import CHECKED, ENUMS, UNCHECKED

SETTING = "GLASSINE_ONEDNN"

_FILE = {"darwin": "libdnnl.3.dylib", "win32": "dnnl.dll"}.get(sys.platform, "libdnnl.so.3")
_RUNTIMES = {1: "sequential", 2: "OpenMP", 4: "TBB", 8: "thread pool"}
_HINT = (
    'install "glassine[onednn]" (Linux x86-64; it needs the system\'s libgomp), '
    f"or set {SETTING} to the path of a oneDNN 3.x library"
)

lock = threading.RLock()
"""Held while anything is loaded, built or cached, so that a forked child inherits none of that half done."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class CallError(UnsupportedError):
    """A function of oneDNN's returned a status other than success."""

    def __init__(self, message: str, code: int = ENUMS["runtime_error"]) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Status:
    """Which oneDNN this process uses, or why it has none. It is true if there is one, and prints as one line."""

    version: str | None = None
    path: str | None = None
    problem: str | None = None

    def __bool__(self) -> bool:
        return self.problem is None

    def __str__(self) -> str:
        return f"{self.version} ({self.path})" if self else f"none: {self.problem}; {_HINT}"


class Handle:
    """An object of oneDNN's, which is destroyed with the last reference to this. It may be passed to any function."""

    def __init__(self, address: int, destroy: Any) -> None:
        self.address, self._as_parameter_ = address, ctypes.c_void_p(address)
        weakref.finalize(self, destroy, address).atexit = False  # at exit, another thread may still be using it


class Library:
    """A loaded oneDNN and its CPU engine. Functions go by their names in `header`."""

    def __init__(self, path: str) -> None:
        self.path, self._file = path, ctypes.CDLL(path)
        self._functions: dict[str, Any] = {}
        self._declare("version", *UNCHECKED["version"])
        found = self.call("version").contents
        self.version = f"{found.major}.{found.minor}.{found.patch}"
        if found.major != 3:
            raise CallError(f"it is version {self.version}, not 3.x")
        if found.cpu_runtime not in _RUNTIMES:
            raise CallError(f"it is built for none of these CPU runtimes: {', '.join(_RUNTIMES.values())}")
        for name, signature in (UNCHECKED | {name: (ctypes.c_int, *given) for name, given in CHECKED.items()}).items():
            self._declare(name, *signature)
        self.openmp = self._find_openmp() if _RUNTIMES[found.cpu_runtime] == "OpenMP" else None
        """omp_get_max_threads and omp_set_num_threads, of the runtime that it is linked with."""
        self.call("set_primitive_cache_capacity", 0)  # its own cache would keep alive what ours has evicted
        self.engine = self.create("engine_create", ENUMS["cpu"], 0)

    def _declare(self, name: str, result: Any, *parameters: Any) -> None:
        self._functions[name] = ctypes.CFUNCTYPE(result, *parameters)((f"dnnl_{name}", self._file))

    def _find_openmp(self) -> tuple[Any, Any]:
        get, put = ctypes.CFUNCTYPE(ctypes.c_int), ctypes.CFUNCTYPE(None, ctypes.c_int)
        # The loader binds oneDNN to a runtime that is already global, as PyTorch's is, before the one that it names.
        is_global = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "omp_get_max_threads")
        owner = ctypes.CDLL(None) if is_global else self._file
        return get(("omp_get_max_threads", owner)), put(("omp_set_num_threads", owner))

    def function(self, name: str) -> Any:
        """Return a function, unchecked."""
        return self._functions[name]

    def call(self, name: str, *arguments: Any) -> Any:
        """Call a function, and raise if it reports a failure."""
        result = self._functions[name](*arguments)
        if name in CHECKED and result != 0:
            raise CallError(f"oneDNN's {name} failed with status {result}", result)
        return result

    def create(self, name: str, *arguments: Any) -> Handle:
        """Call a function that makes an object, and take ownership of that."""
        made = ctypes.c_void_p()
        self.call(name, ctypes.byref(made), *arguments)
        kind = "primitive_desc" if "primitive_desc" in name else name.partition("_create")[0].removesuffix("_clone")
        return Handle(made.value or 0, self._functions[f"{kind}_destroy"])

    @contextmanager
    def one_thread(self) -> Iterator[None]:
        """Have the primitives that this thread creates or executes in the block use no other thread."""
        get, put = self.openmp or (int, int)
        before = get()
        put(1)
        try:
            yield
        finally:
            put(before)


def status() -> Status:
    """Load oneDNN if that has not been tried, and say how it went."""
    found = _loaded()
    return Status(problem=found) if isinstance(found, str) else Status(found.version, found.path)


def library() -> Library:
    """Return oneDNN, or raise an error that says what to install."""
    found = _loaded()
    if isinstance(found, str):
        raise UnsupportedError(f"the oneDNN backend is not available: {found}\nhint: {_HINT}")
    return found


def _loaded() -> Library | str:
    with lock:
        return _load()


@functools.cache
def _load() -> Library | str:
    setting = os.environ.get(SETTING)
    path = _named(setting) if setting else _installed()
    if path is None:
        return f"{SETTING} names a folder with no {_FILE}: {setting}" if setting else "it is not installed"
    try:
        return Library(path)
    except (OSError, AttributeError, CallError) as error:
        is_newer = "libstdc++" in str(error) and "not found" in str(error)  # NumPy has already loaded the system's
        return f"cannot use {path}: {error}" + " (name the libstdc++.so.6 that came with it in LD_PRELOAD)" * is_newer


def _named(setting: str) -> str | None:
    """The setting is a file, a name for the system's loader, or a folder that has the library or its lib/."""
    return _inside(Path(setting)) if os.path.isdir(setting) else setting


def _inside(folder: Path) -> str | None:
    places = (folder / part / _FILE for part in ("", "lib", "lib64"))
    return next((os.path.abspath(path) for path in places if os.path.isfile(path)), None)


def _installed() -> str | None:
    if found := _inside(Path(sys.prefix)):
        return found
    from importlib import metadata  # slow to import, and needed only for installations outside the prefix

    files = (file for wheel in metadata.distributions(name="onednn-cpu-gomp") for file in wheel.files or ())
    return next((os.path.abspath(str(file.locate())) for file in files if file.name == _FILE), None)
