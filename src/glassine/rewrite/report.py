"""What a run of the driver did."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from glassine.errors import PassError
from glassine.ir import Node, Origin


@dataclass(frozen=True)
class Rewrite:
    """One applied rewrite."""

    rule: str
    origins: tuple[Origin, ...]
    """The nodes of the user's model behind the node that was rewritten."""
    removed: tuple[Origin, ...] = ()
    """Those whose nodes were erased with no new node to take over their work."""
    erased: int = 0
    """How many nodes left the graph, constants aside."""
    added: int = 0
    """How many entered it, constants aside."""
    absorbed: tuple[Origin, ...] = ()
    """Those whose work new nodes took over. Filled only with `explain=True`."""


@dataclass(frozen=True)
class NearMiss:
    """A rule that came close to applying at a node, and the condition that stopped it."""

    rule: str
    node: Node
    origins: tuple[Origin, ...]
    reason: str

    def __str__(self) -> str:
        return f"{self.rule} at {self.node}: {self.reason}"


@dataclass
class Report:
    """The outcome of `drive`. `rounds` counts those of the outermost graph; all else includes the regions."""

    visits: int = 0
    rounds: int = 0
    converged: bool = True
    unvisited: list[Node] = field(default_factory=list)
    edits: int = 0
    """How often a node was added, erased or rewired."""
    journal: list[Rewrite] = field(default_factory=list)
    near_misses: list[NearMiss] = field(default_factory=list)
    """Filled only with `explain=True`."""

    def extend(self, later: Report) -> None:
        """Add the outcome of a further run on the same graph."""
        self.visits, self.rounds = self.visits + later.visits, self.rounds + later.rounds
        self.converged, self.unvisited, self.edits = later.converged, later.unvisited, self.edits + later.edits
        self.journal += later.journal
        self.near_misses = later.near_misses

    @property
    def counts(self) -> Counter[str]:
        """How often each rule applied."""
        return Counter(rewrite.rule for rewrite in self.journal)


class ConvergenceError(PassError):
    """The passes were still at work when a limit was reached."""

    def __init__(self, message: str, report: Report, pending: list[Node]) -> None:
        super().__init__(message)
        self.report, self.pending = report, pending
