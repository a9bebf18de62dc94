"""Fuse elementwise nodes into one formula, and that formula into the kernel that feeds it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from glassine import dims, ops
from glassine.dims import Dim
from glassine.ir import Node, Value
from glassine.jit import Tensor
from glassine.kernels.elementwise import LARGE, evaluate, memory_order
from glassine.kernels.formula import Call, Destination, Literal, Load, Stored, Term
from glassine.kernels.functions import FLOAT_ONLY, FUNCTIONS
from glassine.lower.builder import Builder
from glassine.lower.table import Lowering, lowering, not_computable

_MOST_NODES = 48
"""A longer formula would run out of registers, and take long to compile."""

_THINNEST_PART = 8
"""Writing a thinner part of a concatenation in place could waste most of each cache line."""

MAPS: dict[str, Callable[[Node, Builder, Destination], bool]] = {}
"""By backend, a function that is offered each formula with no head, and says whether it launched it."""


@dataclass
class Group:
    """Nodes that become one step, in order. Only the last one's outputs are seen outside."""

    nodes: list[Node] = field(default_factory=list)
    head: Node | None = None
    """The one that is not elementwise, if there is one."""


def _integer_misuse(node: Node) -> str | None:
    if node.op.name in FLOAT_ONLY and not node.output.dtype.is_float and _whole_exponent(node) in (None, -1, -2):
        return f"{node.op} has no native kernel for integers"
    return None


@lowering(*(getattr(ops, name) for name in FUNCTIONS if hasattr(ops, name)), unless=(not_computable, _integer_misuse))
def lower_map(node: Node, builder: Builder) -> None:
    """Evaluate the group's formula. An operator with this lowering is one of the `FUNCTIONS`, and fuses."""
    y = builder.destination()
    if (take := MAPS.get(builder.shared.backend)) and take(node, builder, y):
        return
    builder.launch(evaluate(y), "elementwise", y.y.size * sum(isinstance(term, Call) for term in y.terms))


def group(nodes: Sequence[Node], chosen: dict[Node, Lowering | str]) -> list[Group]:
    """Partition ordered nodes. A node joins the group of its consumers if they are all in one, and it has that group's
    shape: so nothing is computed twice, and nothing has to be stored."""
    owner: dict[Node, Group] = {}
    groups: list[Group] = []
    for node in reversed(nodes):
        how = chosen.get(node)
        is_map = isinstance(how, Lowering) and how.emit is lower_map
        joined = _joinable(node, owner) if is_map or (isinstance(how, Lowering) and how.fuses) else None
        if joined is None or (not is_map and joined.head is not None):
            groups.append(joined := Group())
        joined.nodes.insert(0, node)
        if not is_map:
            joined.head = node
        elif not node.control_predecessors:
            owner[node] = joined
    return groups[::-1]


def _joinable(node: Node, owner: dict[Node, Group]) -> Group | None:
    first, *others = [owner.get(user) for user in node.output.consumers] or [None]
    if first is None or any(other is not first for other in others) or len(first.nodes) >= _MOST_NODES:
        return None
    if node.output.exports or node.control_successors or node.output.shape != first.nodes[-1].output.shape:
        return None
    return first


def concatenated(groups: Sequence[Group], chosen: dict[Node, Lowering | str]) -> dict[Value, tuple[Value, int, Dim]]:
    """Find the values that can be written straight into a concatenation, each with its result, axis and start."""
    hows = ((each, each.head and chosen.get(each.head)) for each in groups)
    written = {each.nodes[-1].output for each, how in hows if each.head is None or getattr(how, "gaps", False)}
    parts: dict[Value, tuple[Value, int, Dim]] = {}
    for node in (each.nodes[0] for each in groups if len(each.nodes) == 1):
        if node.op is not ops.Concat or not isinstance(chosen.get(node), Lowering):
            continue
        whole, start = node.output, 0
        axis = node.attributes["axis"] % whole.rank
        for part in filter(None, node.inputs):
            sized = set(dims.symbols_of(*whole.shape, start)) <= set(dims.symbols_of(*part.shape))
            alike = all(a == b for i, (a, b) in enumerate(zip(part.shape, whole.shape)) if i != axis)
            thick = dims.estimate(part.shape[axis]) >= _THINNEST_PART
            if part in written and sized and alike and thick and node.inputs.count(part) == 1:
                parts.setdefault(part, (whole, axis, start))
            start += part.shape[axis]
    return parts


def destination(fused: Group, builder: Builder, order: Sequence[int] | None) -> Destination:
    """Write the group's result, as a formula of what its head stores and of the values that it reads from outside."""
    result = fused.nodes[-1].output
    terms: dict[Value, Term] = {} if fused.head is None else {fused.head.output: Stored()}
    places = dict.fromkeys(terms, 0)
    operands: list[Tensor] = []

    def place(value: Value, term: Term | None = None) -> int:
        if value not in places:
            if term is None and (term := _literal(value)) is None:
                term = Load(len(operands))
                operands.append(builder.broadcast(value, result.shape))
            terms[value], places[value] = term, len(terms)
        return places[value]

    for node in fused.nodes:
        if node is not fused.head:
            function, inputs, attributes = _call(node)
            contracts = function == "Mul" and node.output.dtype.is_float and not builder.shared.rounding.matters(node)
            place(node.output, Call(function, tuple(x and place(x) for x in inputs), attributes, contracts))

    if fused.head is None:
        order = _follow(operands)
    placed = builder.place(result, order)
    y = placed or builder.write(result, order)
    if fused.head is None and placed is None:
        for x in operands:
            shares = sum(other.base == x.base for other in operands) == 1
            whole = builder.tensor(x.base).size == y.size and x.dtype.itemsize == y.dtype.itemsize
            aligned = x.offset == 0 and all(n == 1 or a == b for n, a, b in zip(y.shape, x.strides, y.strides))
            if shares and whole and aligned:
                builder.draft.in_place.append((x.base, y.base))
    return Destination(y, tuple(operands), tuple(terms.values()))


def _follow(operands: Sequence[Tensor]) -> tuple[int, ...] | None:
    """Return the memory order of the operand with the most to read. On a tie, a kernel's choice beats row-major."""

    def weight(x: Tensor) -> tuple[int, bool]:
        stepping = [size for size, stride in zip(x.shape, x.strides) if stride != 0]
        return dims.estimate(dims.prod(stepping), LARGE), memory_order(x) != tuple(range(x.rank))

    return memory_order(max(operands, key=weight)) if operands else None


def _literal(value: Value) -> Literal | None:
    """Put round numbers in the code. Learned ones are loaded, so that layers which differ only in them share code."""
    if value.constant is None or value.constant.size != 1:
        return None
    number = value.constant.item()
    with np.errstate(over="ignore"):
        is_round = not value.dtype.is_float or float(np.float16(number)) == number
    return Literal(number, value.dtype) if is_round else None


def _whole_exponent(node: Node) -> int | None:
    exponent = node.inputs[1].constant if node.op is ops.Pow and node.inputs[1] else None
    if exponent is None or exponent.size != 1 or exponent.item() not in (-2, -1, 1, 2, 3, 4):
        return None
    return int(exponent.item())


def _call(node: Node) -> tuple[str, Sequence[Value | None], tuple[tuple[str, Any], ...]]:
    if (exponent := _whole_exponent(node)) is not None:
        return "WholePower", node.inputs[:1], (("exponent", exponent),)
    return node.op.name, node.inputs, tuple(node.attributes.items())
