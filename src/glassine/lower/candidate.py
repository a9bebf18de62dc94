"""Candidates: the ways to run an operator. Each looks at a node, and gives an `Offer` or a reason why it cannot."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from glassine.ir import Node, Op
from glassine.jit import Tensor
from glassine.kernels.traversal import memory_order
from glassine.lower.obstacles import Obstacle, first_obstacle

if TYPE_CHECKING:
    from glassine.lower.auction import Context
    from glassine.lower.builder import Builder
    from glassine.lower.layout import Operands

Order: TypeAlias = Sequence[int]
"""The axes of a tensor, from the outermost in memory to the innermost."""

Emit: TypeAlias = "Callable[[Node, Builder], None]"
View: TypeAlias = "Callable[[Node, Operands], Sequence[Tensor]]"


class Function(NamedTuple):
    """How an elementwise node is spelled in a formula: one of the `FUNCTIONS`, of the first `arity` inputs."""

    name: str
    arity: int
    attributes: tuple[tuple[str, Any], ...] = ()


def row_major(node: Node, operands: Operands) -> Order:
    """The order of a plain NumPy array."""
    return range(node.output.rank)


def like_input(node: Node, operands: Operands) -> Order:
    """The order in which the first input lies."""
    return memory_order(operands.input(0))


def channels_last(node: Node, operands: Operands | None = None) -> Order:
    """The order in which images are kept."""
    return (0, *range(2, node.input(0).rank), 1)


def any_strides(node: Node, operands: Operands) -> Mapping[int, Order]:
    """Ask nothing of the inputs."""
    return {}


def contiguous_channels(node: Node, operands: Operands) -> Mapping[int, Order]:
    """Ask for the channels of each pixel of the first input to be neighbours in memory."""
    x = operands.input(0)
    return {} if 1 in (x.strides[1], x.shape[1]) else {0: channels_last(node)}


def dense(*ports: int) -> Callable[[Node, Operands], Mapping[int, Order]]:
    """Ask for these inputs, or with no argument for all, to be dense and row-major."""
    return lambda node, operands: {
        port: range(x.rank) for port, x in enumerate(node.inputs) if x is not None and (not ports or port in ports)
    }


@dataclass(frozen=True, kw_only=True)
class Offer:
    """How a candidate would run a node: its cost, its needs and what it can do. The stages ask only this."""

    kernel: str
    """What runs, in a few words."""
    emit: Emit = lambda node, builder: None
    """Packs the weights and adds the launches."""

    # For the choice.
    cycles: float = 0
    """Expected of one core in a typical run. They need to be right only beside other offers for the node."""
    precision: str = "f32"
    units: str = ""
    """The number format whose peak rate bounds it, unless that is the one named like its precision."""
    notes: tuple[str, ...] = ()
    keeps_sums_exact: bool = True
    """If not, it loses wherever the model can tell how the node rounds."""
    veto: Callable[[], str | None] = lambda: None
    """A check that is slow, such as a scan of the weights. It is run only if the offer would win."""

    # For fusion.
    takes_epilogue: bool = False
    """It writes its one output through `Builder.destination`, so the elementwise nodes after it can join its step."""
    function: Function | None = None
    """The node is elementwise, and can join any such step."""

    # For the layout.
    reads: Callable[[Node, Operands], Mapping[int, Order]] = any_strides
    """The inputs that must be dense, each with its order. One that is not gets copied first."""
    writes: Callable[[Node, Operands], Order] = row_major
    """The order of the first output. Any others are row-major."""
    writes_gaps: bool = False
    """Its output may be a view with gaps, such as its part of a concatenation."""
    writes_in_place: bool = False
    """Its output may overwrite an operand that lies in the same way."""
    joins_along: int | None = None
    """Its output is its inputs end to end on this axis, and it skips those that are there already."""
    view: View | None = None
    """Its outputs are these views of its inputs, and need no storage."""
    runs_regions: bool = False
    """Its regions become nested plans."""


@dataclass(frozen=True)
class Candidate:
    """One way to run some operators. A class stands for every operator whose CPU kernel is of that class."""

    name: str
    ops: tuple[Op | type, ...]
    offer: Callable[[Node, Context], Offer | str]
    """It is asked only about nodes whose operands are tensors of known rank."""
    format: str = ""
    engine: str = "jit"


def candidate(name: str, *ops: Op | type, unless: Sequence[Obstacle] = (), **terms: Any) -> Callable[[Emit], Candidate]:
    """Make a candidate of its `emit`, if it offers the same `terms` for every node that no obstacle rules out."""
    return lambda emit: _fixed(ops, unless, Offer(kernel=name, emit=emit, **terms))


def view(*ops: Op, unless: Sequence[Obstacle] = (), **terms: Any) -> Callable[[View], Candidate]:
    """Make a candidate of a function that gives the outputs as views, which cost nothing and need no step."""
    return lambda function: _fixed(ops, unless, Offer(kernel="view", view=function, **terms))


def _fixed(ops: tuple[Op | type, ...], obstacles: Sequence[Obstacle], offer: Offer) -> Candidate:
    return Candidate(offer.kernel, ops, lambda node, context: first_obstacle(node, *obstacles) or offer)
