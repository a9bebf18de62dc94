"""Run a plan's program, and serve in Python the requests that it stops with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from threading import Lock, get_ident, main_thread
from typing import Any

import numpy as np

from glassine.dims import Dim
from glassine.errors import GlassineError, GraphError, MemoryLimitError, OptionError, RunError, RunTimeoutError
from glassine.jit.pool import MAX_THREADS, pool
from glassine.origin import Origin
from glassine.runtime.arenas import LENT, address_of
from glassine.runtime.dag import ThreadTeam
from glassine.runtime.failures import failure
from glassine.runtime.host import clock
from glassine.runtime.instructions import FINISHED, LOG_ENTRIES, NEVER, Fixed, Frame
from glassine.runtime.lanes import Lane, Span
from glassine.runtime.lending import Loan
from glassine.runtime.machine import Machine
from glassine.runtime.observers import Callbacks, Observable, Observer
from glassine.runtime.plan import OperatorStep, Plan, PythonStep, Step
from glassine.runtime.program import Compute, Edge, Grow, Member, Poll, Program, Stretch
from glassine.runtime.resources import default_memory_limit, default_threads
from glassine.runtime.values import detached, owned, read_only
from glassine.runtime.workspace import Workspace

SIGNAL_PERIOD = 100_000_000
"""How long, in nanoseconds, native code may keep the main thread from Ctrl-C."""

_CANCELLED, _DEADLINE, _EPOCH, _PERIOD = map(int, (Fixed.CANCELLED, Fixed.DEADLINE, Fixed.EPOCH, Frame.PERIOD))
_WATCHED = int(Fixed.WATCHED)


# The assembler and the graph are imported where they are used, since a native program from a file needs neither.


def _direct_function(step: Step) -> Callable[[Any], Any] | None:
    if not isinstance(step, PythonStep):
        return None
    from glassine.runtime.calls import OperatorCall

    return step.function.direct if isinstance(step.function, OperatorCall) else None


class Operator(Observable):
    """One step of one executor, as its observers see it.

    Arrays are read-only and good only during the callback: copy what you keep. A step that runs in place has
    overwritten its input by the time it stops.
    """

    def __init__(self, machine: Machine, number: int) -> None:
        super().__init__()
        self.step = machine.program.steps[number]
        self._machine, self._flag = machine, machine.program.flags + 2 * number
        self._is_running = self._has_results = False

    @property
    def origins(self) -> tuple[Origin, ...]:
        """The nodes of the user's model whose work the step does."""
        return self.step.origins

    @property
    def inputs(self) -> dict[str, Any]:
        """What the step reads, by slot. It is empty outside a callback."""
        return self._read(self.step.inputs if self._is_running else ())

    @property
    def outputs(self) -> dict[str, Any]:
        """What the step wrote, by slot. It is empty except in the `stop` of a step that succeeded."""
        return self._read(self.step.outputs if self._has_results else ())

    def _read(self, names: Sequence[str | None]) -> dict[str, Any]:
        return {name: read_only(self._machine.read(name)) for name in names if name is not None}

    def _changed(self) -> None:
        super()._changed()
        r, watched = self._machine.registers, bool(self._observers)
        r[Fixed.WATCHED] += watched - r[self._flag]
        r[self._flag] = watched

    def __repr__(self) -> str:
        return f"<Operator {self.step}>"


class Executor(Observable):
    """Runs one plan, one run at a time, in the manner of `plan.executor`. It keeps its arenas between runs.

    With no `workspace` it has one of its own, with a slot for each of the plan's inputs.
    """

    def __init__(
        self,
        plan: Plan | Program,
        workspace: Workspace | None = None,
        *,
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(plan, Program):
            from glassine.runtime.assemble import assemble

            plan = assemble(plan)
        self.program = program = plan
        self.plan = program.plan
        self.workspace = Workspace(dict.fromkeys(self.plan.inputs)) if workspace is None else workspace
        self.threads = min(default_threads() if threads is None else threads, MAX_THREADS)
        if self.threads < 1:
            raise OptionError(f"threads must be 1 or more, not {threads}")
        for name, _ in program.inputs:
            if name not in self.workspace:
                reader = next((step for step in program.steps if name in step.inputs), "the plan")
                raise GraphError(f'{reader} needs "{name}", which is neither in the workspace nor written before it')
        self._kernels: Mapping[Step, Callable[[list[Any]], list[Any]]] = {}
        if any(isinstance(step, OperatorStep) for step in program.steps):
            from glassine.runtime.operators import kernels_of

            self._kernels = kernels_of(self.plan, self.workspace)
        for name in filter(None, (name for step in program.steps for name in step.outputs)):
            self.workspace.create(name)
        limit = default_memory_limit() if memory_limit is None else memory_limit
        self._machine = Machine(program, self.workspace.slots, self.threads, limit)
        self._lanes = [Lane(self._machine, 0, self.threads)]
        self._operators: list[Operator] | None = None
        self._callbacks = Callbacks()
        self._spans: list[Span] | None = None
        self._running = Lock()
        self._timeout: float | None = None
        self._loan: Loan | None = None
        self._shapes: list[Any] = [None] * len(self.plan.inputs)
        self._ports = [(i, name, program.addresses.get(name)) for i, name in enumerate(self.plan.inputs)]
        self._emptied = dict.fromkeys((*self.plan.inputs, *program.transient))
        self._results: tuple[int, list[np.ndarray | str]] = (-1, [])
        """An epoch, and for each output its view in an arena, or its name if it is one of `_new_outputs`."""
        self._direct = {
            position: (request, function)
            for position, request in program.requests.items()
            if isinstance(request, Compute) and (function := _direct_function(request.step))
        }
        made = (name for step in self.plan.steps if _direct_function(step) for name in step.outputs)
        self._new_outputs = {name for name in made if self.plan.outputs.count(name or "") == 1}
        """The outputs that each run makes anew, and that the caller gets without a copy."""

    @property
    def kind(self) -> str:
        """The kind of executor: "serial" or "dag"."""
        return self.plan.executor

    @property
    def operators(self) -> list[Operator]:
        """One subject for each step, those of nested plans included, in the order of `Plan.walk`."""
        if self._operators is None:
            made = [Operator(self._machine, number) for number in range(len(self.program.steps))]
            self._operators = self._operators or made  # another thread may have been quicker
        return list(self._operators)

    @property
    def memory(self) -> int:
        """The bytes of its arenas."""
        return self._machine.arenas.size

    def evaluate(self, size: Dim) -> int:
        """Return what a symbolic size of the plan's came to in the latest run."""
        return self._machine.evaluate(size)

    def run(self, *, timeout: float | None = None) -> dict[str, Any]:
        """Run on what the workspace holds. Return the plan's outputs by name, and leave them in the workspace."""
        results = dict(zip(self.plan.outputs, self.call(None, timeout)))
        self.workspace.update(results)
        return results

    def call(
        self, inputs: Sequence[Any] | None, timeout: float | None = None, observers: tuple[Observer, ...] = ()
    ) -> list[Any]:
        """Return the outputs for these inputs, both in the plan's order, and keep neither.

        This is the fast way in: a tensor must already be a dense, aligned array of its slot's dtype. `observers` watch
        this run as if they were attached.
        """
        if not self._running.acquire(False):
            raise RunError("this executor is already running; give each thread its own")
        machine = self._machine
        try:
            r = machine.registers
            r[_CANCELLED] = 0
            if timeout is not None or self._timeout is not None:
                self._set_deadline(timeout)
            self._lanes[0].frame[_PERIOD] = SIGNAL_PERIOD if get_ident() == main_thread().ident else NEVER
            pool.reserve(self.threads, self.program.worker)
            if observers or self._observers:
                return self._run_observed(inputs, observers + self._observers)
            had_memory = machine.arenas.size
            try:
                return self._run(inputs)
            except MemoryLimitError:
                if not had_memory or self._operators or self._kernels:
                    raise
            return self._run(inputs)  # it may fit, now that what earlier runs grew is gone
        finally:
            if inputs is not None:
                machine.objects.update(self._emptied)
                machine.held.clear()
            elif self.program.transient:
                machine.drop(self.program.transient)
            if self._callbacks.passing:
                self._callbacks.finish()
            self._running.release()

    def _call_in(
        self, loan: Loan, inputs: Sequence[Any], timeout: float | None, observers: tuple[Observer, ...]
    ) -> list[Any]:
        """Do `call` in memory that the caller lends. An output that lies there comes as a read-only view."""
        self._loan = loan
        try:
            return self.call(inputs, timeout, observers)
        finally:
            self._loan = None
            self._machine.repay()

    def cancel(self) -> None:
        """Stop the present run, from any thread, before its next step or iteration. It raises `RunError`."""
        self._machine.registers[_CANCELLED] = 1

    @contextmanager
    def timing(self) -> Iterator[list[Span]]:
        """Time every step natively within this block. The list that it gives is complete when the block ends."""
        spans: list[Span] = []
        self._keep_log(spans)
        try:
            yield spans
        finally:
            for lane in self._lanes:
                lane.flush(spans)
            spans.sort(key=lambda span: span.start)
            self._keep_log(None)

    def _keep_log(self, spans: list[Span] | None) -> None:
        self._machine.registers[Fixed.WATCHED] += (spans is not None) - (self._spans is not None)
        self._spans = spans
        for lane in self._lanes:
            lane.keep_log(spans is not None)

    def _set_deadline(self, timeout: float | None) -> None:
        if timeout is not None and not (isinstance(timeout, int | float | np.number) and timeout >= 0):
            raise OptionError(f"timeout must be a number of seconds, 0 or more, not {timeout!r}")
        self._timeout = timeout
        self._machine.registers[_DEADLINE] = NEVER if timeout is None else int(min(clock() + timeout * 1e9, NEVER))

    def _run_observed(self, inputs: Sequence[Any] | None, observers: tuple[Observer, ...]) -> list[Any]:
        started: list[Observer] = []
        try:
            self._callbacks.start(observers, self, started)
            results = self._run(inputs)
        except BaseException:
            self._callbacks.stop(started, self, failing=True)
            raise
        self._callbacks.stop(started, self)
        return results

    def _run(self, inputs: Sequence[Any] | None) -> list[Any]:
        machine, lane = self._machine, self._lanes[0]
        r, objects, shapes = machine.registers, machine.objects, self._shapes
        if inputs is None or len(self.program.inputs) > len(shapes):
            shapes[:] = [None] * len(shapes)
            for arrival in self.program.inputs[0 if inputs is None else len(shapes) :]:
                machine.store(arrival, objects.get(arrival.name), "the workspace")
        if inputs is not None:
            for index, name, register in self._ports:
                value = objects[name] = inputs[index]
                if type(value) is not np.ndarray or (value.shape != shapes[index] and not self._resize(index, value)):
                    shapes[index] = None
                    machine.store(self.program.inputs[index], value, "the inputs")
                    shapes[index] = getattr(value, "shape", None)
                elif register is not None:
                    r[register] = address_of(value)
        if self._loan is not None:
            machine.borrow(self._loan)
        try:
            position = lane.resume(lane.address, 0)
            while position in self._direct and not lane.open:
                self._compute_directly(*self._direct[position])
                position = lane.resume(lane.address, position + 1)
            if position != FINISHED:
                self._serve(lane, position)
            if self._results[0] == r[_EPOCH]:
                return [objects[x] if isinstance(x, str) else x.copy() for x in self._results[1]]
            return self._collect()
        except MemoryLimitError:
            self._results = -1, []
            machine.release()
            machine.drop(self.program.transient)
            raise

    def _resize(self, index: int, value: np.ndarray) -> bool:
        """Tell native code the new sizes of an input, if `store` has accepted one of that rank before."""
        sizes, r = self.program.inputs[index].sizes, self._machine.registers
        if sizes is None or self._shapes[index] is None or len(sizes) != value.ndim:
            return False
        for register, size in zip(sizes, value.shape):
            r[register] = size
        self._shapes[index] = value.shape
        return True

    def _collect(self) -> list[Any]:
        """Give large outputs away and copy the rest. If all lie in arenas, the views serve until the epoch ends."""
        machine, names = self._machine, self.plan.outputs
        values, new = [machine.read(name) for name in names], self._new_outputs
        new = new if self._loan is None else new | set(filter(machine.is_lent, names))
        given = {name: x for name, x in zip(names, values) if name not in new and machine.can_give(name, x)}
        if sum(value.nbytes for value in given.values()) < LENT:
            given = {}
        copied = (x for name, x in zip(names, values) if name not in given and name not in new)
        size = sum(x.nbytes for x in copied if isinstance(x, np.ndarray))
        machine.arenas.admit(size + sum(machine.held.values()), "with its outputs")
        if not given and all(name in new or machine.is_in_arena(name) for name in names):
            self._results = machine.registers[_EPOCH], [name if name in new else x for name, x in zip(names, values)]
        return [
            machine.give(name, given.pop(name)) if name in given else x if name in new else owned(x)
            for name, x in zip(names, values)
        ]

    def _serve(self, lane: Lane, position: int) -> None:
        """Deal with the stop at `position` and with each later one, until the instructions return."""
        requests, depth = self.program.requests, len(lane.open)
        try:
            while position != FINISHED:
                match request := requests.get(position):
                    case Compute() if position in self._direct:
                        self._compute_directly(*self._direct[position])
                    case Compute():
                        self._compute(request)
                    case Edge():
                        self._notify(lane, request)
                    case Grow():
                        self._results = -1, []
                        self._machine.grow(request)
                    case Stretch():
                        team = ThreadTeam(request.members, self.threads, self._run_member, self._machine.drop)
                        self._run_stretch(team)
                    case Poll():
                        self._checkpoint()
                        position -= 1  # it polls again, which begins the next period
                    case _:
                        raise failure(self._machine, request)
                position = lane.resume(lane.address, position + 1)
        except BaseException:
            while len(lane.open) > depth:
                self._close(lane, failing=True)
            raise

    def _checkpoint(self) -> None:
        r = self._machine.registers
        if r[_CANCELLED]:
            raise RunError("the run was cancelled")
        if self._timeout is not None and clock() >= r[_DEADLINE]:
            raise RunTimeoutError(f"the run was stopped at its timeout of {self._timeout:g} s")

    def _compute(self, request: Compute) -> None:
        machine, step = self._machine, request.step
        machine.drop(request.before)
        self._checkpoint()
        machine.arenas.admit(sum(machine.held.values()) + machine.registers[request.predicted_bytes], f"for {step}")
        inputs: list[Any] = [None if name is None else machine.read(name) for name in step.inputs]
        lent = [value for name, value in zip(step.inputs, inputs) if name is not None and machine.is_in_arena(name)]
        results = self._call_function(step, inputs)
        for arrival, result in zip(request.results, results):
            if arrival is not None:
                machine.store(arrival, detached(result, lent) if lent else result, step)
                if isinstance(result, np.ndarray) and arrival.name in self._emptied:
                    machine.held[arrival.name] = result.nbytes if result.base is None else 0
        if not machine.registers[Fixed.WATCHED]:  # an observer's `stop` has yet to see them
            machine.drop(request.after)

    def _compute_directly(self, request: Compute, function: Callable[[Any], Any]) -> None:
        """Do `_compute` in a microsecond or two. Anything unusual, an error included, is left to that."""
        machine, (step, (arrival,), predicted, before, after) = self._machine, request
        r, held, arenas = machine.registers, machine.held, machine.arenas
        if before:
            machine.drop(before)
        is_over_limit = arenas.size + r[predicted] + sum(held.values()) > arenas.limit
        if arrival is None or is_over_limit or r[_CANCELLED] or self._timeout is not None:
            return self._compute(request)
        try:
            result = function(machine.read(step.inputs[0] or ""))
        except Exception:
            result = None
        if result is None:
            return self._compute(request)
        if arrival.sizes is None:
            machine.objects[arrival.name] = result
        else:
            machine.store_array(arrival, result)
            held[arrival.name] = result.nbytes
        if after and not r[_WATCHED]:
            machine.drop(after)

    def _call_function(self, step: Step, inputs: list[Any]) -> list[Any]:
        from glassine.ir.interpret import checkpoint

        token = checkpoint.set(self._checkpoint)
        try:
            if isinstance(step, PythonStep):
                results = step.function([read_only(value) for value in inputs])
            else:
                results = self._kernels[step](inputs)
        except Exception as error:
            if isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError):
                raise MemoryLimitError(f"{step} needs more memory than the system has: {error}") from error
            if isinstance(error, GlassineError):
                raise
            raise RunError(f"{step}: {type(error).__name__}: {error}") from error
        finally:
            checkpoint.reset(token)
        if len(results) < len(step.outputs):
            raise RunError(f"{step} gave {len(results)} outputs, not {len(step.outputs)}")
        return results

    def _notify(self, lane: Lane, edge: Edge) -> None:
        if self._spans is not None and lane.frame[Frame.LOGGED] == LOG_ENTRIES:
            lane.flush(self._spans)
        if not edge.starts:
            if lane.open and lane.open[-1][0] == edge.step:
                self._close(lane, failing=False)
        elif self._operators is not None and (observers := (operator := self._operators[edge.step])._observers):
            started: list[Observer] = []
            lane.open.append((edge.step, started))
            self._machine.registers[operator._flag + 1] = operator._is_running = True
            self._callbacks.start(observers, operator, started)

    def _close(self, lane: Lane, *, failing: bool) -> None:
        assert self._operators is not None
        number, started = lane.open.pop()
        operator = self._operators[number]
        operator._has_results = not failing
        try:
            self._callbacks.stop(started, operator, failing=failing)
        finally:
            self._machine.registers[operator._flag + 1] = operator._is_running = operator._has_results = False

    def _run_stretch(self, team: ThreadTeam) -> None:
        while len(self._lanes) < self.threads:
            self._lanes.append(Lane(self._machine, len(self._lanes), 1))
            self._lanes[-1].keep_log(self._spans is not None)
        try:
            team.run(self.cancel)
        finally:
            self._lanes[0].frame[Frame.THREADS] = self.threads

    def _run_member(self, member: Member, number: int, alone: bool) -> None:
        lane = self._lanes[number]
        lane.frame[Frame.THREADS], lane.frame[Frame.LANE] = (self.threads, 0) if alone else (1, number)
        self._serve(lane, lane.resume(lane.address, self._machine.registers[member.entry]))
