"""The timing method: a process per engine, results checked, alternating rounds, each engine's best median."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TypeVar

from benchmarks.engines import Engine
from benchmarks.judge import Judge, Verdict
from benchmarks.probe import Probe
from benchmarks.table import Table
from benchmarks.worker import Worker
from benchmarks.workloads import Workload

Contestant = TypeVar("Contestant")

ROUND_SECONDS = 0.4
LEAST_RUNS = 3
NUMPY_STEPS = "NumPy steps"


def alternating(contestants: Sequence[Contestant], rounds: int) -> Iterator[Contestant]:
    """Everyone once in each round, and another one first each time."""
    for start in range(rounds):
        for offset in range(len(contestants)):
            yield contestants[(start + offset) % len(contestants)]


def admitted(table: Table, row: str, engine: Engine, verdict: Verdict, heading: str = "") -> bool:
    """Note wrong results, and say whether the engine's figures count.

    A peer's count regardless: leaving out a fast but inexact peer would flatter glassine.
    """
    if not verdict.problem:
        return True
    table.note(row, engine, verdict.problem)
    if not engine.is_peer:
        table.put(row, heading or engine.label, "wrong")
    return engine.is_peer


def race(
    table: Table,
    workload: Workload,
    engines: Sequence[Engine],
    rounds: int,
    seconds: float = ROUND_SECONDS,
    *,
    thorough: bool = False,
) -> None:
    """Put each engine's milliseconds in the workload's row, under the engine's label.

    A `thorough` race also checks the workload's other feeds, and counts glassine's NumPy steps.
    """
    judge, row = Judge(workload, variants=thorough), workload.name
    with ExitStack() as processes:
        entrants = []
        for engine in engines:
            with table.attempt(row, engine):
                worker = processes.enter_context(Worker(engine))
                worker.call(Probe.load, str(workload.path()))
                if admitted(table, row, engine, judge.examine(worker)):
                    entrants.append((engine, worker))
                if thorough and not engine.is_peer:
                    table.put(row, NUMPY_STEPS, worker.call(Probe.numpy_steps))
        for engine, worker in alternating(entrants, rounds):
            with table.attempt(row, engine):
                if not table.has_failed(row, engine.label):
                    durations = worker.call(Probe.timings, judge.feed, seconds, LEAST_RUNS)
                    table.put_least(row, engine.label, 1e3 * statistics.median(durations))
