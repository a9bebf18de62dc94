"""Edit a stream's graph so that GroupQueryAttention extends its caches in place, in buffers with room to spare."""

from __future__ import annotations

from collections.abc import Mapping

from glassine.api.carrying import TOTAL
from glassine.ir import Graph, Node, Value, clone
from glassine.lower.native.attention import decoding
from glassine.ops.nn.microsoft_attention import GroupQueryAttention
from glassine.rewrite.commit import discard


def with_caches_in_place(source: Graph, carried: Mapping[str, str]) -> Graph:
    """Return a copy without the `carried` outputs that are caches. It writes to their inputs instead."""
    graph = clone(source)[0]
    for node in list(graph):
        if node.control_predecessors or node.control_successors:
            continue
        if node.op is GroupQueryAttention and _owns_its_caches(node, carried):
            _attend_in_place(graph, node)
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


def _replace(graph: Graph, node: Node, result: Value) -> None:
    result.producer.name, result.producer.origins = node.name, node.origins
    graph.replace_uses(node.output, result)
    discard([node])
