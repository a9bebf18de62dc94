"""Say why a run stopped, in the names of the user's model."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from glassine import dims
from glassine.dims import Symbol
from glassine.dtypes import TensorType
from glassine.errors import GlassineError, RunError, ShapeError
from glassine.guards import Guard
from glassine.jit.system import FAILURE_WORDS
from glassine.runtime.instructions import Described
from glassine.runtime.machine import Machine
from glassine.runtime.program import GuardFailure, LaunchFailure, SizeMismatch


class AssumptionFailed(ShapeError):
    """The sizes of a run break an assumption of the plan. The general plan may still run them."""

    def __init__(self, guard: Guard, known: Mapping[Symbol, int]) -> None:
        super().__init__(guard, known)
        self.guard, self.known = guard, known

    def __str__(self) -> str:  # worked out only on demand, since every run of the general plan begins with this error
        guard = self.guard
        found = " and ".join(str(dims.substitute(side, self.known)) for side in (guard.left, guard.right))
        return f"the plan assumes {guard}, but this run has {found}"


def failure(machine: Machine, request: GuardFailure | LaunchFailure | SizeMismatch | None) -> GlassineError:
    """Return the error for an instruction that stopped for good."""
    r, program = machine.registers, machine.program
    if isinstance(request, GuardFailure):
        guard = request.guard
        known = {symbol: r[program.symbols[symbol]] for symbol in request.known}
        if guard.assumed:
            return AssumptionFailed(guard, known)
        return ShapeError(guard.explain(known) + _hint(machine, guard.symbols))
    if isinstance(request, LaunchFailure):
        first = r[request.register] if request.indirect else request.register
        step, launch = program.launches[first]
        message, *shown = r[first + Described.FAILURE : first + Described.FAILURE + FAILURE_WORDS].tolist()
        return RunError(f"{step}: {launch.failures[message - 1].format(*shown)}")
    if isinstance(request, SizeMismatch):
        return ShapeError(f"{request.where}: {request.problem.format(*(r[shown] for shown in request.shown))}")
    return ShapeError(
        "the sizes of this run are too large to count in 64 bits" + _hint(machine, tuple(program.symbols))
    )


def _hint(machine: Machine, symbols: tuple[Symbol, ...]) -> str:
    sources = []
    for name, sizes in machine.program.inputs:
        value = machine.objects.get(name)
        if sizes is not None and isinstance(value, np.ndarray):
            declared = machine.program.slots[name].type
            assert isinstance(declared, TensorType)
            if not set(symbols).isdisjoint(dims.symbols_of(*declared.shape)):
                sources.append(f'"{name}", {declared.with_shape(value.shape)}')
    return hint_at(sources)


def hint_at(inputs: list[str]) -> str:
    """Return the line that points from a mismatch of sizes to these inputs, if there are any."""
    if not inputs:
        return ""
    return f"\nhint: these sizes follow from input {', and input '.join(inputs)}; check the size the model expects"
