"""Compile a model ahead of time."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from glassine import __version__, clib
from glassine.api.compiler import DEFAULTS, checked_options, needing_the_compiler
from glassine.api.inputs import Compiled
from glassine.api.model import Model
from glassine.api.prebuilt import stored_options
from glassine.api.recipe import Progress, Recipe
from glassine.api.source import Source
from glassine.built.container import SUFFIX, is_built
from glassine.built.writing import Draft, drafting
from glassine.errors import OptionError, did_you_mean
from glassine.insight.feeds import hints_of
from glassine.insight.history import History
from glassine.jit.launch import compiling_for
from glassine.jit.targets import Target, defaults, parse
from glassine.onnxio.outline import describe, read_outline
from glassine.runtime.assemble import assemble
from glassine.runtime.choice import best_executor
from glassine.runtime.program import GuardFailure, Program
from glassine.runtime.resources import note_garbage

_THREADS = 8
"""Work is cut for so many threads unless the caller says otherwise: the machine that builds tells nothing about it."""


def build(
    source: Any, path: str | os.PathLike[str], *, targets: str | Iterable[str] | None = None, **options: Any
) -> None:
    """Compile a model ahead of time, into a file that runs without the compiler and without the model's source.

    Args:
        source: Whatever `glassine.compile` takes.
        path: The file to write. Its suffix says which kind.
        targets: The names of the CPUs to compile for. By default, the main ones of this architecture.
        options: Keywords of `glassine.compile`. `threads` is how many the work is cut for; it runs on any number.
    """
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"build takes the path of the file to write, not {type(path).__name__}")
    file = Path(os.fsdecode(path))
    if file.suffix not in _WRITERS:
        raise OptionError(f"cannot build {file}: its name must end in {' or '.join(_WRITERS)}")
    if is_built(source):
        raise OptionError("this model is built already; build from the model that it was made from")
    for name in options.keys() - DEFAULTS.keys():
        raise OptionError(f'build has no option "{name}"' + did_you_mean(name, [*DEFAULTS, "targets"]))
    keywords = DEFAULTS | options
    progress = keywords.pop("progress") or (lambda stage, done, total: None)
    if keywords["threads"] is None:
        keywords["threads"] = _THREADS
    checked = checked_options(**keywords)
    if checked.backend == "onednn":
        raise OptionError('a built model cannot call oneDNN; leave backend="onednn" out')
    checked = replace(checked, backend="jit" if checked.backend == "auto" else checked.backend)
    chosen = _targets(targets)
    progress("reading", 0, 1)
    with needing_the_compiler():
        _WRITERS[file.suffix](Recipe(Source(source), checked), file, chosen, progress)


def _targets(given: Any) -> list[Target]:
    if given is None:
        return defaults()
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not names or not all(isinstance(name, str) for name in names):
        raise OptionError(f'targets takes one name or more, such as ["avx2", "aarch64-linux"], not {given!r}')
    return parse(names)


def _write_built(recipe: Recipe, path: Path, targets: Sequence[Target], progress: Progress) -> None:
    """Write a `.glassine` file."""
    if recipe.options.memory_limit is not None:
        raise OptionError("memory_limit is not stored; give it to glassine.compile when you open the file")
    serialized = recipe.source.onnx
    with drafting(path) as draft:
        draft.add_table("inputs", hints_of(recipe.graph()))
        draft.index |= {
            "glassine": __version__,
            "options": stored_options(recipe.options),
            "model": describe(None if serialized is None else read_outline(serialized)),
        }
        for done, target in enumerate(targets):
            progress(f"compiling for {target.name}", done, len(targets))
            targeted = replace(recipe, options=replace(recipe.options, target=target))
            note_garbage(_add_target(draft, targeted, target, with_history=done == 0))


def _add_target(draft: Draft, recipe: Recipe, target: Target, *, with_history: bool) -> int:
    """Store every program that a run on `target` can come to need, and return the bytes of their weights."""
    weights = 0
    for general in (False, True):
        compiled = recipe.compile_for(target, general=general)
        inputs, outputs = ([(x.name, x.type, x.default) for x in xs] for xs in (compiled.inputs, compiled.outputs))
        for program in _for_each_executor(compiled.program, recipe.options.executor, target):
            draft.add_program(target, program, inputs, outputs, general=general)
        if with_history and not general:
            draft.add_table("nodes", History(Model(recipe, compiled)).summary())
        weights += sum(constant.nbytes for constant in compiled.program.constants.values())
        if not _assumes(compiled):
            break
    return weights


def _for_each_executor(program: Program, executor: str, target: Target) -> Iterator[Program]:
    """Yield the program, as `executor` would have it on one thread and on several."""
    plan = program.plan
    for kind in dict.fromkeys(best_executor(plan, threads) if executor == "auto" else executor for threads in (1, 2)):
        with compiling_for(target):
            assembled = program if kind == plan.executor else assemble(replace(plan, executor=kind))
        yield assembled


def _assumes(compiled: Compiled) -> bool:
    """Say whether some feed needs the general plan."""
    requests = compiled.program.requests.values()
    has_default = any(port.default is not None for port in compiled.inputs)
    return has_default or any(isinstance(request, GuardFailure) and request.guard.assumed for request in requests)


_WRITERS: dict[str, Callable[[Recipe, Path, Sequence[Target], Progress], None]] = {
    SUFFIX: _write_built,
    **dict.fromkeys(clib.SUFFIXES, clib.write_library),
}
"""What writes each kind of file, by its suffix. `Recipe.compile_for` gives a writer the program for a target."""
