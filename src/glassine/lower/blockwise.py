"""Products and look-ups over weights that are quantised in blocks."""

from __future__ import annotations

from typing import Any

import numpy as np

from glassine import dims
from glassine.dtypes import f32, i4, i8, u4, u8
from glassine.ir import Node, Value
from glassine.jit import Tensor
from glassine.jit.tensor import coalesce
from glassine.kernels import blockwise
from glassine.kernels.elementwise import copy, fill
from glassine.lower.builder import Builder
from glassine.lower.products import with_axis
from glassine.lower.table import lowering, not_f32
from glassine.ops.nn.microsoft_quantized import GatherBlockQuantized, MatMulNBits

_INT8_ACCURACY = 4
"""The `accuracy_level` at which a file allows its activations to be rounded to int8."""

_LONGEST_ROUNDED_BLOCK = 4096


def _unpackable(node: Node) -> str | None:
    inputs: Any = (*node.inputs, None, None)
    if any(value is not None and value.constant is None for value in inputs[1:4]):
        return "its weights are not constant"
    if inputs[4] is not None:
        return "its blocks are shuffled by g_idx"
    return "its blocks are not whole words" if node.attributes["block_size"] * node.attributes["bits"] % 32 else None


@lowering(MatMulNBits, unless=(not_f32, _unpackable), fuses=True)
def _multiply(node: Node, builder: Builder) -> None:
    inputs: Any = (*node.inputs, None, None, None)
    left, weights, scales, zero_points, _, bias = inputs[:6]
    depth, columns, bits, block = (node.attributes[name] for name in ("K", "N", "bits", "block_size"))
    blocks = -(-depth // block)
    factors = np.ascontiguousarray(scales.constant).reshape(columns, blocks)
    rounds = node.attributes["accuracy_level"] == _INT8_ACCURACY and block <= _LONGEST_ROUNDED_BLOCK
    form = blockwise.Format(bits, block, zero_points is not None, blockwise.are_short(factors), rounds)

    def pack(b: np.ndarray) -> np.ndarray:
        zeros = None if zero_points is None else zero_points.constant.reshape(columns, -1)
        if zeros is not None and zeros.dtype == np.uint8:
            zeros = blockwise.fields(zeros, bits)[:, :blocks]
        return blockwise.pack(np.ascontiguousarray(b), factors, zeros, form)

    packed = builder.prepared(weights, (form, scales, zero_points), pack)
    y = builder.destination()
    y = y if bias is None else y.after("Add", builder.read(bias))
    y = y if left.rank > 1 else y.viewed(lambda tensor: with_axis(tensor, 0))
    a = builder.broadcast(left, (*y.shape[:-1], depth))
    if rounds:
        given, a = a, builder.temporary(u8, *a.shape[:-1], blocks * form.left_bytes)
        builder.launch(blockwise.round_blocks.launch(given, a, form))
    elif depth % block or a.strides[-1] != 1:
        given, a = a, builder.temporary(f32, *a.shape[:-1], blocks * block)
        builder.launch(fill(a))
        builder.launch(copy(given, a.sliced(-1, 0, depth)))
    a, *tensors = coalesce([a, *y.tensors], keep=1)
    detail = f"GEMM over {bits}-bit weights, with {'int8' if rounds else 'f32'} activations"
    builder.launch(blockwise.blockwise_gemm.launch(a, packed, y.over(tensors), form), detail, 2 * y.y.size * depth)


def _bits(node: Node) -> int:
    data: Any = node.inputs[0]
    return int(node.attributes["bits"] if data.dtype is u8 else data.dtype.bits)


def _unusual_table(node: Node) -> str | None:
    data, _, scales, zero_points = (*node.inputs, None)[:4]
    assert data is not None and scales is not None
    block, bits = node.attributes["block_size"], _bits(node)
    if data.rank != 2 or node.attributes["gather_axis"] % 2 or not node.attributes["quantize_axis"] % 2:
        return "it does not pick rows of a matrix that is quantised along them"
    if data.dtype not in (u8, i8, u4, i4) or scales.dtype is not f32 or bits < 4 or block == 0 or block % 2:
        return "its kernel is for even blocks of 4 or 8 bits, with f32 scales"
    if zero_points is not None and zero_points.dtype is not data.dtype:
        return "its zero points have another type than its table"
    if data.dtype is not u8 and any(x is not None and x.constant is None for x in (data, zero_points)):
        return "its table has to be packed, but is not constant"
    if not data.tensor.is_static:
        return "the shape of its table is not fixed"
    blocks = dims.ceildiv(node.output.shape[-1], block)
    stored = dims.ceildiv(blocks * bits, 8) if data.dtype is u8 else blocks
    fits = scales.shape == (data.shape[0], blocks) and (not zero_points or zero_points.shape == (data.shape[0], stored))
    return None if fits and 0 not in data.shape else "its parameters are not one for each block"


def _unsigned_fields(x: Value, builder: Builder) -> Tensor:
    """Return `x` as bytes of unsigned fields. Signed ones are raised by half their range."""
    if x.dtype is u8:
        return builder.ordered(x)

    def repack(array: np.ndarray) -> np.ndarray:
        raised = array.astype(np.int8).view(np.uint8) + np.uint8((x.dtype.kind == "int") << x.dtype.bits - 1)
        if x.dtype.bits == 8:
            return raised
        raised = np.pad(raised, ((0, 0), (0, array.shape[1] % 2)))
        return raised[:, 0::2] | raised[:, 1::2] << 4

    return builder.prepared(x, "fields", repack)


@lowering(GatherBlockQuantized, unless=(_unusual_table,))
def _gather(node: Node, builder: Builder) -> None:
    inputs: Any = (*node.inputs, None)
    data, indices, scales, zero_points = inputs[:4]
    bits, block = _bits(node), node.attributes["block_size"]
    middle = 0 if data.dtype is u4 else 1 << bits - 1
    zeros = middle if zero_points is None else _unsigned_fields(zero_points, builder)
    table = blockwise.Table(_unsigned_fields(data, builder), builder.read(scales), zeros, bits, block)
    picks: Any = builder.ordered(indices).reshaped(indices.tensor.size)
    y: Any = builder.write(node.output).reshaped(picks.size, node.output.shape[-1])
    builder.launch(blockwise.gather_blocks.launch(table, picks, y), f"gather from a {bits}-bit table", y.size)
