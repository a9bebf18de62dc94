"""A part of a PyTorch graph that we run. It is compiled at its first call, with that call's weights as constants."""

from __future__ import annotations

import contextlib
import contextvars
import fnmatch
import logging
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from glassine import api
from glassine.api.source import IdentifiedGraph
from glassine.cache import digests
from glassine.ir import Graph, clone, infer, sort
from glassine.ir.origins import origins_of
from glassine.pytorch.openmp import make_way
from glassine.pytorch.weights import Snapshot
from glassine.torchio import describe
from glassine.torchio.tensors import to_array, to_tensor


class Run(NamedTuple):
    """One run of a compiled model on behalf of PyTorch, as `profile`, `report` and `capture` take it."""

    model: api.Model
    feed: dict[str, np.ndarray]


_log = logging.getLogger("glassine")
_recorded: contextvars.ContextVar[list[Run] | None] = contextvars.ContextVar("recorded", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[Run]]:
    """Collect the runs that compiled modules make in this block, each with a copy of its feed."""
    runs: list[Run] = []
    token = _recorded.set(runs)
    try:
        yield runs
    finally:
        _recorded.reset(token)


@dataclass(frozen=True)
class Crossing:
    """How an input or an output of a segment passes between PyTorch and us."""

    name: str
    order: tuple[int, ...] | None = None
    """The tensor's axes as the array has them, so that a channels-last or transposed tensor needs no copy."""
    is_size: bool = False

    def inward(self, given: torch.Tensor | int) -> np.ndarray:
        """Return the array for an argument."""
        if isinstance(given, int):
            return np.empty((given, 0), np.int64) if self.is_size else np.array(given, np.int64)
        return to_array((given.permute(self.order) if self.order else given).contiguous())

    def outward(self, array: np.ndarray) -> torch.Tensor:
        """Return the tensor for a result."""
        return to_tensor(array.transpose(np.argsort(self.order)) if self.order else array)


@dataclass(frozen=True)
class _Bound:
    """A segment compiled for one set of weights."""

    model: api.Model
    snapshot: Snapshot
    fed: frozenset[int]
    """The weights that are inputs after all, because they keep changing."""
    just_changed: frozenset[int]
    """The weights that changed between the last two calls."""


class Segment:
    """A graph whose weights are still inputs. Dynamo calls the same one for all modules that are built alike."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Crossing],
        weights: Sequence[Crossing],
        outputs: Sequence[Crossing],
        options: Mapping[str, Any],
    ) -> None:
        self._graph, self._options = graph, options
        self._inputs, self._weights, self._outputs = inputs, weights, outputs
        self._bound: dict[tuple[int, ...], _Bound] = {}
        self._lock = threading.Lock()
        self._last_seconds = 0.0

    def run(self, *arguments: Any) -> list[torch.Tensor]:
        """Return the outputs for the inputs, which the weights follow."""
        weights, threads = arguments[len(self._inputs) :], self._options.get("threads") or torch.get_num_threads()
        key = (threads, *map(id, _parameters(weights)))
        bound = self._bound.get(key)
        if bound is None or bound.just_changed or not bound.snapshot.is_current(weights):
            with self._lock:
                bound = self._bind(key, weights, threads)
        feed = {crossing.name: crossing.inward(given) for crossing, given in zip(self._inputs, arguments)}
        for index in bound.fed:
            feed[self._weights[index].name] = self._weights[index].inward(weights[index])
        if (runs := _recorded.get()) is not None:
            runs.append(Run(bound.model, {name: array.copy() for name, array in feed.items()}))
        make_way(self._last_seconds)
        began = time.perf_counter()
        results = bound.model.run(feed)
        self._last_seconds = time.perf_counter() - began
        return [crossing.outward(results[crossing.name]) for crossing in self._outputs]

    def _bind(self, key: tuple[int, ...], weights: Sequence[torch.Tensor], threads: int) -> _Bound:
        """Return the model for the weights as they are now, compiling it unless it exists."""
        old = self._bound.get(key)
        fed = old.fed if old else frozenset()
        now = Snapshot(weights, ignored=fed)
        fed |= {index for index, digest in enumerate(now.digests) if digest is None}
        changed: frozenset[int] = frozenset()
        if old is None:
            for weight in _parameters(weights):
                weakref.finalize(weight, _forget, weakref.ref(self), key).atexit = False
        else:
            changed = now.differences(old.snapshot) - fed
            if restless := changed & old.just_changed:
                fed |= restless
                now = Snapshot(weights, ignored=fed)
        if newly_fed := len(fed) - len(old.fed if old else ()):
            _log.warning(
                "%d of a module's weights keep changing, or share memory with NumPy or another process; "
                "they are read at each call, which is slower",
                newly_fed,
            )
        is_same = old is not None and not changed and fed == old.fed
        model = old.model if old and is_same else self._compile(weights, now, threads)
        bound = self._bound[key] = _Bound(model, now, fed, changed)
        return bound

    def _compile(self, weights: Sequence[torch.Tensor], snapshot: Snapshot, threads: int) -> api.Model:
        graph = clone(self._graph)[0]
        inputs = {value.name: value for value in graph.inputs}
        for crossing, weight, digest in zip(self._weights, weights, snapshot.digests):
            if digest is not None:
                array = to_array(weight).transpose(crossing.order or range(weight.ndim))
                graph.replace_uses(inputs[crossing.name], graph.add_constant(array))
                graph.erase(inputs[crossing.name].producer)
        sort(graph)
        infer(graph)
        identity = digests.of_value(describe(self._graph), [x.order for x in self._weights], snapshot.digests)
        options = {**self._options, "threads": threads}
        if patterns := options.get("keep_f32"):  # some may be meant for the module's other segments
            names = [origin.name for origin in origins_of(graph)]
            options["keep_f32"] = [x for x in patterns if x in names or fnmatch.filter(names, x)]
        return api.compile(IdentifiedGraph(graph, identity), **options)


def _parameters(weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the weights that tell one module from another. A buffer does not, since each call may replace it."""
    return [weight for weight in weights if type(weight) is torch.nn.Parameter]


def _forget(reference: weakref.ref[Segment], key: tuple[int, ...]) -> None:
    if (segment := reference()) is not None:
        segment._bound.pop(key, None)
