"""Whether the tools that look into a run see all of it, see it truly, and leave it as fast as it was."""

import statistics
import time
from collections import Counter
from collections.abc import Mapping

from benchmarks.engines import Engine
from benchmarks.suites import Settings
from benchmarks.table import Column, Table, count_column
from benchmarks.workloads import WORKLOADS, Workload

CAPTURED = {name: WORKLOADS[name] for name in ("minilm-16", "ocr-det")}
TIMED = {"minilm-128": WORKLOADS["minilm-128"]}

MOST_OVERHEAD = 0.03
PAIRS_A_ROUND = 100

_FATES = {"step": "In steps", "constant": "Constants", "view": "Views", "folded": "Folded", "removed": "Removed"}
_GLASSINE = Engine("glassine")


def insight(settings: Settings) -> list[Table]:
    """The profile's account of every node, captured values against ONNX Runtime's, and the profiler's overhead."""
    fates = Table(
        "What became of the nodes of each model",
        [*map(count_column, ["Nodes", *_FATES.values()]), Column("Accounted for", "{:.1%}".format)],
    )
    values = Table(
        "Every value, captured from the optimised run, against unoptimised ONNX Runtime",
        [count_column("Values"), count_column("Recomputed"), Column("Worst error", "{:.1e}".format), Column("Outputs")],
    )
    overhead = Table(
        f"A run without and with the profiler, ms, {settings.conditions}",
        [Column("Plain"), Column("Profiled"), Column("Overhead", "{:+.1%}".format)],
    )
    parts = [(fates, _account, WORKLOADS), (values, _capture, CAPTURED), (overhead, _time, TIMED)]
    for table, measure, workloads in parts:
        for workload in _chosen(settings, workloads):
            with table.row(workload.name):
                measure(table, workload, settings)
    return [table for table, _, _ in parts if table.rows]


def _chosen(settings: Settings, workloads: Mapping[str, Workload]) -> list[Workload]:
    """Any workload can be accounted for; the other tables keep to their own."""
    return [x for x in settings.workloads(workloads) if workloads is WORKLOADS or x.name in workloads]


def _account(table: Table, workload: Workload, settings: Settings) -> None:
    import glassine
    from glassine.insight import profile

    result = profile(glassine.compile(workload.path(), threads=settings.threads), workload.feed(), runs=1)
    counts = Counter(fate.status for fate in result.fates)
    table.rows[workload.name] = {heading: counts[status] for status, heading in _FATES.items()}
    table.rows[workload.name] |= {"Nodes": len(result.fates), "Accounted for": result.accounted}
    if lost := [str(fate.node) for fate in result.fates if fate.status == "lost"]:
        table.note(workload.name, _GLASSINE, f"{len(lost)} nodes cannot be traced: {', '.join(lost)}")


def _capture(table: Table, workload: Workload, settings: Settings) -> None:
    import glassine
    from glassine.insight.agreement import relative_error
    from glassine.insight.history import recipe_of
    from glassine.insight.peer import onnxruntime_values

    model, feed = glassine.compile(workload.path(), threads=settings.threads), workload.feed()
    plain, captured = model.run(feed), model.run(feed, capture="*")
    expected = onnxruntime_values(recipe_of(model), feed, captured)
    errors = {name: relative_error(captured[name], value) for name, value in expected.items()}
    is_identical = all(captured[name].tobytes() == value.tobytes() for name, value in plain.items())
    table.rows[workload.name] = {
        "Values": len(errors),
        "Recomputed": len(captured.recomputed),
        "Worst error": max(errors.values()),
        "Outputs": "identical" if is_identical else "changed",
    }
    if wrong := [f"{name} by {error:.1e}" for name, error in errors.items() if error > workload.tolerance]:
        table.note(workload.name, _GLASSINE, f"{len(wrong)} values differ: {', '.join(wrong)}")
    if not is_identical:
        table.note(workload.name, _GLASSINE, "capturing changed the outputs")


def _time(table: Table, workload: Workload, settings: Settings) -> None:
    """Time runs in alternating pairs, so that both kinds meet the same drift. Reading the native log counts too."""
    import glassine
    from glassine.insight.profiler import Stopwatch

    model, feed = glassine.compile(workload.path(), threads=settings.threads), workload.feed()

    def milliseconds(observers: list[Stopwatch] | None) -> float:
        began = time.perf_counter()
        model.run(feed, observers=observers)
        return 1e3 * (time.perf_counter() - began)

    pairs = [(milliseconds(None), milliseconds([Stopwatch()])) for _ in range(settings.rounds * PAIRS_A_ROUND)]
    plain, profiled = map(statistics.median, zip(*pairs))
    table.rows[workload.name] = {"Plain": plain, "Profiled": profiled, "Overhead": profiled / plain - 1}
    if profiled / plain - 1 > MOST_OVERHEAD:
        table.note(workload.name, _GLASSINE, f"the profiler adds more than {MOST_OVERHEAD:.0%}")
