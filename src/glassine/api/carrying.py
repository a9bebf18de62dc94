"""The source of a stream: which outputs it carries to which inputs, and the names of the ports that it adds."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from glassine.api.source import Source
from glassine.errors import OptionError, did_you_mean
from glassine.ir import Graph
from glassine.runtime.process import delaying_forks

TOTAL = " (total length)"
"""Ends the name of an output that says how many positions the caches of GroupQueryAttention had to hold."""


class CarryingSource(Source):
    """A model whose carried caches grow in place, if that is wanted. Its graph is read only if it must be compiled."""

    def __init__(self, given: Any, carry: Any, *, in_place: bool) -> None:
        if not isinstance(carry, Mapping) or not all(isinstance(name, str) for pair in carry.items() for name in pair):
            raise OptionError(f"carry must be a dict from the names of outputs to the names of inputs, not {carry!r}")
        super().__init__(given)
        self._carry, self._in_place = dict(carry), in_place
        self.edits = {"carry": self._carry, "in_place": in_place}

    def graph(self) -> Graph:
        """Return the graph that the stream runs."""
        with delaying_forks():
            from glassine.api.caches import with_caches_in_place

        graph = super().graph()
        for pattern in self._carry:
            if not any(_match(pattern, name) for name in graph.outputs):
                near = did_you_mean(pattern, graph.outputs)
                raise OptionError(f'the model has no output "{pattern}" to carry{near}')
        carried = self.pairs(graph.outputs, [value.name for value in graph.inputs])
        return with_caches_in_place(graph, carried) if self._in_place else graph

    def pairs(self, outputs: Collection[str], inputs: Collection[str]) -> dict[str, str]:
        """Return the input that each carried one of `outputs` goes to."""
        pairs: dict[str, str] = {}
        for pattern, target in self._carry.items():
            for found in filter(None, (_match(pattern, name) for name in outputs)):
                name = target.replace("*", found[1], 1) if found.groups() else target
                if name not in inputs:
                    raise OptionError(f'the model has no input "{name}" for "{found[0]}"' + did_you_mean(name, inputs))
                if name in pairs.values():
                    raise OptionError(f'two outputs are carried to input "{name}"')
                pairs[found[0]] = name
        return pairs


def _match(pattern: str, name: str) -> re.Match[str] | None:
    return re.fullmatch("(.*)".join(map(re.escape, pattern.split("*", 1))), name)
