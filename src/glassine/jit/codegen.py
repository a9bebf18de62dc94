"""LLVM text to object code. Several threads may be at it at once."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from glassine.jit.targets import Target

MOST_THREADS = 4


class _Bench:
    """What one thread needs to itself: LLVM is thread-safe as long as contexts and target machines are not shared."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.machines: dict[Target, Any] = {}


_benches = [_Bench() for _ in range(MOST_THREADS)]

if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of another thread's call
    for _lock in (bench.lock for bench in _benches):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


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


@contextmanager
def _optimised(text: str, target: Target) -> Iterator[tuple[Any, Any]]:
    """Kernels arrive vectorised and unrolled, so a few clean-up passes do as well as O2, faster and leaking less."""
    parse = llvm().parse_assembly
    with _machine(target) as machine, llvm().create_context() as context, parse(text, context) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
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
    """Lend the target machine of a free bench, or wait for the first one's."""
    bench = next((bench for bench in _benches if bench.lock.acquire(blocking=False)), None)
    if bench is None:
        (bench := _benches[0]).lock.acquire()
    try:
        if target not in bench.machines:
            features = [feature if feature.startswith("-") else f"+{feature}" for feature in target.features]
            listed = ",".join(features + ["-prefer-256-bit"] * (target.lanes == 16))
            create = llvm().Target.from_triple(target.triple).create_target_machine
            bench.machines[target] = create(target.cpu, listed, opt=2, reloc="pic", codemodel="small", jit=True)
        yield bench.machines[target]
    finally:
        bench.lock.release()
