"""The trace of a session with `enable_profiling`, in the Chrome format and with the fields of ONNX Runtime's."""

from __future__ import annotations

import json
import os
import threading
from contextlib import ExitStack
from datetime import datetime
from typing import Any

from glassine.ort.errors import Fail, error
from glassine.ort.providers import CPU
from glassine.runtime import Executor, Observer
from glassine.runtime.host import clock

_MOST_EVENTS = 1_000_000


class Trace(Observer):
    """Records each run that it watches, and each step of it as the runtime timed it."""

    def __init__(self, prefix: str) -> None:
        self.path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._origin = clock()
        self._events: list[dict[str, Any]] = []
        self._open: dict[Executor, tuple[ExitStack, list[Any], int]] = {}

    def start(self, running: Executor) -> None:
        timing = ExitStack()
        self._open[running] = timing, timing.enter_context(running.timing()), clock()

    def stop(self, running: Executor) -> None:
        ended = clock()
        timing, spans, began = self._open.pop(running)
        timing.close()
        for span in spans:
            origins = [origin for origin in span.step.origins if origin.op != "Constant"]
            details = {
                "op_name": origins[0].op if origins else span.step.name,
                "provider": CPU,
                "nodes": [origin.name for origin in origins],
                "kernel": span.step.detail,
            }
            self._record("Node", f"{span.step.name}_kernel_time", span.start, span.end, details)
        self._record("Session", "model_run", began, ended, {})

    def _record(self, category: str, name: str, start: int, end: int, details: dict[str, Any]) -> None:
        if len(self._events) < _MOST_EVENTS:
            where = {"pid": os.getpid(), "tid": threading.get_native_id()}
            when = {"ph": "X", "ts": (start - self._origin) // 1000, "dur": (end - start) // 1000}
            self._events.append({"cat": category, "name": name, **where, **when, "args": details})

    def write(self) -> str:
        """Write the file and return its name."""
        try:
            with open(self.path, "w", encoding="utf-8") as file:
                json.dump(self._events, file)
        except OSError as problem:
            raise error(Fail, f"cannot write the profile {self.path}: {problem.strerror}") from problem
        return self.path
