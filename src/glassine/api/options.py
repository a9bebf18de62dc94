"""The keywords of `compile`, checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from glassine.errors import OptionError, did_you_mean
from glassine.jit.targets import Target

CHOICES = {
    "precision": ("f32", "bf16", "int8"),
    "padding": ("keep", "skip"),
    "backend": ("auto", "jit", "onednn", "reference"),
    "executor": ("auto", "serial", "dag"),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a model is compiled and run. See `glassine.compile`."""

    threads: int
    precision: str
    keep_f32: tuple[str, ...] = ()
    strict: bool = False
    padding: str = "keep"
    backend: str
    executor: str
    passes: Any
    shapes: Mapping[str, Any] | None
    memory_limit: int | None
    target: Target | None = None
    """`None` is this CPU at its best, which a start from the cache need not ask LLVM about."""

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (given := getattr(self, name)) not in choices:
                listed = ", ".join(f'"{choice}"' for choice in choices)
                raise OptionError(f"{name} must be one of {listed}, not {given!r}" + did_you_mean(str(given), choices))
        for name in ("threads", "memory_limit"):
            given = getattr(self, name)
            if given is not None and (not isinstance(given, Integral) or isinstance(given, bool) or int(given) < 1):
                raise OptionError(f"{name} must be a whole number, 1 or more, not {given!r}")
        if not isinstance(self.strict, bool):
            raise OptionError(f"strict must be True or False, not {self.strict!r}")
        if strangers := [name for name in self.keep_f32 if not isinstance(name, str)]:
            raise OptionError(f"keep_f32 takes the names of nodes, or globs of them, not {strangers[0]!r}")
        if not isinstance(self.shapes, Mapping | None):
            raise OptionError(f'shapes must be a dict such as {{"batch": 1}}, not {self.shapes!r}')
