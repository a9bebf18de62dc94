"""Draw a graph in Graphviz's DOT language."""

from __future__ import annotations

from collections.abc import Iterator

from glassine.ir.graph import Constant, Graph, Input, Node
from glassine.ir.text import describe_attributes

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "&": "&amp;", "\0": ""})


def to_dot(graph: Graph) -> str:
    """Return DOT text for `graph`: data edges solid, control edges dashed, and each region in a frame."""
    ids = {node: f"n{index}" for index, node in enumerate(graph.walk())}
    lines = [f"digraph {_quote(graph.name)} {{", "  node [shape=box];", *_draw(graph, ids, "g", "  "), "}"]
    return "\n".join(lines) + "\n"


def _draw(graph: Graph, ids: dict[Node, str], prefix: str, indent: str) -> Iterator[str]:
    for node in graph:
        shape = ", shape=ellipse" if node.op is Input else ", shape=plain" if node.op is Constant else ""
        name = node.name or next((value.name for value in node.outputs), "")
        label = "\n".join(filter(None, [str(node.op), name, *describe_attributes(node)]))
        yield f"{indent}{ids[node]} [label={_quote(label)}{shape}];"
        for key, region in node.attributes.items():
            if isinstance(region, Graph):
                inner = f"{ids[node]}_{node.regions.index(region)}"
                yield f"{indent}subgraph cluster_{inner} {{"
                yield f"{indent}  label={_quote(f'{key} of {node}')};"
                yield from _draw(region, ids, inner, indent + "  ")
                yield f"{indent}}}"
    for node in graph:
        for value in filter(None, node.inputs):
            yield f"{indent}{ids[value.producer]} -> {ids[node]} [label={_quote(str(value.type or ''))}];"
        for other in node.control_predecessors:
            yield f"{indent}{ids[other]} -> {ids[node]} [style=dashed];"
    for index, (name, value) in enumerate(graph.outputs.items()):
        yield f"{indent}{prefix}_out{index} [label={_quote(name)}, shape=ellipse];"
        yield f"{indent}{ids[value.producer]} -> {prefix}_out{index} [label={_quote(str(value.type or ''))}];"


def _quote(text: str) -> str:
    return f'"{text.translate(_ESCAPES)}"'
