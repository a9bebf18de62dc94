"""`glassine report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from glassine.cli.files import check_writable, replacing
from glassine.cli.loading import compile_model, load_graph, make_feed
from glassine.cli.options import Backend, Inputs, Json, Padding, Precision, Seed, Shapes, Source, Strict, Threads
from glassine.cli.terminal import format_bytes, print_json, progress
from glassine.insight.reporter import report


def command(
    source: Source,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.html", help="The page.")] = Path("report.html"),
    inputs: Inputs = None,
    shapes: Shapes = None,
    runs: Annotated[int | None, Option("--runs", min=1, metavar="N", help="Default: a second's worth.")] = None,
    seed: Seed = 0,
    threads: Threads = None,
    precision: Precision = "f32",
    strict: Strict = False,
    padding: Padding = "keep",
    backend: Backend = "auto",
    json: Json = False,
) -> None:
    """Write one offline page: the graph before and after, a timeline and a roofline plot."""
    check_writable(output, source, *(text.rpartition("=")[2] for text in inputs or ()))
    feed = make_feed(load_graph(source), inputs, shapes, seed)
    model = compile_model(source, threads=threads, precision=precision, strict=strict, padding=padding, backend=backend)
    with progress("profiling"):
        content = report(model, feed, title=Path(source).name, runs=runs).encode(errors="replace")
    with replacing(output) as file:
        file.write(content)
    if json:
        print_json({"output": output, "bytes": len(content)})
    else:
        print(f"Saved {output} ({format_bytes(len(content))}); open it in a browser.")
