"""Time each step natively, and report it in the names of the user's model."""

from __future__ import annotations

import html
import importlib.util
import itertools
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from glassine.api import Model
from glassine.api.prebuilt import Prebuilt
from glassine.errors import OptionError
from glassine.insight.history import Fate, History, StoredHistory, check_model
from glassine.insight.memory import Memory, Meter
from glassine.insight.tables import format_bytes, format_seconds, format_table
from glassine.ir import Origin
from glassine.kernels.peak import measure_gflops
from glassine.runtime import Executor, Observer, Plan, Span, Step
from glassine.runtime.host import clock

GROUPINGS = ("step", "operator", "scope")

_SHOWN = 25

_BUDGET, _FEWEST_RUNS, _MOST_RUNS = 10**9, 3, 200
"""Unless told how often, it runs for about so many nanoseconds, within these bounds."""


@dataclass(frozen=True)
class Cost:
    """What a step, or a group of steps, costs in one run."""

    name: str
    seconds: float
    """For a step, the median over the runs. A branch or a loop does not include the steps in it."""
    share: float
    """Of the time of all steps."""
    flops: int
    bytes: int
    """Of its inputs, weights and outputs."""
    calls: int
    nodes: tuple[Origin, ...]
    """The nodes of the user's model whose work it does."""
    operator: str = ""
    kernel: str = ""
    scope: tuple[str, ...] = ()
    seconds_at_peak: float = 0.0
    """What its arithmetic would take at the measured peak of the units that it ran on."""

    @property
    def share_of_peak(self) -> float:
        """Its speed over the peak of the units that it ran on."""
        return self.seconds_at_peak / self.seconds if self.seconds else 0.0

    @property
    def gflops(self) -> float:
        """Its speed in GFLOP/s."""
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True)
class Profile:
    """The result of `profile`."""

    seconds: float
    """The median time of a run, from the checked inputs to the copied outputs."""
    runs: int
    threads: int
    peak_gflops: float
    """What this machine's f32 multiply-adds reach on that many threads, or 0 in an install that cannot compile."""
    steps: tuple[Cost, ...] = field(repr=False)
    """In the order of `plan.walk()`."""
    fates: tuple[Fate, ...] = field(repr=False)
    """What became of every node of the user's model."""
    memory: Memory = field(repr=False)
    timeline: tuple[Span, ...] = field(repr=False)
    """The steps of the median run, in nanoseconds from its start."""
    plan: Plan = field(repr=False)
    peaks: Mapping[str, float] = field(default_factory=dict)
    """The peak in GFLOP/s of each kind of unit that a step ran on, such as "f32" or "bf16 tiles"."""

    @property
    def accounted(self) -> float:
        """The share of the model's nodes whose fate is known."""
        return sum(fate.status != "lost" for fate in self.fates) / len(self.fates) if self.fates else 1.0

    def grouped(self, by: str = "step", depth: int = 3) -> list[Cost]:
        """Return the costs by "step", "operator" or name "scope" down to `depth`, the slowest first."""
        if by not in GROUPINGS:
            raise OptionError(f'costs are grouped by "step", "operator" or "scope", not by {by!r}')
        costs = [cost for cost in self.steps if cost.calls]
        if by != "step":
            groups: dict[str, list[Cost]] = {}
            for cost in costs:
                name = cost.operator if by == "operator" else "/" + "/".join(cost.scope[:depth])
                groups.setdefault(name, []).append(cost)
            costs = list(itertools.starmap(_total, groups.items()))
        return sorted(costs, key=lambda cost: -cost.seconds)

    def trace(self) -> dict[str, Any]:
        """Return the median run in the Trace Event format. Saved as JSON, it opens in Perfetto."""
        lanes = sorted({span.lane for span in self.timeline})
        events = [{"ph": "M", "name": "thread_name", "tid": n, "args": {"name": f"thread {n}"}} for n in lanes]
        for step, lane, start, end in self.timeline:
            details = {"kernel": step.detail, "nodes": list(map(str, step.origins))}
            times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
            events.append({"ph": "X", "name": step.name, "cat": step.operator, "tid": lane, "args": details, **times})
        return {"traceEvents": [{"pid": 1, **event} for event in events], "displayTimeUnit": "ms"}

    def table(self, by: str = "step", depth: int = 3, top: int | None = _SHOWN) -> str:
        """Return the `top` rows of `grouped` as text."""
        return format_table(*self._cells(self.grouped(by, depth)[:top]), "<>>>>>>>")

    def _cells(self, costs: Sequence[Cost]) -> tuple[list[str], list[list[str]]]:
        rows = []
        for cost in costs:
            time = format_seconds(cost.seconds), f"{cost.share:.1%}"
            of_peak = f"{cost.share_of_peak:.0%}" if self.peak_gflops else ""
            speed = (f"{cost.gflops:,.1f}", of_peak) if cost.flops else ("", "")
            counts = format_bytes(cost.bytes), f"{cost.calls:,}", f"{len(cost.nodes):,}"
            rows.append([cost.name, *time, *speed, *counts, cost.kernel and f"{cost.operator}: {cost.kernel}"])
        kernel = "Kernel" if any(cost.kernel for cost in costs) else ""
        return ["Name", "Time", "Share", "GFLOP/s", "Of peak", "Bytes", "Calls", "Nodes", kernel], rows

    def __str__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Iterable[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        headings, rows = self._cells(self.grouped()[:_SHOWN])
        caption = f"{format_seconds(self.seconds)} a run; the slowest {len(rows)} of {len(self.steps)} steps"
        return f"<table><caption>{caption}</caption>{row('th', headings)}{''.join(row('td', x) for x in rows)}</table>"


def _total(name: str, costs: Sequence[Cost]) -> Cost:
    columns = zip(*((x.seconds, x.share, x.flops, x.bytes, x.calls) for x in costs))
    seconds, share, flops, size, calls = map(sum, columns)
    nodes = tuple(dict.fromkeys(node for x in costs for node in x.nodes))
    return Cost(name, seconds, share, flops, size, calls, nodes, seconds_at_peak=sum(x.seconds_at_peak for x in costs))


class Stopwatch(Observer):
    """Makes the executor time the steps of a run natively. No step stops for it."""

    executor: Executor
    spans: list[Span]
    began = ended = 0

    def start(self, running: Executor) -> None:
        self.executor, self._timing = running, ExitStack()
        self.spans = self._timing.enter_context(running.timing())
        self.began = clock()

    def stop(self, running: Executor) -> None:
        self.ended = clock()
        self._timing.close()

    @property
    def elapsed(self) -> int:
        """The nanoseconds of the whole run."""
        return self.ended - self.began


def profile(model: Model, feed: Mapping[str, Any], *, runs: int | None = None) -> Profile:
    """Time each step of `model` on `feed`, after one run to warm up. By default it runs for about a second."""
    watches = time_runs(model, feed, runs)
    plan, recipe = watches[0].executor.plan, model._recipe
    return profile_with(watches, StoredHistory(recipe, plan) if isinstance(recipe, Prebuilt) else History(model, plan))


def time_runs(model: Model, feed: Mapping[str, Any], runs: int | None) -> list[Stopwatch]:
    """Return the times of some runs."""
    check_model(model)
    if runs is not None and (not isinstance(runs, Integral) or runs < 1):
        raise OptionError(f"runs must be a whole number, 1 or more, not {runs!r}")
    model.run(feed)
    watches: list[Stopwatch] = []
    deadline = clock() + _BUDGET
    while len(watches) < (runs or _FEWEST_RUNS) or (not runs and len(watches) < _MOST_RUNS and clock() < deadline):
        watches.append(Stopwatch())
        model.run(feed, observers=watches[-1:])
    return watches


def profile_with(watches: Sequence[Stopwatch], history: History | StoredHistory) -> Profile:
    """Return the profile of timed runs."""
    typical = sorted(watches, key=lambda watch: watch.elapsed)[len(watches) // 2]
    meter, threads = Meter(typical.executor), typical.executor.threads
    times = [_own_times(watch.spans, history.plan) for watch in watches]
    medians = {step: statistics.median(run[step] for run in times) for step in history.plan.walk()}
    calls, total = Counter(span.step for span in typical.spans), sum(medians.values()) or 1
    units = {step: step.decision.units if step.decision else "f32" for step in medians}
    kinds = ["f32", *units.values()] if importlib.util.find_spec("llvmlite") else []  # measuring takes a compile
    peaks = {name: measure_gflops(threads, name) for name in dict.fromkeys(kinds)}

    def cost(step: Step) -> Cost:
        flops = meter.count(step.flops) * calls[step]
        return Cost(
            name=step.name,
            seconds=medians[step] / 1e9,
            share=medians[step] / total,
            flops=flops,
            bytes=meter.traffic(step) * calls[step],
            calls=calls[step],
            nodes=step.origins,
            operator=step.operator,
            kernel=step.detail,
            scope=history.scopes.get(step.origins[0], ()) if step.origins else (),
            seconds_at_peak=flops / peaks[units[step]] / 1e9 if peaks else 0.0,
        )

    return Profile(
        seconds=typical.elapsed / 1e9,
        runs=len(watches),
        threads=threads,
        peak_gflops=peaks.get("f32", 0.0),
        steps=tuple(map(cost, medians)),
        fates=tuple(history.fates),
        memory=meter.memory(calls),
        timeline=tuple(s._replace(start=s.start - typical.began, end=s.end - typical.began) for s in typical.spans),
        plan=history.plan,
        peaks=peaks,
    )


def _own_times(spans: Iterable[Span], plan: Plan) -> Counter[Step]:
    """Add up each step's nanoseconds, less those of the steps nested in it."""
    whole: Counter[Step] = Counter()
    for span in spans:
        whole[span.step] += span.end - span.start
    nested = {step: sum(whole[inner] for region in step.regions for inner in region.steps) for step in plan.walk()}
    return whole - Counter(nested)
