"""Copy graphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from glassine.errors import GraphError
from glassine.ir.graph import Graph, Input, Node, Value
from glassine.ir.order import order
from glassine.ir.sizes import Facts


def clone(graph: Graph) -> tuple[Graph, dict[Node, Node]]:
    """Return an independent copy of `graph`, and the map from each node, those of regions too, to its copy.

    Weights are shared, since nothing writes to them.
    """
    copies: dict[Node, Node] = {}
    return _clone(graph, Facts(graph.facts.optimistic, dict(graph.facts.equal)), copies), copies


def inline(source: Graph, target: Graph, inputs: Sequence[Value | None]) -> tuple[Value, ...]:
    """Copy the live nodes of `source` into `target`, reading `inputs` in place of its own, and return its outputs."""
    if len(inputs) != len(source.inputs) or any(value is None or value.graph is not target for value in inputs):
        raise GraphError(f'graph "{source.name}" needs {len(source.inputs)} inputs from the graph that it goes into')
    values: dict[Value, Any] = dict(zip(source.inputs, inputs))
    copies: dict[Node, Node] = {own.producer: values[own].producer for own in source.inputs}
    for node in order(source):
        if node.op is Input:
            continue
        if node.op.has("back_edge"):
            raise GraphError(f"{node} has a back edge, so its graph cannot be inlined")
        copy = copies[node] = target.add(_copy(node, target.facts, {}))
        copy.set_inputs(value and values[value] for value in node.inputs)
        copy.symbols = ()  # each copy measures sizes of its own
        for other in node.control_predecessors:
            copy.add_control_predecessor(copies[other])
        values.update(zip(node.outputs, copy.outputs))
        if node.op.schema:
            target.infer(copy)
    measured = {symbol for node in source for symbol in node.symbols}
    target.guards += [guard for guard in source.guards if measured.isdisjoint(guard.symbols)]
    return tuple(values[value] for value in source.outputs.values())


def _copy(node: Node, facts: Facts, copies: dict[Node, Node]) -> Node:
    """Return a node like `node`, without edges."""
    attributes = {k: _clone(v, facts, copies) if isinstance(v, Graph) else v for k, v in node.attributes.items()}
    copy = Node(node.op, (), attributes, outputs=len(node.outputs), name=node.name)
    copy.origins, copy.metadata = dict(node.origins), dict(node.metadata)
    copy.guards, copy.symbols = node.guards, node.symbols
    for old, new in zip(node.outputs, copy.outputs):
        new.name, new.type, new.origins = old.name, old.type, dict(old.origins)
    return copy


def _clone(graph: Graph, facts: Facts, copies: dict[Node, Node]) -> Graph:
    result = Graph(graph.name)
    result.captures, result.facts = graph.captures, facts
    result.guards, result.info = list(graph.guards), dict(graph.info)
    for node in graph:
        copies[node] = result.add(_copy(node, facts, copies))
    # Edges come second, because a back edge may lead to a node that is later in the graph.
    for node in graph:
        copy = copies[node]
        copy.inputs = tuple(value and copies[value.producer].outputs[value.index] for value in node.inputs)
        copy.control_predecessors = {copies[other]: None for other in node.control_predecessors}
        copy.control_successors = {copies[other]: None for other in node.control_successors if other in copies}
        for old, new in zip(node.outputs, copy.outputs):
            new.uses = {(copies[user], index): None for user, index in old.uses if user in copies}
    result.inputs = [copies[value.producer].output for value in graph.inputs]
    for name, value in graph.outputs.items():
        result.set_output(name, copies[value.producer].outputs[value.index])
    return result
