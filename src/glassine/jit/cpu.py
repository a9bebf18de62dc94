"""What this machine is, and which instructions it runs. Nothing here needs LLVM."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from pathlib import Path

from glassine.jit.pages import executable

SYSTEM = {"darwin": "macos", "win32": "windows"}.get(sys.platform, "linux")
"""This system's name. Other kinds of Unix load and call code as Linux does."""

_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM, _TMM = 0x6, 0xE6, 0x60000  # the registers that the system must save, as bits of XCR0
_X86 = {  # leaf, subleaf and register of CPUID, then the registers that are needed, then each feature's bit
    (1, 0, _EDX, 0): {"sse2": 26},
    (1, 0, _ECX, _YMM): {"fma": 12, "avx": 28, "f16c": 29},
    (7, 0, _EBX, 0): {"bmi": 3, "bmi2": 8},
    (7, 0, _EBX, _YMM): {"avx2": 5},
    (7, 0, _EBX, _ZMM): {"avx512f": 16, "avx512dq": 17, "avx512ifma": 21, "avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX, 0): {"gfni": 8},
    (7, 0, _ECX, _YMM): {"vaes": 9},
    (7, 0, _ECX, _ZMM): {
        "avx512vbmi": 1, "avx512vbmi2": 6, "avx512vnni": 11, "avx512bitalg": 12, "avx512vpopcntdq": 14,
    },
    (7, 0, _EDX, _TMM): {"amx-bf16": 22, "amx-tile": 24, "amx-int8": 25},
    (7, 1, _EAX, _YMM): {"avxvnni": 4},
    (7, 1, _EAX, _ZMM): {"avx512bf16": 5},
    (0x80000001, 0, _ECX, 0): {"sse4a": 6},
}  # fmt: skip
_HWCAP, _HWCAP2 = 16, 26
_ARM = {  # Linux's word and bit, macOS's name, and Windows's number
    "lse": (_HWCAP, 8, "FEAT_LSE", 34),
    "dotprod": (_HWCAP, 20, "FEAT_DotProd", 43),
    "i8mm": (_HWCAP2, 13, "FEAT_I8MM", 66),
}

KNOWN = frozenset({"neon", *_ARM, *(name for bits in _X86.values() for name in bits)})
"""The features that `features` looks for, by their LLVM names."""

_CPUID, _XGETBV = "0fa2", "0f01d0"
_OSXSAVE = 1 << 27


@functools.cache
def architecture() -> str:
    """Return "x86_64" or "aarch64", or the name of another kind of CPU that this Python was built for."""
    if sys.platform == "win32":
        machine = "arm64" if "(ARM64)" in sys.version else "amd64"
    else:
        machine = os.uname().machine
    name = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    return name if sys.maxsize > 1 << 32 else f"32-bit {name}"


@functools.cache
def features() -> frozenset[str]:
    """Return those of `KNOWN` that the CPU has and the system lets this process use."""
    if architecture() == "aarch64":
        return frozenset({"neon", *(name for name, places in _ARM.items() if _has_on_arm(*places))})
    if architecture() != "x86_64":
        return frozenset()
    saved = _instruction(_XGETBV, 0, 0)[_EAX] if _cpuid(1, 0)[_ECX] & _OSXSAVE else 0
    if SYSTEM == "macos" and saved & _YMM:
        saved |= _ZMM  # it starts to save them when a thread first uses them
    if saved & _TMM and not may_use_tiles():
        saved &= ~_TMM
    return frozenset(
        name
        for (leaf, subleaf, register, needed), bits in _X86.items()
        for name, bit in bits.items()
        if saved & needed == needed and _cpuid(leaf, subleaf)[register] >> bit & 1
    )


@functools.cache
def may_use_tiles() -> bool:
    """Ask the system, once, to let this process use AMX. The answer holds for all its threads, and after a fork."""
    if sys.platform != "linux":
        return sys.platform == "win32"  # which needs no asking
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return architecture() == "x86_64" and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


@functools.cache
def cache_sizes() -> dict[int, int]:
    """Return the bytes of a core's data caches by level, as far as the system tells them."""
    sizes = {}
    for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        with contextlib.suppress(OSError, ValueError):
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) << 10
    return sizes


def identity() -> str:
    """Return a text that is the same on two machines only if each can run code that is tuned for the other."""
    model: object = None
    if architecture() == "x86_64":
        version, _, *basic = _cpuid(1, 0)  # the second word numbers the core
        leaves = (0, 0), (7, 0), (7, 1), (0x80000001, 0)
        model = version, basic, [_cpuid(*leaf) for leaf in leaves]
    elif sys.platform == "linux":
        model = _auxiliary(_HWCAP), _auxiliary(_HWCAP2)
    return repr((architecture(), SYSTEM, sorted(features()), model, cache_sizes().get(1), cache_sizes().get(2)))


@functools.cache
def _cpuid(leaf: int, subleaf: int) -> tuple[int, ...]:
    """Return the four registers of a leaf, or zeros if the CPU does not have it."""
    first = leaf & 0x80000000
    return _instruction(_CPUID, leaf, subleaf) if leaf == first or leaf <= _cpuid(first, 0)[_EAX] else (0, 0, 0, 0)


def _instruction(opcode: str, eax: int, ecx: int) -> tuple[int, ...]:
    """Run one x86 instruction, and return EAX, EBX, ECX and EDX after it."""
    code = (
        "4989c8" if SYSTEM == "windows" else "4989f8",  # mov r8, the first argument
        "53 418b00 418b4808",  # push rbx; mov eax, [r8]; mov ecx, [r8 + 8]
        opcode,
        "418900 41895804 41894808 4189500c",  # store the four registers at r8
        "5b c3",  # pop rbx; ret
    )
    _pages, address = executable(bytes.fromhex(" ".join(code)))
    registers = (ctypes.c_uint32 * 4)(eax, 0, ecx, 0)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(registers)
    return tuple(registers)


def _has_on_arm(word: int, bit: int, name: str, number: int) -> bool:
    if sys.platform == "linux":
        return bool(_auxiliary(word) >> bit & 1)
    if sys.platform == "darwin":
        answer, size = ctypes.c_int32(), ctypes.c_size_t(4)
        key = f"hw.optional.arm.{name}".encode()
        ctypes.CDLL(None).sysctlbyname(key, ctypes.byref(answer), ctypes.byref(size), None, ctypes.c_size_t(0))
        return bool(answer.value)
    return sys.platform == "win32" and bool(ctypes.CDLL("kernel32").IsProcessorFeaturePresent(number))


def _auxiliary(word: int) -> int:
    """Return a word of what Linux tells a process at its start."""
    return int(ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))(word))
