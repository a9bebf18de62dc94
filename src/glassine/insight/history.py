"""What became of each node of the user's model. A model keeps no journal, so the passes are run again to get one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from glassine.api import Model
from glassine.api.prebuilt import Prebuilt
from glassine.api.recipe import Recipe
from glassine.errors import OptionError
from glassine.ir import Constant, Graph, Node, Origin, order
from glassine.ir.origins import origins_of
from glassine.ir.scopes import scope_of
from glassine.lower.operators import Sizes, Widened
from glassine.rewrite import NearMiss, Rewrite
from glassine.rewrite.driver import flatten, name_of, overseen
from glassine.runtime import Plan, Step

_FOLDERS = ("fold_constants", "expand_constants", "view_constants", "freeze_sizes")


@dataclass(frozen=True)
class Fate:
    """What became of one node of the user's model."""

    node: Origin
    status: Literal["step", "constant", "view", "folded", "removed", "lost"]
    """A "view" only changes how memory is read. "lost" means that no record tells, and is a fault of the compiler's."""
    by: str = ""
    """The step that does its work, or the pass that folded or removed it."""

    def __str__(self) -> str:
        return {
            "step": f'runs in step "{self.by}"',
            "constant": "is a constant",
            "view": "only changes how memory is read, and needs no step",
            "folded": f"was folded by {self.by}",
            "removed": f"was removed by {self.by}",
            "lost": "cannot be traced",
        }[self.status]


def check_model(model: Any) -> None:
    """Raise an error unless `model` is a `Model`."""
    if not isinstance(model, Model):
        raise OptionError(f"this takes a compiled model, not {type(model).__name__}; make one with glassine.compile")


def recipe_of(model: Model) -> Recipe:
    """Return what `model` was compiled from, and how. A built file has no recipe, which is an error."""
    check_model(model)
    if isinstance(model._recipe, Prebuilt):
        model._recipe.graph()
    return model._recipe


class StoredHistory:
    """The scopes and the fates of the nodes, from a built file's `History.summary` and the `plan` that runs."""

    def __init__(self, prebuilt: Prebuilt, plan: Plan) -> None:
        summary = prebuilt.file.table("nodes")
        self.plan = plan
        self.scopes: dict[Origin, tuple[str, ...]] = {origin: scope for origin, scope, _, _ in summary}
        # The summary is of one plan. Another target's, or the general one, may have other steps.
        found = {fate.node: fate for fate in reversed(list(_in_plan(plan)))}
        names = {step.name for step in plan.walk()}
        self.fates: list[Fate] = []
        for origin, _, status, by in summary:
            stored = Fate(origin, "lost") if status == "step" and by not in names else Fate(origin, status, by)
            self.fates.append(stored if status == "constant" else found.get(origin, stored))


class History:
    """The user's graph, the `plan` that it became, and the rewrites between them."""

    def __init__(self, model: Model, plan: Plan | None = None, *, explain: bool = False) -> None:
        recipe = recipe_of(model)
        self.source, self.plan = recipe.graph(), plan or model.plan
        with overseen(explain=explain):
            rewritten = recipe.rewrite(self.source, general=self.plan is not model.plan)
        self.prepared, reports = rewritten.graph, rewritten.reports
        self.padding = rewritten.padding
        self.own_rules = frozenset(map(name_of, flatten(recipe.options.passes)))
        self.journal: list[Rewrite] = [rewrite for report in reports for rewrite in report.journal]
        self.near_misses: list[NearMiss] = [miss for report in reports for miss in report.near_misses]

    @cached_property
    def nodes(self) -> dict[Origin, Node]:
        """The node that each origin was read as. Where it became several, the last."""
        return {origin: node for node in self.source.walk() for origin in node.origins}

    @cached_property
    def scopes(self) -> dict[Origin, tuple[str, ...]]:
        """The name scopes of each node."""
        return {origin: scope_of(node) for origin, node in self.nodes.items()}

    def summary(self) -> list[tuple[Origin, tuple[str, ...], str, str]]:
        """Return each node with its scopes and its fate, as plain values that a built file can hold."""
        return [(fate.node, self.scopes.get(fate.node, ()), fate.status, fate.by) for fate in self.fates]

    @cached_property
    def fates(self) -> list[Fate]:
        """The fate of every node, in the order of the file."""
        found: dict[Origin, Fate] = {}
        for fate in self._evidence():
            found.setdefault(fate.node, fate)
        for node in self.source.walk():  # owners come before what they hold
            owner = next((found[origin] for origin in node.origins if origin in found), None)
            for origin in _held_by(node) if owner else ():
                assert owner is not None
                found.setdefault(origin, Fate(origin, owner.status, owner.by))
        return [found.get(origin) or self._unrecorded(origin) for origin in origins_of(self.source)]

    def _evidence(self) -> Iterator[Fate]:
        """Yield what the records say, the most telling first."""
        yield from (Fate(origin, "constant") for origin in origins_of(self.source) if origin.op == Constant.name)
        yield from _in_plan(self.plan)
        yield from _without_steps(self.prepared)
        for rewrite in self.journal:
            for origin in rewrite.removed:
                yield Fate(origin, "folded" if rewrite.rule in _FOLDERS else "removed", rewrite.rule)

    def _unrecorded(self, origin: Origin) -> Fate:
        return Fate(origin, "lost") if origin in self.nodes else Fate(origin, "removed", "the reader")


def _in_plan(plan: Plan) -> Iterator[Fate]:
    for step in sorted(plan.walk(), key=_is_copy):
        yield from (Fate(origin, "step", step.name) for origin in step.origins)
    for each in (plan, *(region for step in plan.walk() for region in step.regions)):
        yield from (Fate(origin, "view") for origin in each.views)


def _is_copy(step: Step) -> bool:
    return step.operator == "Copy"


def _held_by(node: Node) -> Iterator[Origin]:
    return (origin for region in node.regions for inner in region for origin in inner.origins)


def _without_steps(graph: Graph) -> Iterator[Fate]:
    """Yield the fates of the nodes that outlive the passes and yet never come to the scheduler."""
    live = set(order(graph))
    for node in graph:
        if node not in live:
            yield from (Fate(origin, "removed", "remove_dead_code") for origin in node.origins)
        elif node.op in (Sizes, Constant, Widened):
            rule = {Sizes: "freeze_sizes", Constant: "fold_constants", Widened: "widen_constants"}[node.op]
            yield from (Fate(origin, "folded", rule) for origin in node.origins)
        for region in node.regions:
            if "error" in region.info:
                inner = (origin for held in region.walk() for origin in held.origins)
                yield from (Fate(origin, "removed", "type inference, which rules its branch out") for origin in inner)
            else:
                yield from _without_steps(region)
