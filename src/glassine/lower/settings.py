"""What the back end is told, beside the graph."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from glassine.jit import target
from glassine.jit.targets import Target


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `glassine.compile` that shape a plan."""

    target: Target = field(default_factory=target)
    threads: int = 1
    backend: str = "auto"
    precision: str = "f32"
    keep_f32: frozenset[str] = frozenset()
    """The names of the user's nodes to which `precision` does not apply."""
    strict: bool = False
    padding: str = "keep"
    passes: Iterable[Any] = ()
    general: bool = False
    """Make no assumptions. The usual plan assumes, behind guards, that symbolic sizes which broadcast are equal, and
    that inputs with a default keep it."""
