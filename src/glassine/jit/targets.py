"""The CPU that code is compiled for."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from glassine.errors import OptionError

SETTING = "GLASSINE_TARGET"

_L1_RANGE, _L2_RANGE = (48_000, 64_000), (1_000_000, 2_000_000)
"""The cache sizes that blocks follow. Smaller blocks would not pay for their set-up, and the next level holds what
spills, as on Zen 3. Larger ones would leave threads too few tasks."""


@dataclass(frozen=True)
class Target:
    """A CPU's instructions and cache sizes. Kernels size their tiles and blocks by it, and it is all that they know."""

    name: str
    triple: str
    cpu: str
    features: tuple[str, ...]
    lanes: int
    """How many float32 fit in a vector register."""
    registers: int
    """How many vector registers there are."""
    l1_bytes: int = 32 << 10
    l2_bytes: int = 1 << 20
    """A core's data caches. A baseline has typical ones."""
    emulates_tiles: bool = False
    """Tile operations are spelled in plain vector code, so that any CPU can test the kernels that use them."""

    def l1_share(self, part: float) -> int:
        """Return the bytes of a `part` of L1, for sizing a block."""
        return int(part * min(max(self.l1_bytes, _L1_RANGE[0]), _L1_RANGE[1]))

    def l2_share(self, part: float) -> int:
        """Return the bytes of a `part` of L2, for sizing a block."""
        return int(part * min(max(self.l2_bytes, _L2_RANGE[0]), _L2_RANGE[1]))

    @property
    def is_x86(self) -> bool:
        """Whether this is a kind of x86-64."""
        return self.triple.startswith("x86_64")

    @property
    def has_spare_adders(self) -> bool:
        """Whether a core can do as many AVX-512 additions as multiply-adds at once, on units of their own."""
        return self.lanes == 16 and self.cpu.startswith("znver")

    @property
    def is_double_pumped(self) -> bool:
        """Whether a core takes its vectors in halves, and so multiplies one a cycle where others multiply two."""
        return self.lanes == 16 and self.cpu == "znver4"

    @property
    def has_bf16(self) -> bool:
        """Whether it has the dot products of bf16 pairs that our kernels use."""
        return self.has("avx512bf16")

    @property
    def bf16_speedup(self) -> float:
        """How many times as fast as f32 its vectors multiply bf16. Only AMD's cores gain."""
        return 1.8 if self.cpu.startswith("znver") else 0.65

    @property
    def has_tiles(self) -> bool:
        """Whether kernels may use tile registers."""
        return self.emulates_tiles or all(map(self.has, _AMX))

    def has(self, feature: str) -> bool:
        """Say whether the CPU has `feature`, by its LLVM name."""
        return feature in self.features


_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")
_AMX = ("amx-tile", "amx-bf16", "amx-int8")

TARGETS = {
    "amx": Target(
        "amx",
        "x86_64-unknown-linux-gnu",
        "x86-64-v4",
        (*_AVX512, "avx512vnni", "avx512bf16", *_AMX),
        16,
        32,
        48 << 10,
        2 << 20,
    ),
    "avx512": Target("avx512", "x86_64-unknown-linux-gnu", "x86-64-v4", _AVX512, 16, 32),
    "avx2": Target("avx2", "x86_64-unknown-linux-gnu", "x86-64-v3", _AVX2, 8, 16),
    "sse2": Target("sse2", "x86_64-unknown-linux-gnu", "x86-64", ("sse2",), 4, 16),
    "neon": Target("neon", "aarch64-unknown-linux-gnu", "generic", ("neon",), 4, 32),
}
"""The baseline of each family, best first. Any of them can be compiled for on any machine."""


def current() -> Target:
    """Return the target that models run on: this CPU, or the lower one that `GLASSINE_TARGET` names."""
    return _choose(os.environ.get(SETTING, "").lower())


def host() -> Target:
    """Return this CPU at its best."""
    return _choose("")


def runnable() -> list[str]:
    """Return the names of the targets that this CPU can run, best first."""
    return [name for name, baseline in TARGETS.items() if _runs(baseline)]


@functools.cache
def _ask_llvm() -> tuple[str, str, dict[str, bool]]:
    import llvmlite.binding as llvm

    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot ask on every system
        features = {}
    if features.get("amx-tile") and not may_use_tiles():
        features = _without_tiles(features)
    return llvm.get_process_triple().replace("arm64", "aarch64"), llvm.get_host_cpu_name(), features


@functools.cache
def may_use_tiles() -> bool:
    """Ask the system, once, to let this process use AMX. The answer holds for all its threads, and after a fork."""
    if sys.platform != "linux":
        return sys.platform == "win32"  # which needs no asking
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return os.uname().machine == "x86_64" and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


def _without_tiles(features: dict[str, bool]) -> dict[str, bool]:
    return {feature: present and not feature.startswith("amx") for feature, present in features.items()}


def _runs(baseline: Target) -> bool:
    triple, _, features = _ask_llvm()
    always = baseline.name in ("sse2", "neon")
    return triple.split("-")[0] == baseline.triple.split("-")[0] and (
        always or all(features.get(feature) for feature in baseline.features)
    )


@functools.cache
def _choose(name: str) -> Target:
    triple, cpu, features = _ask_llvm()
    names = runnable()
    if not names:
        raise OptionError(f'glassine has no code generator for {triple}; use backend="reference"')
    if name and name not in names:
        raise OptionError(f"{SETTING} is {name!r}, but this CPU runs only {', '.join(names)}")
    baseline = TARGETS[name or names[0]]
    baseline = replace(baseline, triple=triple, **_host_caches())
    if (baseline.name, names[0]) == ("avx512", "amx"):
        features = _without_tiles(features)
    elif baseline.name != names[0]:
        return baseline
    # A virtual machine may hide features that the CPU's name implies, so the absent ones are listed too.
    listed = tuple(sorted(feature if present else f"-{feature}" for feature, present in features.items()))
    return replace(baseline, cpu=cpu, features=listed or baseline.features)


@functools.cache
def _host_caches() -> dict[str, Any]:
    """Return the fields of `Target` that hold this CPU's cache sizes, as far as the system tells them."""
    sizes = {}
    for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        with contextlib.suppress(OSError, ValueError):
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if level in ("1", "2") and kind != "Instruction":
                sizes[f"l{level}_bytes"] = int(size.removesuffix("K")) << 10
    return sizes
