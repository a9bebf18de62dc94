"""Built files, in processes that can import none of the compiler's packages."""

import statistics
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks.engines import Engine
from benchmarks.judge import Judge
from benchmarks.probe import MEGABYTE, Probe
from benchmarks.race import LEAST_RUNS, ROUND_SECONDS, admitted, alternating
from benchmarks.suites import Settings
from benchmarks.suites.startup import write_bytecode
from benchmarks.table import Column, Table, count_column, ratio_column
from benchmarks.worker import Worker
from benchmarks.workloads import F32

BUILT_ENGINES = ("glassine", "onnxruntime")

BUILT, COMPILED, PEER = "built", "compiled", "onnxruntime"
START_RATIO, RUN_RATIO = "built / onnxruntime", "built / compiled"
SECONDS, SIZE = "Build, s", "File, MB"
_ABSENT = ("llvmlite", "onnx", "ml_dtypes", "platformdirs", "typer", "rich")


def built(settings: Settings) -> list[Table]:
    """Built files with only NumPy installed: their start against ONNX Runtime's, and their speed against `compile`."""
    import glassine

    write_bytecode()
    starts = Table(
        f"New process to first result, ms, {settings.conditions}",
        [count_column(BUILT), count_column(PEER), ratio_column(START_RATIO)],
    )
    runs = Table(
        f"A run, ms, {settings.conditions}",
        [Column(BUILT), Column(COMPILED), ratio_column(RUN_RATIO), Column(SECONDS), count_column(SIZE)],
    )
    (ours,) = replace(settings, libraries=["glassine"]).engines()
    for workload in settings.workloads(F32):
        row, source = workload.name, str(workload.path())
        with starts.row(row), tempfile.TemporaryDirectory() as folder:
            began, path = time.monotonic(), Path(folder, "model.glassine")
            glassine.build(source, path)
            runs.put(row, SECONDS, time.monotonic() - began)
            runs.put(row, SIZE, path.stat().st_size / MEGABYTE)
            judge, opener = Judge(workload), (BUILT, ours, str(path))
            time_starts(starts, judge, [opener, (PEER, Engine(PEER, settings.threads), source)], settings.rounds)
            time_runs(runs, judge, [opener, (COMPILED, ours, source)], settings.rounds)
    return [starts, runs]


def time_starts(table: Table, judge: Judge, entrants: list[tuple[str, Engine, str]], rounds: int) -> None:
    """Put the best start of each heading, engine and file in the table."""
    row = judge.workload.name
    for heading, engine, path in alternating(entrants, rounds):
        with table.attempt(row, engine, heading):
            began = time.monotonic()
            with Worker(engine) as worker:
                worker.call(Probe.forbid, _ABSENT if heading == BUILT else ())
                ended, _ = worker.call(Probe.first_result, path, judge.feed)
            table.put_least(row, heading, 1e3 * (ended - began))
    table.put_ratio(row, START_RATIO, table.number(row, BUILT), table.number(row, PEER))


def time_runs(table: Table, judge: Judge, entrants: list[tuple[str, Engine, str]], rounds: int) -> None:
    """Check the results of each heading, engine and file, and put its best median in the table."""
    row, workers = judge.workload.name, []
    with ExitStack() as processes:
        for heading, engine, path in entrants:
            with table.attempt(row, engine, heading):
                worker = processes.enter_context(Worker(engine))
                worker.call(Probe.forbid, _ABSENT if heading == BUILT else ())
                worker.call(Probe.load, path)
                if admitted(table, row, engine, judge.examine(worker), heading):
                    workers.append((heading, worker))
        for heading, worker in alternating(workers, rounds):
            durations = worker.call(Probe.timings, judge.feed, ROUND_SECONDS, LEAST_RUNS)
            table.put_least(row, heading, 1e3 * statistics.median(durations))
    table.put_ratio(row, RUN_RATIO, table.number(row, BUILT), table.number(row, COMPILED))
