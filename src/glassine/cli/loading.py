"""Turn the shared options into a graph, a feed and a compiled model."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import glassine
from glassine.built.container import is_built
from glassine.built.reading import BuiltFile
from glassine.cli.terminal import describe, note, progress
from glassine.errors import InputError, OptionError
from glassine.insight.feeds import Input, hinted_feed, inputs_of, seeded_feed
from glassine.ir import Graph


def load_graph(source: str) -> Graph:
    """Read the model that the user named."""
    from glassine.onnxio import resolve  # a built file needs no reader

    resolve(source)  # a download draws a progress bar of its own
    with progress("reading the model"):
        return glassine.load(source)


def compile_model(source: Any, **options: Any) -> glassine.Model:
    """Call `glassine.compile`, showing progress."""
    with progress("compiling") as report:
        return glassine.compile(source, progress=report, **options)


def load_to_run(source: str) -> Graph | BuiltFile:
    """Read the model that the user named, or open it if it is a built file."""
    return BuiltFile(Path(source)) if is_built(source) else load_graph(source)


def make_feed(
    model: Graph | BuiltFile, inputs: Sequence[str] | None, shapes: Sequence[str] | None = None, seed: int = 0
) -> dict[str, Any]:
    """Return the feed for `--input`, `--shape` and `--seed`, and say which inputs were made up."""
    if isinstance(model, Graph):
        given = read_inputs(inputs, model)
        feed = seeded_feed(model, given, parse_shapes(shapes), seed=seed)
    else:
        hints = model.table("inputs")
        given = _read_inputs(inputs, [Input(*x) for x in hints[0]])
        feed = hinted_feed(hints, given, parse_shapes(shapes), seed=seed)
    if seeded := [f"{name} {describe(value)}" for name, value in feed.items() if name not in given]:
        more = f" and {len(seeded) - 6} more" if len(seeded) > 6 else ""
        note(f"Using seeded inputs for {', '.join(seeded[:6])}{more}. Give your own with --input.")
    return feed


def parse_shapes(shapes: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    """Return the sizes in each `--shape NAME=1,3,224,224`."""
    parsed = {}
    for text in shapes or ():
        name, _, sizes = text.rpartition("=")
        words = [word.strip() for word in sizes.strip("[]()").replace("x", ",").split(",") if word.strip()]
        if not name or not all(word.isdecimal() for word in words):
            raise OptionError(f'--shape takes a name and whole numbers, such as image=1,3,224,224, not "{text}"')
        parsed[name] = tuple(map(int, words))
    return parsed


def parse_pins(shapes: Sequence[str] | None, graph: Graph) -> dict[str, Any]:
    """Return `--shape` as `compile` takes it: a shape for each input, and a number for each named size."""
    inputs = {value.name for value in graph.inputs}
    parsed = parse_shapes(shapes)
    return {name: sizes[0] if len(sizes) == 1 and name not in inputs else sizes for name, sizes in parsed.items()}


def read_inputs(inputs: Sequence[str] | None, graph: Graph) -> dict[str, np.ndarray]:
    """Return the arrays in each `--input FILE.npz` or `--input NAME=FILE.npy`."""
    return _read_inputs(inputs, inputs_of(graph))


def _read_inputs(inputs: Sequence[str] | None, wanted: Sequence[Input]) -> dict[str, np.ndarray]:
    names = [x.name for x in wanted if not x.has_default]
    given: dict[str, np.ndarray] = {}
    for text in inputs or ():
        name, _, file = ("", "", text) if "=" not in text or Path(text).is_file() else text.partition("=")
        held = _read_arrays(Path(file).expanduser())
        if isinstance(held, dict) and name:
            raise OptionError(f"{file} holds named arrays; write --input {file}")
        if not isinstance(held, dict):
            if not name and len(names) != 1:
                raise OptionError(f"say which input {file} is, with --input NAME={file}; there are {', '.join(names)}")
            held = {name or names[0]: held}
        if twice := [name for name in held if name in given]:
            raise OptionError(f'input "{twice[0]}" is given twice')
        given |= held
    return given


def _read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            if not file.peek(6).startswith((b"\x93NUMPY", b"PK")):
                raise InputError(f"{path} is not a NumPy file; write one with numpy.save or numpy.savez")
            held = np.load(file, allow_pickle=False)
            return held if isinstance(held, np.ndarray) else dict(held)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, SyntaxError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from error
