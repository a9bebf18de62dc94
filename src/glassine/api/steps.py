"""Observers on single steps of a model, whichever of its executors runs them."""

from __future__ import annotations

from glassine.origin import Origin
from glassine.runtime import Executor, Observer, Plan, Step
from glassine.runtime.observers import Observable


class ModelOperator(Observable):
    """One step of a model's plan, as a subject. Its observers are called with the `Operator` that is running."""

    def __init__(self, step: Step, watched: dict[ModelOperator, None]) -> None:
        super().__init__()
        self.step, self._watched = step, watched

    @property
    def origins(self) -> tuple[Origin, ...]:
        """The nodes of the user's model whose work the step does."""
        return self.step.origins

    def _changed(self) -> None:
        super()._changed()
        if self._observers:
            self._watched[self] = None
        else:
            self._watched.pop(self, None)

    def __repr__(self) -> str:
        return f"<Operator {self.step}>"


class Relay(Observer):
    """Hands the observers of a model's steps to an executor, for one run. It must be the last observer to start."""

    def __init__(self, plan: Plan, watched: dict[ModelOperator, None]) -> None:
        self._plan, self._watched = plan, watched

    def start(self, running: Executor) -> None:
        for subject in list(self._watched):
            for operator in running.operators:
                # The general plan has other steps, of which those that do some of the same work stand in.
                stands_in = running.plan is not self._plan and not set(subject.origins).isdisjoint(operator.origins)
                if operator.step is subject.step or stands_in:
                    operator._borrow(subject._observers)
