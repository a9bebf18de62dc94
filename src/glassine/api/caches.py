"""Edit a stream's graph so that its key-value caches grow in place, in buffers that are longer than their contents."""

from __future__ import annotations

from collections.abc import Mapping

from glassine import dims, ops
from glassine.api.carrying import FILLED, GROWTH, TOTAL
from glassine.dtypes import f32
from glassine.ir import Graph, Node, Value, clone
from glassine.lower.native.attention import decoding
from glassine.lower.operators import Append, Filled
from glassine.ops.common import replaced
from glassine.ops.nn.microsoft_attention import GroupQueryAttention
from glassine.rewrite.commit import discard


def with_caches_in_place(source: Graph, carried: Mapping[str, str]) -> Graph:
    """Return a copy without the `carried` outputs that are caches. It writes to their inputs instead."""
    graph = clone(source)[0]
    fed = (x for x in graph.inputs if x.has_shape and x.name not in carried.values())
    told = {size for x in fed if x.producer.attributes["default"] is None for size in map(dims.as_symbol, x.shape)}
    for node in list(graph):
        if node.control_predecessors or node.control_successors:
            continue
        if node.op is GroupQueryAttention and _owns_its_caches(node, carried):
            _attend_in_place(graph, node)
        elif node.op is ops.Concat and _extends_a_cache(node, carried, told):
            _append_in_place(graph, node)
    return graph


def _is_carried(past: Value, present: Value, carried: Mapping[str, str]) -> bool:
    is_input = past.graph is not None and past in past.graph.inputs
    return is_input and not past.exports and [carried.get(name) for name in present.exports] == [past.name]


def _owns_its_caches(node: Node, carried: Mapping[str, str]) -> bool:
    """Say whether nothing but this node sees its caches."""
    if decoding.has_no_kernel(node) or len(node.outputs) != 3:
        return False
    return all(
        past is not None and _is_carried(past, present, carried) and past.has_one_use and not present.uses
        and not isinstance(past.shape[2], int)
        for past, present in zip(node.inputs[decoding.PAST], node.outputs[1:])
    )  # fmt: skip


def _attend_in_place(graph: Graph, node: Node) -> None:
    width, total = node.output.shape[-1] // node.attributes["num_heads"], node.input(decoding.TOTAL)
    for past, present in zip(filter(None, node.inputs[decoding.PAST]), node.outputs[1:]):
        graph.set_output(next(iter(present.exports)), None)
        past.type = past.tensor.with_shape((past.shape[0], node.attributes["kv_num_heads"], past.shape[2], width))
    if not any(name.endswith(TOTAL) for name in total.exports):
        graph.set_output(node.input(decoding.PAST.start).name + TOTAL, total)
    _replace(graph, node, decoding.in_place(node))


def _extends_a_cache(node: Node, carried: Mapping[str, str], told: set[dims.Symbol | None]) -> bool:
    """Say whether a Concat gives an input's next value, and its growth follows from the sizes `told` by a feed."""
    if len(node.inputs) != 2 or not all(x is not None and x.has_shape and x.dtype is f32 for x in node.inputs):
        return False
    past = node.input(0)
    if not _is_carried(past, node.output, carried) or past.producer.attributes["default"] is not None:
        return False
    length, growth = (x.shape[node.attributes["axis"]] for x in (past, node.input(1)))
    return dims.as_symbol(length) is not None and told.issuperset(dims.symbols_of(growth))


def _append_in_place(graph: Graph, node: Node) -> None:
    past, axis = node.input(0), node.attributes["axis"] % node.output.rank
    graph.set_output(next(iter(node.output.exports)), None)
    readers = [(reader, port) for reader, port in past.uses if reader is not node]
    filled = graph.add_input(past.name + FILLED, f32[(*past.shape, 0)])
    past.type = f32[replaced(past.shape, axis, dims.symbol(f"room in {past.name}"))]
    if readers:
        contents = Filled(past, filled, axis=axis)
        for reader, port in readers:
            reader.set_input(port, contents)
    present, growth = Append(past, filled, node.input(1), axis=axis)
    graph.set_output(past.name + GROWTH, growth)
    _replace(graph, node, present)


def _replace(graph: Graph, node: Node, result: Value) -> None:
    result.producer.name, result.producer.origins = node.name, node.origins
    graph.replace_uses(node.output, result)
    discard([node])
