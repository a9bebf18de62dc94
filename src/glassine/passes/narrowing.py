"""Compute only the position that a model goes on to read, as a classifier reads only its first or last token."""

from __future__ import annotations

import numpy as np

from glassine.dtypes import f32
from glassine.ir import Node, Value
from glassine.ops import Gather, LayerNormalization, MatMul, RMSNormalization
from glassine.rewrite import rule


@rule(Gather, reach=2)
def pick_early(node: Node) -> Value | None:
    """To pick one position from a result that is computed position by position, pick it from the operands."""
    x, place = node.input(0), _place(node)
    if place is None or x.exports or x.dtype is not f32 or x.shape[place[0]] == 1:
        return None
    readers = list(x.consumers)
    if any(_place(reader) != place for reader in readers):
        return None
    if len(readers) > 1:
        twins = (reader.output for reader in readers if reader is not node and reader.output.rank == node.output.rank)
        return next(twins, None)
    axis, index = place[0] - x.rank, place[1]
    if (ports := _ports_along(x.producer, axis)) is None:
        return None
    operands = list(x.producer.inputs)
    for port in ports:
        operands[port] = Gather(x.producer.input(port), np.array([index]), axis=axis)
    narrow = x.producer.op(*operands, **x.producer.attributes)
    return narrow if node.output.rank == x.rank else Gather(narrow, np.array(0), axis=axis)


def _place(node: Node) -> tuple[int, int] | None:
    """Return the axis and the index of a Gather that picks one fixed position."""
    if node.op is not Gather or not node.input(0).has_shape or node.control_predecessors or node.control_successors:
        return None
    index = node.input(1).constant
    if index is None or index.shape not in ((), (1,)):
        return None
    return node.attributes["axis"] % node.input(0).rank, int(index.item())


def _ports_along(node: Node, axis: int) -> list[int] | None:
    """List the inputs that vary along a negative `axis` of the result, if each position depends on its own alone."""
    operands = {port: x for port, x in enumerate(node.inputs) if x is not None}
    if len(node.outputs) != 1 or not all(x.has_shape for x in operands.values()):
        return None
    if node.control_predecessors or node.control_successors:
        return None
    if node.op is MatMul and axis < -1 and operands[1].rank == 2:
        del operands[1]
    elif node.op in (LayerNormalization, RMSNormalization):
        if axis >= node.attributes["axis"] % node.output.rank - node.output.rank:
            return None
    elif not node.op.has("elementwise") or not node.op.is_pure:
        return None
    varying = {port: x.shape[axis] for port, x in operands.items() if x.rank >= -axis and x.shape[axis] != 1}
    return list(varying) if set(varying.values()) == {node.output.shape[axis]} else None
