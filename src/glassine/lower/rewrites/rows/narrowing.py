"""Compute only the positions that a model goes on to read, as a classifier reads only its first or last token.

A backward walk finds the values of which every reader wants the same few rows. Those are then computed from the same
rows of their operands. Through attention, that narrows the queries, and leaves the keys whole.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from glassine import dims, ops
from glassine.dims import Dim
from glassine.ir import Graph, Node, Value, order
from glassine.lower.obstacles import typed_regions
from glassine.lower.rewrites.rows.editing import Editor
from glassine.lower.rewrites.rows.factors import WORTH_SKIPPING, Factor, in_operands, listed_axes
from glassine.ops.common import replaced
from glassine.ops.movement import slice_ranges
from glassine.rewrite import Rewrite


@dataclass(frozen=True)
class Pick:
    """The rows that a Gather or a Slice takes along one axis, whatever the data."""

    rows: Hashable
    count: Dim
    node: Node = field(compare=False)

    def take(self, x: Value, axis: int) -> Value:
        """Take the same rows of `x`, and keep the axis."""
        if self.node.op is ops.Gather:
            return ops.Gather(x, self.node.input(1).array.ravel(), axis=axis)
        starts, ends, steps = self.node.input(1), self.node.input(2), self.node.optional_input(4)
        return ops.Slice(x, starts, ends, np.array([axis], starts.dtype.numpy), steps)


class Wanted(NamedTuple):
    """The rows of a value that are read."""

    factor: Factor
    pick: Pick


def picked_by(node: Node) -> Wanted | None:
    """Say which rows of its first input a node takes, if they are fixed."""
    if node.op not in (ops.Gather, ops.Slice) or node.control_predecessors or node.control_successors:
        return None
    if not all(x.has_shape for x in node.inputs if x is not None) or node.symbols:
        return None
    x = node.input(0)
    if node.op is ops.Gather and (indices := node.input(1).constant) is not None:
        axis, pick = node.attributes["axis"] % x.rank, Pick(indices.astype(np.int64).tobytes(), indices.size, node)
    elif node.op is ops.Slice and len(axes := listed_axes(node, 3)) == 1:
        bounds = (value and value.tensor for value in node.inputs[3:])
        if (ranges := slice_ranges(x.tensor, node.input(1).tensor, node.input(2).tensor, *bounds)) is None:
            return None
        axis, pick = axes[0], Pick(ranges[axes[0]], node.output.shape[axes[0]], node)
    else:
        return None
    return Wanted(Factor(axis, x.shape[axis]), pick)


def compute_picked_rows(graph: Graph, is_native: Callable[[Node], bool]) -> list[Rewrite]:
    """Rewrite `graph` to compute only the rows that are picked, and return the journal."""
    nodes = order(graph)
    chosen = _narrowable(nodes)
    editor, journal = Editor(graph), list[Rewrite]()
    narrowed: dict[Value, Value] = {}
    taken: dict[tuple[Value, Wanted], Value] = {}

    def operand(x: Value, wanted: Wanted) -> Value:
        if x not in narrowed and (x, wanted) not in taken:
            with editor.on_behalf_of(wanted.pick.node):
                taken[x, wanted] = _take(editor, x, *wanted)
        return narrowed.get(x) or taken[x, wanted]

    for node in nodes:
        follows = any(x in narrowed for x in node.inputs)
        if node in chosen and (follows or node.op in WORTH_SKIPPING):
            (factor, pick), ports = chosen[node]
            operands = {port: operand(node.input(port), Wanted(found, pick)) for port, found in ports.items()}
            narrowed |= zip(node.outputs, editor.repeat(node, operands, factor.resized(node.output.shape, pick.count)))
            journal.append(Rewrite("compute_picked_rows", tuple(node.origins), erased=1, added=1))
        elif follows:
            with editor.on_behalf_of(node):
                result = ops.Reshape(narrowed[node.input(0)], editor.sizes(node.output.shape), allowzero=1)
            graph.replace_uses(node.output, result)
    if journal:
        editor.sweep()
    for node in (node for node in graph if node.regions and is_native(node)):
        journal += (entry for region in typed_regions(node) for entry in compute_picked_rows(region, is_native))
    return journal


def _narrowable(nodes: list[Node]) -> dict[Node, tuple[Wanted, dict[int, Factor]]]:
    """Find the nodes of which only some rows are read, each with those rows and with where its inputs have them."""
    chosen: dict[Node, tuple[Wanted, dict[int, Factor]]] = {}

    def wanted_by(user: Node, port: int) -> Wanted | None:
        if user in chosen:
            (_, pick), ports = chosen[user]
            return Wanted(ports[port], pick) if port in ports else None
        found = picked_by(user) if port == 0 else None
        return found if found and 0 < 2 * dims.estimate(found.pick.count) <= dims.estimate(found.factor.size) else None

    for node in reversed(nodes):
        wishes = {wanted_by(*use) for value in node.outputs for use in value.uses}
        wanted = wishes.pop() if len(wishes) == 1 and not any(value.exports for value in node.outputs) else None
        if wanted and (ports := in_operands(node, wanted.factor)):
            chosen[node] = wanted, ports
    return chosen


def _take(editor: Editor, x: Value, factor: Factor, pick: Pick) -> Value:
    if x.shape[factor.axis] == factor.size:
        return pick.take(x, factor.axis)
    apart = editor.reshape(x, replaced(x.shape, factor.axis, factor.outer, factor.size, factor.inner(x.shape)))
    return editor.reshape(pick.take(apart, factor.axis + 1), factor.resized(x.shape, pick.count))
