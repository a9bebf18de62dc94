"""Settle a graph's symbolic sizes: unify those that guards make equal, and cut size arithmetic loose from tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from glassine import dims, ops
from glassine.dims import Atom, Dim
from glassine.dtypes import TensorType, i64
from glassine.guards import Guard
from glassine.ir import Constant, Graph, Input, Node, Value, infer, order
from glassine.ir.sizes import complexity
from glassine.lower.obstacles import typed_regions
from glassine.lower.operators import Sizes
from glassine.rewrite import Rewrite, rule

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
    factor = math.gcd(*(term for side in (left, right) for term in _coefficients(side)))
    if factor > 1:  # as where the heads were merged into the batches of two inputs
        left, right = left // factor, right // factor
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


def _coefficients(size: Dim) -> list[int]:
    return [factor for _, factor in size.terms] if isinstance(size, dims.Expr) else [size]


@rule(ops.NonZero)
def count_as_range(node: Node) -> Value | None:
    """The places of a vector of ones are a Range. PyTorch spells `arange` so, which hides the size of the result."""
    x = node.input(0)
    if x.producer.op is not ops.ConstantOfShape or not x.has_shape or x.rank != 1:
        return None
    if (fill := x.producer.attributes["value"]) is None or not fill.all():
        return None
    count = ops.Cast(ops.Reshape(x.producer.input(0), np.zeros(0, np.int64)), to=i64)
    return ops.Unsqueeze(ops.Range(np.array(0, np.int64), count, np.array(1, np.int64)), [0])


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
            if not isinstance(known, TensorType) or not value.is_used:
                continue
            # A Shape may have become constant only in the last round of `unify`, after the rules that fold it.
            if (known.constant is None or node.op in (ops.Shape, ops.Size)) and known.sizes is not None:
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
