"""From what a user names to a model that runs."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassine.api.model import Model
from glassine.api.options import Options
from glassine.api.prebuilt import Prebuilt
from glassine.built.container import is_built
from glassine.errors import UnsupportedError
from glassine.jit import target
from glassine.jit.launch import requested_target
from glassine.runtime.process import delaying_forks
from glassine.runtime.resources import default_threads

if TYPE_CHECKING:
    from glassine.api.recipe import Progress

_COMPILERS_PACKAGES = ("llvmlite", "ml_dtypes", "onnx", "platformdirs")
"""What an install for built files leaves out."""


def compile(
    source: Any,
    *,
    threads: int | None = None,
    precision: str = "f32",
    keep_f32: str | Iterable[str] | None = None,
    strict: bool = False,
    padding: str = "keep",
    backend: str = "auto",
    executor: str = "auto",
    passes: Any = (),
    shapes: Mapping[str, Any] | None = None,
    memory_limit: int | None = None,
    progress: Progress | None = None,
) -> Model:
    """Compile a model for this CPU: a path, bytes, "hf://owner/repo/file.onnx", a `ModelProto` or a `Graph`.

    A path that ends in ".glassine" is a file from `glassine.build`. It is opened, with the options that it was built
    with, and its native code is trusted. PyTorch's `ExportedProgram` is a model too, and so is a path that ends in
    ".pt2", which is trusted as PyTorch trusts it.

    Args:
        threads: The most threads that a run uses. By default, the cores that this process may really use.
        precision: "f32", or "bf16" or "int8" for faster, coarser arithmetic.
        keep_f32: The names of nodes that stay in f32 whatever `precision` is, or globs of them.
        strict: Use plain arithmetic only, so that every node rounds as the model spells it. Sums may be reordered.
        padding: "keep", or "skip" for zeros at the padded positions of outputs, which then cost nothing.
        backend: "auto", "jit" for our kernels alone, "onednn" wherever it can, or "reference" for NumPy alone.
        executor: "auto", "serial", or "dag" to run independent steps at once.
        passes: Rules and node passes of your own, tried before the built-in ones.
        shapes: Sizes to pin, by the name of a size, as in `{"batch": 1}`, or as the whole shape of an input.
        memory_limit: The bytes that a run may take. By default, the machine's or the container's memory.
        progress: Called with a stage's name, the units of it that are done, and their total.
    """
    options = checked_options(
        threads=threads,
        precision=precision,
        keep_f32=keep_f32,
        strict=strict,
        padding=padding,
        backend=backend,
        executor=executor,
        passes=passes,
        shapes=shapes,
        memory_limit=memory_limit,
    )
    if is_built(source):
        return open_built(Path(os.fsdecode(source)).absolute(), options)
    with needing_the_compiler():
        return _from_source(source, replace(options, target=requested_target()), progress)


DEFAULTS: dict[str, Any] = dict(compile.__kwdefaults__ or {})
"""The keywords of `compile`, each with its default."""


def open_built(file: Path | bytes, options: Options) -> Model:
    """Return the model in a built file."""
    prebuilt = Prebuilt(file, options, DEFAULTS)
    return Model(prebuilt, prebuilt.build(general=False))


@contextlib.contextmanager
def needing_the_compiler() -> Iterator[None]:
    """Explain the failure of this block in an install that was made for built files alone."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _COMPILERS_PACKAGES:
            raise
        raise UnsupportedError(
            f"compiling needs {error.name}, which is not installed; "
            "install glassine with its dependencies, or open a file that glassine.build made"
        ) from error


def _from_source(source: Any, options: Options, progress: Progress | None) -> Model:
    with delaying_forks():  # a built file needs neither the graph nor the cache
        from glassine.api.recipe import Recipe
        from glassine.api.source import Source

    if options.precision == "bf16" and options.backend != "reference" and not (target().has_bf16 or target().has_tiles):
        warnings.warn("this CPU lacks AVX-512's bf16 instructions, so the model runs in f32", stacklevel=3)
    if progress is not None:
        progress("reading", 0, 1)
    recipe = Recipe(source if isinstance(source, Source) else Source(source), options)
    return Model(recipe, recipe.build(general=False, progress=progress))


def checked_options(*, threads: int | None, keep_f32: Any, passes: Any, **others: Any) -> Options:
    """Return the keywords of `compile`, all but `progress`, as checked options."""
    return Options(
        threads=default_threads() if threads is None else threads,
        keep_f32=_listed(keep_f32),
        passes=tuple(passes) if isinstance(passes, Iterator) else () if passes is None else passes,
        **others,
    )


def _listed(names: Any) -> tuple[Any, ...]:
    if isinstance(names, Iterable) and not isinstance(names, str):
        return tuple(names)
    return () if names is None else (names,)
