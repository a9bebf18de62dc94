"""From a new process to the first result: how long it takes and how much memory."""

import compileall
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.engines import Engine
from benchmarks.judge import Judge
from benchmarks.probe import MEGABYTE, Probe
from benchmarks.race import admitted, alternating
from benchmarks.suites import Settings
from benchmarks.table import Column, Table, count_column, ratio_column
from benchmarks.worker import Worker
from benchmarks.workloads import F32

LARGE_MEGABYTES = 80

WARM, COLD = "glassine warm", "glassine cold"
WARM_RATIO, COLD_RATIO = "warm / onnxruntime", "cold / openvino"


def write_bytecode() -> None:
    """Compile glassine's Python, as pip has done for the peers. A checkout may have none, and be unable to keep any."""
    import glassine

    compileall.compile_dir(Path(glassine.__file__).parent, quiet=2)


def startup(settings: Settings) -> list[Table]:
    """Time and peak memory from a new process to the first result, with a warm and an empty cache."""
    write_bytecode()
    engines = settings.engines()
    # The cold start comes first, because it is what fills the cache for the warm one.
    starts = [
        (heading, engine) for engine in engines for heading in ([engine.label] if engine.is_peer else [COLD, WARM])
    ]
    times = Table(
        f"New process to first result, ms, {settings.conditions}",
        [*(count_column(heading) for heading, _ in starts), ratio_column(WARM_RATIO), ratio_column(COLD_RATIO)],
    )
    memory = Table(
        f"Peak resident memory on models over {LARGE_MEGABYTES} MB, mapped pages included, MB",
        [*(Column(heading) for heading, _ in starts), ratio_column(WARM_RATIO)],
    )
    for workload in settings.workloads(F32):
        row = workload.name
        with times.row(row), tempfile.TemporaryDirectory() as caches:
            judge = Judge(workload)
            is_large = workload.path().stat().st_size > LARGE_MEGABYTES * MEGABYTE
            cache = caches
            for heading, engine in alternating(starts, settings.rounds):
                if times.has_failed(row, heading):
                    continue
                if heading == COLD:
                    cache = tempfile.mkdtemp(dir=caches)
                with times.attempt(row, engine, heading):
                    megabytes = _start(times, heading, _with_cache(engine, cache), judge)
                    if is_large and not times.has_failed(row, heading):
                        memory.put_least(row, heading, megabytes)
            times.put_ratio(row, COLD_RATIO, times.number(row, COLD), times.number(row, "openvino"))
            for table in (times, memory):
                table.put_ratio(row, WARM_RATIO, table.number(row, WARM), table.number(row, "onnxruntime"))
    return [times, memory]


def _with_cache(engine: Engine, folder: str) -> Engine:
    return replace(engine, environment={**engine.environment, "GLASSINE_CACHE": folder})


def _start(times: Table, heading: str, engine: Engine, judge: Judge) -> float:
    """Time one start into the table, and give its peak megabytes."""
    row, path = judge.workload.name, str(judge.workload.path())
    is_first = times.number(row, heading) is None
    began = time.monotonic()
    with Worker(engine) as worker:
        ended, megabytes = worker.call(Probe.first_result, path, judge.feed)
        if not is_first or admitted(times, row, engine, judge.examine(worker), heading):
            times.put_least(row, heading, 1e3 * (ended - began))
    return megabytes
