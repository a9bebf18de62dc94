"""Compute values of the user's graph with the references, starting from what an optimised run was seen to hold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from glassine.ir import Constant, Graph, Input, Node, Value, evaluate, sort
from glassine.ir.interpret import checkpoint, region_hook
from glassine.ir.order import order

Samples: TypeAlias = dict[Value, list[Any]]
"""What values held, once for each time that their graph or region ran."""

Visitor: TypeAlias = Callable[[Node, list[Any], list[Any], int], None]
"""Takes a node, its inputs, what its reference made of them, and how often its region had run before."""


def owners_of(graph: Graph) -> dict[Graph, Node]:
    """Map each region, at any depth, to the node that holds it."""
    return {region: node for node in graph.walk() for region in node.regions}


def enclosing(node: Node, owners: Mapping[Graph, Node]) -> Iterator[Node]:
    """Yield the nodes that hold `node`, from the innermost."""
    while node.graph is not None and node.graph in owners:
        yield (node := owners[node.graph])


class Replay:
    """One evaluation of as much of a graph as the `wanted` values need, or else of all of it.

    Where a value has a sample, that is what later nodes read, and its producer runs only if everything does.
    """

    def __init__(self, graph: Graph, wanted: Collection[Value] | None = None, visit: Visitor | None = None) -> None:
        self._graph, self._visit, self._owners = graph, visit, owners_of(graph)
        self._wanted = None if wanted is None else dict.fromkeys(wanted)
        self._entered = {outer for value in wanted or () for outer in enclosing(value.producer, self._owners)}
        self._samples: Mapping[Value, Sequence[Any]] = {}
        self._runs: Counter[Graph] = Counter()
        self._found: Samples = {}
        self._schedules: dict[tuple[Graph, frozenset[Value]], list[Node]] = {}

    def frontier(self, held: Collection[Value]) -> list[Value]:
        """Return those of the `held` values whose samples the replay would read."""
        read: dict[Value, None] = {}
        pending = [self._graph]
        while pending:
            graph = pending.pop()
            nodes = self._schedule(graph, held)
            read |= dict.fromkeys([*self._goals(graph), *(x for node in nodes for x in node.inputs if x is not None)])
            pending += (region for node in nodes for region in node.regions)
        return [value for value in read if value in held]

    def run(self, inputs: Sequence[Any], samples: Mapping[Value, Sequence[Any]]) -> Samples:
        """Return what each wanted value held. One in a region that did not run is left out."""
        self._samples = samples
        token = region_hook.set(lambda region, given: self._run(region, given) if region in self._owners else None)
        try:
            self._run(self._graph, inputs)
        finally:
            region_hook.reset(token)
        return self._found

    def _run(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        turn = self._runs[graph]
        self._runs[graph] += 1
        sampled = {x: seen[turn] for x, seen in self._samples.items() if x.graph is graph and turn < len(seen)}
        key = graph, frozenset(sampled)
        if key not in self._schedules:
            self._schedules[key] = self._schedule(graph, sampled)
        nodes, goals = self._schedules[key], self._goals(graph)
        given = dict(zip(graph.inputs, inputs))
        uses = Counter([*goals, *(value for node in nodes for value in node.inputs)])
        values = dict(sampled)
        for node in nodes:
            checkpoint.get()()
            operands = [value and values[value] for value in node.inputs]
            results = [given[node.output]] if node.op is Input else self.evaluate(node, operands)
            if self._visit is not None:
                self._visit(node, operands, results, turn)
            values |= {value: result for value, result in zip(node.outputs, results) if value not in sampled}
            uses.subtract(node.inputs)
            for value in filter(None, (*node.inputs, *node.outputs)):
                if not uses[value]:
                    values.pop(value, None)
        for value in goals:
            if self._wanted and value in self._wanted:
                self._found.setdefault(value, []).append(values[value])
        return [values.get(value) for value in graph.outputs.values()]

    def evaluate(self, node: Node, operands: list[Any]) -> list[Any]:
        """Return the outputs of one node."""
        return [node.attributes["value"]] if node.op is Constant else evaluate(node, operands)

    def _goals(self, graph: Graph) -> list[Value]:
        results = graph.outputs.values() if graph is not self._graph else ()
        return list(dict.fromkeys([*results, *(value for value in self._wanted or () if value.graph is graph)]))

    def _schedule(self, graph: Graph, held: Collection[Value]) -> list[Node]:
        if self._wanted is None:
            return order(graph)

        def producers(values: Iterable[Value | None]) -> list[Node]:
            return [value.producer for value in values if value is not None and value not in held]

        needed: set[Node] = set()
        pending = [*producers(self._goals(graph)), *(node for node in graph if node in self._entered)]
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                pending += producers(node.inputs)
        return [node for node in sort(graph) if node in needed]
