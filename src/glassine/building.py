"""Compile a model ahead of time."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from glassine import clib
from glassine.api.compiler import checked_options, compile
from glassine.api.recipe import Progress, Recipe
from glassine.api.source import Source
from glassine.errors import OptionError, did_you_mean
from glassine.jit.targets import TARGETS, Target, host

_WRITERS: dict[str, Callable[[Recipe, Path, Sequence[Target], Progress], None]] = dict.fromkeys(
    clib.SUFFIXES, clib.write_library
)
"""What writes each kind of file, by its suffix. `Recipe.compile_for` gives a writer the program for a target."""


def build(
    source: Any, path: str | os.PathLike[str], *, targets: str | Iterable[str] | None = None, **options: Any
) -> None:
    """Compile a model ahead of time, into a file that runs without the compiler and without the model's source.

    Args:
        source: Whatever `glassine.compile` takes.
        path: The file to write. Its suffix says which kind.
        targets: The names of the CPUs to compile for. By default, the main ones of this architecture.
        options: Keywords of `glassine.compile`.
    """
    file = Path(path)
    if file.suffix not in _WRITERS:
        raise OptionError(f"cannot build {file}: its name must end in {' or '.join(_WRITERS)}")
    keywords = _with_defaults(options)
    progress = keywords.pop("progress") or (lambda stage, done, total: None)
    checked = checked_options(**keywords)
    if checked.backend == "onednn":
        raise OptionError('a built model cannot call oneDNN; leave backend="onednn" out')
    checked = replace(checked, backend="jit" if checked.backend == "auto" else checked.backend)
    chosen = _targets(targets)
    progress("reading", 0, 1)
    _WRITERS[file.suffix](Recipe(Source(source), checked), file, chosen, progress)


def _with_defaults(options: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(compile).parameters.values()
    defaults = {x.name: x.default for x in parameters if x.kind == x.KEYWORD_ONLY}
    for name in options:
        if name not in defaults:
            raise OptionError(f'build has no option "{name}"' + did_you_mean(name, [*defaults, "targets"]))
    return defaults | options


def _targets(names: str | Iterable[str] | None) -> list[Target]:
    if names is None:
        return [target for target in TARGETS.values() if target.is_x86 == host().is_x86]
    return [TARGETS[name] for name in dict.fromkeys([names] if isinstance(names, str) else names)]
