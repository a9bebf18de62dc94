"""A bound on how well a plan can use many cores, from one thread's times and the plan's task counts.

It is no measurement: it counts only the cores that idle for lack of tasks, and not the time that it takes to hand tasks
over, to move data between caches, or to stage the same rows on several threads.
"""

import math
import statistics
from collections import defaultdict
from typing import TYPE_CHECKING

from benchmarks.suites import Settings
from benchmarks.table import Column, Table
from benchmarks.workloads import WORKLOADS, Workload

if TYPE_CHECKING:
    from glassine.runtime import Executor, Step

CORES = 16
BOUNDED = {name: WORKLOADS[name] for name in ("minilm-16", "minilm-128", "bert-128", "vit", "resnet50", "ocr-det")}
RUNS_A_ROUND = 5


def cores(settings: Settings) -> list[Table]:
    """A bound on the use of 16 cores, and what planning for them costs on one."""
    table = Table(
        f"Plans for one and for {CORES} threads, both timed on one, ms; and the bound on the use of {CORES} cores",
        [Column("For 1"), Column(f"For {CORES}"), Column("Bound", "{:.0%}".format)],
    )
    for workload in settings.workloads(BOUNDED):
        with table.row(workload.name):
            plain, split = (step_times(workload, threads, settings.rounds * RUNS_A_ROUND) for threads in (1, CORES))
            whole = sum(time for time, _ in split.values())
            table.rows[workload.name] = {
                "For 1": sum(time for time, _ in plain.values()),
                f"For {CORES}": whole,
                "Bound": whole / (CORES * sum(time * share for time, share in split.values())),
            }
    bounds = [row["Bound"] for row in table.rows.values() if "Bound" in row]
    table.rows["Geometric mean"] = {"Bound": statistics.geometric_mean(bounds)}
    return [table]


def step_times(workload: Workload, threads: int, runs: int) -> dict["Step", tuple[float, float]]:
    """Return each step's best time on one thread in a plan for `threads`, and the part of it that `CORES` take."""
    import glassine
    from glassine.insight.profiler import Stopwatch
    from glassine.runtime import Executor

    model, feed = glassine.compile(workload.path(), threads=threads, executor="serial"), workload.feed()
    executor, times = Executor(model.plan, threads=1), defaultdict(list)
    for _ in range(runs):
        executor.call([feed[name] for name in model.plan.inputs], observers=(watch := Stopwatch(),))
        for span in watch.spans:
            times[span.step].append((span.end - span.start) / 1e6)
    return {step: (min(each), _busiest_share(step, executor)) for step, each in times.items()}


def _busiest_share(step: "Step", executor: "Executor") -> float:
    """Return the part of a step that its busiest thread does. Launches weigh by their estimated cycles."""
    from glassine.jit.pool import SHARED_CYCLES

    busiest = total = 0
    for launch in getattr(step, "launches", ()):
        tasks, cost = executor.evaluate(launch.iterations), max(executor.evaluate(launch.cost), 1)
        threads = max(min(CORES, tasks * cost // (SHARED_CYCLES // 2)), 1)  # as the pool decides
        busiest, total = busiest + math.ceil(tasks / threads) * cost, total + tasks * cost
    return busiest / total if total else 1.0
