"""Classical models on tables: trees, a linear model and a pipeline with strings."""

import statistics
from contextlib import ExitStack
from typing import Any

import numpy as np

from benchmarks.engines import Engine, Feed
from benchmarks.probe import Probe
from benchmarks.race import LEAST_RUNS, ROUND_SECONDS, alternating
from benchmarks.sources import ModelFile
from benchmarks.suites import Settings
from benchmarks.table import Column, Table, ratio_column
from benchmarks.tabular import MODELS
from benchmarks.worker import EngineError, Worker

TABLES_ROWS = tuple(MODELS)
TABLES_ENGINES = ("glassine", "onnxruntime")

OVER_PEER = "over onnxruntime"
_TOLERANCE = 1e-5


def tables(settings: Settings) -> list[Table]:
    """Classical models against ONNX Runtime, on 10,000 rows and on one."""
    engines = settings.engines(TABLES_ENGINES)
    columns = [*(Column(engine.label) for engine in engines), ratio_column(OVER_PEER)]
    many = Table(f"Classical models, 10,000 rows, ms, {settings.conditions}", columns)
    one = Table(f"Classical models, one row, µs, {settings.conditions}", columns)
    for name in settings.only or MODELS:
        with many.row(name), ExitStack() as processes:
            path, feeds = _file(name), {rows: MODELS[name][1](rows, 1) for rows in (10_000, 1)}
            workers = [(engine, processes.enter_context(Worker(engine))) for engine in engines]
            for _, worker in workers:
                worker.call(Probe.load, path)
            _check(path, feeds, [worker for engine, worker in workers if not engine.is_peer])
            for table, feed, unit in ((many, feeds[10_000], 1e3), (one, feeds[1], 1e6)):
                for engine, worker in alternating(workers, settings.rounds):
                    durations = worker.call(Probe.timings, feed, ROUND_SECONDS / 2, LEAST_RUNS)
                    table.put_least(name, engine.label, unit * statistics.median(durations))
                table.put_ratio(name, OVER_PEER, table.number(name, "onnxruntime"), table.number(name, "glassine"))
    return [many, one]


def _file(name: str) -> str:
    def write(target: Any) -> None:
        target.write_bytes(MODELS[name][0]().SerializeToString())

    return str(ModelFile(f"tables-{name}", write).path())


def _check(path: str, feeds: dict[int, Feed], workers: list[Worker]) -> None:
    """Require ONNX Runtime's probabilities and, unless the two classes are tied, its labels."""
    named = {str(rows): feed for rows, feed in feeds.items()}
    with Worker(Engine("onnxruntime")) as judge:
        judge.call(Probe.load, path)
        expected = judge.call(Probe.results, named)
    for worker in workers:
        for rows, (labels, scores) in worker.call(Probe.results, named).items():
            found, wanted = _matrix(scores), _matrix(expected[rows][1])
            if found.shape != wanted.shape or not np.allclose(found, wanted, rtol=0, atol=_TOLERANCE):
                raise EngineError(f"wrong probabilities for {rows} rows")
            if ((labels != expected[rows][0]) & (np.ptp(wanted, axis=1) > _TOLERANCE)).any():
                raise EngineError(f"wrong labels for {rows} rows")


def _matrix(scores: Any) -> np.ndarray:
    return np.array([[row[label] for label in sorted(row)] for row in scores] if isinstance(scores, list) else scores)
