"""Attention whose heads a model merges into the batch, as `torch.bmm` wants them, and splits again to add a mask.

With one shape throughout it can be fused, its padding can be skipped, and no head is copied.
"""

from __future__ import annotations

from glassine import dims, ops
from glassine.dims import Shape
from glassine.ir import Node, Value
from glassine.lower.obstacles import ports
from glassine.lower.rewrites.rows.editing import Editor
from glassine.passes.heads import swap_last
from glassine.rewrite import RuleSet, rule

_BETWEEN = ops.Reshape, ops.Softmax, ops.Add, ops.Mul, ops.Div, ops.Where
_LONGEST = 10


@rule(ops.MatMul, reach=0)
def split_merged_heads(node: Node) -> Value | None:
    """Give both products of attention, and all between them, the axes of the batch that its mask has."""
    chain = _back_to_product(node.input(0), _LONGEST)
    if not chain or not {ops.Softmax, ops.Reshape} <= {each.op for each in chain} or not _has_matrices(node):
        return None
    batch = max((each.output.shape[:-2] for each in chain), key=len)
    steps = [each for each in (*chain, node) if each.op is not ops.Reshape]
    if not all(_can_split(x, each, batch) for each in steps for x in filter(None, each.inputs)):
        return None
    assert node.graph is not None
    editor, made = Editor(node.graph), dict[Value, Value]()
    for each in (*chain, node):
        if each.op is ops.Reshape:
            made[each.output] = made[each.input(0)]
            continue
        operands = (made.get(x) or _split(x, each, batch, editor) for x in filter(None, each.inputs))
        made[each.output] = each.op(*operands, **({"axis": -1} if each.op is ops.Softmax else {}))
    return editor.reshape(made[node.output], node.output.shape)


@rule(ops.Reshape, reach=1)
def undo_reshape(node: Node) -> Value | None:
    """A reshape to the shape before the last is that value."""
    before = node.input(0).producer
    if before.op is not ops.Reshape or not all(x.has_shape for x in (before.input(0), node.output)):
        return None
    return before.input(0) if before.input(0).shape == node.output.shape and not node.symbols else None


def _has_matrices(node: Node) -> bool:
    return all(x.has_shape for x in ports(node)) and min(node.input(0).rank, node.input(1).rank) >= 3


def _back_to_product(scores: Value, most: int) -> list[Node]:
    """Return the nodes from a MatMul to `scores`, if nothing else reads them and they keep each matrix whole."""
    node = scores.producer
    if not most or not scores.has_one_use or node.op not in (ops.MatMul, *_BETWEEN) or node.symbols:
        return []
    if node.control_predecessors or node.control_successors or not all(x.has_shape for x in ports(node)):
        return []
    if node.op is ops.MatMul:
        return [node] if _has_matrices(node) else []
    if node.op is ops.Softmax and (node.attributes["axis"] + 1) % max(scores.rank, 1):
        return []
    for x in filter(None, node.inputs[:1] if node.op is ops.Reshape else node.inputs):
        is_whole = x.shape[-2:] == scores.shape[-2:] if node.op is ops.Reshape else x.shape == scores.shape
        if is_whole and x.tensor.size == scores.tensor.size and (chain := _back_to_product(x, most - 1)):
            return [*chain, node]
    return []


def _is_shared(x: Value, reader: Node, batch: Shape) -> bool:
    """Say whether an operand broadcasts against `batch` as it does against that of its reader."""
    own = x.shape[:-2]
    while own and own[0] == 1:
        own = own[1:]
    fits = x.rank <= len(batch) + 2 and batch[len(batch) - len(own) :] == own
    return reader.output.shape[:-2] == batch or (fits and reader.output.shape[-2 - len(own) : -2] == own)


def _can_split(x: Value, reader: Node, batch: Shape) -> bool:
    is_batch = dims.prod(reader.output.shape[:-2]) == dims.prod(batch)
    return is_batch and (_is_shared(x, reader, batch) or x.shape[:-2] == reader.output.shape[:-2])


def _split(x: Value, reader: Node, batch: Shape, editor: Editor) -> Value:
    """Return an operand with these axes for its batch, from before they were merged if they were."""
    if _is_shared(x, reader, batch):
        return x
    node, shape = x.producer, (*batch, *x.shape[-2:])
    if node.op is ops.Reshape and node.input(0).has_shape and node.input(0).shape == shape:
        return node.input(0)
    if node.op is ops.Transpose and node.attributes["perm"] == swap_last(x.rank) and x.has_one_use:
        return ops.Transpose(_split(node.input(0), reader, batch, editor), perm=swap_last(len(shape)))
    return editor.reshape(x, shape)


MERGED_HEADS = RuleSet(split_merged_heads, undo_reshape)
