"""Manners in a long-lived process: idle CPU, a noisy neighbour, changing shapes and leaks. Linux only."""

import os
import random
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from benchmarks.engines import Engine, Feed
from benchmarks.feeds import photographs
from benchmarks.judge import Judge
from benchmarks.probe import Probe
from benchmarks.race import admitted
from benchmarks.suites import Settings
from benchmarks.table import Column, Table
from benchmarks.worker import Worker
from benchmarks.workloads import EVERYTHING, Workload

REQUESTS = 20
IMAGE_HEIGHT, IMAGE_WIDTH, NARROWER_WIDTHS = 96, 480, 250
CHURN_ROUNDS = 200

Measure = Callable[[Worker, Workload, int], list[float]]
"""Takes a worker with the workload loaded and a number of rounds, and gives a figure for each of its rows."""


def _paced(worker: Worker, workload: Workload, rounds: int) -> list[float]:
    feed = workload.feed()
    pairs = [[worker.call(Probe.cpu_seconds, feed, REQUESTS, interval) for interval in (0.1, 0)] for _ in range(rounds)]
    return [statistics.median(paced / back_to_back for paced, back_to_back in pairs)]


def _crowded(worker: Worker, workload: Workload, rounds: int) -> list[float]:
    feed, ratios = workload.feed(), []
    for _ in range(rounds):
        alone = _mean_seconds(worker, feed)
        with _busy(_two_cores()[-1]):
            ratios.append(_mean_seconds(worker, feed) / alone)
    return [statistics.median(ratios)]


def _reshaped(worker: Worker, workload: Workload, rounds: int) -> list[float]:
    widths = random.Random(0).sample(range(IMAGE_WIDTH - NARROWER_WIDTHS, IMAGE_WIDTH), NARROWER_WIDTHS)
    return list(worker.call(Probe.narrower_images, photographs(1, IMAGE_HEIGHT, IMAGE_WIDTH), widths))


def _churned(worker: Worker, workload: Workload, rounds: int) -> list[float]:
    path, feed = str(workload.path()), workload.feed()
    before = worker.call(Probe.churn, path, feed, 1)
    return [worker.call(Probe.churn, path, feed, CHURN_ROUNDS) - before]


_MEASURES: list[tuple[Measure, str, list[str]]] = [
    (_paced, "minilm-128", ["CPU time at ten requests a second, over back to back"]),
    (_crowded, "minilm-128", ["slowdown with one of two cores kept busy"]),
    (
        _reshaped,
        "resnet50-any-size",
        [f"MB added by {NARROWER_WIDTHS} smaller widths", "first run at a new shape, over the second"],
    ),
    (_churned, "branches", [f"MB added by {CHURN_ROUNDS} rounds of compile, run and drop"]),
]


SERVER_ROWS = tuple(dict.fromkeys(name for _, name, _ in _MEASURES))


def server(settings: Settings) -> list[Table]:
    """CPU time when mostly idle, a busy neighbour, changing shapes, and memory over many compiles."""
    engines = settings.engines()
    columns = [Column(engine.label, "{:.2f}".format) for engine in engines]
    table = Table(f"In a server, on two cores, {settings.conditions}", columns, corner="Measure")
    for measure, name, descriptions in _MEASURES:
        if settings.only and name not in settings.only:
            continue
        rows = [f"{name}: {description}" for description in descriptions]
        with table.row(rows[0]):
            judge = Judge(EVERYTHING[name])
            for engine in engines:
                _take(table, rows, measure, engine, judge, settings.rounds)
    return [table]


def _take(table: Table, rows: list[str], measure: Measure, engine: Engine, judge: Judge, rounds: int) -> None:
    with table.attempt(rows[0], engine), Worker(engine) as worker:
        worker.call(Probe.pin, _two_cores())
        worker.call(Probe.load, str(judge.workload.path()))
        if admitted(table, rows[0], engine, judge.examine(worker)):
            for row, figure in zip(rows, measure(worker, judge.workload, rounds)):
                table.put(row, engine.label, figure)


def _mean_seconds(worker: Worker, feed: Feed) -> float:
    """The mean, since a median would hide the runs that wait for a paused thread."""
    return statistics.mean(worker.call(Probe.timings, feed, 1.0, REQUESTS))


def _two_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))[:2]


@contextmanager
def _busy(core: int) -> Iterator[None]:
    """Keep `core` busy from another process, which stops by itself if this one dies."""
    program = (
        f"import os\nos.sched_setaffinity(0, [{core}])\nprint(flush=True)\nwhile os.getppid() == {os.getpid()}: pass"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as neighbour:
        try:
            assert neighbour.stdout is not None
            neighbour.stdout.readline()
            yield
        finally:
            neighbour.kill()
