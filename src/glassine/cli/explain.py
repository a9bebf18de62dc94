"""`glassine explain`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

from typer import Argument

from glassine.cli.loading import compile_model
from glassine.cli.options import Backend, Json, Padding, Precision, Source, Strict, Threads
from glassine.cli.rules import Passes, load_passes
from glassine.cli.terminal import print_json, progress
from glassine.insight.explainer import explain


def command(
    source: Source,
    nodes: Annotated[
        list[str] | None, Argument(metavar="[NODE]...", help="Names or globs of nodes, or names of their outputs.")
    ] = None,
    passes: Passes = None,
    threads: Threads = None,
    precision: Precision = "f32",
    strict: Strict = False,
    padding: Padding = "keep",
    backend: Backend = "auto",
    json: Json = False,
) -> None:
    """Say what the passes did to a node and which kernel it got. With no node, list near misses and slow steps."""
    model = compile_model(
        source,
        threads=threads,
        precision=precision,
        strict=strict,
        padding=padding,
        backend=backend,
        passes=load_passes(passes),
    )
    with progress("explaining"):
        result = explain(model, nodes or ())
    if json:
        print_json(asdict(result))
    else:
        print(result)
