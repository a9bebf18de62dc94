"""Compute nodes and graphs with the NumPy references: the constant folder, the fallback and the test oracle."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from glassine.dtypes import TensorType
from glassine.errors import GlassineError, InputError, RunError, UnsupportedError
from glassine.guards import describe_problem
from glassine.ir.graph import Graph, Input, Node, Value
from glassine.ir.order import order
from glassine.ir.sizes import Facts, Scope
from glassine.ir.typecheck import apply_rule

checkpoint: ContextVar[Callable[[], None]] = ContextVar("checkpoint", default=lambda: None)
"""Called before each node and each run of a region. It raises to cancel, so that no `Loop` is beyond stopping."""

region_hook: ContextVar[Callable[[Graph, Sequence[Any]], list[Any] | None] | None] = ContextVar(
    "region_hook", default=None
)
"""A function that may run each region instead, so that a tool can follow branches and loops. `None` declines."""


@functools.singledispatch
def call_kernel(kernel: Any, node: Node, inputs: Sequence[Any], types: Sequence[Any]) -> Any:
    """Apply a CPU kernel to arrays, given the types of its results. A backend registers its own kind of kernel."""
    return kernel(*inputs, **node.attributes)


def evaluate(node: Node, inputs: Sequence[Any]) -> list[Any]:
    """Return the outputs of `node` for these inputs. Any failure is a `GlassineError` that names the node.

    The type rule runs first, on the real shapes: it gives the better message, and references need not repeat its
    checks. A reference returns a tuple for several outputs; a list is one output, a sequence.
    """
    reference = node.op.kernels.get("cpu")
    if reference is None:
        raise UnsupportedError(f"{node} has no kernel for the CPU")
    types: list[Any] = [TensorType.of(x) if isinstance(x, np.ndarray) else None for x in inputs]
    only_tensors = all((t is None) == (value is None) for t, value in zip(types, node.inputs))
    is_typed = only_tensors and node.op.schema and node.op.schema.infer and not node.regions
    inferred = apply_rule(Scope(node, Facts()), types) if is_typed else []
    try:
        with np.errstate(all="ignore"):
            results = call_kernel(reference, node, inputs, inferred)
        results = results if isinstance(results, tuple) else (results,)
        if len(results) < len(node.outputs):
            raise RunError(f"its kernel gave {len(results)} outputs, not {len(node.outputs)}")
        return [_conform(result, value) for result, value in zip(results, node.outputs)]
    except Exception as error:
        if node.regions and isinstance(error, GlassineError):
            raise
        problem = str(error) if isinstance(error, GlassineError) else f"{type(error).__name__}: {error}"
        operands = [(value.name, t) for value, t in zip(node.inputs, types) if value is not None]
        raise RunError(describe_problem(str(node), problem, operands)) from error


def run_region(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    """Return the outputs of `graph` for its inputs in order. Values are freed at their last use."""
    if (run := region_hook.get()) is not None and (results := run(graph, inputs)) is not None:
        return results
    values: dict[Value, Any] = dict(zip(graph.inputs, inputs))
    nodes = [node for node in order(graph) if node.op is not Input]
    uses = Counter(value for node in nodes for value in node.inputs)
    checkpoint.get()()
    for node in nodes:
        checkpoint.get()()
        values.update(zip(node.outputs, evaluate(node, [value and values[value] for value in node.inputs])))
        for value in filter(None, node.inputs):
            uses[value] -= 1
            if not uses[value] and not value.exports:
                del values[value]
    return [values[value] for value in graph.outputs.values()]


def interpret(graph: Graph, feed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the outputs of `graph` by name. The feed is taken as it is, unchecked."""
    for value in graph.inputs:
        if value.name not in feed and value.producer.attributes["default"] is None:
            raise InputError(f'input "{value.name}" is missing')
    inputs = [feed.get(value.name, value.producer.attributes["default"]) for value in graph.inputs]
    return dict(zip(graph.outputs, run_region(graph, inputs)))


def _conform(result: Any, value: Value) -> Any:
    """Turn NumPy's scalars into arrays, and round what a reference computed in a wider dtype than the declared."""
    if not isinstance(value.type, TensorType):
        return result
    array = np.asarray(result)

    return array.astype(value.type.dtype.numpy, copy=False)
