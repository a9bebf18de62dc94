"""The CPU that code is compiled for."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

from glassine.errors import OptionError

SETTING = "GLASSINE_TARGET"


@dataclass(frozen=True)
class Target:
    """An instruction set. Kernels read `lanes` and `registers` to size their tiles; nothing else tells them apart."""

    name: str
    triple: str
    cpu: str
    features: tuple[str, ...]
    lanes: int
    """How many float32 fit in a vector register."""
    registers: int
    """How many vector registers there are."""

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

    def has(self, feature: str) -> bool:
        """Say whether the CPU has `feature`, by its LLVM name."""
        return feature in self.features


_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")

TARGETS = {
    "avx512": Target("avx512", "x86_64-unknown-linux-gnu", "x86-64-v4", _AVX512, 16, 32),
    "avx2": Target("avx2", "x86_64-unknown-linux-gnu", "x86-64-v3", _AVX2, 8, 16),
    "sse2": Target("sse2", "x86_64-unknown-linux-gnu", "x86-64", ("sse2",), 4, 16),
    "neon": Target("neon", "aarch64-unknown-linux-gnu", "generic", ("neon",), 4, 32),
}
"""The baseline of each family, best first. Any of them can be compiled for on any machine."""


def current() -> Target:
    """Return the target that models run on: this CPU, or the lower one that `GLASSINE_TARGET` names."""
    return _choose(os.environ.get(SETTING, "").lower())


def runnable() -> list[str]:
    """Return the names of the targets that this CPU can run, best first."""
    return [name for name, baseline in TARGETS.items() if _runs(baseline)]


@functools.cache
def _host() -> tuple[str, str, dict[str, bool]]:
    import llvmlite.binding as llvm

    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot ask on every system
        features = {}
    return llvm.get_process_triple().replace("arm64", "aarch64"), llvm.get_host_cpu_name(), features


def _runs(baseline: Target) -> bool:
    triple, _, features = _host()
    always = baseline.name in ("sse2", "neon")
    return triple.split("-")[0] == baseline.triple.split("-")[0] and (
        always or all(features.get(feature) for feature in baseline.features)
    )


@functools.cache
def _choose(name: str) -> Target:
    triple, cpu, features = _host()
    names = runnable()
    if not names:
        raise OptionError(f'glassine has no code generator for {triple}; use backend="reference"')
    if name and name not in names:
        raise OptionError(f"{SETTING} is {name!r}, but this CPU runs only {', '.join(names)}")
    baseline = TARGETS[name or names[0]]
    if baseline.name != names[0]:
        return Target(baseline.name, triple, baseline.cpu, baseline.features, baseline.lanes, baseline.registers)
    # A virtual machine may hide features that the CPU's name implies, so the absent ones are listed too.
    listed = tuple(sorted(feature if present else f"-{feature}" for feature, present in features.items()))
    return Target(baseline.name, triple, cpu, listed or baseline.features, baseline.lanes, baseline.registers)
