"""Common subexpressions: compute each value once."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from glassine.ir import Constant, Graph, Node
from glassine.rewrite import Visit, same_attribute, substitute

_SAMPLE = 64
"""An array is filed under about this many of its elements, and read in full only if those match."""


def merge_duplicates(node: Node, visit: Visit) -> None:
    """Replace a node with an earlier one that applies the same operator to the same values."""
    if not node.op.is_pure or node.control_predecessors or (key := _key(node)) is None:
        return
    candidates: list[Node] = visit.state.setdefault(merge_duplicates, {}).setdefault(key, [])
    # Since it was filed, a node may have been erased or rewired.
    candidates[:] = [twin for twin in candidates[-8:] if twin.graph is not None and twin is not node]
    twin = next((twin for twin in candidates if _is_twin(twin, node)), None)
    if twin is None or not _merge(node, twin, visit):
        candidates.append(node)


def _merge(node: Node, twin: Node, visit: Visit) -> bool:
    if node.op is not Constant or node.control_successors:
        return substitute(node, twin.outputs, visit)
    # Half the nodes of some exports are repeated constants, which have no inputs, guards or sizes to look after.
    if is_allowed := visit.allows(node):
        visit.touch(node.output.consumers)
        visit.graph.replace_uses(node.output, twin.output)
        visit.mark_deleted(node)
    return is_allowed


def _key(node: Node) -> Hashable | None:
    if node.op is Constant:
        return _fingerprint(node.attributes["value"])
    if not node.inputs:
        return None
    attributes = tuple(_fingerprint(node.attributes[name]) for name in sorted(node.attributes))
    return None if Graph in attributes else (node.op, _operands(node), len(node.outputs), attributes)


def _operands(node: Node) -> Hashable:
    return frozenset(node.inputs) if len(node.inputs) == 2 and node.op.has("commutative") else node.inputs


def _fingerprint(attribute: Any) -> Any:
    if isinstance(attribute, np.ndarray):
        sample = attribute if attribute.size <= _SAMPLE else attribute.flat[:: attribute.size // _SAMPLE + 1]
        return attribute.dtype, attribute.shape, tuple(sample.flat) if sample.dtype == object else sample.tobytes()
    if isinstance(attribute, tuple | list):
        return tuple(map(_fingerprint, attribute[:_SAMPLE]))
    return attribute if isinstance(attribute, int | float | str) else type(attribute)


def _is_twin(twin: Node, node: Node) -> bool:
    if twin.control_predecessors or _operands(twin) != _operands(node):
        return False
    mine, theirs = node.attributes, twin.attributes
    return mine.keys() == theirs.keys() and all(same_attribute(mine[name], theirs[name]) for name in mine)
