"""How the work of the default passes grows with the size of the graph."""

import time
from collections.abc import Callable, Sequence

from benchmarks.table import Column, Table, count_column
from glassine import ir, passes
from glassine.dtypes import f32
from glassine.ir import Graph, Value
from glassine.ops import Identity, Sum, Tanh, Transpose

SIZES = (10_000, 100_000)
_STAGE = 10
"""The nodes of one `_stage`, constants included."""


def _stage(x: Value, number: int) -> Value:
    """Work for several passes: an identity, two transposes, two negations and a product with one come to nothing."""
    idle = -Transpose(Transpose(Identity(-x))) * 1.0
    return Tanh(idle + float(number + 2))


def chain(nodes: int) -> Graph:
    """Stages end to end, as deep as the graph is large."""

    def deep(x: Value) -> Value:
        for number in range(nodes // _STAGE):
            x = _stage(x, number)
        return x

    return ir.trace(deep, x=f32["n", 4])


def fan_out(nodes: int) -> Graph:
    """Stages side by side, which all read one value and are all read by one node. Every second one is a duplicate."""
    return ir.trace(lambda x: Sum(*(_stage(x, number // 2) for number in range(nodes // _STAGE))), x=f32["n", 4])


SHAPES: dict[str, Callable[[int], Graph]] = {"chain": chain, "fan-out": fan_out}


def measure(graph: Graph) -> dict[str, float]:
    """Optimise `graph` in place, and return what that took."""
    nodes, start = len(graph), time.process_time()
    report = passes.optimize_in_place(graph)
    seconds = time.process_time() - start
    return {"nodes": nodes, "nodes left": len(graph), "visits": report.visits, "edits": report.edits, "s": seconds}


def growth_table(sizes: Sequence[int] = SIZES) -> Table:
    """The work for each shape at each size, and the ratio of the last size's to the first's."""
    columns = [*map(count_column, ("nodes", "nodes left", "visits", "edits")), Column("s")]
    table = Table("Growth of the default passes: work, and seconds of CPU time", columns, corner="Graph")
    for shape, build in SHAPES.items():
        rows = {f"{shape}, {size:,}": measure(build(size)) for size in sizes}
        first, *_, last = rows.values()
        table.rows |= {**rows, f"{shape}, growth": {key: f"{last[key] / first[key]:.1f}x" for key in first}}
    return table
