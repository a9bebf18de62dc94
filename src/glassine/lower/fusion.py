"""The third stage: fuse elementwise nodes into one formula, and that formula into the kernel that feeds it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from glassine.ir import Graph, Node, Origin, Value, order
from glassine.kernels.elementwise.formula import Call, Literal, Load, Stored, Term
from glassine.lower.auction import Choice
from glassine.lower.obstacles import typed_regions
from glassine.lower.promise import Rounding

_MOST_NODES = 48
"""A longer formula would run out of registers, and take long to compile."""


@dataclass(frozen=True, eq=False)
class Group:
    """Nodes that become one step, in order. Only the last one's outputs are seen outside."""

    nodes: tuple[Node, ...]
    leader: Node
    """The one whose kernel runs: the one that is not elementwise, or else the first."""
    choice: Choice | None
    """The leader's. An input or a constant has none."""
    terms: tuple[Term, ...] = (Stored(),)
    """The formula that turns what the leader stores into the result."""
    operands: tuple[Value, ...] = ()
    """What the formula loads."""

    @property
    def origins(self) -> dict[Origin, None]:
        """The nodes of the user's model whose work the step does."""
        return {origin: None for node in (self.leader, *self.nodes) for origin in node.origins}

    @property
    def name(self) -> str:
        """The step's name. A convolution that took in later nodes has the last one's, and gets its own back here."""
        leader = self.leader
        namesakes = [origin.name for origin in leader.origins if origin.op == leader.op.name]
        name = namesakes[0] if namesakes and leader.name not in namesakes else leader.name
        return name or next((origin.name for origin in self.origins), leader.op.name)

    @property
    def outputs(self) -> tuple[Value, ...]:
        """The values that the step gives."""
        return self.nodes[-1].outputs


def fuse(graph: Graph, choices: Mapping[Node, Choice], rounding: Rounding) -> dict[Graph, list[Group]]:
    """Return the groups of `graph` and of each region that runs natively, in an order in which they can run."""
    groups = {graph: [_group(nodes, choices, rounding) for nodes in _partition(order(graph), choices)]}
    for group in groups[graph]:
        for region in typed_regions(group.leader) if group.choice and group.choice.offer.runs_regions else ():
            groups |= fuse(region, choices, rounding)
    return groups


def _partition(nodes: Sequence[Node], choices: Mapping[Node, Choice]) -> list[list[Node]]:
    """A node joins the part of its consumers if they are all in one, and it has that part's shape: so nothing is
    computed twice, and nothing has to be stored."""
    joinable: dict[Node, list[Node]] = {}
    led: set[Node] = set()  # the last nodes of the parts that have a node which is not elementwise
    parts: list[list[Node]] = []
    for node in reversed(nodes):
        offer = choices[node].offer if node in choices else None
        is_elementwise = offer is not None and offer.function is not None
        part = _part_of_consumers(node, joinable) if is_elementwise or (offer and offer.takes_epilogue) else None
        if part is None or (not is_elementwise and part[-1] in led):
            parts.append(part := [])
        part.insert(0, node)
        if not is_elementwise:
            led.add(part[-1])
        elif not node.control_predecessors:
            joinable[node] = part
    return parts[::-1]


def _part_of_consumers(node: Node, joinable: Mapping[Node, list[Node]]) -> list[Node] | None:
    first, *others = [joinable.get(user) for user in node.output.consumers] or [None]
    if first is None or any(other is not first for other in others) or len(first) >= _MOST_NODES:
        return None
    if node.output.exports or node.control_successors or node.output.shape != first[-1].output.shape:
        return None
    return first


def _group(nodes: Sequence[Node], choices: Mapping[Node, Choice], rounding: Rounding) -> Group:
    functions = {node: function for node in nodes if node in choices and (function := choices[node].offer.function)}
    leader = next((node for node in nodes if node not in functions), nodes[0])
    if not functions:
        return Group(tuple(nodes), leader, choices.get(leader))
    terms: dict[Value, Term] = {} if leader in functions else {leader.output: Stored()}
    places = dict.fromkeys(terms, 0)
    operands: list[Value] = []

    def place(value: Value, term: Term | None = None) -> int:
        if value not in places:
            if term is None and (term := _literal(value)) is None:
                term = Load(len(operands))
                operands.append(value)
            terms[value], places[value] = term, len(terms)
        return places[value]

    for node, (name, arity, attributes) in functions.items():
        contracts = name == "Mul" and node.output.dtype.is_float and not rounding.matters(node)
        place(node.output, Call(name, tuple(x and place(x) for x in node.inputs[:arity]), attributes, contracts))
    return Group(tuple(nodes), leader, choices[leader], tuple(terms.values()), tuple(operands))


def _literal(value: Value) -> Literal | None:
    """Put round numbers in the code. Learned ones are loaded, so that layers which differ only in them share code."""
    if value.constant is None or value.constant.size != 1:
        return None
    number = value.constant.item()
    with np.errstate(over="ignore"):
        is_round = not value.dtype.is_float or float(np.float16(number)) == number
    return Literal(number, value.dtype) if is_round else None
