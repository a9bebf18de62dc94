"""LLVM text to object code, and object code to an address."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import itertools
import os
import threading
from collections import OrderedDict
from typing import Any

import llvmlite

from glassine.errors import UnsupportedError
from glassine.jit import loader
from glassine.jit.emitter import ENTRY, Emitter
from glassine.jit.targets import Target

VERSION = llvmlite.__version__

KEPT = 512
"""How much code outlives its last user. LLVM leaks a little for each module, so compiling again is not free."""

# All that code may call. Anything else is refused at link time, where a missing symbol would otherwise crash later.
_ANGLES = ("sin", "cos", "sincos", "asin", "acos", "atan")
_MATH = (*_ANGLES, "pow", "fmod", "exp", "exp2", "log", "tanh", "erf", "floor", "ceil", "trunc", "rint")
_IMPORTS = ("memcpy", "memmove", "memset", "getentropy", *_MATH, *(f"{name}f" for name in _MATH))

_lock = threading.RLock()
_recent: OrderedDict[str, Code] = OrderedDict()
_libraries = itertools.count()

if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of another thread's call
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Code:
    """One native function. It is compiled and loaded on first need, and unloaded when the last reference goes."""

    def __init__(self, key: str, target: Target, callees: tuple[Code, ...], text: str, image: bytes) -> None:
        self.key, self.target, self.callees, self._text, self._image = key, target, callees, text, image
        self._loaded: tuple[Any, int] | None = None

    @staticmethod
    def of(active: Emitter) -> Code:
        """Finish a trace and return its code, shared with every equal one."""
        text, target = active.finish(), active.target
        key = hashlib.blake2b(f"{target}{text}".encode(), digest_size=16).hexdigest()
        return _shared(key, target, tuple(active.callees), text, b"")

    @property
    def symbol(self) -> str:
        """The name by which other code calls this."""
        return f"routine_{self.key}"

    @property
    def image(self) -> bytes:
        """The object file."""
        if not self._image:
            with _lock:
                if not self._image:
                    with _optimised(self._text, self.target) as module:
                        self._image, self._text = _machine(self.target).emit_object(module), ""
        return self._image

    @property
    def address(self) -> int:
        """Where the function is, for as long as this object lives."""
        if self._loaded is None:
            with _lock:
                imports = _imports() | {code.symbol: code.address for code in self.callees}
                self._loaded = self._loaded or loader.load(self.image, ENTRY, imports) or _link(self.image, imports)
        return self._loaded[1]

    def pin(self) -> int:
        """Return the address, and keep the code loaded to the very end: a thread may be in it as Python shuts down."""
        address = self.address
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        return address

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.key, self.target, self.callees, "", self.image)


def assembly(text: str, target: Target) -> str:
    """Return the assembly that an LLVM module compiles to."""
    with _lock, _optimised(text, target) as module:
        return str(_machine(target).emit_assembly(module))


def _shared(key: str, target: Target, callees: tuple[Code, ...], text: str, image: bytes) -> Code:
    # Not under the lock, which a compile holds for long. Each step is atomic, and a race only loses some sharing.
    code = _recent.pop(key, None) or Code(key, target, callees, text, image)
    _recent[key] = code
    if len(_recent) > KEPT:
        _recent.popitem(last=False)
    return code


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm


@functools.cache
def _machine(target: Target) -> Any:
    features = [feature if feature.startswith("-") else f"+{feature}" for feature in target.features]
    if target.lanes == 16:
        features.append("-prefer-256-bit")
    return (
        _llvm()
        .Target.from_triple(target.triple)
        .create_target_machine(target.cpu, ",".join(features), opt=2, reloc="pic", codemodel="small", jit=True)
    )


def _optimised(text: str, target: Target) -> Any:
    """Kernels arrive vectorised and unrolled, so a few clean-up passes do as well as O2, faster and leaking less."""
    llvm, machine = _llvm(), _machine(target)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    with llvm.create_new_module_pass_manager() as passes, llvm.create_pipeline_tuning_options() as tuning:
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        with llvm.create_pass_builder(machine, tuning) as builder:
            passes.run(module, builder)
    return module


@functools.cache
def _imports() -> dict[str, int]:
    library = ctypes.CDLL(None) if os.name == "posix" else ctypes.CDLL("ucrtbase")
    found = {name: getattr(library, name) for name in _IMPORTS if hasattr(library, name)}
    return {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in found.items()}


@functools.cache
def _linker() -> Any:
    linker = _llvm().create_lljit_compiler(suppress_errors=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(linker))  # it must outlive pinned code
    return linker


def _link(image: bytes, imports: dict[str, int]) -> tuple[Any, int]:
    builder = _llvm().JITLibraryBuilder().add_object_img(image).export_symbol(ENTRY)
    for name, address in imports.items():
        if name.encode() in image:
            builder.import_symbol(name, address)
    try:
        library = builder.link(_linker(), f"kernel{next(_libraries)}")
    except RuntimeError as error:
        raise UnsupportedError(f"a kernel needs a routine that this machine lacks: {error}") from error
    return library, int(library[ENTRY])
