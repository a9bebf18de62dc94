"""`glassine check`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from glassine.cli.files import check_writable, save_arrays
from glassine.cli.loading import compile_model, load_graph, make_feed
from glassine.cli.options import Backend, Inputs, Json, KeepF32, Precision, Seed, Shapes, Source, Strict, Threads
from glassine.cli.rules import Passes, load_passes
from glassine.cli.terminal import print_json, print_table, progress
from glassine.errors import OptionError
from glassine.insight.checker import JUDGES, Finding, check
from glassine.onnxio import save as save_model


def command(
    source: Source,
    inputs: Inputs = None,
    shapes: Shapes = None,
    against: Annotated[
        str, Option("--against", metavar="reference|onnxruntime", help="What to compare with, unoptimised.")
    ] = "reference",
    tolerance: Annotated[
        float | None, Option("--tolerance", metavar="ERROR", help="Relative L2 error. Default: by the precision.")
    ] = None,
    passes: Passes = None,
    save: Annotated[
        Path | None, Option("--save", metavar="FILE.onnx", help="Save the smallest failing sub-model, and FILE.npz.")
    ] = None,
    seed: Seed = 0,
    threads: Threads = None,
    precision: Precision = "f32",
    keep_f32: KeepF32 = None,
    strict: Strict = False,
    backend: Backend = "auto",
    json: Json = False,
) -> None:
    """Find the first NaN, and the node, rule or kernel that changes a result. Exits with 1 if it finds one."""
    if against not in JUDGES:
        raise OptionError(f'--against takes {" or ".join(JUDGES)}, not "{against}"')
    if save and save.suffix != ".onnx":
        raise OptionError(f'--save takes a name that ends in .onnx, not "{save}"')
    for path in (save, save.with_suffix(".npz")) if save else ():
        check_writable(path, source, *(text.rpartition("=")[2] for text in inputs or ()))
    rules = load_passes(passes)
    feed = make_feed(load_graph(source), inputs, shapes, seed)
    model = compile_model(
        source, threads=threads, precision=precision, keep_f32=keep_f32, strict=strict, backend=backend, passes=rules
    )
    with progress("checking"):
        result = check(model, feed, against=against, tolerance=tolerance)
        saved = ""
        if save and not result.ok:
            part, given = result.smallest()
            save_model(part, save)
            save_arrays(given, save.with_suffix(".npz"))
            count = sum(bool(node.inputs) for node in part.walk())
            saved = (
                f"Saved {save}, with {count} node{'s' * (count != 1)}, and its inputs as {save.with_suffix('.npz')}."
            )

    if json:
        errors = {key: getattr(result, key) for key in ("ok", "compared", "step_error", "output_error")}
        print_json(errors | {"findings": list(map(asdict, result.findings)), "saved": save if saved else None})
    else:
        for finding in result.findings:
            _print_finding(finding)
        if result.ok or saved:
            print(saved or result)
    if not result.ok:
        raise Exit(1)


def _print_finding(finding: Finding) -> None:
    print(f"{finding}.\n")
    rows = []
    for role, x in (*(("input", x) for x in finding.inputs), ("output", finding.result)):
        numbers = ("" if number is None else f"{number:.4g}" for number in (x.min, x.mean, x.max))
        rows.append([role, x.name, x.type, *numbers, x.nans, x.infinities])
    print_table(["", "Value", "Type", "Min", "Mean", "Max", "NaN", "Infinite"], rows, "<<<>>>>>")
