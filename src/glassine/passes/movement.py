"""Operators that only move elements: drop those that move none, and merge those that follow each other."""

from __future__ import annotations

import numpy as np

from glassine.ir import Node, Value
from glassine.ops import (
    Concat,
    Expand,
    Flatten,
    Gather,
    Pad,
    Reshape,
    Slice,
    Split,
    Squeeze,
    Tile,
    Transpose,
    Unsqueeze,
)
from glassine.ops.common import Axes, integers
from glassine.ops.movement import slice_ranges
from glassine.ops.shapes import permutation
from glassine.passes.sizes import reshape_by_constant
from glassine.rewrite import rule

_RESHAPES = (Reshape, Flatten, Squeeze, Unsqueeze)


def same_shape(a: Value, b: Value) -> bool:
    """Say whether two values are known to have one shape in every run."""
    return a.has_shape and b.has_shape and a.shape == b.shape


@rule(*_RESHAPES, Expand, Tile, Slice, Split, Pad, reach=1)
def remove_idle_movement(node: Node) -> Value | None:
    """These operators change nothing if they keep the shape, unless they reverse or shift."""
    x, *others = node.inputs
    assert x is not None
    if len(node.outputs) != 1 or not same_shape(x, node.output):
        return None
    if node.op is Pad:
        return x if (pads := others[0] and others[0].constant) is not None and not pads.any() else None
    steps = others[3] if node.op is Slice and len(others) == 4 else None
    return x if steps is None or (steps.constant is not None and (steps.constant > 0).all()) else None


@rule(lambda x, perm: Transpose(x, perm=perm))
def remove_idle_transpose(x: Value, perm: Axes | None) -> Value | None:
    """A transpose that keeps every axis in its place is none."""
    return x if x.has_shape and permutation(perm, x.rank) == tuple(range(x.rank)) else None


@rule(lambda x, inner, outer: Transpose(Transpose(x, perm=inner), perm=outer), shared=True)
def merge_transposes(x: Value, inner: Axes | None, outer: Axes | None) -> Value | None:
    """Two transposes are one, or none."""
    if not x.has_shape:
        return None
    perm = tuple(permutation(inner, x.rank)[axis] for axis in permutation(outer, x.rank))
    return x if perm == tuple(range(x.rank)) else Transpose(x, perm=perm)


@rule(*_RESHAPES, reach=2)
def merge_reshapes(node: Node) -> Value | None:
    """Of two changes of shape only the second matters. A 0 in its target refers to the shape between them."""
    middle, result = node.inputs[0], node.output
    if middle is None or middle.producer.op not in _RESHAPES or (x := middle.producer.inputs[0]) is None:
        return None
    if same_shape(x, result):
        return x
    if node.op is Reshape and (target := node.inputs[1]) is not None:
        if node.attributes["allowzero"] or (target.constant is not None and target.constant.all()):
            return Reshape(x, target, **node.attributes)
    elif not middle.has_one_use:
        return None
    if node.op is middle.producer.op is Unsqueeze and result.has_shape:
        first, second = (integers(step.inputs[1].tensor) for step in (middle.producer, node))  # type: ignore[union-attr]
        if first is not None and second is not None:
            added = {axis % result.rank for axis in second}
            kept = [axis for axis in range(result.rank) if axis not in added]
            return Unsqueeze(x, np.array(sorted(added | {kept[axis] for axis in first}), np.int64))
    return reshape_by_constant(x, result.shape) if result.has_shape and not node.symbols else None


@rule(Concat, reach=1)
def simplify_concat(node: Node) -> Value | None:
    """Empty parts add nothing, a Concat within a Concat needs no node, and one part is the whole."""
    if not all(part is not None and part.has_shape for part in node.inputs):
        return None
    rank = node.output.rank
    axis = node.attributes["axis"] % rank
    parts: list[Value | None] = []
    for part in filter(None, node.inputs):
        inner = part.producer
        if (
            inner.op is Concat
            and inner.attributes["axis"] % rank == axis
            and part.has_one_use
            and len(inner.inputs) < 16
        ):
            parts += inner.inputs
        elif part.shape[axis] != 0:
            parts.append(part)
    if len(parts) == 1:
        return parts[0]
    return Concat(*parts, axis=axis) if parts and tuple(parts) != node.inputs else None


@rule(Slice, reach=1)
def merge_slices(node: Node) -> Value | None:
    """Slices of different axes are one slice."""
    middle = node.inputs[0]
    if middle is None or middle.producer.op is not Slice or not middle.has_one_use or not middle.has_shape:
        return None
    first, second = _bounds(middle.producer, middle.rank), _bounds(node, middle.rank)
    if first is None or second is None or set(first[2]) & set(second[2]):
        return None
    return Slice(middle.producer.inputs[0], *(np.array(a + b, np.int64) for a, b in zip(first, second)))


@rule(Gather, Slice, reach=1)
def pick_from_concat(node: Node) -> Value | None:
    """To take one whole part out of a list of sizes is to have that part."""
    whole, *others = node.inputs
    if whole is None or whole.producer.op is not Concat or not whole.has_shape or whole.rank != 1:
        return None
    if not node.output.has_shape or node.output.rank != 1 or not whole.tensor.is_static:
        return None
    if node.op is Slice:
        ranges = slice_ranges(whole.tensor, *(value and value.tensor for value in others))  # type: ignore[arg-type]
        start = ranges[0].start if ranges and ranges[0].step == 1 else None
    else:
        indices = others[0] and others[0].constant
        start = int(indices.item()) if indices is not None and indices.size == 1 else None
    for part in filter(None, whole.producer.inputs) if isinstance(start, int) else ():
        if start == 0 and part.shape == node.output.shape:
            return part
        start -= part.shape[0]  # type: ignore[operator]
    return None


def _bounds(node: Node, rank: int) -> list[Axes] | None:
    """Return the starts, ends, axes and steps of a Slice, if they are constants."""
    given = (*node.inputs[1:], None, None)[:4]
    starts, ends, axes, steps = listed = [value and integers(value.tensor) for value in given]
    if starts is None or ends is None or any(value and found is None for value, found in zip(given, listed)):
        return None
    return [starts, ends, tuple(axis % rank for axis in axes or range(len(starts))), steps or (1,) * len(starts)]
