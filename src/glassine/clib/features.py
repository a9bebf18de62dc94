"""How a library finds out whether a CPU runs a target. It makes the tests of `jit.cpu`, from the same tables."""

from __future__ import annotations

from glassine.clib.spelling import braces, counted, literal
from glassine.jit import cpu, targets
from glassine.jit.targets import Target

STATES = {"YMM_STATE": cpu._YMM, "ZMM_STATE": cpu._ZMM, "TILE_STATE": cpu._TMM}

_TESTS = {
    **{name: braces(*place, bit) for place, bits in cpu._X86.items() for name, bit in bits.items()},
    **{
        name: braces(0, 0, word, 0, bit, literal(f"hw.optional.arm.{apple}"), windows)
        for name, (word, bit, apple, windows) in cpu._ARM.items()
    },
}


def feature_table(target: Target) -> str:
    """Return the list of `struct feature` that a CPU must have."""
    return counted("struct feature", (_TESTS[name] for name in target.features if name != "neon"))


def kinds(architecture: str) -> list[str]:
    """Return the names of an architecture's targets, best first."""
    return [name for name, kind in targets._KINDS.items() if kind.architecture == architecture]
