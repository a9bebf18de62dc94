"""What one plan, the outermost or a nested one, knows of its symbolic sizes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from glassine import dims
from glassine.dims import Dim, Symbol
from glassine.dtypes import TensorType, Type
from glassine.guards import Guard
from glassine.ir import Graph, order
from glassine.jit import Tensor


@dataclass(frozen=True)
class Scope:
    """The symbols that a run comes to know, the guards on them, and the sizes that those make equal."""

    known: frozenset[Symbol] = frozenset()
    guards: tuple[Guard, ...] = ()
    equal: Mapping[Dim, Dim] = field(default_factory=dict)

    def enter(self, graph: Graph, given: Iterable[Symbol]) -> Scope:
        """Return the scope of `graph`, which lies in this one and gets these further symbols with its inputs."""
        known = self.known | {*given, *(found for node in order(graph) for found in node.symbols)}
        live = [guard for guard in graph.guards if known.issuperset(guard.symbols + dims.symbols_of(*guard.shown))]
        live = [guard for guard in live if not guard.always_holds]
        live.sort(key=lambda guard: not guard.assumed)  # the others may rest on the assumptions
        inner = Scope(known, tuple(live), equal := dict(self.equal))
        for guard in live:
            if guard.relation == "==" and (left := inner._canonical(guard.left)) != inner._canonical(guard.right):
                equal[left] = inner._canonical(guard.right)
        return inner

    def broadcast(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """Return `x` broadcast to `shape`, knowing which sizes the guards make equal."""
        wanted = shape[len(shape) - x.rank :]
        sizes = (b if a != 1 and self._canonical(a) == self._canonical(b) else a for a, b in zip(x.shape, wanted))
        return replace(x, shape=tuple(sizes)).expanded(shape)

    def _canonical(self, dim: Dim) -> Dim:
        while dim in self.equal:
            dim = self.equal[dim]
        return dim


def symbols_in(given: Type | None) -> tuple[Symbol, ...]:
    """Return the symbols in a tensor type's shape and contents."""
    if not isinstance(given, TensorType):
        return ()
    contents = given.contents.ravel().tolist() if given.contents is not None and given.constant is None else ()
    return dims.symbols_of(*(given.known_shape or ()), *contents)
