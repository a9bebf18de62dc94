"""Shape arithmetic: read each size once, from where it first appears, and make constants of what needs no reading."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.dtypes import TensorType, i64
from glassine.ir import Graph, Input, Node, Value
from glassine.ops import Concat, Expand, Gather, Reshape, Shape, Slice
from glassine.ops.common import elements, integers
from glassine.rewrite import Visit, rule, substitute

_END = np.iinfo(np.int64).max
_MAX_ANCESTORS = 64


class _Sizes:
    """Where the symbolic sizes of one graph can be had."""

    def __init__(self, graph: Graph) -> None:
        self.ahead = set(graph.nodes)
        """The nodes of the graph as it was that have not been visited. Nothing that follows them has been either."""
        self.sources: dict[Dim, Value] = {}
        """For each size, the input that has it as an axis, or the result of the node that measures it."""
        self.inputs = {value.shape: value for value in reversed(graph.inputs) if value.has_shape}
        """The first input of each shape."""
        self.holders: dict[Hashable, Value] = {}
        """The first value seen with each symbolic contents."""
        for value in graph.inputs:
            self.add_source(value, value.shape if value.has_shape else ())

    def add_source(self, value: Value, sizes: Sequence[Dim]) -> None:
        for size in sizes:
            if size not in self.sources or self.sources[size].graph is None:
                self.sources[size] = value

    def source_of(self, size: Dim) -> Value | None:
        source = None if isinstance(size, int) else self.sources.get(size)
        return source if source and source.graph is not None and source.has_shape and size in source.shape else None

    def may_follow(self, node: Node, other: Node) -> bool:
        """Say whether `other`, which has been visited, might depend on `node`."""
        if self.ahead.issuperset(node.successors):
            return False
        pending, seen = [other], {other}
        while pending and node not in seen and len(seen) < _MAX_ANCESTORS:
            pending += (found := [before for before in pending.pop().predecessors if before not in seen])
            seen.update(found)
        return bool(pending) or node in seen


def share_sizes(node: Node, visit: Visit) -> None:
    """Take a value made of sizes from an earlier one that holds the same, or from the shapes of the graph's inputs.

    A Shape that reads an intermediate value would be a second use of it, which blocks every fusion across it.
    """
    known = visit.state.get(share_sizes) or visit.state.setdefault(share_sizes, _Sizes(visit.graph))
    known.ahead.discard(node)
    if node.symbols and not visit.graph.facts.equal:
        for value in filter(lambda value: value.has_shape, node.outputs):
            known.add_source(value, [size for size in value.shape if dims.as_symbol(size) in node.symbols])
    if len(node.outputs) != 1 or (key := _contents(node.output)) is None or node.control_predecessors:
        return
    if not node.op.is_pure or node.regions:
        return
    holder = known.holders.get(key)
    is_stale = holder is None or holder.graph is None or _contents(holder) != key
    # Trading a direct reading for an indirect one would have its readers rebuilt, and so on for ever.
    if holder is None or is_stale or (_is_direct(node) and not _is_direct(holder.producer)):
        holder = known.holders[key] = node.output
    if holder is not node.output and not known.may_follow(node, holder.producer):
        substitute(node, holder, visit)
    elif node.op is not Input and node.output.dtype is i64 and not _is_direct(node):
        substitute(node, _read_from_sources(node, known), visit)


@rule(Reshape)
def fold_reshape_target(node: Node) -> Value | None:
    """Give a Reshape a constant target, where 0 and -1 can say what it computes."""
    x, shape = node.inputs
    assert x is not None and shape is not None
    if shape.constant is not None or not node.output.has_shape or (entries := elements(shape.tensor)) is None:
        return None
    source = x.shape if x.has_shape else ()
    copies = [source[axis : axis + 1] == (entry,) for axis, entry in enumerate(entries)]
    result = [source[axis] if copies[axis] else size for axis, size in enumerate(node.output.shape)]
    return reshape_by_constant(x, result, entries.index(-1) if -1 in entries else None)


def reshape_by_constant(x: Value, result: Sequence[Dim], rest: int | None = None) -> Value | None:
    """Reshape `x` to `result` with a constant target, if one is right for all sizes. Axis `rest` was -1 already."""
    assert x.graph is not None
    source = x.shape if x.has_shape else ()
    target = [
        size if isinstance(size, int) and size else 0 if source[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(result)
    ]
    if -1 in target:
        # Beside an axis that may be empty, -1 is undefined in ONNX. Our own Reshape cancels copied axes first.
        is_defined = 0 not in target or target.index(-1) == rest or x.graph.facts.optimistic
        if target.count(-1) > 1 or not is_defined or 0 in result:
            return None
    return Reshape(x, np.array(target, np.int64))


@rule(Expand)
def fold_expand_target(node: Node) -> Value | None:
    """To expand an axis to the size that it has already is to expand it to 1."""
    x, shape = node.inputs
    assert x is not None and shape is not None
    if shape.constant is not None or not x.has_shape or (entries := shape.tensor.sizes) is None:
        return None
    present = ((1,) * len(entries) + x.shape)[x.rank :]
    target = [1 if entry == size else entry for entry, size in zip(entries, present)]
    return Expand(x, np.array(target, np.int64)) if all(isinstance(size, int) for size in target) else None


@rule(Slice)
def fold_slice_ends(node: Node) -> Value | None:
    """A slice that ends at the size of its axis runs to the end."""
    x, starts, ends, axes, steps = (*node.inputs, None, None)[:5]
    assert x is not None and ends is not None
    if ends.constant is not None or ends.dtype is not i64 or not x.has_shape or (lasts := ends.tensor.sizes) is None:
        return None
    if (chosen := range(len(lasts)) if axes is None else integers(axes.tensor)) is None:
        return None
    folded = [_END if last == x.shape[axis] else last for axis, last in zip(chosen, lasts)]
    is_forward = steps is None or (steps.constant is not None and (steps.constant > 0).all())
    if not is_forward or not all(isinstance(last, int) for last in folded):
        return None
    return Slice(x, starts, np.array(folded, np.int64), axes, steps)


def _contents(value: Value) -> Hashable | None:
    """Return what identifies a value whose elements are all known, and not all numbers."""
    found = value.type
    if not isinstance(found, TensorType) or found.contents is None or found.constant is not None:
        return None
    sizes = found.sizes
    return sizes and (found.dtype, found.known_shape, sizes)


def _is_direct(node: Node) -> bool:
    """Say whether `node` is the shape of a source, or picks from one."""
    first = node.inputs[0] if node.inputs else None
    if first is not None and node.op is Gather and first.producer.op is Shape:
        return _is_direct(first.producer)
    return first is not None and node.op is Shape and (first.producer.op is Input or bool(first.producer.symbols))


def _read_from_sources(node: Node, known: _Sizes) -> Value | None:
    sizes = node.output.tensor.sizes
    assert sizes is not None and node.graph is not None
    whole = known.inputs.get(sizes)
    if whole is not None and whole.graph is not None and whole.shape == sizes and node.output.rank == 1:
        return Shape(whole)
    sources = [known.source_of(size) for size in sizes]
    if (source := sources[0]) is not None and all(other is source for other in sources):
        if source.shape == sizes and node.output.rank == 1:
            return Shape(source)
        axes = np.array([source.shape.index(size) for size in sizes], np.int64)
        return Gather(Shape(source), axes.reshape(node.output.tensor.contents.shape))  # type: ignore[union-attr]
    # Piecing a shape together takes more nodes, which cost nothing only once they are compiled.
    if node.op is not Shape or not node.graph.facts.optimistic:
        return None
    if not all(source or isinstance(size, int) for source, size in zip(sources, sizes)):
        return None
    pieces = (Gather(Shape(x), [x.shape.index(size)]) if x else [size] for x, size in zip(sources, sizes))
    return Concat(*pieces, axis=0)
