"""One product in place of several that read the same rows, such as the queries, keys and values of attention.

Products that take an epilogue stay apart. Merging the gate and the up projection of an MLP gains nothing, since their
Mul would then need a pass of its own.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from glassine import ops
from glassine.dtypes import f32
from glassine.ir import Node, Value
from glassine.lower.auction import Context
from glassine.lower.promise import weights_need_plain_sums
from glassine.rewrite import RuleSet, Visit, substitute


class _Projection(NamedTuple):
    """A product with constant weights, and the Add of its bias if it has one."""

    product: Node
    last: Node
    weights: np.ndarray
    bias: np.ndarray | None


def merged_projections(context: Context) -> RuleSet:
    """Return the pass that multiplies by the weights side by side, and takes each result as a view."""

    joined: dict[Hashable, tuple[np.ndarray, Sequence[np.ndarray]]] = {}

    def side_by_side(parts: Sequence[np.ndarray]) -> np.ndarray:
        """Join weights once, so that layers and branches which share them share the result too."""
        key = tuple((w.ctypes.data, w.shape, w.strides) for w in parts)
        if key not in joined:
            joined[key] = np.concatenate(parts, axis=1), parts  # kept, so that their addresses stay theirs
        return joined[key][0]

    def merge_projections(node: Node, visit: Visit) -> None:
        """Merge the products that read one value and that only have their heads split afterwards."""
        if node.op is not ops.MatMul or _projection(node) is None:
            return
        x, precision = node.input(0), context.precision(node)
        siblings = (user for user, port in x.uses if port == 0 and user.op is ops.MatMul)
        group = [p for user in siblings if context.precision(user) == precision and (p := _projection(user))]
        # A format is chosen by looking at the weights, and must not miss what one of the parts needs.
        if len(group) < 2 or any(weights_need_plain_sums(p.weights.T) for p in group):
            return
        merged = ops.MatMul(x, side_by_side([p.weights for p in group]))
        product = merged.producer
        if any(p.bias is not None for p in group):
            nothing = np.float32(-0.0)  # adding it changes no bit
            merged += np.hstack([np.full(p.weights.shape[1], nothing) if p.bias is None else p.bias for p in group])
        start = 0
        for p in group:
            origins, stop = (p.product.origins.copy(), p.last.origins.copy()), start + p.weights.shape[1]
            if not substitute(p.last, ops.Slice(merged, [start], [stop], [-1]), visit):
                return
            product.origins |= origins[0]
            merged.producer.origins |= origins[1]
            start = stop

    return RuleSet(merge_projections)


def _projection(product: Node) -> _Projection | None:
    """Describe a MatMul, unless merging would cost it an epilogue."""
    x, weights = product.input(0), product.input(1).constant
    if weights is None or weights.ndim != 2 or not weights.size or not x.has_shape or x.dtype is not f32:
        return None
    last, bias = product, None
    if product.output.has_one_use and (adder := _only_reader(product.output)).op is ops.Add:
        last, bias = adder, adder.input(adder.input(0) is product.output).constant
        if bias is None or bias.shape != weights.shape[1:]:
            return None
    is_free = not any(node.control_predecessors or node.control_successors for node in (product, last))
    is_split = not last.output.exports and all(user.op is ops.Reshape for user in last.output.consumers)
    return _Projection(product, last, weights, bias) if is_free and is_split else None


def _only_reader(value: Value) -> Node:
    return next(iter(value.consumers))
