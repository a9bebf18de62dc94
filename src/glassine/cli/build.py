"""`glassine build`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

from typer import Option

import glassine
from glassine.cli.files import check_writable
from glassine.cli.loading import load_graph, parse_pins
from glassine.cli.options import Json, KeepF32, Padding, Precision, Shapes, Source, Strict
from glassine.cli.terminal import format_bytes, format_seconds, print_json, progress


def command(
    source: Source,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write, such as m.glassine.")],
    targets: Annotated[
        list[str] | None,
        Option("--target", metavar="NAME", help="A CPU (avx2) or a system (aarch64-linux) to build for. Repeatable."),
    ] = None,
    shapes: Shapes = None,
    threads: Annotated[
        int | None, Option("--threads", min=1, metavar="N", help="How many to cut the work for. Default: 8.")
    ] = None,
    precision: Precision = "f32",
    keep_f32: KeepF32 = None,
    strict: Strict = False,
    padding: Padding = "keep",
    json: Json = False,
) -> None:
    """Compile a model ahead of time, into a file that runs without the compiler.

    By default it has code for the main CPUs of this architecture. --shape pins sizes; all others stay dynamic.
    """
    check_writable(output, source)
    pins = parse_pins(shapes, load_graph(source)) if shapes else None
    began = time.perf_counter()
    with progress("building") as report:
        options = {"shapes": pins, "precision": precision, "keep_f32": keep_f32, "strict": strict, "padding": padding}
        glassine.build(source, output, targets=targets or None, threads=threads, progress=report, **options)
    seconds, size = time.perf_counter() - began, output.stat().st_size
    if json:
        print_json({"output": output, "bytes": size, "seconds": seconds})
    else:
        print(f"Built {output}, {format_bytes(size)}, in {format_seconds(seconds)}.")
