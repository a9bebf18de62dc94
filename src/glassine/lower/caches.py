"""Key-value caches that a model extends with a concatenation, and their views of buffers with room to grow.

Such a cache and the output that extends it have strides that follow from `ROOM`. So one plan serves a caller who wants
dense arrays, and one who lends a single roomy buffer for both, in which nothing is copied but the new positions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from glassine import dims
from glassine.dims import Shape
from glassine.ir import Graph, Value
from glassine.jit import Tensor
from glassine.lower.fusion import Group
from glassine.ops.common import replaced
from glassine.runtime.plan import with_room

_LEAST_RANK = 3


def growing_caches(graph: Graph, groups: Sequence[Group]) -> dict[Value, tuple[Group, int]]:
    """Return the inputs that one output extends, each with the group that does so and the axis."""
    caches: dict[Value, tuple[Group, int]] = {}
    inputs = set(graph.inputs)
    for group in groups:
        axis, node = group.choice.offer.joins_along if group.choice else None, group.leader
        if axis is None or len(group.nodes) > 1 or len(node.inputs) != 2 or len(node.output.exports) != 1:
            continue
        past = node.input(0)
        if past not in inputs or past.exports or past is node.input(1) or past.rank < _LEAST_RANK:
            continue
        if dims.as_symbol(past.shape[axis]) and past.producer.attributes["default"] is None:
            caches.setdefault(past, (group, axis))
    return caches


def roomy_shape(value: Value, axis: int) -> Shape:
    """Return the shape of a cache's buffer."""
    return replaced(value.shape, axis, with_room(value.shape[axis]))


def contents(buffer: str, value: Value, axis: int) -> Tensor:
    """Return a cache as a view of its buffer."""
    return replace(Tensor.dense(buffer, value.dtype, roomy_shape(value, axis)), shape=value.shape)
