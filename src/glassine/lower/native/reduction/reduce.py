"""Reductions and normalisations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from glassine import dims, ops
from glassine.dims import Shape
from glassine.dtypes import DType, i64, u64
from glassine.ir import Node
from glassine.jit import Tensor
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.reduction.reduce import accumulate, log_softmax, reduce, reduce_pieces, softmax, standardize
from glassine.kernels.traversal import Fibres, memory_order
from glassine.lower.builder import Builder
from glassine.lower.candidate import Order, candidate, like_input
from glassine.lower.layout import Operands
from glassine.lower.obstacles import extra_outputs, not_computable
from glassine.ops.reduce import reduced_axes

_HOW = {ops.ReduceSum: "add", ops.ReduceMean: "add", ops.ReduceProd: "mul", ops.ReduceMax: "max", ops.ReduceMin: "min"}

_PIECE = 1024
"""A long fibre is cut into pieces of about this many vectors, for threads to share."""

_FEW_TASKS = 8

_EXP_VECTORS = 2
"""Exponentials keep the CPU busy without further overlap. Chosen on rows of 197, as in ViT."""


def _axes(node: Node) -> Any:
    x, axes = (value and value.tensor for value in (*node.inputs, None)[:2])
    assert x is not None
    return reduced_axes(x, axes, node.attributes["noop_with_empty_axes"])


def _unknown_axes(node: Node) -> str | None:
    return "its axes depend on data" if _axes(node) is None else None


def reduced_order(x: Tensor, axes: Sequence[int], keepdims: bool) -> Order:
    """Return the memory order of `x`, for the axes that a reduction leaves."""
    remaining = [axis for axis in range(x.rank) if keepdims or axis not in axes]
    return [remaining.index(axis) for axis in memory_order(x) if axis in remaining]


def reduced_destination(x: Tensor, axes: Sequence[int], keepdims: bool, builder: Builder) -> Destination:
    """Return where a reduction of `x` goes, broadcast to its shape."""
    y = builder.destination()
    for axis in () if keepdims else axes:
        y = y.unsqueezed(axis)
    return y.viewed(lambda tensor: replace(tensor, shape=x.shape, strides=_without(tensor.strides, axes)))


def _without(strides: Shape, axes: Sequence[int]) -> Shape:
    return tuple(0 if axis in axes else stride for axis, stride in enumerate(strides))


def kept_only(x: Tensor, fibres: Fibres) -> Tensor:
    """Return the first element of each fibre."""
    return replace(x, shape=fibres.kept, strides=x.strides[: len(fibres.kept)])


def _order(node: Node, operands: Operands) -> Order:
    return reduced_order(operands.input(0), _axes(node), node.attributes["keepdims"])


@candidate("reduction", *_HOW, unless=(not_computable, _unknown_axes), takes_epilogue=True, writes=_order)
def _reduce(node: Node, builder: Builder) -> None:
    x, axes, how = builder.input(0), _axes(node), _HOW[node.op]
    y = reduced_destination(x, axes, node.attributes["keepdims"], builder)
    fibres, (x, *tensors) = Fibres.arrange([x, *y.tensors], axes)
    y = y.over([kept_only(tensor, fibres) for tensor in tensors])
    divisor = dims.prod(fibres.length) if node.op is ops.ReduceMean else None
    dtype = x.dtype if divisor is None or x.dtype.is_float else i64 if x.dtype.kind == "int" else u64
    flops, is_long = x.size, _is_long(fibres)
    builder.describe(f"reduction {'across' if fibres.across else 'along'} rows", *["in two stages"] * is_long)
    if is_long:
        x, fibres = _in_pieces(x, fibres, how, dtype, builder)
    builder.launch(reduce.launch(x, y, fibres, how, dtype, divisor), flops)


def _piece(fibres: Fibres) -> int:
    return _PIECE * (1 if fibres.across else fibres.width)


def _is_long(fibres: Fibres) -> bool:
    count = dims.prod(fibres.length)
    if dims.is_at_most(count, 2 * _piece(fibres)):
        return False
    return dims.estimate(count) > _piece(fibres) or dims.is_at_most(dims.prod(fibres.tasks), _FEW_TASKS)


def _in_pieces(x: Tensor, fibres: Fibres, how: str, dtype: DType, builder: Builder) -> tuple[Tensor, Fibres]:
    """Reduce pieces of each fibre, and return what is left to reduce. Sizes alone decide the cuts."""
    whole, *inner = fibres.length
    step = dims.maximum(_piece(fibres) // dims.maximum(dims.prod(inner), 1), 1)
    count, rank = dims.ceildiv(whole, step), len(fibres.kept)
    pieces = replace(fibres, kept=(count, *fibres.kept), length=(step, *inner))
    x = replace(x, shape=(*pieces.kept, *pieces.length), strides=(x.strides[rank] * step, *x.strides))
    partial = builder.temporary(dtype, *pieces.kept)
    builder.launch(reduce_pieces.launch(x, partial, pieces, how, whole))
    rest = replace(fibres, length=(count,), width=fibres.width if fibres.across else 1)
    return partial.transposed(*range(1, rank + 1), 0), rest


@candidate("softmax", ops.Softmax, unless=(not_computable,), writes=like_input)
def _softmax(node: Node, builder: Builder) -> None:
    x = builder.input(0)
    y = builder.output()
    fibres, (x, y) = Fibres.arrange([x, y], [node.attributes["axis"] % x.rank], _EXP_VECTORS)
    builder.launch(softmax.launch(x, y, fibres), 4 * x.size)


@candidate("log softmax", ops.LogSoftmax, unless=(not_computable,), takes_epilogue=True, writes=like_input)
def _log_softmax(node: Node, builder: Builder) -> None:
    x = builder.input(0)
    y = builder.destination()
    fibres, (x, *tensors) = Fibres.arrange([x, *y.tensors], [node.attributes["axis"] % x.rank], _EXP_VECTORS)
    builder.launch(log_softmax.launch(x, y.over(tensors), fibres), 4 * x.size)


def _unknown_axis(node: Node) -> str | None:
    return "its axis depends on data" if node.input(1).constant is None else None


@candidate(
    "running total", ops.CumSum, ops.CumProd, unless=(not_computable, _unknown_axis), takes_epilogue=True,
    writes=like_input,
)  # fmt: skip
def _accumulate(node: Node, builder: Builder) -> None:
    x, given = builder.input(0), node.input(1).array
    axis, y = given.item() % x.rank, builder.destination()
    tensors = [x, *y.tensors]
    if node.attributes["reverse"]:
        tensors = [tensor.sliced(axis, x.shape[axis] - 1, x.shape[axis], -1) for tensor in tensors]
    fibres, (x, *tensors) = Fibres.arrange(tensors, [axis])
    how, exclusive = "add" if node.op is ops.CumSum else "mul", bool(node.attributes["exclusive"])
    builder.launch(accumulate.launch(x, y.over(tensors), fibres.in_order(), how, exclusive), x.size)


def _mixed_dtypes(node: Node) -> str | None:
    return None if node.input(0).dtype is node.output.dtype else "its scale has another dtype"


@candidate(
    "normalisation", ops.LayerNormalization, ops.RMSNormalization,
    unless=(not_computable, extra_outputs, _mixed_dtypes), takes_epilogue=True, writes=like_input,
)  # fmt: skip
def _normalize(node: Node, builder: Builder) -> None:
    x = builder.input(0)
    y = builder.destination()
    for function, port in (("Add", 2), ("Mul", 1)):
        if node.optional_input(port):
            y = y.after(function, builder.broadcast(port, x.shape))
    fibres, (x, *tensors) = Fibres.arrange([x, *y.tensors], range(node.attributes["axis"] % x.rank, x.rank))
    centred = node.op is ops.LayerNormalization
    launch = standardize.launch(x, y.over(tensors), fibres, float(node.attributes["epsilon"]), centred)
    builder.launch(launch, 7 * x.size)
    builder.describe("layer normalisation" if centred else "RMS normalisation")


CANDIDATES = _reduce, _softmax, _log_softmax, _accumulate, _normalize
