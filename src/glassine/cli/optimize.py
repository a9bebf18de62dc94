"""`glassine optimize`."""

from __future__ import annotations

import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

import glassine
from glassine import ir
from glassine.api.inputs import conform
from glassine.cli.files import check_writable
from glassine.cli.inspect import count_operators
from glassine.cli.loading import load_graph, make_feed
from glassine.cli.options import Inputs, Json, Seed, Shapes, Source
from glassine.cli.terminal import format_bytes, note, print_json, print_table, progress
from glassine.errors import GlassineError, InputError
from glassine.insight.agreement import DIFFERENT, NOT_COMPARABLE, SAME, Standard, relative_error
from glassine.ir import Graph
from glassine.ir.foreign import FrameworkOp, effective_type
from glassine.passes import optimize_in_place
from glassine.rewrite import Report


def command(
    source: Source,
    output: Annotated[Path, Option("--output", "-o", metavar="OUT", help="The file to write. It may be MODEL.")],
    opset: Annotated[int | None, Option(metavar="N", help="The opset to write. Default: the model's own.")] = None,
    check: Annotated[bool, Option(help="Compare the results before and after, and write only if they agree.")] = True,
    inputs: Inputs = None,
    shapes: Shapes = None,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Write a smaller, portable ONNX file that computes the same.

    --input, --shape and --seed choose what the check runs on; they pin nothing in the file.
    """
    check_writable(output)
    original = load_graph(source)
    before = _measure(original)
    graph, _ = ir.clone(original)
    with progress("optimising"):
        report = optimize_in_place(graph)

    checked: dict[str, Any] = {"results": "not checked", "reason": "--no-check was given"}
    if check and (unknown := sorted({effective_type(node) for node in original.walk() if node.op is FrameworkOp})):
        checked["reason"] = f"glassine cannot run {', '.join(unknown)}"
    elif check:
        checked = _check(original, graph, make_feed(original, inputs, shapes, seed), output.parent, opset)
    if checked["results"] == DIFFERENT:
        note(f"The results changed (relative error {checked['error']:.1e}), so {output} was not written.")
        raise Exit(1)
    with progress("writing"):
        glassine.save(graph, output, opset=opset)
        del graph, original
        after = _measure(glassine.load(output))

    result = {"output": str(output), "before": before, "after": after, "passes": _passes(report), "check": checked}
    (print_json if json else _print)(result)


def _measure(graph: Graph) -> dict[str, Any]:
    operators = count_operators(graph)
    size = sum(file.stat().st_size for file in graph.info["files"])
    return {"nodes": operators.total(), "bytes": size, "operators": operators}


def _check(original: Graph, graph: Graph, feed: dict[str, Any], folder: Path, opset: int | None) -> dict[str, Any]:
    """Compare the original with a draft of the very file, both on the NumPy references, which apply no passes."""
    with progress("checking the results"), tempfile.TemporaryDirectory(dir=folder, prefix=".glassine-") as scratch:
        feed = {x.name: conform(feed[x.name], x.type, x.name) for x in original.inputs if x.name in feed}
        try:
            expected = ir.interpret(original, feed)
        except GlassineError as error:
            advice = "hint: give inputs that it accepts with --input or --shape, or pass --no-check"
            raise InputError(f"the original model fails on the inputs of the check: {error}\n{advice}") from error
        glassine.save(graph, Path(scratch, "draft.onnx"), opset=opset)
        difference = relative_error(ir.interpret(glassine.load(Path(scratch, "draft.onnx")), feed), expected)
    return {"results": Standard.of(original).verdict(difference), "error": difference}


def _passes(report: Report) -> dict[str, Counter[str]]:
    effects: dict[str, Counter[str]] = {}
    for rewrite in report.journal:
        effects.setdefault(rewrite.rule, Counter()).update(applied=1, removed=rewrite.erased, added=rewrite.added)
    return dict(sorted(effects.items(), key=lambda item: item[1]["added"] - item[1]["removed"]))


def _print(result: dict[str, Any]) -> None:
    before, after, checked = result["before"], result["after"], result["check"]
    old, new = before["operators"], after["operators"]
    counts = [(name, old[name], new[name]) for name in sorted(old | new, key=lambda name: new[name] - old[name])]
    counts.append(("Total", before["nodes"], after["nodes"]))
    rows = [[name, was, now, f"{now - was:+,}" if now != was else ""] for name, was, now in counts]
    print_table(["Operator", "Before", "After", "Change"], rows, "<>>>")
    if rows := [[name, *effect.values()] for name, effect in result["passes"].items()]:
        print_table(["Pass", "Applied", "Nodes removed", "Nodes added"], rows, "<>>>")
    print(f"Wrote {result['output']}: {format_bytes(after['bytes'])}, from {format_bytes(before['bytes'])}.")
    if checked["results"] == SAME:
        print(f"The results are the same (relative error {checked['error']:.1e}).")
    elif checked["results"] == NOT_COMPARABLE:
        print("The results cannot be compared: the model draws random numbers.")
    else:
        print(f"The results were not checked: {checked['reason']}.")
