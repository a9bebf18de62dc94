"""Products and look-ups over weights that are quantised in blocks."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from glassine import dims
from glassine.dtypes import f32, i4, i8, u4, u8
from glassine.ir import Node
from glassine.jit import Tensor, target
from glassine.jit.tiles import SIDE
from glassine.kernels.matmul.format import Packed
from glassine.kernels.matmul.formats.amx_blockwise import LEAST_ROWS, AmxBlockwise
from glassine.kernels.matmul.formats.blockwise import Blockwise, are_short, fields
from glassine.kernels.quantization.tables import Table, gather_blocks
from glassine.lower.auction import Context
from glassine.lower.builder import Builder
from glassine.lower.candidate import Candidate, Offer, candidate, dense
from glassine.lower.native.matmul import multiply
from glassine.lower.obstacles import first_obstacle, not_f32
from glassine.lower.weights import array_of, is_constant
from glassine.ops.nn.microsoft_quantized import GatherBlockQuantized, MatMulNBits

_INT8_ACCURACY = 4
"""The `accuracy_level` at which a file allows its activations to be rounded to int8."""

_LONGEST_ROUNDED_BLOCK = 4096


def _unpackable(node: Node) -> str | None:
    if any(value is not None and not is_constant(value) for value in node.inputs[1:4]):
        return "its weights are not constant"
    if node.optional_input(4) is not None:
        return "its blocks are shuffled by g_idx"
    return "its blocks are not whole words" if node.attributes["block_size"] * node.attributes["bits"] % 32 else None


def _offer_product(kind: type[Blockwise], node: Node, context: Context) -> Offer | str:
    if reason := first_obstacle(node, not_f32, _unpackable):
        return reason
    bits, block, has_offsets = node.attributes["bits"], node.attributes["block_size"], bool(node.optional_input(3))
    rounds = node.attributes["accuracy_level"] == _INT8_ACCURACY and block <= _LONGEST_ROUNDED_BLOCK
    form = kind(bits, block, has_offsets, are_short(np.ascontiguousarray(array_of(node.input(2)))), rounds)
    kernel, note = f"GEMM over {bits}-bit weights", f"with {'int8' if rounds else 'f32'} activations"
    offer = Offer(
        kernel=kernel, notes=(note,), emit=functools.partial(_multiply, form), takes_epilogue=True,
        units=form.units or ("int8" if rounds else "f32"),
    )  # fmt: skip
    if kind is Blockwise:
        return offer
    if not target().has_tiles or not rounds or block % (2 * SIDE):
        return "it needs tile registers, blocks of whole registers, and a file that allows int8 activations"
    if dims.is_at_most(dims.prod(node.output.shape[:-1]), LEAST_ROWS - 1):
        return "it has too few rows"
    return replace(offer, keeps_sums_exact=False, notes=(note, f"or from {LEAST_ROWS} rows on with bf16 on AMX"))


def _multiply(form: Blockwise, node: Node, builder: Builder) -> None:
    scales, zero_points = node.input(2), node.optional_input(3)
    depth, columns = node.attributes["K"], node.attributes["N"]
    blocks = dims.ceildiv(depth, form.block)

    def pack(b: np.ndarray) -> list[np.ndarray]:
        zeros = None if zero_points is None else array_of(zero_points).reshape(columns, -1)
        if zeros is not None and zeros.dtype == np.uint8:
            zeros = fields(zeros, form.bits)[:, :blocks]
        factors = np.ascontiguousarray(array_of(scales)).reshape(columns, blocks)
        return [form.pack_blocks(np.ascontiguousarray(b), factors, zeros)]

    (panels,) = builder.packed(node.input(1), (form, scales, zero_points), pack)
    y = builder.destination()
    y = y.after("Add", builder.input(5)) if node.optional_input(5) else y
    y = y if node.input(0).rank > 1 else y.unsqueezed(0)
    multiply(builder.broadcast(0, (*y.shape[:-1], depth)), Packed(form, panels, form.columns), y, builder)


def _bits(node: Node) -> int:
    return int(node.attributes["bits"] if node.input(0).dtype is u8 else node.input(0).dtype.bits)


def _unusual_table(node: Node) -> str | None:
    data, scales, zero_points = node.input(0), node.input(2), node.optional_input(3)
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


def _unsigned_fields(node: Node, port: int, builder: Builder) -> Tensor:
    """Return an input as bytes of unsigned fields. Signed ones are raised by half their range."""
    x = node.input(port)
    if x.dtype is u8:
        return builder.input(port)

    def repack(array: np.ndarray) -> np.ndarray:
        raised = array.astype(np.int8).view(np.uint8) + np.uint8((x.dtype.kind == "int") << x.dtype.bits - 1)
        if x.dtype.bits == 8:
            return raised
        raised = np.pad(raised, ((0, 0), (0, array.shape[1] % 2)))
        return raised[:, 0::2] | raised[:, 1::2] << 4

    return builder.packed(x, "fields", lambda array: [repack(array)])[0]


@candidate("gather", GatherBlockQuantized, unless=(_unusual_table,), reads=dense(0, 1, 3))
def _gather(node: Node, builder: Builder) -> None:
    bits, block, indices = _bits(node), node.attributes["block_size"], builder.input(1)
    middle = 0 if node.input(0).dtype is u4 else 1 << bits - 1
    zeros = _unsigned_fields(node, 3, builder) if node.optional_input(3) else middle
    table = Table(_unsigned_fields(node, 0, builder), builder.input(2), zeros, bits, block)
    y = builder.output().viewed_as(indices.size, node.output.shape[-1])
    builder.launch(gather_blocks.launch(table, indices.viewed_as(indices.size), y), y.size)
    builder.describe(f"gather from a {bits}-bit table")


CANDIDATES = (
    *(
        Candidate("GEMM", (MatMulNBits,), functools.partial(_offer_product, kind), kind.name)
        for kind in (AmxBlockwise, Blockwise)
    ),
    _gather,
)
