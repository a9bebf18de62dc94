"""`After`: a value that is ready only once the node's control predecessors have run."""

from __future__ import annotations

from typing import Any

from glassine.dtypes import TensorType, Type
from glassine.errors import RunError, SchemaError
from glassine.ir.graph import Node
from glassine.ir.op import INTERNAL, op
from glassine.ir.sizes import current_node


def _has_a_model(node: Node) -> None:
    first = next(iter(node.control_predecessors), None)
    if not any(node.inputs[:1]) and (first is None or not first.outputs):
        raise SchemaError("it needs an input, or a control predecessor with an output")


@op(domain=INTERNAL, outputs=(1, 1), validator=_has_a_model)
def After(*inputs: Type) -> Type | None:
    """Pass on the first input. With no inputs, take the type of the first control predecessor and carry no data."""
    model = inputs[0] if inputs else next(iter(current_node().control_predecessors)).output.type
    return model.with_shape(model.known_shape) if isinstance(model, TensorType) else model


@After.reference
def _(*inputs: Any) -> tuple[Any]:
    if not inputs:
        raise RunError("it has no input to pass on; give it the value that must wait")
    return (inputs[0],)
