"""Nodes whose operator nobody registered. They can be edited around and written back, but not run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from glassine.dtypes import TensorType, Type
from glassine.errors import SchemaError
from glassine.ir.graph import Node
from glassine.ir.op import INTERNAL, op
from glassine.ir.sizes import current_node, fresh

_RESERVED = ("original_type", "domain", "outputs")


@op(domain=INTERNAL, random=True)
def FrameworkOp(*inputs: Type | None, original_type: str, domain: str = "", **own: Any) -> tuple[Type | None, ...]:
    """An unknown operator. Its outputs keep the dtypes and ranks that were declared for them, and no sizes."""
    declared = [value.type for value in current_node().outputs] or [None] * own.get("outputs", 1)
    return tuple(
        t.with_shape(tuple(fresh() for _ in t.shape)) if isinstance(t, TensorType) and t.known_shape else t
        for t in declared
    )


def effective_type(node: Node) -> str:
    """Return the name of the operator that `node` applies, looking through a `FrameworkOp`."""
    if node.op is not FrameworkOp:
        return node.op.name
    if "original_type" not in node.attributes:
        raise SchemaError(f'{node} lacks its attribute "original_type"')
    return node.attributes["original_type"]


def wrap_attributes(original_type: str, domain: str, own: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes of a wrapper. One of `own` whose name the wrapper needs gains a leading underscore."""
    escaped = {"_" + name if name.lstrip("_") in _RESERVED else name: value for name, value in own.items()}
    return {"original_type": original_type, "domain": domain, **escaped}


def own_attributes(node: Node) -> dict[str, Any]:
    """Return the attributes of the node that a `FrameworkOp` wraps."""
    kept = {name: value for name, value in node.attributes.items() if name not in _RESERVED}
    return {name[1:] if name.lstrip("_") in _RESERVED else name: value for name, value in kept.items()}
