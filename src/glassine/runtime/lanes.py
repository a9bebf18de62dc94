"""The interpreter's state for one thread."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import numpy as np

from glassine.jit.direct import aligned
from glassine.runtime.arenas import address_of
from glassine.runtime.instructions import LOG_ENTRIES, NEVER, Frame
from glassine.runtime.machine import Machine
from glassine.runtime.observers import Observer
from glassine.runtime.plan import Step
from glassine.runtime.program import Edge

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


class Span(NamedTuple):
    """One run of one step, timed natively, in nanoseconds of the monotonic clock."""

    step: Step
    lane: int
    start: int
    end: int


class Lane:
    """A frame of the interpreter, the steps that are open in it, and its log of times."""

    def __init__(self, machine: Machine, number: int, threads: int) -> None:
        self.number, self._program = number, machine.program
        words = aligned(len(Frame), np.int64)
        self.frame, self.address = words.data, address_of(words)
        self.resume = _SIGNATURE(machine.program.interpreter.address)
        """Takes `address` and a position, and runs with the GIL released."""
        self.open: list[tuple[int, list[Observer]]] = []
        """The observed steps that have started, outermost first, each with the observers that are owed a stop."""
        self._log: np.ndarray | None = None
        self._starts: dict[int, int] = {}
        frame = self.frame
        frame[Frame.REGISTERS], frame[Frame.INSTRUCTIONS] = machine.address, address_of(machine.program.instructions)
        frame[Frame.THREADS], frame[Frame.PERIOD] = threads, NEVER

    def keep_log(self, wanted: bool) -> None:
        """Begin or end the logging of times."""
        self._log = np.empty((LOG_ENTRIES, 2), np.int64) if wanted else None
        self.frame[Frame.LOG] = 0 if self._log is None else address_of(self._log)
        self.frame[Frame.LOGGED] = 0

    def flush(self, spans: list[Span]) -> None:
        """Empty the log into `spans`."""
        if self._log is None:
            return
        for position, time in self._log[: self.frame[Frame.LOGGED]].tolist():
            edge = self._program.requests[position]
            assert isinstance(edge, Edge)
            if edge.starts:
                self._starts[edge.step] = time
            else:
                spans.append(Span(self._program.steps[edge.step], self.number, self._starts.pop(edge.step), time))
        self.frame[Frame.LOGGED] = 0
