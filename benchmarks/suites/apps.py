"""Whole programs, as they are and through `python -m glassine.ort`."""

import math
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.engines import Engine
from benchmarks.judge import Verdict, relative_error
from benchmarks.programs import PROGRAMS
from benchmarks.race import admitted, alternating
from benchmarks.sources import ROOT
from benchmarks.suites import Settings
from benchmarks.table import Column, Table, ratio_column
from benchmarks.worker import EngineError

APPS_ROWS = tuple(PROGRAMS)
TOLERANCE = 1e-3
SPEED, ERROR = "speed", "error"

_LAUNCHERS = {"glassine": ["-m", "glassine.ort"], "onnxruntime": []}

Results = dict[str, np.ndarray]


def apps(settings: Settings) -> list[Table]:
    """Unchanged programs on ONNX Runtime and on glassine.ort, end to end. Needs the extra `apps` and espeak-ng."""
    ours, theirs = engines = [Engine(name) for name in _LAUNCHERS]
    table = Table(
        "Whole programs once warm, ms, with the threads that each chooses",
        [Column(ours.label), Column(theirs.label), ratio_column(SPEED), Column(ERROR, "{:.1e}".format)],
        corner="Program",
    )
    for row in settings.only or PROGRAMS:
        with table.row(row):
            results: dict[str, Results] = {}
            for engine in alternating(engines, settings.rounds):
                results[engine.label] = _run(row, engine)
                table.put_least(row, engine.label, 1e3 * float(np.median(results[engine.label].pop("durations"))))
            error = _error(results[ours.label], results[theirs.label])
            table.put(row, ERROR, error)
            if admitted(table, row, ours, Verdict(error, f"its error is {error:.1e}" * (error > TOLERANCE))):
                table.put_ratio(row, SPEED, table.number(row, theirs.label), table.number(row, ours.label))
    return [table]


def _run(program: str, engine: Engine) -> Results:
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "results.npz")
        command = [sys.executable, *_LAUNCHERS[engine.library], "-m", "benchmarks.programs", program, str(target)]
        ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
        if ended.returncode:
            reason = " ".join(ended.stderr.strip().splitlines()[-1:])
            raise EngineError(f"on {engine.label} it ended with status {ended.returncode}: {reason}")
        with np.load(target) as saved:
            results = dict(saved)
    if (used := results.pop("engine")) != engine.library:
        raise EngineError(f"it ran on {used}, not on {engine.library}")
    return results


def _error(found: Results, expected: Results) -> float:
    """Texts and whole numbers must be equal; the rest is judged by its relative error."""
    exact = [name for name, array in expected.items() if array.dtype.kind != "f"]
    if not all(np.array_equal(found[name], expected[name]) for name in exact):
        return math.inf
    return relative_error(*([side[name] for name in expected if name not in exact] for side in (found, expected)))
