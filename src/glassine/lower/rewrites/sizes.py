"""Settle a graph's symbolic sizes: unify those that guards make equal, and cut size arithmetic loose from tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from glassine import dims
from glassine.dims import Atom, Dim
from glassine.dtypes import TensorType
from glassine.guards import Guard
from glassine.ir import Constant, Graph, Input, Node, infer, order
from glassine.ir.sizes import complexity
from glassine.lower.obstacles import typed_regions
from glassine.lower.operators import Sizes
from glassine.rewrite import Rewrite

_MOST_ROUNDS = 8


def regions(graph: Graph) -> Iterator[Graph]:
    """Yield `graph` and every region in it."""
    yield graph
    for node in graph:
        for region in typed_regions(node):
            yield from regions(region)


def keep_guards(graph: Graph) -> None:
    """Copy the guards of the nodes to the graph, where no rewrite can lose them."""
    unique: dict[tuple[Dim, str, Dim, bool], Guard] = {}
    for guard in (*graph.guards, *(guard for node in order(graph) for guard in node.guards)):
        unique.setdefault((guard.left, guard.relation, guard.right, guard.assumed), guard)
    graph.guards = list(unique.values())


def infer_and_guard(graph: Graph) -> None:
    """Infer every type, and keep the guards."""
    infer(graph)
    for each in regions(graph):
        keep_guards(each)


def unify(graph: Graph) -> None:
    """Infer, and spell alike the sizes that the guards on the inputs make equal, until no guard adds to that."""
    inputs = [value for value in graph.inputs if value.has_shape]
    given = {found: None for value in inputs for found in dims.symbols_of(*value.shape)}
    equal = graph.facts.equal
    for _ in range(_MOST_ROUNDS):
        infer_and_guard(graph)
        count = len(equal)
        for guard in graph.guards:
            if guard.relation == "==" and all(found in given for found in guard.symbols):
                _learn(equal, *(dims.substitute(side, equal) for side in (guard.left, guard.right)))
        if len(equal) == count:
            return
        for value in inputs:
            value.type = value.tensor.substitute(equal)
    infer_and_guard(graph)


def _learn(equal: dict[Atom, Dim], left: Dim, right: Dim) -> None:
    """Record that two sizes are equal, if one of them is an atom that the other can stand for."""
    for unknown, known in sorted([(right, left), (left, right)], key=lambda pair: -complexity(pair[0])):
        atom = unknown.atom if isinstance(unknown, dims.Expr) else None
        if atom is None or unknown == known or dims.substitute(known, {atom: 0}) != known:
            continue
        if dims.bounds(known)[0] < 0 <= atom.low:
            continue  # it would lose the knowledge that a size is not negative
        for other, value in equal.items():
            equal[other] = dims.substitute(value, {atom: known})
        equal[atom] = known
        return


def freeze(graph: Graph, is_native: Callable[[Node], bool]) -> list[Rewrite]:
    """Replace each tensor that is known in terms of sizes by `Sizes`, so that `Shape` no longer counts as a use.

    A control edge keeps alive the node from which a data-dependent size comes. From here on, such nodes must stay.
    Return the journal of what that left unneeded.
    """
    nodes, journal = order(graph), []
    binders = {found: node for node in nodes for found in node.symbols}
    for node in nodes:
        for region in node.regions if node.regions and is_native(node) else ():
            journal += freeze(region, is_native)
        for value in node.outputs if node.op not in (Constant, Input, Sizes) else ():
            known = value.type
            if isinstance(known, TensorType) and known.constant is None and known.sizes is not None and value.is_used:
                frozen = graph.add(Node(Sizes, (), {"dtype": known.dtype, "contents": known.contents}))
                frozen.output.type, frozen.origins = known, dict(node.origins)
                for before in (*node.control_predecessors, *map(binders.get, dims.symbols_of(*known.sizes))):
                    if before is not None:
                        frozen.add_control_predecessor(before)
                graph.replace_uses(value, frozen.output)
    live = set(order(graph))
    dead = [node for node in graph if node not in live]
    for node in reversed(dead):
        node.disconnect()
    for node in dead:
        graph.erase(node)
    removed = tuple(origin for node in dead for origin in node.origins)
    return [*journal, Rewrite("freeze_sizes", (), removed, len(dead))] if dead else journal
