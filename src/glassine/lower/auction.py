"""Ask candidates for their offers, and pick the cheapest one that is allowed."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from glassine.dims import Dim
from glassine.ir import Node, Op, Value
from glassine.lower.candidate import Candidate, Offer
from glassine.lower.obstacles import not_tensors
from glassine.lower.promise import Rounding
from glassine.lower.settings import Settings
from glassine.lower.weights import WeightCache
from glassine.runtime.decision import Bid, Decision

_preferred: ContextVar[frozenset[str]] = ContextVar("preferred", default=frozenset())


@contextmanager
def preferring(*names: str) -> Iterator[None]:
    """Let the candidates with these names, formats or engines win whatever they cost, but only where they may."""
    token = _preferred.set(frozenset(names))
    try:
        yield
    finally:
        _preferred.reset(token)


class Choice(NamedTuple):
    """The offer that won a node, and the record of why."""

    offer: Offer
    engine: str
    decision: Decision


@dataclass(frozen=True)
class Context:
    """What a candidate may know beside the node. The target is `jit.target()`."""

    candidates: Mapping[Op | type, Sequence[Candidate]]
    settings: Settings
    rounding: Rounding = field(default_factory=Rounding)
    raw: Container[Value] = ()
    """The values that come from the model's inputs with no product in between."""
    cache: WeightCache = field(default_factory=WeightCache)
    most_rows: Mapping[Hashable, Dim] = field(default_factory=dict)
    """For the weights of each matrix product, by `memory_of`, the rows of the largest product that shares them."""

    def precision(self, node: Node) -> str:
        """Return the precision that the user wants for `node`."""
        is_kept = any(origin.name in self.settings.keep_f32 for origin in node.origins)
        return "f32" if is_kept else self.settings.precision

    def choose(self, node: Node) -> Choice | str:
        """Return the best way to run `node` natively, or the reason why there is none."""
        candidates = self.candidates.get(node.op) or self.candidates.get(type(node.op.kernels.get("cpu")), ())
        return not_tensors(node) or self.auction(node, candidates, lambda each: each.offer(node, self))

    def auction(
        self, node: Node, candidates: Iterable[Candidate], ask: Callable[[Candidate], Offer | str]
    ) -> Choice | str:
        """Return the cheapest offer that `ask` gets, the first of equals, or else the first reason."""
        backend = self.settings.backend
        answers = {each: ask(each) for each in candidates if backend != "jit" or each.engine == "jit"}
        preferred = _preferred.get() | ({"onednn"} if backend == "onednn" else set())
        offers = [(each, answer) for each, answer in answers.items() if isinstance(answer, Offer)]
        offers.sort(
            key=lambda pair: (preferred.isdisjoint((pair[0].name, pair[0].format, pair[0].engine)), pair[1].cycles)
        )
        for winner, offer in offers:
            if reason := (None if offer.keeps_sums_exact else self.rounding.matters(node)) or offer.veto():
                answers[winner] = reason
                continue
            losers = tuple(_bid(each, answer) for each, answer in answers.items() if each is not winner)
            decision = Decision(
                _bid(winner, offer), offer.kernel, offer.precision, offer.notes, losers, offer.units or offer.precision
            )
            return Choice(offer, winner.engine, decision)
        return next(map(str, answers.values()), f"{node.op} has no native kernel")


def _bid(candidate: Candidate, answer: Offer | str) -> Bid:
    if isinstance(answer, str):
        return Bid(candidate.name, candidate.format, reason=answer)
    return Bid(candidate.name, candidate.format, answer.cycles)
