"""Find the rewrite that changed a value: apply only the first so many, and ask the references what the graph gives."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassine import dims
from glassine.api.capture import inputs_for
from glassine.api.recipe import Recipe
from glassine.api.replay import Replay
from glassine.dims import Dim, Symbol
from glassine.errors import GlassineError
from glassine.ir import Graph, Node, Origin, Value
from glassine.lower.operators import Sizes
from glassine.rewrite.driver import overseen


@dataclass(frozen=True)
class Culprit:
    """One application of a rule."""

    rule: str
    node: Origin | None
    """The node of the user's model that it was applied to."""


@dataclass(frozen=True)
class Suspect:
    """A value that came out wrong, the `turn`-th time that it was computed, and how to tell."""

    value: Value
    turn: int
    is_wrong: Callable[[Any], bool]


def find_culprit(
    recipe: Recipe, source: Graph, feed: Mapping[str, Any], suspect: Suspect, *, general: bool
) -> Culprit | None:
    """Return the rewrite after which `suspect` is first wrong, or `None` if the rewritten graph is right."""
    applied: list[Culprit] = []

    def is_wrong_after(count: float) -> bool:
        seen: list[Culprit] = []

        def allow(index: int, rule: str, node: Node) -> bool:
            named = (origin for origin in node.origins if origin.name == node.name)
            seen.append(Culprit(rule, next(named, None) or next(iter(node.origins), None)))
            return len(seen) <= count

        try:
            with overseen(allow=allow):
                graph = recipe.rewrite(source, general=general).graph
            applied[:] = applied or seen
            return suspect.is_wrong(_Rewritten(graph, suspect).compute(feed))
        except GlassineError:
            return True

    if not is_wrong_after(float("inf")) or is_wrong_after(0):
        return None
    index = bisect.bisect_left(range(1, len(applied)), True, key=is_wrong_after)
    return applied[index] if applied else None


class _Found(BaseException):
    """Ends a replay that has come to the value in question. It is no error, so no loop around may take it for one."""


class _Rewritten(Replay):
    """A replay of a graph that is ready for kernels, and so has `Sizes` nodes, which read the symbols of the run."""

    def __init__(self, graph: Graph, suspect: Suspect) -> None:
        super().__init__(graph, visit=self._watch)
        self._name, self._turn = next(iter(suspect.value.origins)), suspect.turn
        self._symbols: dict[Symbol, Dim] = {}
        self._held: Any = None

    def compute(self, feed: Mapping[str, Any]) -> Any:
        """Return what the suspect holds, or `None` if the run never comes to it."""
        inputs = inputs_for(self._graph, feed)
        for value, array in zip(self._graph.inputs, inputs):
            self._measure(value, array)
        with contextlib.suppress(_Found):
            self.run(inputs, {})
        return self._held

    def evaluate(self, node: Node, operands: list[Any]) -> list[Any]:
        if node.op is not Sizes:
            return super().evaluate(node, operands)
        contents = node.attributes["contents"]
        sizes = [dims.substitute(size, self._symbols) for size in contents.ravel().tolist()]
        return [np.array(sizes, node.output.dtype.numpy).reshape(contents.shape)]

    def _watch(self, node: Node, operands: list[Any], results: list[Any], turn: int) -> None:
        for value, result in zip(node.outputs, results):
            self._measure(value, result)
            if self._name in value.origins and (turn == self._turn or node.graph is self._graph):
                perm = value.origins[self._name]
                self._held = result if perm is None else np.transpose(result, perm)
                raise _Found

    def _measure(self, value: Value, array: Any) -> None:
        if value.has_shape and isinstance(array, np.ndarray):
            contents = value.tensor.sizes or () if value.constant is None else ()
            for size, actual in (*zip(value.shape, array.shape), *zip(contents, array.flat)):
                if (symbol := dims.as_symbol(size)) is not None:
                    self._symbols[symbol] = int(actual)
