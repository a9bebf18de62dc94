"""Remove what does nothing: dead nodes, unused captures, identities, and branches that are never taken."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from glassine import ir, rewrite
from glassine.errors import GraphError, SchemaError
from glassine.ir import Input, Node, Value
from glassine.ir.foreign import effective_type
from glassine.ops import Dropout, Expand, If, Shape
from glassine.rewrite import Visit, rule


def remove_dead_code(node: Node, visit: Visit) -> None:
    """Erase a node that nothing needs, and all that only it needed."""
    if not rewrite.is_needed(node) and visit.allows(node):
        rewrite.prune([node], visit)


def remove_unused_captures(node: Node, visit: Visit) -> None:
    """Stop handing a node's regions the values that none of them reads."""
    if not visit.after_subgraphs or len({region.captures for region in node.regions}) != 1:
        return
    regions = node.regions
    positions = range(-regions[0].captures, 0)
    unused = [i for i in positions if not any(_is_read(region.inputs[i]) for region in regions)]
    if not unused or not visit.allows(node):
        return
    for region in regions:
        for value in [region.inputs[i] for i in unused]:
            region.erase(value.producer)
        region.captures -= len(unused)
    producers = [captured.producer for i in unused if (captured := node.inputs[i])]
    node.set_inputs(value for i, value in enumerate(node.inputs, -len(node.inputs)) if i not in unused)
    visit.record(node)
    visit.touch(producers)
    rewrite.prune(producers, visit)


class IdentityRemoval:
    """The pass that removes each node whose effective type is one of `types`. It can also be called on one node."""

    def __init__(self, types: Collection[str] = ("StopGradient", "Identity")) -> None:
        self.types = frozenset([types] if isinstance(types, str) else types)
        self.__name__ = "remove_identities"

    def __call__(self, node: Node, visit: Visit | None = None) -> None:
        if effective_type(node) not in self.types:
            return
        if node.graph is None:
            raise GraphError(f"{node} is in no graph")
        if len(node.inputs) != 1 or (source := node.inputs[0]) is None or len(node.outputs) != 1:
            raise SchemaError(f"{node} must have exactly one connected input and one output to be removed")
        if node.output.exports and (source.exports or source.producer.op is Input or node.control_predecessors):
            return  # in a file a value has one name, and an output cannot wait
        if visit is None:
            rewrite.remove(node, [0])
        elif visit.allows(node):
            visit.remove(node, [0])


remove_identities = IdentityRemoval()


@rule(Dropout)
def remove_dropout(node: Node) -> tuple[Value | None, ...] | str:
    """Outside training, Dropout copies its input and its mask is all true."""
    x, _, training = (*node.inputs, None, None)[:3]
    if training is not None and (training.constant is None or training.constant.any()):
        return "it may be in training mode"
    needs_mask = any(mask.is_used for mask in node.outputs[1:])
    return x, Expand(np.array(True), Shape(x)) if needs_mask else None


@rule(If, reach=1)
def inline_constant_branch(node: Node) -> tuple[Value, ...] | None:
    """An If whose condition is known is the branch that it takes."""
    assert node.graph is not None and node.inputs[0] is not None
    condition = node.inputs[0].constant
    if "error" in node.attributes["else_branch"].info and any(guard.assumed for guard in node.guards):
        condition = np.array(True)  # the type rule assumed it, and the guard outlives the node
    if condition is None or condition.size != 1:
        return None
    branch = node.attributes["then_branch" if condition.item() else "else_branch"]
    return ir.inline(branch, node.graph, node.inputs[1:])


def _is_read(value: Value) -> bool:
    return value.is_used or bool(value.producer.control_successors or value.producer.control_predecessors)
