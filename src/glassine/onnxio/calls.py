"""Calls of local functions. The reader inlines them, and the writer puts back each one that is still as it was."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from glassine.ir import Constant, Graph, Node, Op, Value, order
from glassine.ir.foreign import FrameworkOp, wrap_attributes
from glassine.onnxio.attributes import read_attribute
from glassine.onnxio.proto import NodeProto, domain_of, metadata_of

_ARGUMENT = -1
Place: TypeAlias = tuple[int, int]
"""A step and one of its outputs, or `_ARGUMENT` and an input of the call."""


class Step(NamedTuple):
    """One node of an inlined body."""

    op: Op
    attributes: dict[str, Any]
    inputs: list[Place | None]


@dataclass(frozen=True)
class InlinedCall:
    """A call, and what it became."""

    source: NodeProto
    steps: list[Step]
    results: list[Place | None]


def record(
    source: NodeProto, arguments: Sequence[Value | None], nodes: Sequence[Node], results: Sequence[Value | None]
) -> InlinedCall | None:
    """Describe the `nodes` that the call `source` became, unless it is of a kind that stays inlined."""
    if source.overload or any(node.regions for node in nodes) or any(a.g for a in source.attribute):
        return None
    places: dict[Value | None, Place] = {
        value: (_ARGUMENT, index) for index, value in enumerate(arguments) if value is not None
    }
    if any(result in places for result in results):
        return None
    places |= {value: (step, value.index) for step, node in enumerate(nodes) for value in node.outputs}
    steps = [Step(node.op, dict(node.attributes), [places.get(x) for x in node.inputs]) for node in nodes]
    return InlinedCall(source, steps, [places.get(result) for result in results])


def restore(graph: Graph) -> None:
    """Replace by its call each inlined body that computes exactly as it did when it was read."""
    if not (calls := graph.info.get("calls")):
        return
    live = dict.fromkeys(order(graph))
    holders = {name: value for node in live for value in node.outputs for name in value.origins}
    for call in calls:
        results = [holders.get(name) for name in call.source.output[: len(call.results)]]
        if (matched := _match(call, results)) is None:
            continue
        arguments, body = matched
        inner = (value for node in body for value in node.outputs if value not in results)
        if any(x.exports or any(user in live and user not in body for user in x.consumers) for x in inner):
            continue
        source = call.source
        attributes = wrap_attributes(
            source.op_type, domain_of(source), {given.name: read_attribute(given) for given in source.attribute}
        )
        inputs = [arguments.get(index) for index in range(max(arguments, default=-1) + 1)]
        node = graph.add(Node(FrameworkOp, inputs, attributes, outputs=len(results), name=source.name))
        node.metadata, live[node] = metadata_of(source), None
        for old, new in zip(results, node.outputs):
            if old is not None:
                new.type, new.name = old.type, old.name
                graph.replace_uses(old, new)
        for replaced in body:
            del live[replaced]


def _match(call: InlinedCall, results: list[Value | None]) -> tuple[dict[int, Value], set[Node]] | None:
    """Walk back from `results` through the graph and the record in step. Return the arguments, and the nodes passed."""
    arguments: dict[int, Value] = {}
    nodes: dict[int, Node] = {}
    pending = [(place, value) for place, value in zip(call.results, results) if value is not None]
    while pending:
        place, value = pending.pop()
        if place is None or value is None:
            if place is not value:
                return None
            continue
        (step, index), node = place, value.producer
        if step == _ARGUMENT:
            if arguments.setdefault(index, value) is not value:
                return None
        elif index != value.index or nodes.get(step, node) is not node:
            return None
        elif step not in nodes:
            if not _is_unchanged(node, call.steps[step]):
                return None
            nodes[step] = node
            pending += zip(call.steps[step].inputs, node.inputs)  # type: ignore[arg-type]
    body = {node for node in nodes.values() if node.op is not Constant}
    is_closed = not any(value.producer in body for value in arguments.values())
    return (arguments, body) if body and is_closed else None


def _is_unchanged(node: Node, step: Step) -> bool:
    if (
        node.op is not step.op
        or len(node.inputs) != len(step.inputs)
        or node.attributes.keys() != step.attributes.keys()
    ):
        return False
    is_free = not (node.control_predecessors or node.control_successors)
    return is_free and all(_is_same(held, node.attributes[name]) for name, held in step.attributes.items())


def _is_same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return (a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes()
    return isinstance(a, int | float | str) and type(a) is type(b) and a == b
