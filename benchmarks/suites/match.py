"""Correctness alone: every model on every feed."""

from benchmarks.exact import exact_operators
from benchmarks.judge import Judge
from benchmarks.probe import Probe
from benchmarks.race import NUMPY_STEPS
from benchmarks.suites import Settings
from benchmarks.table import Column, Table, count_column
from benchmarks.worker import Worker
from benchmarks.workloads import EVERYTHING

FEEDS = "feeds"
EXACT = "exact integer operators"


def match(settings: Settings) -> list[Table]:
    """Results of every model, at several sizes, against ONNX Runtime's. Nothing is timed."""
    engines = settings.engines(["glassine"])
    columns = [Column(engine.label, "{:.1e}".format) for engine in engines] + [count_column(FEEDS)]
    if not all(engine.is_peer for engine in engines):
        columns += [count_column(NUMPY_STEPS), Column(EXACT)]
    table = Table("Worst relative L2 error against ONNX Runtime (quantised: mean, against the f32 model)", columns)
    for workload in settings.workloads(EVERYTHING):
        row = workload.name
        with table.row(row):
            judge = Judge(workload, variants=True)
            table.put(row, FEEDS, len(judge.feeds))
            for engine in engines:
                with table.attempt(row, engine), Worker(engine) as worker:
                    worker.call(Probe.load, str(workload.path()))
                    verdict = judge.examine(worker)
                    table.put(row, engine.label, f"wrong ({verdict.error:.1e})" if verdict.problem else verdict.error)
                    if verdict.problem:
                        table.note(row, engine, verdict.problem)
                    if not engine.is_peer:
                        table.put(row, NUMPY_STEPS, worker.call(Probe.numpy_steps))
                    if not engine.is_peer and workload.unquantized:
                        count, wrong = exact_operators(workload.path(), judge.feed, engine)
                        table.put(row, EXACT, f"{count - len(wrong)} of {count}" if count else "")
                        if wrong:
                            table.note(row, engine, f"not exact: {', '.join(wrong)}")
    return [table]
