"""Branches and loops, as nested plans."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from glassine import ops
from glassine.dtypes import i64
from glassine.guards import Guard
from glassine.ir import Graph, Node
from glassine.kernels.movement.copy import is_movable
from glassine.lower.builder import Builder
from glassine.lower.candidate import Order, candidate, dense
from glassine.lower.layout import Operands
from glassine.lower.obstacles import not_movable, typed_regions
from glassine.runtime.plan import IfStep, LoopStep, Plan


def unranked_results(node: Node) -> str | None:
    """An obstacle: a region takes or gives something that native code cannot copy."""
    ends = [value for region in typed_regions(node) for value in (*region.inputs, *region.outputs.values())]
    if all(value.has_shape and is_movable(value.dtype) for value in ends):
        return None
    return "a region takes or gives something that is not a tensor of known rank"


def _narrow_trip_count(node: Node) -> str | None:
    trips = node.optional_input(0)
    return None if trips is None or trips.dtype is i64 else "its trip count is not i64"


def _branch_plan(node: Node, region: Graph, builder: Builder) -> Plan:
    """It is an error to take a branch whose types do not work out."""
    if "error" not in region.info:
        return builder.nested(region)
    guard = Guard(0, "==", 1, region.info["error"].replace("{", "{{").replace("}", "}}"), where=str(node))
    return builder.failing(guard, [np.zeros((0,) * value.rank, value.dtype.numpy) for value in node.outputs])


@candidate("branch", ops.If, unless=(not_movable, unranked_results), runs_regions=True)
def branch(node: Node, builder: Builder) -> None:
    """Run one of two plans."""
    builder.claim_input(0)
    then, otherwise = (_branch_plan(node, node.attributes[name], builder) for name in ("then_branch", "else_branch"))
    builder.finish(IfStep, outputs=builder.claim_outputs(), then=then, otherwise=otherwise)


def _own_ports(node: Node) -> range:
    """The trip count, the condition and the carried values."""
    body = node.attributes["body"]
    return range(len(body.inputs) - body.captures)


def _dense_own_inputs(node: Node, operands: Operands) -> Mapping[int, Order]:
    return dense(*_own_ports(node))(node, operands)


@candidate(
    "loop", ops.Loop, unless=(not_movable, unranked_results, _narrow_trip_count), reads=_dense_own_inputs,
    runs_regions=True,
)  # fmt: skip
def loop(node: Node, builder: Builder) -> None:
    """Run a plan again and again."""
    body, own = node.attributes["body"], _own_ports(node)
    given = [node.optional_input(port) and builder.claim_input(port) for port in own]
    plan = builder.nested(body)
    outputs = (*builder.claim_outputs(), *[None] * (len(body.outputs) - 1 - len(node.outputs)))
    builder.finish(LoopStep, inputs=(*given, *builder.claimed), outputs=outputs, body=plan, carried=len(own) - 2)


CANDIDATES = branch, loop
