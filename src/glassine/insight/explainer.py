"""What the compiler did to a node, and why it did no more."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from glassine.api import Model
from glassine.insight.history import Fate, History
from glassine.ir import Origin
from glassine.ir.origins import select
from glassine.rewrite import NearMiss, Rewrite
from glassine.runtime import Step
from glassine.runtime.decision import Bid

T = TypeVar("T")

_GAINFUL = ("fuse_", "fold_")
"""The built-in rules whose near misses cost time. The others tidy up, and decline all over a sound model."""

_REACH = 6
"""A rule that starts so many nodes downstream of one may have been meant to take it in."""


@dataclass(frozen=True)
class Edit:
    """What one rule did to a node."""

    rule: str
    effect: str

    def __str__(self) -> str:
        return f"{self.rule} {self.effect}"


@dataclass(frozen=True)
class Kernel:
    """A step that does a node's work."""

    step: str
    operator: str
    engine: str
    choice: str
    """Which kernel it got, and why."""
    nodes: tuple[Origin, ...]
    winner: Bid | None = None
    losers: tuple[Bid, ...] = ()
    """The other candidates for its main node, each with its cost or its reason."""

    @staticmethod
    def of(step: Step) -> Kernel:
        """Describe a step of a compiled model."""
        bids = (step.decision.winner, step.decision.losers) if step.decision else ()
        return Kernel(step.name, step.operator, step.kind, step.detail, step.origins, *bids)


@dataclass(frozen=True)
class Miss:
    """A rule that nearly applied at a node, and the condition that stopped it."""

    rule: str
    node: Origin
    reason: str

    def __str__(self) -> str:
        return f"{self.rule} stopped at {self.node}: {self.reason}"


@dataclass(frozen=True)
class Story:
    """All that happened to one node of the user's model."""

    fate: Fate
    edits: tuple[Edit, ...]
    kernels: tuple[Kernel, ...]
    misses: tuple[Miss, ...]
    """The near misses of rules that would have taken it in."""

    def __str__(self) -> str:
        lines = [f"{self.fate.node} {self.fate}", *(f"  {edit}" for edit in self.edits)]
        for kernel in self.kernels:
            others = [origin for origin in kernel.nodes if origin != self.fate.node and origin.op != "Constant"]
            lines.append(f'  step "{kernel.step}" is {kernel.operator} on {kernel.engine}: {kernel.choice}')
            lines += [f"    it also does {_listed(others)}"] if others else []
            lines += (
                [f"    chose {kernel.winner}", *(f"    not {bid}" for bid in kernel.losers)] if kernel.losers else []
            )
        return "\n".join([*lines, *(f"  {miss}" for miss in self.misses)])


@dataclass(frozen=True)
class Explanation:
    """The result of `explain`."""

    stories: tuple[Story, ...]
    """One for each node asked about."""
    misses: tuple[Miss, ...]
    """The near misses that concern them or, if no node was named, all of the model's."""
    fallbacks: tuple[Kernel, ...]
    """Likewise the steps that run in NumPy."""
    padding: tuple[str, ...] = ()
    """For each mask, whether its padding is skipped, and why not."""
    assumptions: tuple[str, ...] = ()
    """What the plan assumes of sizes. A run that breaks one moves to a general plan."""

    def __str__(self) -> str:
        if self.stories:
            return "\n\n".join(map(str, self.stories))
        slow = [f'step "{kernel.step}" runs in {kernel.choice}' for kernel in self.fallbacks]
        found = [*map(str, self.misses), *slow] or ["No rule nearly applied, and no step runs in NumPy."]
        return "\n".join([*found, *self.padding, *(f"The plan assumes {each}" for each in self.assumptions)])


def explain(model: Model, nodes: str | Iterable[str] = ()) -> Explanation:
    """Say what became of `nodes`: names or globs of the model's nodes, or names of their outputs.

    With none, list every rule that nearly applied and every step that has no native kernel, say whether padding is
    skipped, and list what the plan assumes.
    """
    history = History(model, explain=True)
    return explain_with(history, _choose(history, nodes))


def explain_with(history: History, chosen: Sequence[Origin]) -> Explanation:
    """Do `explain` from a history that has its near misses."""
    kernels = {Kernel.of(step): step.origins for step in history.plan.walk()}
    misses, edits = dict(_misses(history)), _edits(history.journal)
    fates, kernels_of, misses_of = {fate.node: fate for fate in history.fates}, _by_node(kernels), _by_node(misses)
    stories = [Story(fates[x], tuple(edits.get(x, ())), tuple(kernels_of[x]), tuple(misses_of[x])) for x in chosen]
    told_misses = dict.fromkeys(miss for story in stories for miss in story.misses) if chosen else misses
    told_kernels = dict.fromkeys(kernel for story in stories for kernel in story.kernels) if chosen else kernels
    fallbacks = tuple(kernel for kernel in told_kernels if kernel.engine == "numpy")
    assumptions = tuple(dict.fromkeys(str(guard) for guard in history.plan.guards if guard.assumed))
    return Explanation(tuple(stories), tuple(told_misses), fallbacks, history.padding, assumptions)


def _by_node(concerns: Mapping[T, Iterable[Origin]]) -> defaultdict[Origin, list[T]]:
    found = defaultdict(list)
    for concern, origins in concerns.items():
        for origin in origins:
            found[origin].append(concern)
    return found


def _choose(history: History, patterns: str | Iterable[str]) -> list[Origin]:
    named: dict[str, list[Origin]] = {}
    for fate in history.fates:
        named.setdefault(fate.node.name, []).append(fate.node)
    outputs = {name: origin for origin, node in history.nodes.items() for x in node.outputs for name in x.origins}
    chosen: list[Origin] = []
    for pattern in patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]:
        if isinstance(pattern, str) and pattern not in named and pattern in outputs:
            chosen.append(outputs[pattern])
        else:
            chosen += (origin for name in select([pattern], named, "node") for origin in named[name])
    return list(dict.fromkeys(chosen))


def _edits(journal: Iterable[Rewrite]) -> dict[Origin, dict[Edit, None]]:
    edits: dict[Origin, dict[Edit, None]] = {}
    for rewrite in journal:
        effects = dict.fromkeys(rewrite.origins, "rewrote it") | dict.fromkeys(rewrite.removed, "removed it")
        if rewrite.erased > 1 and rewrite.added:
            merged = f"made {rewrite.added} node{'s' * (rewrite.added > 1)} of it and {rewrite.erased - 1} more"
            effects |= dict.fromkeys(rewrite.absorbed, merged)
        elif rewrite.added > 1:
            effects |= dict.fromkeys(rewrite.absorbed, f"spelled it as {rewrite.added} nodes")
        elif not rewrite.added:
            effects |= dict.fromkeys(rewrite.absorbed, "merged it with its twin")
        for origin, effect in effects.items():
            edits.setdefault(origin, {})[Edit(rewrite.rule, effect)] = None
    return edits


def _misses(history: History) -> Iterator[tuple[Miss, set[Origin]]]:
    """Yield each near miss at a node that no later rule dealt with, and the nodes that the rule would have taken in."""
    for miss in history.near_misses:
        matters = miss.rule.startswith(_GAINFUL) or miss.rule in history.own_rules
        if matters and miss.node.graph is not None and miss.origins:
            origin = next((origin for origin in miss.origins if origin.name == miss.node.name), miss.origins[0])
            yield Miss(miss.rule, origin, miss.reason), _concerned(miss)


def _concerned(miss: NearMiss) -> set[Origin]:
    """Return the origins where a rule stopped and, if it blames a node upstream, those of the nodes that lead there."""
    private, nearby = {miss.node}, {miss.node}
    for _ in range(_REACH):
        before = {other for node in private for other in node.predecessors}
        nearby |= before
        private |= {node for node in before if private.issuperset(node.successors)}
    blamed = {node for node in nearby - {miss.node} if node.origins and str(node) in miss.reason}
    return {origin for node in (private | blamed if blamed else [miss.node]) for origin in node.origins}


def _listed(origins: list[Origin], most: int = 6) -> str:
    return ", ".join(map(str, origins[:most])) + (f" and {len(origins) - most} more" if len(origins) > most else "")
