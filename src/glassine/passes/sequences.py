"""Replace sequences by plain tensors. Exporters write them for split, unbind and chunk, and for lists in loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from glassine import dims, ir, ops
from glassine.dtypes import i64
from glassine.ir import Graph, Node, Value, building
from glassine.ops.spelling import extents, reshape, vector
from glassine.rewrite import RuleSet, rule

_MOST_PIECES = 256
"""A split into more pieces than this is not spelled out."""

_READERS = ops.SequenceAt, ops.ConcatFromSequence


def _position(value: Value | None, default: int | None = None) -> int | None:
    if value is None:
        return default
    return int(value.constant.item()) if value.constant is not None and value.constant.size == 1 else None


def _split(node: Node) -> Value | None:
    """Return the lengths that a SplitToSequence cuts, or `None` if it cuts single slices."""
    split = node.optional_input(1)
    return None if split is not None and split.has_shape and not split.rank and _position(split) == 1 else split


def _is_unbind(node: Node) -> bool:
    """Say whether `node` cuts a tensor of known rank into single slices."""
    return node.op is ops.SplitToSequence and _split(node) is None and node.input(0).has_shape


def _piece_count(node: Node) -> int | None:
    """Return how many pieces a SplitToSequence makes, if that is fixed."""
    x, split = node.input(0), _split(node)
    if not x.has_shape or (split is not None and not split.has_shape):
        return None
    total = x.shape[node.attributes["axis"]]
    if split is None or split.rank:
        count = total if split is None else split.shape[0]
    else:
        length = _position(split)
        count = dims.ceildiv(total, length) if length and length > 0 else None
    return count if isinstance(count, int) else None


def _listed(sequence: Value) -> list[Callable[[], Value]] | None:
    """Return a function that builds each element of a sequence, if its length is fixed."""
    edits, node = [], sequence.producer
    while node.op in (ops.SequenceInsert, ops.SequenceErase):
        edits.append(node)
        node = node.input(0).producer
    if node.op in (ops.SequenceEmpty, ops.SequenceConstruct):
        elements = [_given(node, port) for port in range(len(node.inputs))]
    elif node.op is ops.SplitToSequence and (count := _piece_count(node)) is not None and count <= _MOST_PIECES:
        elements = _pieces(node, count)
    else:
        return None
    for edit in reversed(edits):
        length, inserts = len(elements), edit.op is ops.SequenceInsert
        at = _position(edit.optional_input(1 + inserts), length if inserts else -1)
        if at is None or not -length <= at < length + inserts:
            return None  # the run reports it
        if inserts:
            elements.insert(at, _given(edit, 1))
        else:
            del elements[at]
    return elements


def _given(node: Node, port: int) -> Callable[[], Value]:
    return lambda: node.input(port)


def _pieces(node: Node, count: int) -> list[Callable[[], Value]]:
    x, split, axis = node.input(0), _split(node), node.attributes["axis"]
    parts: list[Value] = []

    def piece(index: int) -> Value:
        if split is None:
            return ops.Gather(x, np.array([index] if node.attributes["keepdims"] else index), axis=axis)
        if not parts:
            if split.rank:
                lengths = ops.Cast(split, to=i64)
            else:
                length, (total,) = int(split.array), dims.fixed([x.shape[axis]])
                lengths = vector(*(min(length, total - start) for start in range(0, total, length)))
            made = ops.Split(x, lengths, axis=axis, outputs=count)
            parts.extend(made if isinstance(made, tuple) else [made])
        return parts[index]

    return [functools.partial(piece, index) for index in range(count)]


@rule(ops.SequenceAt)
def pick_from_sequence(node: Node) -> Value | None:
    """An element of a known list is that tensor, and a piece of a split is a slice."""
    source, position = node.input(0).producer, node.input(1)
    at, elements = _position(position), _listed(node.input(0))
    if at is not None and elements is not None:
        return elements[at]() if -len(elements) <= at < len(elements) else None
    if source.op is not ops.SplitToSequence or not source.input(0).has_shape:
        return None
    x, split, axis = source.input(0), _split(source), source.attributes["axis"]
    if split is None:
        return ops.Gather(x, reshape(position, *[1] * bool(source.attributes["keepdims"])), axis=axis)
    if not split.has_shape or split.rank or not (source.attributes["keepdims"] or split.constant is not None):
        return None  # in the last case, a length of 1 would drop the axis
    length, index = (reshape(ops.Cast(value, to=i64), 1) for value in (split, position))
    total = ops.Gather(ops.Shape(x), [axis])
    if at is None or at < 0:
        count = (total + length - 1) / length
        index = index + count if at is not None else ops.Where(ops.Less(index, 0), index + count, index)
    # Unlike a Slice, a Split fails if the piece is not there: the part before or after it then has a negative length.
    start = index * length
    size = ops.Max(ops.Min(length, total - start), [1])
    piece: Value = ops.Split(x, vector(start, size, total - start - size), axis=axis, outputs=3)[1]
    return piece


@rule(ops.SequenceLength)
def count_sequence(node: Node) -> Value | None:
    """The length of a known list is a constant, and that of a split follows from the shape."""
    assert node.graph is not None
    source = node.input(0).producer
    if (elements := _listed(node.input(0))) is not None:
        return node.graph.add_constant(np.int64(len(elements)))
    if source.op is not ops.SplitToSequence:
        return None
    split = _split(source)
    if split is not None and (not split.has_shape or split.rank):
        return None
    total = ops.Gather(ops.Shape(source.input(0)), np.int64(source.attributes["axis"]))
    return total if split is None else (total + (length := ops.Cast(split, to=i64)) - 1) / length


@rule(ops.ConcatFromSequence)
def join_sequence(node: Node) -> Value | None:
    """To join a known list is a Concat, and to join the slices of a tensor only moves its axes."""
    source, axis, stacks = node.input(0).producer, node.attributes["axis"], node.attributes["new_axis"]
    if (
        _is_unbind(source)
        and not source.attributes["keepdims"]
        and source.input(0).shape[source.attributes["axis"]] != 0
    ):
        x = source.input(0)
        if not -(rank := x.rank - (not stacks)) <= axis < rank:
            return None
        cut, axis = source.attributes["axis"] % x.rank, axis % rank
        perm = [other for other in range(x.rank) if other != cut]
        x = ops.Transpose(x, perm=(*perm[:axis], cut, *perm[axis:]))
        if stacks:
            return x
        sizes = extents(x)
        return reshape(x, *sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :])
    if not (elements := _listed(node.input(0))):
        return None
    return ops.Concat(*(ops.Unsqueeze(make(), [axis]) if stacks else make() for make in elements), axis=axis)


def _loop_with(node: Node, body: Graph, inputs: Sequence[Value | None], results: Sequence[Value]) -> list[Value]:
    """Give `body` its `results`, and return the outputs of a Loop over it in the place of `node`."""
    for index, value in enumerate(results):
        body.set_output(str(index), value)
    body.guards = []  # inference states them again, in terms of the new loop's own symbols
    assert node.graph is not None
    with building(node.graph):
        made = ops.Loop(*inputs, body=body, outputs=len(results) - 1)
    return list(made) if isinstance(made, tuple) else [made]


def _empty_body(old: Graph) -> Graph:
    body = Graph(old.name)
    body.captures, body.facts = old.captures, old.facts
    return body


def _is_appended_to(body: Graph, port: int) -> bool:
    """Say whether all that `body` does with a carried sequence is to append one tensor, always of the same shape."""
    given, result = body.inputs[port], list(body.outputs.values())[port - 1]
    append = result.producer
    if append.op is not ops.SequenceInsert or append.input(0) is not given or append.optional_input(2) is not None:
        return False
    if any(node.op in _READERS for node in body.walk()):
        return False  # the elements of a sequence may differ in shape, whatever its type says
    varying = {symbol for node in body.walk() for symbol in node.symbols}.union(body.info.get("carried", {}).values())
    element = append.input(1)
    is_steady = element.has_shape and varying.isdisjoint(dims.symbols_of(*element.shape))
    if is_steady and not element.tensor.is_static and not body.facts.optimistic:
        is_steady = not any(guard.assumed for node in body.walk() for guard in node.guards)
    return is_steady and given.has_one_use and not result.consumers and list(body.outputs.values()).count(result) == 1


@rule(ops.Loop)
def stack_loop_list(node: Node) -> tuple[Value, ...] | None:
    """A list that gets one tensor in each iteration is the slices of a stacked output."""
    old: Graph = node.attributes["body"]
    ports = range(2, len(old.inputs) - old.captures)
    empty = (port for port in ports if node.input(port).producer.op is ops.SequenceEmpty)
    if (port := next((port for port in empty if _is_appended_to(old, port)), None)) is None:
        return None
    body = _empty_body(old)
    with building(body):
        given = [body.add_input("", value.type) for value in old.inputs if value is not old.inputs[port]]
        given.insert(port, ops.SequenceEmpty(**node.input(port).producer.attributes))
        results = list(ir.inline(old, body, given))
    results.append(results.pop(port - 1).producer.input(1))
    *outputs, stacked = _loop_with(node, body, (*node.inputs[:port], *node.inputs[port + 1 :]), results)
    outputs.insert(port - 2, ops.SplitToSequence(stacked, keepdims=0))
    return tuple(outputs[: len(node.outputs)])


@rule(ops.Loop)
def split_inside_loop(node: Node) -> tuple[Value, ...] | None:
    """A loop that picks from the pieces of a tensor can capture the tensor instead."""
    old: Graph = node.attributes["body"]

    def is_picked_from(port: int) -> bool:
        inner, source = old.inputs[port], node.input(port).producer
        if source.op is not ops.SplitToSequence or not source.input(0).has_shape or inner in old.outputs.values():
            return False
        split = _split(source)
        is_even = split is None or (split.has_shape and not split.rank)
        return is_even and all(user.op in (ops.SequenceAt, ops.SequenceLength) for user in inner.consumers)

    if (port := next(filter(is_picked_from, range(len(old.inputs) - old.captures, len(old.inputs))), None)) is None:
        return None
    source, body = node.input(port).producer, _empty_body(old)
    captured = list(filter(None, (source.input(0), _split(source))))
    body.captures += len(captured) - 1
    with building(body):
        given = [body.add_input("", value.type) for value in (*old.inputs[:port], *captured, *old.inputs[port + 1 :])]
        own = slice(port, port + len(captured))
        given[own] = [ops.SplitToSequence(*given[own], **source.attributes)]
        results = ir.inline(old, body, given)
    inputs = (*node.inputs[:port], *captured, *node.inputs[port + 1 :])
    return tuple(_loop_with(node, body, inputs, results)[: len(node.outputs)])


SEQUENCES = RuleSet(pick_from_sequence, count_sequence, join_sequence, stack_loop_list, split_inside_loop)
