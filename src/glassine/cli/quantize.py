"""`glassine quantize`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import glassine
from glassine import ops
from glassine.cli.files import check_writable
from glassine.cli.loading import compile_model, load_graph, make_feed, read_inputs
from glassine.cli.options import Inputs, Json, KeepF32, Seed, Shapes, Source, Threads
from glassine.cli.terminal import format_bytes, print_json, progress
from glassine.errors import InputError, OptionError
from glassine.insight.agreement import relative_error
from glassine.insight.budgeting import budget
from glassine.insight.calibration import quantize
from glassine.ir import Graph, Node

_LEAST_OPSET = 13  # the first with a scale for each channel


def command(
    source: Source,
    output: Annotated[Path | None, Option("--output", "-o", metavar="OUT", help="The file to write.")] = None,
    calibration: Annotated[
        Path | None, Option(metavar="FOLDER", help="Quantise statically, on the feeds in its .npz or .npy files.")
    ] = None,
    tolerance: Annotated[
        float | None, Option("--budget", metavar="ERROR", help="Keep layers in f32 until the relative error is this.")
    ] = None,
    keep_f32: KeepF32 = None,
    precision: Annotated[str, Option(metavar="int8|bf16", help="bf16 takes --budget and writes no file.")] = "int8",
    inputs: Inputs = None,
    shapes: Shapes = None,
    seed: Seed = 0,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Write an int8 file in standard ONNX, or find the layers that must stay in f32.

    Errors are measured against f32: on the calibration inputs if there are any, or else on --input.
    """
    if precision != "int8" and (output or tolerance is None):
        raise OptionError(
            "only int8 is written to a file; for bf16, give --budget and no -o to find the layers to keep"
        )
    if output is None and tolerance is None:
        raise OptionError("say where to write with -o OUT, or give --budget for a report alone")
    if calibration and (inputs or shapes):
        raise OptionError("--calibration gives the inputs, so it goes without --input and --shape")
    if output:
        check_writable(output, source)
    graph = load_graph(source)
    samples = _Folder(calibration, graph) if calibration else [make_feed(graph, inputs, shapes, seed)]
    result: dict[str, Any] = {}
    keep, lines = tuple(keep_f32 or ()), []

    if tolerance is not None:
        with progress("measuring") as report:
            is_static = calibration is not None and precision == "int8"
            found = budget(
                graph, samples, tolerance,
                precision=precision, static=is_static, keep_f32=keep, threads=threads, progress=report,
            )  # fmt: skip
        result["budget"], keep = asdict(found), found.keep_f32
        lines.append(str(found))
    if output:
        with progress("quantising"):
            small = quantize(graph, samples if calibration else None, keep_f32=keep)
        if not (layers := sum(map(_is_quantized, small.walk())) - sum(map(_is_quantized, graph.walk()))):
            raise OptionError(f"no layer is left to quantise, so {output} was not written")
        exact, coarse = (compile_model(each, threads=threads) for each in (graph, small))
        error = max(relative_error(coarse.run(feed), exact.run(feed)) for feed in samples)
        before = sum(file.stat().st_size for file in graph.info["files"])
        glassine.save(small, output, opset=max(graph.info["opsets"].get("", 0), _LEAST_OPSET))
        after = sum(file.stat().st_size for file in glassine.load(output).info["files"])
        mode = "static" if calibration else "dynamic"
        result |= {"output": output, "mode": mode, "layers": layers, "error": error, "bytes": after}
        lines.append(f"Wrote {output}: {format_bytes(after)}, from {format_bytes(before)}.")
        lines.append(
            f"{layers} layer{'s' * (layers != 1)} in {mode} int8; the relative error against f32 is {error:.2e}."
        )
    print_json(result) if json else print(*lines, sep="\n")


def _is_quantized(node: Node) -> bool:
    if node.op in (ops.MatMul, ops.Conv):
        return node.inputs[1] is not None and node.inputs[1].producer.op is ops.DequantizeLinear
    return node.op in (ops.MatMulInteger, ops.ConvInteger)


class _Folder:
    """The feeds in a folder, read one at a time."""

    def __init__(self, folder: Path, graph: Graph) -> None:
        self._graph = graph
        self._files = sorted(file for file in folder.glob("*.np[yz]") if not file.name.startswith("."))
        if not self._files:
            raise InputError(f"{folder} is not a folder with .npz or .npy files; write each feed with numpy.savez")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (read_inputs([str(file)], self._graph) for file in self._files)
