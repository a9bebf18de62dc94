"""`glassine inspect`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from glassine.cli.loading import compile_model, load_graph, parse_pins
from glassine.cli.options import Backend, Json, Padding, Precision, Shapes, Source, Strict
from glassine.cli.terminal import format_bytes, print_json, print_table
from glassine.dims import as_symbol
from glassine.dtypes import DType, TensorType, Type
from glassine.ir import Constant, Graph, pin
from glassine.ir.foreign import FrameworkOp, effective_type
from glassine.onnxio.attributes import read_type

if TYPE_CHECKING:
    from glassine.runtime import Plan


def command(
    source: Source,
    plan: Annotated[bool, Option("--plan", help="Compile the model and list its steps.")] = False,
    shapes: Shapes = None,
    precision: Precision = "f32",
    strict: Strict = False,
    padding: Padding = "keep",
    backend: Backend = "auto",
    json: Json = False,
) -> None:
    """Show a model's inputs, outputs, operators and weights, or its compiled steps."""
    graph = load_graph(source)
    if pins := parse_pins(shapes, graph):
        graph = pin(graph, pins)
    facts = _facts(graph)
    if plan:
        facts["plan"] = list(
            _steps(compile_model(graph, precision=precision, strict=strict, padding=padding, backend=backend).plan)
        )
    if json:
        print_json(facts)
        return
    _print_interface(facts)
    if plan:
        _print_plan(facts["plan"], sum(facts["operators"].values()))
    else:
        _print_contents(facts)


def count_operators(graph: Graph) -> Counter[str]:
    """Return how many nodes of each operator the graph's file has, those of regions included and constants aside."""
    return Counter(origin.op for origin in graph.info["origins"] if origin.op != "Constant")


def _facts(graph: Graph) -> dict[str, Any]:
    header, nodes = graph.info["model"], list(graph.walk())
    stored = [node.attributes["value"] for node in nodes if node.op is Constant]
    stored += [value.producer.attributes["default"] for value in graph.inputs]
    weights: dict[str, Counter[str]] = {}
    for array in {id(array): array for array in stored if array is not None}.values():
        dtype = DType.of(array.dtype)
        size = sum(map(len, array.flat)) if dtype.kind == "string" else (array.size * dtype.bits + 7) // 8
        weights.setdefault(dtype.name, Counter()).update(tensors=1, elements=array.size, bytes=size)
    return {
        "name": graph.name,
        "producer": f"{header.get('producer_name', '')} {header.get('producer_version', '')}".strip(),
        "opsets": {domain or "ai.onnx": version for domain, version in graph.info["opsets"].items()},
        "metadata": graph.info["metadata"],
        "inputs": [
            {"name": x.name, "type": str(x.type), "optional": x.producer.attributes["default"] is not None}
            for x in graph.inputs
        ],
        "outputs": [{"name": name, "type": str(_output_type(graph, name) or "unknown")} for name in graph.outputs],
        "operators": dict(count_operators(graph).most_common()),
        "unsupported": sorted({effective_type(node) for node in nodes if node.op is FrameworkOp}),
        "weights": dict(sorted(weights.items(), key=lambda item: -item[1]["bytes"])),
    }


def _output_type(graph: Graph, name: str) -> Type | None:
    """Return the inferred type, but with the file's own name for each size that would be a formula."""
    inferred, declared = graph.outputs[name].type, read_type(graph.info["outputs"][name].type, name)
    if not (isinstance(inferred, TensorType) and isinstance(declared, TensorType) and declared.known_shape):
        return inferred or declared
    if inferred.known_shape is None or inferred.rank != declared.rank:
        return inferred
    is_plain = (isinstance(size, int) or as_symbol(size) for size in inferred.shape)
    return inferred.with_shape(
        tuple(a if plain else b for plain, a, b in zip(is_plain, inferred.shape, declared.shape))
    )


def _steps(plan: Plan, depth: int = 0) -> Iterator[dict[str, Any]]:
    for step in plan.steps:
        slots = (plan.slots.get(name) for name in step.outputs if name)
        yield {
            "name": step.name,
            "kind": step.kind,
            "depth": depth,
            "detail": step.detail,
            "outputs": [str(slot.type) for slot in slots if slot and slot.type],
            "nodes": [{"name": origin.name, "operator": origin.op} for origin in step.origins],
        }
        for region in step.regions:
            yield from _steps(region, depth + 1)


def _print_interface(facts: dict[str, Any]) -> None:
    opsets = ", ".join(f"{domain} {version}" for domain, version in facts["opsets"].items())
    maker = f", made by {facts['producer']}" if facts["producer"] else ""
    print(f'Graph "{facts["name"]}"{maker}; opsets: {opsets}\n')
    print_table(["Input", "Type"], [[x["name"], x["type"] + " (optional)" * x["optional"]] for x in facts["inputs"]])
    print_table(["Output", "Type"], [[x["name"], x["type"]] for x in facts["outputs"]])


def _print_contents(facts: dict[str, Any]) -> None:
    operators = facts["operators"]
    rows = [[name, count, "unsupported" * (name in facts["unsupported"])] for name, count in operators.items()]
    print_table(["Operator", "Nodes", ""], [*rows, ["Total", sum(operators.values()), ""]], "<>")
    rows = [[name, n["tensors"], n["elements"], format_bytes(n["bytes"])] for name, n in facts["weights"].items()]
    if rows:
        print_table(["Weights", "Tensors", "Elements", "Size"], rows, "<>>>")
    if facts["metadata"]:
        print_table(["Metadata", "Value"], [[key, _clipped(text)] for key, text in facts["metadata"].items()])


def _print_plan(steps: list[dict[str, Any]], nodes: int) -> None:
    rows = [
        [
            number,
            "NumPy (!)" if step["kind"] == "numpy" else step["kind"],
            "  " * step["depth"] + step["name"],
            _clipped("+".join(dict.fromkeys(n["operator"] for n in step["nodes"] if n["operator"] != "Constant")), 40),
            _clipped(", ".join(step["outputs"]), 50),
            step["detail"],
        ]
        for number, step in enumerate(steps, 1)
    ]
    print_table(["", "Runs on", "Step", "Operators", "Result", "Kernel"], rows, ">")
    slow = sum(step["kind"] == "numpy" for step in steps)
    ending = f"{slow:,} of them, marked (!), run in NumPy" if slow else "all run natively"
    print(f"{nodes:,} nodes became {len(steps):,} steps; {ending}.")


def _clipped(text: str, width: int = 80) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 3] + "..."
