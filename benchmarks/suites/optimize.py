"""Portable simplification against onnxslim: how many nodes are left, and how long it takes."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import onnx

from benchmarks.engines import Engine
from benchmarks.judge import Judge, reference_results
from benchmarks.probe import Probe
from benchmarks.race import admitted, alternating
from benchmarks.suites import Settings
from benchmarks.table import Column, Table, count_column, ratio_column
from benchmarks.worker import Worker
from benchmarks.workloads import WORKLOADS

OPTIMIZE_ENGINES = ("glassine", "onnxslim")

_BEFORE = "nodes before"
_RATIOS = {"nodes": "nodes / onnxslim", "s": "time / onnxslim"}


def optimize(settings: Settings) -> list[Table]:
    """Nodes left and time taken by load, optimize and save, against onnxslim."""
    engines = settings.engines(OPTIMIZE_ENGINES)
    columns = [
        count_column(_BEFORE),
        *(count_column(f"{engine.label} nodes") for engine in engines),
        *(Column(f"{engine.label} s") for engine in engines),
        *map(ratio_column, _RATIOS.values()),
    ]
    table = Table("Optimised ONNX: nodes other than Constant, and seconds from file to file", columns, corner="Model")
    # Of the workloads that share a model, the one with the most feeds checks it best.
    workloads = settings.workloads(WORKLOADS)
    for row in dict.fromkeys(workload.model.name for workload in workloads):
        workload = max((w for w in workloads if w.model.name == row), key=lambda w: len(w.other_feeds))
        with table.row(row):
            judge = Judge(workload, variants=True)
            table.put(row, _BEFORE, count_nodes(workload.path()))
            for engine in alternating(engines, settings.rounds):
                _optimize_once(table, row, engine, judge)
            for unit, heading in _RATIOS.items():
                table.put_ratio(row, heading, *(table.number(row, f"{name} {unit}") for name in OPTIMIZE_ENGINES))
    return [table]


def count_nodes(path: Path) -> int:
    """The nodes of a file other than Constant, those in regions and local functions included."""
    model = onnx.load(path, load_external_data=False)
    return sum(_count(body.node) for body in (model.graph, *model.functions))


def _count(nodes: Iterable[onnx.NodeProto]) -> int:
    return sum(
        (node.op_type != "Constant") + sum(_count(attribute.g.node) for attribute in node.attribute) for node in nodes
    )


def _optimize_once(table: Table, row: str, engine: Engine, judge: Judge) -> None:
    nodes, seconds = f"{engine.label} nodes", f"{engine.label} s"
    if table.has_failed(row, nodes):
        return
    with table.attempt(row, engine, nodes, seconds), tempfile.TemporaryDirectory() as folder:
        written = Path(folder, "optimized.onnx")
        with Worker(engine) as worker:
            taken = worker.call(Probe.optimize, str(judge.workload.path()), str(written))
        if table.number(row, nodes) is None:
            if not admitted(table, row, engine, judge.verdict(reference_results(written, judge.feeds)), nodes):
                return
            table.put(row, nodes, count_nodes(written))
        table.put_least(row, seconds, taken)
