"""Scan, as the Loop that it is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from glassine import ir, ops
from glassine.dtypes import boolean, i64
from glassine.ir import Graph, Node, Value, building
from glassine.lower.native.regions import unranked_results
from glassine.lower.obstacles import ports
from glassine.rewrite import rule


@rule(ops.Scan)
def scan_as_loop(node: Node) -> Sequence[Value] | None:
    """A Scan is a Loop that gathers a slice of each scanned input."""
    scan, scanned = node.attributes["body"], node.attributes["num_scan_inputs"]
    if not all(value.has_shape for value in ports(node)) or unranked_results(node):
        return None
    inputs = [node.input(port) for port in range(len(node.inputs))]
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
