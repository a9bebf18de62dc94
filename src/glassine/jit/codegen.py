"""Compile LLVM text to object code, on several threads at once."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from glassine.jit.targets import Target

MOST_THREADS = 4


class _MachineCache:
    """Target machines for one thread at a time. LLVM is thread-safe if contexts and machines are not shared."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.machines: dict[Target, Any] = {}


_caches = [_MachineCache() for _ in range(MOST_THREADS)]
_held_for_fork: list[ExitStack] = []


def _before_fork() -> None:
    """Wait until no other thread is inside LLVM, whose state a child could not use."""
    held = ExitStack()
    for cache in _caches:
        held.enter_context(cache.lock)
    if library := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
        held.enter_context(library._lock)  # any thread takes it to free an object of LLVM's
    _held_for_fork.append(held)


def _after_fork() -> None:
    if _held_for_fork:  # it is empty if this module was imported while the fork was waiting
        _held_for_fork.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def version() -> str:
    """Return llvmlite's version, without loading LLVM."""
    import llvmlite

    return str(llvmlite.__version__)


@functools.cache
def llvm() -> Any:
    """Return llvmlite's binding, ready for use. A model from the disk cache never needs it."""
    import llvmlite.binding as binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    return binding


def object_code(text: str, target: Target) -> bytes:
    """Return the object file that an LLVM module compiles to."""
    with _optimised(text, target) as (module, machine):
        # llvmlite holds one lock around every call. This is the long one, so it goes around the lock where it can.
        library = llvm().ffi.lib
        emit = getattr(library.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)
        with llvm().ffi.OutputString() as error:
            buffer = emit and emit(machine, module, 1, error)
        if not buffer:
            return bytes(machine.emit_object(module))
        try:
            return ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
        finally:
            library.LLVMPY_DisposeMemoryBuffer(buffer)


def _triple(target: Target) -> str:
    """Return what LLVM compiles for. Code for our loader is ELF on every system, with that system's way of calling.

    Our functions and those that they call take only words and floats. For these, x86-64 Windows alone differs from
    plain ELF. A triple without a system also keeps LLVM from calling functions that only Linux has.
    """
    if target.for_linker or target.system == "linux":
        return target.triple
    return (
        "x86_64-pc-windows-msvc-elf"
        if target.is_x86 and target.system == "windows"
        else f"{target.architecture}-unknown-none-elf"
    )


@contextmanager
def _optimised(text: str, target: Target) -> Iterator[tuple[Any, Any]]:
    """Yield the optimised module and its target machine.

    Kernels arrive vectorised and unrolled, so a few clean-up passes do as well as O2, faster and leaking less.
    """
    parse = llvm().parse_assembly
    if target.system == "windows" and "windows" not in _triple(target):  # its stacks grow only a page at a time
        text = text.replace(" nounwind {", ' nounwind "probe-stack"="inline-asm" {', 1)
    with _machine(target) as machine, llvm().create_context() as context, parse(text, context) as module:
        module.triple, module.data_layout = _triple(target), str(machine.target_data)
        module.verify()
        with llvm().create_new_module_pass_manager() as passes, llvm().create_pipeline_tuning_options() as tuning:
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            with llvm().create_pass_builder(machine, tuning) as builder:
                passes.run(module, builder)
        yield module, machine


@contextmanager
def _machine(target: Target) -> Iterator[Any]:
    """Yield a target machine that no other thread is using, waiting if there is none."""
    cache = next((cache for cache in _caches if cache.lock.acquire(blocking=False)), None)
    if cache is None:
        (cache := _caches[0]).lock.acquire()
    try:
        if target not in cache.machines:
            features = [feature if feature.startswith("-") else f"+{feature}" for feature in target.features]
            features += ["-prefer-256-bit"] * (target.lanes == 16)
            features += ["+reserve-x18"] * (not target.is_x86 and target.system != "linux")
            create = llvm().Target.from_triple(_triple(target)).create_target_machine
            cache.machines[target] = create(target.cpu, ",".join(features), opt=2, reloc="pic", codemodel="small")
        yield cache.machines[target]
    finally:
        cache.lock.release()
