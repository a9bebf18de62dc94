"""The order in which a graph's nodes can run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import TYPE_CHECKING

from glassine.errors import GraphError

if TYPE_CHECKING:
    from glassine.ir.graph import Graph, Node


def has_side_effects(node: Node) -> bool:
    """Say whether `node`, or a node in one of its regions, does more than compute its outputs."""
    if node.op.has("side_effects"):
        return True
    regions = node.regions if node.attributes else []
    return bool(regions) and any(has_side_effects(inner) for region in regions for inner in region)


def is_pure(node: Node) -> bool:
    """Say whether `node`, regions and all, may be folded or merged with an equal one."""
    return node.op.is_pure and all(is_pure(inner) for region in node.regions for inner in region)


def order(graph: Graph) -> list[Node]:
    """List the live nodes, predecessors first: the inputs, and all that the outputs and side effects depend on.

    Nodes keep their insertion order as far as the edges allow. The cost is linear and nothing recurses.
    """
    roots = [value.producer for value in (*graph.inputs, *graph.outputs.values())]
    live = {node: node.predecessors for node in (*roots, *filter(has_side_effects, graph))}
    pending = list(live)
    while pending:
        for before in live[pending.pop()]:
            if before not in live:
                live[before] = before.predecessors
                pending.append(before)
    return _sort([*(node for node in graph if node in live), *live], live.__getitem__)


def sort(nodes: Iterable[Node]) -> list[Node]:
    """List `nodes` and what they wait for, predecessors first. Edges that leave a `back_edge` node impose no order."""
    return _sort(nodes, attrgetter("predecessors"))


def _sort(nodes: Iterable[Node], predecessors: Callable[[Node], list[Node]]) -> list[Node]:
    done: dict[Node, None] = {}
    for root in nodes:
        if root in done or all(map(done.__contains__, predecessors(root))):
            done[root] = None
            continue
        path: dict[Node, Iterator[Node]] = {root: iter(predecessors(root))}
        while path:
            node = next(reversed(path))
            before = next((n for n in path[node] if n not in done and not n.op.has("back_edge")), None)
            if before is None:
                done[path.popitem()[0]] = None
            elif before in path:
                cycle = list(path)[list(path).index(before) :][::-1]
                names = [*map(str, cycle[:8]), *(["..."] if len(cycle) > 8 else []), str(cycle[0])]
                raise GraphError(f"the graph has a cycle: {' -> '.join(names)}")
            else:
                path[before] = iter(predecessors(before))
    return list(done)
