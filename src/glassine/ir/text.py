"""The readable form of a graph, which `str(graph)` gives: one line for each node, like a program."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from glassine.errors import GraphError
from glassine.ir.order import sort

if TYPE_CHECKING:
    from glassine.ir.graph import Graph, Node, Value

_SHOWN = 8
"""Arrays of up to this many elements are written out."""


def describe(graph: Graph) -> str:
    """Return the text of `graph`. Small constants appear where they are used; a repeated name gets a suffix."""
    return "\n".join(_Printer().graph(graph, f"graph {graph.name}".strip(), ""))


def describe_attributes(node: Node) -> list[str]:
    """Return `name=value` for each attribute of `node` that is neither a default nor a region."""
    defaults, regions = node.op.schema.defaults if node.op.schema else {}, node.regions
    texts = {name: _literal(value) for name, value in node.attributes.items() if all(value is not r for r in regions)}
    return [
        f"{name}={text}" for name, text in texts.items() if name not in defaults or text != _literal(defaults[name])
    ]


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value | Node, str] = {}
        self.taken: dict[str, int] = {}

    def graph(self, graph: Graph, heading: str, indent: str) -> Iterator[str]:
        yield f"{indent}{heading}({', '.join(map(self.declare, graph.inputs))}):"
        try:
            nodes = sort(graph)
        except GraphError:
            nodes = list(graph)  # a graph with a cycle is the one most worth reading
        inputs = {value.producer for value in graph.inputs}
        for node in nodes:
            if node not in inputs and not _is_inlined(node):
                yield from self.node(node, indent + "  ")
        yield f"{indent}  return {', '.join(f'{name}={self.use(v)}' for name, v in graph.outputs.items())}".rstrip()

    def node(self, node: Node, indent: str) -> Iterator[str]:
        results = ", ".join(map(self.declare, node.outputs)) or self.name(node)
        arguments = ", ".join([*map(self.use, node.inputs), *describe_attributes(node)])
        awaited = ", ".join(self.name(other.output if other.outputs else other) for other in node.control_predecessors)
        yield f"{indent}{results} = {node.op}({arguments})" + (f" after {awaited}" if awaited else "")
        for region in node.regions:
            name = next(name for name, value in node.attributes.items() if value is region)
            yield from self.graph(region, name, indent + "  ")

    def declare(self, value: Value) -> str:
        return self.name(value) if value.type is None else f"{self.name(value)}: {value.type}"

    def use(self, value: Value | None) -> str:
        if value is None:
            return "_"
        return _literal(value.producer.attributes["value"]) if _is_inlined(value.producer) else self.name(value)

    def name(self, named: Value | Node) -> str:
        if named not in self.names:
            count = self.taken[named.name] = self.taken.get(named.name, 0) + 1
            self.names[named] = f"%{named.name}#{count}" if named.name and count > 1 else f"%{named.name or count}"
        return self.names[named]


def _is_inlined(node: Node) -> bool:
    array = node.attributes.get("value") if node.op.name == "Constant" else None
    small = isinstance(array, np.ndarray) and array.size <= _SHOWN
    return small and node.output.is_used and not node.control_predecessors and not node.control_successors


def _literal(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return _literal(value.tolist()) if value.size <= _SHOWN else "..."
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value[: 2 * _SHOWN]))}{', ...' * (len(value) > 2 * _SHOWN)}]"
    return repr(float(f"{value:.7g}")) if isinstance(value, float) else repr(value)
