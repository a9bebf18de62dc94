"""Activations that are stored in bf16 between the products that run on tile registers.

Such a product rounds its input anyway. Done in the epilogue of the step before, that costs no pass and no accuracy, and
halves the traffic. Only a shortcut around convolutions is rounded further than it would be.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from glassine import dims, ops
from glassine.dtypes import TensorType, bf16, f32, u16
from glassine.ir import Node, Value, op
from glassine.ir.op import INTERNAL
from glassine.kernels.matmul.formats import AmxBfloat16
from glassine.lower.auction import Choice, Context
from glassine.lower.operators import FromBits
from glassine.lower.promise import Rounding
from glassine.ops.nn.convolution import convolved_shape
from glassine.ops.nn.integer import product_shape
from glassine.ops.nn.window import Ints
from glassine.passes.duplicates import merge_duplicates
from glassine.rewrite import RuleSet, rule

_LEAST_CHANNELS = 8


@op(domain=INTERNAL, dtypes={"x": (f32,)}, elementwise=True)
def RoundToBfloat16(x: TensorType) -> TensorType:
    """The bits of the nearest bf16."""
    return x.with_dtype(u16)


@op(domain=INTERNAL, dtypes={"a": (u16,), "b": (f32,)})
def Bfloat16MatMul(a: TensorType, b: TensorType) -> TensorType:
    """MatMul of the bits of bf16."""
    return TensorType(f32, product_shape(a, b))


@op(domain=INTERNAL, dtypes={"x": (u16,), "w": (f32,), "bias": (f32,)})
def Bfloat16Conv(
    x: TensorType, w: TensorType, bias: TensorType | None = None, *, group: int, auto_pad: str, dilations: Ints,
    pads: Ints, strides: Ints,
) -> TensorType:  # fmt: skip
    """Conv of the bits of bf16."""
    shape = convolved_shape(x, w, bias, group, auto_pad=auto_pad, dilations=dilations, pads=pads, strides=strides)
    return TensorType(f32, shape)


def _widened(bits: np.ndarray) -> np.ndarray:
    return bits.view(bf16.numpy).astype(np.float32)


RoundToBfloat16.reference(lambda x: x.astype(bf16.numpy).view(np.uint16))
Bfloat16MatMul.reference(lambda a, b: _widened(a) @ b)


@Bfloat16Conv.reference
def _(x: np.ndarray, *others: np.ndarray, **geometry: Any) -> Any:
    return ops.Conv.kernels["cpu"](_widened(x), *others, kernel_shape=None, **geometry)


def stored_in_bfloat16(context: Context, rounding: Rounding) -> RuleSet:
    """Return the rules that round activations where they are made."""

    def runs_on_tiles(node: Node, port: int) -> bool:
        if node.op not in (ops.MatMul, ops.Conv) or port != 0 or not node.input(1).has_shape:
            return False
        depth = node.input(1).shape[1] if node.op is ops.Conv else node.input(0).shape[-1]
        if depth % 2 != 0 or not dims.is_at_most(_LEAST_CHANNELS, depth):
            return False
        choice = context.choose(node)
        return isinstance(choice, Choice) and choice.decision.winner.format == AmxBfloat16.name

    def can_round_itself(x: Value) -> bool:
        choice = context.choose(x.producer)
        return isinstance(choice, Choice) and bool(choice.offer.takes_epilogue or choice.offer.function)

    def is_shortcut(node: Node) -> bool:
        return node.op is ops.Add and context.precision(node) == "bf16" and not rounding.matters(node)

    @rule(ops.MatMul, ops.Conv, reach=0)
    def read_bfloat16(node: Node) -> Value | None:
        """Round the input beforehand, if its producer can do that in passing, or if several products read it."""
        if not runs_on_tiles(node, 0):
            return None
        x = node.input(0)
        others = [user for user, port in x.uses if user is not node and not runs_on_tiles(user, port)]
        is_shared = len(x.uses) - len(others) > 1 or any(user.op is RoundToBfloat16 for user in others)
        needs_f32 = x.exports or any(node.op is ops.MatMul or not is_shortcut(user) for user in others)
        if not is_shared and (needs_f32 or not can_round_itself(x)):
            return None
        geometry = {name: value for name, value in node.attributes.items() if name != "kernel_shape"}
        return (Bfloat16Conv if node.op is ops.Conv else Bfloat16MatMul)(
            RoundToBfloat16(x), *node.inputs[1:], **geometry
        )

    @rule(ops.Add, reach=0)
    def round_shortcut(node: Node) -> Value | None:
        """A shortcut reads the bits that the convolutions beside it read, so that no f32 copy is stored."""
        for port in (0, 1) if is_shortcut(node) else ():
            x = node.input(port)
            bits = next((user.output for user in x.consumers if user.op is RoundToBfloat16), None)
            if (
                bits is None
                or x.exports
                or not all(user.op is RoundToBfloat16 or is_shortcut(user) for user in x.consumers)
            ):
                continue
            if any(user.op is Bfloat16Conv for user in bits.consumers):
                return FromBits(bits, dtype=bf16) + node.input(1 - port)
        return None

    return RuleSet(read_bfloat16, round_shortcut, merge_duplicates)
