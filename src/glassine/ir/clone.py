"""Copy graphs."""

from __future__ import annotations

from glassine.ir.graph import Graph, Node
from glassine.ir.sizes import Facts


def clone(graph: Graph) -> tuple[Graph, dict[Node, Node]]:
    """Return an independent copy of `graph`, and the map from each node, those of regions too, to its copy.

    Weights are shared, since nothing writes to them.
    """
    copies: dict[Node, Node] = {}
    return _clone(graph, Facts(graph.facts.optimistic, dict(graph.facts.equal)), copies), copies


def _clone(graph: Graph, facts: Facts, copies: dict[Node, Node]) -> Graph:
    result = Graph(graph.name)
    result.captures, result.facts = graph.captures, facts
    result.guards, result.info = list(graph.guards), dict(graph.info)
    for node in graph:
        attributes = {k: _clone(v, facts, copies) if isinstance(v, Graph) else v for k, v in node.attributes.items()}
        copy = copies[node] = result.add(Node(node.op, (), attributes, outputs=len(node.outputs), name=node.name))
        copy.origins, copy.metadata = dict(node.origins), dict(node.metadata)
        copy.guards, copy.symbols = node.guards, node.symbols
    # Edges come second, because a back edge may lead to a node that is later in the graph.
    for node in graph:
        copy = copies[node]
        copy.inputs = tuple(value and copies[value.producer].outputs[value.index] for value in node.inputs)
        copy.control_predecessors = {copies[other]: None for other in node.control_predecessors}
        copy.control_successors = {copies[other]: None for other in node.control_successors if other in copies}
        for old, new in zip(node.outputs, copy.outputs):
            new.name, new.type, new.origins = old.name, old.type, dict(old.origins)
            new.uses = {(copies[user], index): None for user, index in old.uses if user in copies}
    result.inputs = [copies[value.producer].output for value in graph.inputs]
    for name, value in graph.outputs.items():
        result.set_output(name, copies[value.producer].outputs[value.index])
    return result
