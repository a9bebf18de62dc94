"""Elementwise operators, which fuse into formulas."""

from __future__ import annotations

from glassine import dims, ops
from glassine.ir import Node
from glassine.ir.op import INTERNAL, find
from glassine.jit import Tensor
from glassine.kernels.elementwise.formula import Call
from glassine.kernels.elementwise.functions import FLOAT_ONLY, FUNCTIONS
from glassine.kernels.elementwise.maps import evaluate
from glassine.kernels.traversal import LARGE, memory_order
from glassine.lower.auction import Context
from glassine.lower.builder import Builder
from glassine.lower.candidate import Candidate, Function, Offer, Order
from glassine.lower.layout import Operands
from glassine.lower.native import rounded  # noqa: F401 (it defines an operator of `FUNCTIONS`)
from glassine.lower.obstacles import first_obstacle, not_computable


def function_of(node: Node) -> Function:
    """Return how a formula spells `node`."""
    if (exponent := _whole_exponent(node)) is not None:
        return Function("WholePower", 1, (("exponent", exponent),))
    return Function(node.op.name, len(node.inputs), tuple(node.attributes.items()))


def _whole_exponent(node: Node) -> int | None:
    exponent = node.input(1).constant if node.op is ops.Pow else None
    if exponent is None or exponent.size != 1 or exponent.item() not in (-2, -1, 1, 2, 3, 4):
        return None
    return int(exponent.item())


def _integer_misuse(node: Node) -> str | None:
    if node.op.name in FLOAT_ONLY and not node.output.dtype.is_float and _whole_exponent(node) in (None, -1, -2):
        return f"{node.op} has no native kernel for integers"
    return None


def _like_largest_operand(node: Node, operands: Operands) -> Order:
    """Follow the operand with the most to read. On a tie, a kernel's choice beats row-major."""

    def weight(x: Tensor) -> tuple[int, bool]:
        stepping = [size for size, stride in zip(x.shape, x.strides) if stride != 0]
        return dims.estimate(dims.prod(stepping), LARGE), memory_order(x) != tuple(range(x.rank))

    loaded = operands.loaded()
    return memory_order(max(loaded, key=weight)) if loaded else range(node.output.rank)


def _emit(node: Node, builder: Builder) -> None:
    y = builder.destination()
    builder.launch(evaluate(y), y.y.size * sum(isinstance(term, Call) for term in y.terms))


def _offer(node: Node, context: Context) -> Offer | str:
    return first_obstacle(node, not_computable, _integer_misuse) or Offer(
        kernel="elementwise", emit=_emit, function=function_of(node), writes=_like_largest_operand, writes_gaps=True,
        writes_in_place=True,
    )  # fmt: skip


_OPERATORS = tuple(filter(None, (getattr(ops, name, None) or find(name, INTERNAL) for name in FUNCTIONS)))

formula = Candidate("elementwise", _OPERATORS, _offer)
