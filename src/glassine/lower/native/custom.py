"""Operators whose CPU kernel is written in the kernel language, as a user's may be.

The kernel takes each input (`None` if left out), then each output, all dense and row-major, then the attributes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from glassine.dtypes import DType, TensorType
from glassine.errors import GlassineError, SchemaError
from glassine.ir import Node
from glassine.ir.interpret import call_kernel
from glassine.jit import Kernel, Tensor, direct
from glassine.jit.launch import Address, Launch
from glassine.lower.builder import Builder
from glassine.lower.candidate import candidate, dense
from glassine.lower.obstacles import data_dependent, not_computable


def _launch(node: Node, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> Launch:
    kernel = node.op.kernels["cpu"]
    assert isinstance(kernel, Kernel) and node.op.schema is not None
    omitted = [None] * ((node.op.schema.inputs[1] or 0) - len(inputs))
    launch = kernel.launch(*inputs, *omitted, *outputs, **node.attributes)
    written = {argument.slot for argument in launch.arguments if isinstance(argument, Address) and argument.written}
    if not written.isdisjoint(x.base for x in inputs if x is not None):
        raise SchemaError("its kernel writes to an input")
    return launch


@candidate("its own kernel", Kernel, unless=(not_computable, data_dependent), reads=dense())
def own_kernel(node: Node, builder: Builder) -> None:
    """Launch the operator's kernel."""
    inputs = [builder.optional_input(port) for port in range(len(node.inputs))]
    outputs = [builder.output(value.index) for value in node.outputs]
    try:
        launch = _launch(node, inputs, outputs)
    except Exception as error:
        problem = str(error) if isinstance(error, GlassineError) else f"{type(error).__name__}: {error}"
        raise SchemaError(f"{node}: {problem}") from error
    builder.launch(launch)
    builder.describe(f'the kernel "{launch.name}"')


@call_kernel.register(Kernel)
def _(kernel: Kernel[Any], node: Node, inputs: Sequence[Any], types: Sequence[Any]) -> tuple[np.ndarray, ...]:
    """Outside a plan, the kernel is compiled for the very sizes that it is given."""
    if not types or not all(isinstance(found, TensorType) and found.is_static for found in types):
        raise SchemaError("a kernel needs a type rule that gives the size of each result")
    results = [np.zeros(found.shape, found.dtype.numpy) for found in types[: len(node.outputs)]]
    given = [None if x is None else np.require(x, requirements=["C", "A"]) for x in inputs]
    arrays = {str(index): x for index, x in enumerate((*given, *results)) if x is not None}
    tensors = {name: Tensor.dense(name, DType.of(x.dtype), x.shape) for name, x in arrays.items()}
    operands = [tensors.get(str(index)) for index in range(len(given))]
    with direct.on_this_machine():
        direct.run(_launch(node, operands, list(tensors.values())[-len(results) :]), arrays)
    return tuple(results)
