"""The CPU and the system that code is compiled for. Only `host` and `current` need LLVM."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

from glassine.errors import OptionError
from glassine.jit import cpu

SETTING = "GLASSINE_TARGET"

SYSTEMS = {"linux": "unknown-linux-gnu", "windows": "pc-windows-gnu", "macos": "apple-macosx11.0"}
"""Each system, and how LLVM's triples for it end."""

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
    for_linker: bool = False
    """Objects are in the system's own format, and each defines its `Code.symbol`. Our loader cannot load those."""

    @property
    def architecture(self) -> str:
        """Either "x86_64" or "aarch64"."""
        return self.triple.partition("-")[0]

    @property
    def system(self) -> str:
        """One of `SYSTEMS`."""
        return next(system for system, ending in SYSTEMS.items() if self.triple.endswith(ending))

    @property
    def full_name(self) -> str:
        """The name that means this target on every machine, such as "x86_64-linux-avx2"."""
        return f"{self.architecture}-{self.system}-{self.name}"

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
        """Whether a core can do as many additions as multiply-adds at once, on units of their own: from Zen 3 on."""
        return self.cpu.startswith("znver") and self.cpu not in ("znver1", "znver2")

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
_VNNI = (*_AVX512, "avx512vnni")
_ZEN4 = (
    *_VNNI, "avx512bf16", "avx512bitalg", "avx512ifma", "avx512vbmi", "avx512vbmi2", "avx512vpopcntdq", "gfni", "sse4a",
)  # fmt: skip
_DOTPROD = ("neon", "lse", "dotprod")
_X86, _ARM = (f"{architecture}-{SYSTEMS[cpu.SYSTEM]}" for architecture in ("x86_64", "aarch64"))

_KINDS = {
    target.name: target
    for target in (
        Target("amx", _X86, "x86-64-v4", (*_VNNI, "avx512bf16", *_AMX), 16, 32, 48 << 10, 2 << 20),
        Target("zen5", _X86, "znver5", (*_ZEN4, "avxvnni"), 16, 32, 48 << 10),
        Target("zen4", _X86, "znver4", _ZEN4, 16, 32),
        Target("avx512vnni", _X86, "x86-64-v4", _VNNI, 16, 32),
        Target("avx512", _X86, "x86-64-v4", _AVX512, 16, 32),
        Target("avxvnni", _X86, "x86-64-v3", (*_AVX2, "avxvnni"), 8, 16),
        Target("zen3", _X86, "znver3", (*_AVX2, "sse4a", "vaes"), 8, 16, 32 << 10, 512 << 10),
        Target("avx2", _X86, "x86-64-v3", _AVX2, 8, 16),
        Target("sse2", _X86, "x86-64", ("sse2",), 4, 16),
        Target("i8mm", _ARM, "generic", (*_DOTPROD, "i8mm"), 4, 32, 64 << 10),
        Target("dotprod", _ARM, "generic", _DOTPROD, 4, 32, 64 << 10),
        Target("neon", _ARM, "generic", ("neon",), 4, 32),
    )
}
"""Every kind of CPU that has a name, on this system, best first."""

TARGETS = {name: _KINDS[name] for name in ("amx", "avx512", "avx2", "sse2", "i8mm", "dotprod", "neon")}
"""The baseline of each family, best first. Any of them can be compiled for on any machine."""


def named(name: str) -> Target:
    """Return the target with a full name, such as "aarch64-linux-i8mm", or a short one, which means this system.

    Its code runs on every CPU of that kind, whatever machine compiles it.
    """
    *place, short = name.lower().split("-")
    if (kind := _KINDS.get(short)) is not None:
        if not place:
            return kind
        if len(place) == 2 and place[0] == kind.architecture and place[1] in SYSTEMS:
            return replace(kind, triple=f"{place[0]}-{SYSTEMS[place[1]]}")
    x86, arm = (", ".join(kind.name for kind in _KINDS.values() if kind.is_x86 == is_x86) for is_x86 in (True, False))
    raise OptionError(
        f"there is no target {name!r}: name a CPU, or ARCHITECTURE-SYSTEM-CPU such as x86_64-linux-avx2. "
        f"The systems are {', '.join(SYSTEMS)}; x86_64 has {x86}; aarch64 has {arm}"
    )


def defaults(architecture: str | None = None, system: str | None = None) -> list[Target]:
    """Return an architecture's main targets down to its baseline, and this CPU's own kind, best first.

    Without arguments, they are for this architecture and this system.
    """
    architecture, system = architecture or _baseline().architecture, system or cpu.SYSTEM
    wanted = {*TARGETS, *[name for name, kind in _KINDS.items() if can_run(kind)][:1]}
    kinds = [kind for kind in _KINDS.values() if kind.name in wanted and kind.architecture == architecture]
    if not kinds or system not in SYSTEMS:
        raise OptionError(
            f"there are no targets for {architecture}-{system}: "
            f"the architectures are x86_64 and aarch64, and the systems are {', '.join(SYSTEMS)}"
        )
    return [named(f"{architecture}-{system}-{kind.name}") for kind in kinds]


def parse(names: Iterable[str]) -> list[Target]:
    """Return the targets that a user names, each once, best first. A name such as "aarch64-linux" gives `defaults`."""
    found = [
        target
        for name in names
        for target in (defaults(*name.lower().split("-")) if name.count("-") == 1 else [named(name)])
    ]
    return sorted(dict.fromkeys(found), key=_rank)


def can_run(target: Target) -> bool:
    """Say whether this machine can run code that was compiled for `target`."""
    is_here = (target.architecture, target.system) == (cpu.architecture(), cpu.SYSTEM)
    return is_here and cpu.KNOWN.intersection(target.features) <= cpu.features()


def best_of(candidates: Iterable[Target]) -> Target | None:
    """Return the best of `candidates` that this machine runs, and that is no higher than `GLASSINE_TARGET`."""
    setting = os.environ.get(SETTING)
    highest = _rank(_runnable_kind(setting.lower())) if setting else 0
    return min(
        (target for target in candidates if _rank(target) >= highest and can_run(target)), key=_rank, default=None
    )


def current() -> Target:
    """Return the target that models run on: this CPU, or the lower one that `GLASSINE_TARGET` names."""
    return _choose(os.environ.get(SETTING, "").lower())


def host() -> Target:
    """Return this CPU at its best."""
    return _choose("")


def runnable() -> list[str]:
    """Return the names of the baselines that this CPU can run, best first."""
    return [name for name, baseline in TARGETS.items() if can_run(baseline)]


def _rank(target: Target) -> int:
    return list(_KINDS).index(target.name)


def _baseline() -> Target:
    """Return the best baseline that this CPU runs."""
    if not (names := runnable()):
        raise OptionError(f'glassine has no code generator for {cpu.architecture()}; use backend="reference"')
    return TARGETS[names[0]]


def _runnable_kind(name: str) -> Target:
    if name not in _KINDS or not can_run(_KINDS[name]):
        names = ", ".join(name for name, kind in _KINDS.items() if can_run(kind))
        raise OptionError(f"{SETTING} is {name!r}, but this CPU runs only {names}")
    return _KINDS[name]


@functools.cache
def _choose(name: str) -> Target:
    best, sizes = _baseline(), cpu.cache_sizes()
    kind = _runnable_kind(name) if name else best
    kind = replace(kind, l1_bytes=sizes.get(1, kind.l1_bytes), l2_bytes=sizes.get(2, kind.l2_bytes))
    if kind.name != best.name and (kind.name, best.name) != ("avx512", "amx"):
        return kind
    if not kind.is_x86:  # llvm-mca finds our tiles as fast with LLVM's generic tuning, and that for the N1 spills
        return kind
    model, found = _ask_llvm()
    features = {name: has and (kind.has_tiles or not name.startswith("amx")) for name, has in found.items()}
    # A virtual machine may hide features that the CPU's name implies, so the absent ones are listed too.
    listed = tuple(sorted(feature if present else f"-{feature}" for feature, present in features.items()))
    return replace(kind, cpu=model, features=listed or kind.features)


@functools.cache
def _ask_llvm() -> tuple[str, dict[str, bool]]:
    """Return the name that LLVM tunes for on this CPU, and the features that it finds."""
    import llvmlite.binding as llvm

    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot ask on every system
        features = {}
    return llvm.get_host_cpu_name(), features
