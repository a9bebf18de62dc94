"""A compiled model: shared code and weights, and an executor for each caller that is running it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassine.api.inputs import Compiled, Port, as_they_are, check_names, conform, forms_of
from glassine.api.options import Options
from glassine.api.prebuilt import Prebuilt
from glassine.api.steps import ModelOperator, Relay
from glassine.errors import GlassineError, ModelError
from glassine.runtime import Executor, Plan, Program
from glassine.runtime.failures import AssumptionFailed
from glassine.runtime.lending import Loan
from glassine.runtime.observers import Observable, Observer, checked

if TYPE_CHECKING:
    from glassine.api.pickling import PickledModel
    from glassine.api.recipe import Recipe


class _Variant:
    """One plan of a model, with the executors that no run is using."""

    def __init__(self, program: Program, ports: list[Port], options: Options) -> None:
        self.program, self.ports, self.options = program, ports, options
        self.idle: list[Executor] = []

    def call(self, inputs: list[Any], timeout: float | None, observers: Any, loan: Loan | None = None) -> list[Any]:
        try:
            executor = self.idle.pop()
        except IndexError:
            executor = Executor(self.program, threads=self.options.threads, memory_limit=self.options.memory_limit)
        try:
            if loan is None:
                results = executor.call(inputs, timeout, observers)
            else:
                results = executor._call_in(loan, inputs, timeout, observers)
        except GlassineError:  # anything else may come from a signal, at any line, so that executor is not used again
            self.idle.append(executor)
            raise
        self.idle.append(executor)
        return results


class Model(Observable):
    """A model compiled for this CPU. Make one with `glassine.compile`. Many threads may run it at once."""

    def __init__(self, recipe: Recipe | Prebuilt, compiled: Compiled) -> None:
        super().__init__()
        self._recipe, self._compiled = recipe, compiled
        required = [port for port in compiled.inputs if port.default is None]
        self._usual = _Variant(compiled.program, required, recipe.options)
        self._general: _Variant | None = None
        self._names = [port.name for port in compiled.outputs]
        self._operators: list[ModelOperator] | None = None
        self._watched: dict[ModelOperator, None] = {}
        self._forms = forms_of(required)

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The inputs, in the graph's order."""
        return self._compiled.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The outputs, in the graph's order."""
        return self._compiled.outputs

    @property
    def plan(self) -> Plan:
        """The steps that a run takes."""
        return self._compiled.program.plan

    @property
    def operators(self) -> list[ModelOperator]:
        """One subject of observers for each step, those of nested plans included, in the order of `plan.walk()`."""
        if self._operators is None:
            made = [ModelOperator(step, self._watched) for step in self._compiled.program.steps]
            self._operators = self._operators or made  # another thread may have been quicker
        return list(self._operators)

    def run(
        self,
        feed: Mapping[str, Any],
        *,
        timeout: float | None = None,
        capture: str | Iterable[str] | None = None,
        observers: Iterable[Observer] | None = None,
    ) -> dict[str, Any]:
        """Return the outputs for `feed`, by name. They are yours: no later run overwrites them.

        After `timeout` seconds the run stops between two steps with a `RunTimeoutError`. `capture` names further
        values of the original model to return, or globs of them; the result is then a `Captured`. `observers` watch
        this run alone.
        """
        if capture is not None:
            graph = self._recipe.graph()
            from glassine.api.capture import run_capturing  # it imports the compiler

            return run_capturing(self, graph, feed, capture, timeout, observers or ())
        observers = self._watching(observers) if observers is not None or self._observers or self._watched else ()
        inputs = as_they_are(feed, self._forms) or self._check(feed)
        if inputs is not None:
            try:
                return dict(zip(self._names, self._usual.call(inputs, timeout, observers)))
            except AssumptionFailed as failed:
                if self._general is None:
                    self._general = _Variant(self._recipe.fall_back(failed), list(self.inputs), self._recipe.options)
        if self._general is None:
            self._general = _Variant(self._recipe.build(general=True).program, list(self.inputs), self._recipe.options)
        inputs = [conform(feed.get(port.name, port.default), port.type, port.name) for port in self.inputs]
        return dict(zip(self._names, self._general.call(inputs, timeout, observers)))

    def _run_in(
        self, loan: Loan, feed: Mapping[str, Any], timeout: float | None, observers: Iterable[Observer] | None
    ) -> dict[str, Any] | None:
        """Do `run` in memory that the caller lends, or return `None` if the usual plan does not serve this feed."""
        if (inputs := as_they_are(feed, self._forms) or self._check(feed)) is not None:
            with contextlib.suppress(AssumptionFailed):
                return dict(zip(self._names, self._usual.call(inputs, timeout, self._watching(observers), loan)))
        return None

    def _watching(self, observers: Iterable[Observer] | None) -> tuple[Observer, ...]:
        """Return all observers of a run that has these of its own."""
        found = self._observers if observers is None else (*self._observers, *map(checked, observers))
        return (*found, Relay(self.plan, self._watched)) if found or self._watched else ()

    def _check(self, feed: Any) -> list[Any] | None:
        """Return the inputs of the usual plan, or `None` if the feed overrides a default."""
        check_names(feed, self.inputs)
        if any(port.default is not None and port.name in feed for port in self.inputs):
            return None
        return [conform(feed.get(port.name), port.type, port.name) for port in self._usual.ports]

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._recipe, Prebuilt):
            return _reopened, self._recipe.pickled()
        from glassine.api.pickling import PickledModel

        return _unpickled, (PickledModel.of(self._recipe, self._compiled),)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{x.name}: {x.type}" for x in ports) for ports in (self._usual.ports, self.outputs)
        )
        return f"<Model ({inputs}) -> ({outputs})>"


def _unpickled(pickled: PickledModel) -> Model:
    return Model(*pickled.open())


def _reopened(source: str | bytes, digest: str, options: dict[str, Any]) -> Model:
    """Open the built file of a pickled model again, and choose its target for this CPU."""
    from glassine.api.compiler import DEFAULTS, checked_options, open_built  # which imports this module

    keywords = {name: options.get(name, default) for name, default in DEFAULTS.items() if name != "progress"}
    model = open_built(source if isinstance(source, bytes) else Path(source), checked_options(**keywords))
    if model._recipe.digest() != digest:
        raise ModelError(f"{source!s} is needed again, but has changed since it was opened; open it again")
    return model
