"""Plans written by hand from registered operators: their steps, their checks and their kernels."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from glassine import ir
from glassine.dtypes import TensorType, Type
from glassine.errors import SchemaError, ShapeError, UnsupportedError
from glassine.ir.typecheck import check_node
from glassine.runtime.plan import OperatorStep, Plan, Step

Function = Callable[[list[Any]], list[Any]]


def apply(
    op: ir.Op | str,
    inputs: Sequence[str | None],
    outputs: Sequence[str | None],
    attributes: Mapping[str, Any] | None = None,
    *,
    name: str = "",
    after: Sequence[Step] = (),
) -> OperatorStep:
    """Return the step that applies a registered operator to named slots. By default it is named after its output."""
    name = name or next(filter(None, outputs), "")
    ports = {"inputs": tuple(inputs), "outputs": tuple(outputs)}
    return OperatorStep(op=op, name=name, attributes=dict(attributes or {}), after=tuple(after), **ports)  # type: ignore[arg-type]


def kernels_of(plan: Plan, values: Mapping[str, Any]) -> dict[Step, Function]:
    """Check each `OperatorStep` against its schema, as far as `values` tell the types, and return how to run it."""
    graph = ir.Graph()  # validators and type rules are written for nodes
    latest: dict[str, ir.Value] = {}
    nodes: dict[Step, ir.Node] = {}

    def value_of(name: str) -> ir.Value:
        if name not in latest:
            declared = plan.slots[name].type if name in plan.slots else None
            latest[name] = graph.add_input(name, declared or _type_of(values.get(name)))
        return latest[name]

    for step in plan.walk():
        if not isinstance(step, OperatorStep):
            continue
        op = ir.lookup(step.op) if isinstance(step.op, str) else step.op
        inputs = [None if name is None else value_of(name) for name in step.inputs]
        node = nodes[step] = ir.Node(op, inputs, dict(step.attributes), outputs=len(step.outputs), name=step.name)
        graph.add(node)
        for other in step.after:
            if other in nodes:
                node.add_control_predecessor(nodes[other])
        _check(step, node)
        with contextlib.suppress(ShapeError):  # the workspace may hold other shapes by the time of the run
            graph.infer(node)
        for name, value in zip(step.outputs, node.outputs):
            if name is not None:
                value.name, latest[name] = name, value
    return {step: functools.partial(_run, node) for step, node in nodes.items()}


def _check(step: OperatorStep, node: ir.Node) -> None:
    schema = check_node(node)
    if len(step.outputs) < schema.outputs[0]:
        raise SchemaError(f"{step} has {len(step.outputs)} outputs, but takes at least {schema.outputs[0]}")
    if "cpu" not in node.op.kernels:
        raise UnsupportedError(f"{step} has no kernel for the CPU")
    for i, read in enumerate(step.inputs):
        for j, written in enumerate(step.outputs):
            if read is not None and read == written and (i, j) not in schema.in_place:
                raise SchemaError(f'{step} uses "{read}" as input {i} and output {j}, which may not share storage')


def _type_of(value: Any) -> Type | None:
    return TensorType.of(value).with_shape(value.shape) if isinstance(value, np.ndarray) else None


def _run(node: ir.Node, inputs: list[Any]) -> list[Any]:
    """Run a node's kernel. One that gives nothing leaves an in-place output as it is, and any other empty."""
    for value, given in zip(node.inputs, inputs):
        if value is not None:
            value.type = _type_of(given)
    for value in node.outputs:
        value.type = None
    if check_node(node).infer is not None:
        results = ir.evaluate(node, inputs)
    elif (given := node.op.kernels["cpu"](*inputs, **node.attributes)) is None:
        by_name = {value.name: given for value, given in zip(node.inputs, inputs) if value is not None}
        results = [by_name.get(value.name) for value in node.outputs]
    else:
        results = list(given) if isinstance(given, tuple) else [given]
    for value, result in zip(node.outputs, results):
        value.type = _type_of(result)
    return results
