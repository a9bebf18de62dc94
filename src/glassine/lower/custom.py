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
from glassine.jit.launch import Launch
from glassine.lower.builder import Builder
from glassine.lower.table import data_dependent, lowering, not_computable


def _launch(node: Node, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> Launch:
    kernel: Any = node.op.kernels["cpu"]
    assert node.op.schema is not None
    omitted = [None] * ((node.op.schema.inputs[1] or 0) - len(inputs))
    launch: Launch = kernel.launch(*inputs, *omitted, *outputs, **node.attributes)
    written = {argument.slot for argument in launch.arguments if getattr(argument, "written", False)}  # type: ignore[union-attr]
    if not written.isdisjoint(x.base for x in inputs if x is not None):
        raise SchemaError("its kernel writes to an input")
    return launch


@lowering(Kernel, unless=(not_computable, data_dependent))
def _custom(node: Node, builder: Builder) -> None:
    inputs = [value and builder.ordered(value) for value in node.inputs]
    outputs = [builder.write(value) for value in node.outputs]
    try:
        launch = _launch(node, inputs, outputs)
    except Exception as error:
        problem = str(error) if isinstance(error, GlassineError) else f"{type(error).__name__}: {error}"
        raise SchemaError(f"{node}: {problem}") from error
    builder.launch(launch, f'the kernel "{launch.name}"')


@call_kernel.register(Kernel)
def _(kernel: Kernel[Any], node: Node, inputs: Sequence[Any], types: Sequence[Any]) -> tuple[np.ndarray, ...]:
    """Outside a plan, the kernel is compiled for the very sizes that it is given."""
    if not types or not all(isinstance(found, TensorType) and found.is_static for found in types):
        raise SchemaError("a kernel needs a type rule that gives the size of each result")
    results = [np.zeros(found.shape, found.dtype.numpy) for found in types[: len(node.outputs)]]
    given = [None if x is None else np.require(x, requirements=["C", "A"]) for x in inputs]
    arrays = {str(index): x for index, x in enumerate((*given, *results)) if x is not None}
    tensors = {name: Tensor.dense(name, DType.of(x.dtype), x.shape) for name, x in arrays.items()}
    operands: list[Any] = [tensors.get(str(index)) for index in range(len(given) + len(results))]
    direct.run(_launch(node, operands[: len(given)], operands[len(given) :]), arrays)
    return tuple(results)
