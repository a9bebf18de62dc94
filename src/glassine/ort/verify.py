"""Run every session on ONNX Runtime as well, and keep count of how the two compare."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import glassine
from glassine.errors import GlassineError
from glassine.insight.agreement import DIFFERENT, Standard, relative_error
from glassine.insight.tables import format_seconds, format_table
from glassine.ort import settings
from glassine.ort.fallback import as_real, is_refusal
from glassine.ort.providers import CPU
from glassine.ort.real import real_class, real_package
from glassine.ort.session import InferenceSession

_STOP_SPINNING = "session.force_spinning_stop"


@dataclass
class Tally:
    """What the runs of one model showed. The seconds are glassine's and ONNX Runtime's."""

    name: str
    standard: Standard | None = None
    runs: int = 0
    error: float = 0.0
    first: tuple[float, float] = (0.0, 0.0)
    later: tuple[float, float] = (0.0, 0.0)
    failure: str = ""
    """Why glassine failed where ONNX Runtime did not."""
    excuse: str = ""
    """Why ONNX Runtime failed where glassine did not."""
    refusal: str = ""
    """Why the model fell back on ONNX Runtime."""
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def verdict(self) -> str:
        """One of the verdicts of `Standard`, or why there is none."""
        if self.failure:
            return "glassine failed"
        if self.refusal and not self.runs:
            return "fell back"
        if self.runs and self.standard:
            return self.standard.verdict(self.error)
        return "onnxruntime failed" if self.excuse else "never run"

    def add(self, ours: float, theirs: float, error: float) -> None:
        """Count a run of both."""
        if self.runs:
            self.later = self.later[0] + ours, self.later[1] + theirs
        else:
            self.first = ours, theirs
        self.runs, self.error = self.runs + 1, max(self.error, error)

    def row(self) -> list[Any]:
        """Return the table's cells. The first run, which allocates, is timed only if it is the only one."""
        if not self.runs:
            return [self.name, 0, "", "", "", "", self.verdict]
        ours, theirs = (seconds / (self.runs - 1) for seconds in self.later) if self.runs > 1 else self.first
        times = [format_seconds(ours), format_seconds(theirs), f"{theirs / ours:.2f}x"]
        reason = ": draws random numbers" * (self.verdict == "not comparable")
        return [self.name, self.runs, *times, f"{self.error:.1e}", self.verdict + reason]


tallies: dict[str | int, Tally] = {}
"""By the model's path, or the hash of its bytes."""


class VerifiedSession(InferenceSession):
    """A session whose every run is repeated by ONNX Runtime. The caller gets glassine's results."""

    _lends = False  # the real package must find the inputs as they were

    def __init__(self, path_or_bytes: Any, sess_options: Any = None, *arguments: Any, **keywords: Any) -> None:
        is_bytes = isinstance(path_or_bytes, bytes)
        key = hash(path_or_bytes) if is_bytes else str(path_or_bytes)
        tally = Tally(f"{len(path_or_bytes):,} bytes" if is_bytes else Path(*Path(str(key)).parts[-2:]).as_posix())
        self._key, self._tally = key, tally
        self._peer, _, excuse = _attempt(_peer, path_or_bytes, sess_options)
        try:
            super().__init__(path_or_bytes, sess_options, *arguments, **keywords)
        except GlassineError as problem:
            if self._peer:
                tallies.setdefault(key, tally).failure = str(problem)
            raise
        self._tally = tallies.setdefault(key, tally)
        if self._real_session is None:
            self._tally.standard = self._tally.standard or Standard.of(glassine.load(self._compiled_source))
            self._tally.excuse = str(excuse or self._tally.excuse)

    def _fall_back(self, problem: Exception) -> None:
        super()._fall_back(problem)
        tallies.setdefault(self._key, self._tally).refusal = str(problem)

    def _execute(self, feed: Mapping[str, Any], observers: Any) -> dict[str, Any]:
        tally, execute = self._tally, super()._execute
        if self._peer is None:
            return execute(feed, observers)
        with tally.lock:
            # They take turns to go first, since the second finds the inputs in the cache.
            turns = [(execute, feed, observers), (self._peer.run, None, dict(feed))]
            order = -1 if tally.runs % 2 else 1
            results = [_attempt(*turn) for turn in turns[::order]][::order]
            (ours, our_seconds, failure), (theirs, their_seconds, excuse) = results
            if failure:
                if not (excuse or (settings.fallback and is_refusal(failure))):
                    tally.failure = str(failure)
                raise failure
            if excuse:
                tally.excuse = str(excuse)
            else:
                expected = {output.name: value for output, value in zip(self._peer.get_outputs(), theirs)}
                tally.add(our_seconds, their_seconds, relative_error(ours, expected))
        return ours


def _attempt(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float, Exception | None]:
    began = time.perf_counter()
    try:
        return function(*arguments), time.perf_counter() - began, None
    except Exception as problem:
        return None, 0.0, problem


def _peer(source: Any, options: Any) -> Any:
    options = real_package().SessionOptions() if options is None else as_real(options)
    # Otherwise its threads would go on spinning through glassine's turn.
    if _attempt(options.get_session_config_entry, _STOP_SPINNING)[2]:
        options.add_session_config_entry(_STOP_SPINNING, "1")
    return real_class("InferenceSession")(source, options, providers=[CPU])


def report() -> str:
    """Return the table of all models so far."""
    if not tallies:
        return "glassine.ort: the program made no InferenceSession in this process."
    headings = ["Model", "Runs", "glassine", "onnxruntime", "Speed", "Worst error", "Results"]
    lines = [format_table(headings, [tally.row() for tally in tallies.values()], "<>>>>>"), ""]
    for tally in tallies.values():
        problems = {"glassine": tally.failure, "onnxruntime": tally.excuse}
        lines += [f"{tally.name}: {engine} failed: {problem}" for engine, problem in problems.items() if problem]
        lines += [f"{tally.name}: fell back: {tally.refusal}"] * bool(tally.refusal)
    return "\n".join([*lines, "Times are means for one run. The error is relative, in the L2 norm."])


def found_fault() -> bool:
    """Say whether glassine failed or gave other results for any model."""
    return any(tally.failure or tally.verdict == DIFFERENT for tally in tallies.values())
