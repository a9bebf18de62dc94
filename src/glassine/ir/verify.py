"""Check whole graphs: their structure (`verify`), and their nodes against the schemas (`validate`)."""

from __future__ import annotations

from collections.abc import Iterator

from glassine.errors import GraphError
from glassine.ir.graph import Graph, Input, Node
from glassine.ir.order import sort
from glassine.ir.typecheck import check_node


def verify(graph: Graph) -> None:
    """Check that both ends of every edge agree and lie in `graph`, and that there is no cycle. Any operator will do."""
    for problem in _graph_problems(graph):
        raise GraphError(problem)
    for node in graph:
        for problem in _node_problems(graph, node):
            raise GraphError(f"{node} {problem}")
        for region in node.regions:
            verify(region)
    sort(graph)


def validate(graph: Graph) -> None:
    """`verify` the graph, and check every node against its operator's schema and validator."""
    verify(graph)
    for node in graph.walk():
        check_node(node)


def _graph_problems(graph: Graph) -> Iterator[str]:
    for value in graph.inputs:
        if value.graph is not graph or value.producer.op is not Input:
            yield f'input "{value.name}" is not an input node of the graph'
    if sum(node.op is Input for node in graph.nodes) != len(graph.inputs):
        yield "the graph has an input node that it does not declare"
    for name, value in graph.outputs.items():
        if value.graph is not graph or name not in value.exports:
            yield f'output "{name}" is not computed in the graph'


def _node_problems(graph: Graph, node: Node) -> Iterator[str]:
    if node.graph is not graph:
        yield "is listed in a graph that it does not belong to"
    for index, value in enumerate(node.inputs):
        if value is not None and value.graph is not graph:
            yield f"reads {value.producer}, which is not in the graph"
        if value is not None and (node, index) not in value.uses:
            yield f"is not among the uses of its input {index}"
    for value in node.outputs:
        for user, index in value.uses:
            if user.graph is not graph or user.inputs[index : index + 1] != (value,):
                yield f"is recorded as read by {user}, which is not in the graph or does not read it"
        if any(graph.outputs.get(name) is not value for name in value.exports):
            yield "claims an output name that the graph does not give it"
    for other in node.control_predecessors:
        if other.graph is not graph or node not in other.control_successors:
            yield f"waits for {other}, which is not in the graph or does not know"
    for other in node.control_successors:
        if other.graph is not graph or node not in other.control_predecessors:
            yield f"is awaited by {other}, which is not in the graph or does not know"
    if any(region.captures > min(len(region.inputs), len(node.inputs)) for region in node.regions):
        yield "has a region with more captures than inputs"
