"""`glassine run`."""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from glassine.cli.files import check_writable, save_arrays
from glassine.cli.loading import compile_model, load_to_run, make_feed
from glassine.cli.options import (
    Backend,
    Inputs,
    Json,
    KeepF32,
    Padding,
    Precision,
    Seed,
    Shapes,
    Source,
    Strict,
    Threads,
)
from glassine.cli.terminal import describe, format_seconds, print_json, print_table, progress
from glassine.dtypes import DType

_SHOWN = 4


def command(
    source: Source,
    inputs: Inputs = None,
    shapes: Shapes = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE.npz", help="Save the outputs.")] = None,
    capture: Annotated[
        list[str] | None,
        Option("--capture", metavar="NAME", help="Also give this value of the model, or a glob of them. Repeatable."),
    ] = None,
    seed: Seed = 0,
    threads: Threads = None,
    precision: Precision = "f32",
    keep_f32: KeepF32 = None,
    strict: Strict = False,
    padding: Padding = "keep",
    backend: Backend = "auto",
    json: Json = False,
) -> None:
    """Run a model once and summarise each output."""
    if output:
        check_writable(output, source, *(inputs or ()), *(text.partition("=")[2] for text in inputs or ()))
    feed = make_feed(load_to_run(source), inputs, shapes, seed)
    began = time.perf_counter()
    model = compile_model(
        source, threads=threads, precision=precision, keep_f32=keep_f32, strict=strict, padding=padding, backend=backend
    )
    seconds = {"compile": time.perf_counter() - began}
    with progress("running"):
        began = time.perf_counter()
        outputs = model.run(feed, capture=capture or None)
        seconds["run"] = time.perf_counter() - began
    if output:
        save_arrays(outputs, output)

    summaries = {name: _summary(value) for name, value in outputs.items()}
    for name in getattr(outputs, "recomputed", ()):
        summaries[name]["recomputed"] = True
    if json:
        print_json(
            {"inputs": {name: describe(x) for name, x in feed.items()}, "outputs": summaries, "seconds": seconds}
        )
        return
    rows = [_row(name, summary) for name, summary in summaries.items()]
    print_table(["Output", "Type", "Min", "Mean", "Max", "Values"], rows, "<<>>>")
    saved = f" Saved {output}." if output else ""
    print(
        f"Compiled in {format_seconds(seconds['compile'])}; the first run took {format_seconds(seconds['run'])}.{saved}"
    )


def _summary(value: Any) -> dict[str, Any]:
    """Return the type and first elements of an output and, if it holds real numbers, the range of the finite ones."""
    if not isinstance(value, np.ndarray):
        return {"type": describe(value)}
    dtype = DType.of(value.dtype)
    summary = {"type": describe(value), "shape": value.shape, "first": value.flat[:_SHOWN].tolist()}
    if dtype.kind in ("string", "complex"):
        return summary
    numbers = value if value.dtype.kind in "iuf" else value.astype(np.float64)
    finite = numbers[np.isfinite(numbers)]
    if finite.size:
        summary |= {"min": finite.min().item(), "mean": finite.mean(dtype=float).item(), "max": finite.max().item()}
    return summary | {"not_finite": value.size - finite.size}


def _row(name: str, summary: Mapping[str, Any]) -> list[str]:
    values = [_number(element) for element in summary.get("first", ())]
    if np.prod(summary.get("shape", ())) > _SHOWN:
        values.append("...")
    if summary.get("not_finite"):
        values.append(f"({summary['not_finite']:,} NaN or infinite)")
    if summary.get("recomputed"):
        values.append("(recomputed)")
    statistics = (_number(summary[key]) if key in summary else "" for key in ("min", "mean", "max"))
    return [name, summary["type"], *statistics, " ".join(values)]


def _number(element: Any) -> str:
    return f"{element:.4g}" if isinstance(element, float | complex) else repr(element)
