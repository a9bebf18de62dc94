"""Branches and loops, as nested plans."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from glassine import ir, ops
from glassine.dtypes import boolean, i64
from glassine.guards import Guard
from glassine.ir import Graph, Node, Value, building
from glassine.kernels.elementwise import is_movable
from glassine.lower.builder import Builder
from glassine.lower.prepare import CPU_RULES
from glassine.lower.schedule import close, emit, give_slots, live_guards, plain
from glassine.lower.table import lowering, not_movable, operands
from glassine.rewrite import rule
from glassine.runtime.plan import IfStep, LoopStep, Plan, Slot


def _unranked_results(node: Node) -> str | None:
    typed = [region for region in node.regions if "error" not in region.info]
    ends = [value for region in typed for value in (*region.inputs, *region.outputs.values())]
    if all(value.has_shape and is_movable(value.dtype) for value in ends):
        return None
    return "a region takes or gives something that is not a tensor of known rank"


def _narrow_trip_count(node: Node) -> str | None:
    return None if not node.inputs or not node.inputs[0] or node.inputs[0].dtype is i64 else "its trip count is not i64"


def _nested(node: Node, region: Graph, outer: Builder) -> Plan:
    """Return the plan of a region. It reads what it captures from the outer plan's own slots."""
    own = region.inputs[: len(region.inputs) - region.captures]
    known = [*outer.known, *region.info.get("carried", {}).values()]
    builder = outer.nested(*live_guards(region, known))
    for value in own:
        builder.held[value] = builder.add_slot(value.name or "carried", Slot(plain(value.type), origins=value.origins))
    for inner, captured in zip(reversed(region.inputs[len(own) :]), reversed(node.inputs)):
        if captured is not None and inner.is_used and inner.tensor.constant is None:
            builder.held[inner] = outer.claim(outer.slot_of(captured))
    emit(region, builder)
    outputs = [builder.dense_slot_of(value) for value in region.outputs.values()]
    return close(builder, [builder.held[value] for value in own], outputs)


def _failing(node: Node, problem: str, outer: Builder) -> Plan:
    """Return the plan of a branch whose types do not work out: it is an error to take it."""
    guard = Guard(0, "==", 1, problem.replace("{", "{{").replace("}", "}}"), where=str(node))
    builder = outer.nested([guard], [])
    outputs = [
        builder.constant(np.zeros((0,) * value.rank, value.dtype.numpy), "nothing").base for value in node.outputs
    ]
    return close(builder, [], outputs)


@lowering(ops.If, unless=(not_movable, _unranked_results))
def _branch(node: Node, builder: Builder) -> None:
    condition: Any = node.inputs[0]
    builder.claim(builder.slot_of(condition))
    branches = (node.attributes[name] for name in ("then_branch", "else_branch"))
    then, otherwise = (
        _failing(node, region.info["error"], builder) if "error" in region.info else _nested(node, region, builder)
        for region in branches
    )
    builder.draft.detail = "branch"
    builder.finish(IfStep, outputs=give_slots(node, builder), then=then, otherwise=otherwise)


@lowering(ops.Loop, unless=(not_movable, _unranked_results, _narrow_trip_count))
def _loop(node: Node, builder: Builder) -> None:
    body = node.attributes["body"]
    carried = len(body.inputs) - body.captures - 2
    given = [
        value and builder.claim(builder.dense_slot_of(value)) for value in (*node.inputs, None, None)[: 2 + carried]
    ]
    plan = _nested(node, body, builder)
    builder.draft.detail = "loop"
    outputs = (*give_slots(node, builder), *[None] * (len(body.outputs) - 1 - len(node.outputs)))
    builder.finish(LoopStep, inputs=(*given, *builder.draft.inputs), outputs=outputs, body=plan, carried=carried)


@rule(ops.Scan)
def scan_as_loop(node: Node) -> Sequence[Value] | None:
    """A Scan is a Loop that gathers a slice of each scanned input."""
    scan, scanned = node.attributes["body"], node.attributes["num_scan_inputs"]
    if not all(value.has_shape for value in operands(node)) or _unranked_results(node):
        return None
    inputs: list[Any] = list(node.inputs)
    states = len(inputs) - scan.captures - scanned

    def layout(side: str, count: int) -> Any:
        return zip(*(node.attributes[f"scan_{side}_{part}"] or (0,) * count for part in ("axes", "directions")))

    for index, (axis, backward) in enumerate(layout("input", scanned), states):
        inputs[index] = _reversed_if(backward, _moved(inputs[index], axis, 0))

    body = Graph(scan.name)
    body.captures, body.facts = len(inputs) - states, scan.facts
    counter, going = body.add_input("", i64[()]), body.add_input("", boolean[()])
    given = [body.add_input("", value.type) for value in (*scan.inputs[:states], *inputs[states:])]
    with building(body):
        given[states : states + scanned] = [ops.Gather(x, counter, axis=0) for x in given[states : states + scanned]]
        for index, value in enumerate((going, *ir.inline(scan, body, given))):
            body.set_output(str(index), value)
    body.guards = []  # inference states them again, in terms of the loop's own symbols

    trips = ops.Squeeze(ops.Shape(inputs[states], end=1))
    results = ops.Loop(trips, None, *inputs, body=body, outputs=len(scan.outputs))
    results = list(results) if isinstance(results, tuple) else [results]
    for index, (axis, backward) in enumerate(layout("output", len(results) - states), states):
        results[index] = _moved(_reversed_if(backward, results[index]), 0, axis)
    return tuple(results)


def _moved(x: Value, source: int, destination: int) -> Value:
    perm = [axis for axis in range(x.rank) if axis != source % x.rank]
    perm.insert(destination % x.rank, source % x.rank)
    return ops.Transpose(x, perm=perm)


def _reversed_if(backward: int, x: Value) -> Value:
    return ops.Slice(x, [-1], [np.iinfo(np.int64).min], [0], [-1]) if backward else x


CPU_RULES.append(scan_as_loop)
