"""An error budget: find the layers that must stay in f32 for a model's results to stay within a tolerance."""

from __future__ import annotations

import bisect
import functools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from glassine import api
from glassine.api import Model
from glassine.api.recipe import Progress
from glassine.api.source import Source
from glassine.errors import InputError, OptionError
from glassine.insight.agreement import relative_error
from glassine.insight.calibration import Feed, calibrate, quantized
from glassine.insight.memory import Meter
from glassine.insight.profiler import time_runs
from glassine.insight.tables import format_seconds, format_table
from glassine.ir import Graph
from glassine.ir.origins import select_nodes
from glassine.passes import FUSE, SIMPLIFY, optimize
from glassine.runtime import Step

_PRODUCTS = ("MatMul", "Gemm", "Conv", "Attention", "Einsum")
_TIMED_RUNS = 5


@dataclass(frozen=True)
class Layer:
    """What one layer loses and gains in the lower precision."""

    name: str
    error: float
    """Of the model's results, when this layer alone is in the lower precision."""
    seconds: float
    f32_seconds: float
    is_kept: bool


@dataclass(frozen=True)
class Budget:
    """The result of `budget`. Errors are relative L2 errors against f32: the worst of any output on any sample."""

    precision: str
    tolerance: float
    keep_f32: tuple[str, ...]
    """For the keyword of that name."""
    error: float
    """With those layers kept."""
    seconds: float
    """Of a run on the first sample, with those layers kept."""
    f32_seconds: float
    layers: tuple[Layer, ...] = field(repr=False)
    """Those with the most error for their arithmetic come first."""

    def __str__(self) -> str:
        rows = [
            [
                x.name,
                f"{x.error:.1e}",
                *map(format_seconds, (x.f32_seconds, x.seconds)),
                "f32" * x.is_kept or self.precision,
            ]
            for x in self.layers
        ]
        table = format_table(["Layer", "Error alone", "In f32", f"In {self.precision}", "Chosen"], rows, "<>>><")
        return (
            f"{table}\n\n{sum(x.is_kept for x in self.layers)} of {len(self.layers)} layers stay in f32. "
            f"The error is {self.error:.2e}, within {self.tolerance:g}. "
            f"A run takes {format_seconds(self.seconds)}, against {format_seconds(self.f32_seconds)} in f32."
        )


def budget(
    source: Any,
    samples: Iterable[Feed],
    tolerance: float,
    *,
    precision: str = "bf16",
    static: bool = False,
    keep_f32: str | Iterable[str] = (),
    threads: int | None = None,
    progress: Progress | None = None,
) -> Budget:
    """Find the layers to keep in f32 so that the relative error on every sample is at most `tolerance`.

    It compiles the model once for each layer. The choice rests on errors and arithmetic, never on a clock.

    Args:
        source: Whatever `glassine.compile` takes.
        samples: Feeds like those that the model will see.
        precision: "bf16" or "int8".
        static: For int8, judge what `quantize` gives when it is calibrated on `samples`.
        keep_f32: Layers to keep whatever their error.
    """
    if precision not in ("bf16", "int8") or (static and precision != "int8"):
        raise OptionError(
            f'a budget is for "bf16", or for "int8" which may be static, not for {"static " * static}{precision!r}'
        )
    if not (isinstance(tolerance, Real) and 0 < tolerance < math.inf):
        raise OptionError(f"tolerance must be a number above 0, such as 0.02, not {tolerance!r}")
    feeds: list[Any] = [samples] if isinstance(samples, Mapping) else list(samples)
    if not feeds:
        raise InputError("a budget needs at least one sample")
    graph, report = Source(source).graph(), progress or (lambda stage, done, total: None)
    given = tuple(select_nodes(keep_f32, graph))
    build, exact = _builder(graph, precision, feeds if static else None, threads), api.compile(graph, threads=threads)
    expected = [exact.run(feed) for feed in feeds]

    @functools.cache
    def error(kept: frozenset[str]) -> float:
        model = build([*given, *sorted(kept)])
        return max(relative_error(model.run(feed), wanted) for feed, wanted in zip(feeds, expected))

    lowest = build(given)
    lowered = (step for step in lowest.plan.walk() if step.decision and step.decision.precision == precision)
    names = list(dict.fromkeys(_name(step) for step in lowered if step.origins))
    (_, low_times, _), (f32_seconds, f32_times, flops) = (_measure(model, feeds[0], names) for model in (lowest, exact))
    alone = {}
    for name in names:
        report("trying each layer", len(alone), len(names))
        alone[name] = error(frozenset(names) - {name})

    # Independent errors add in squares, so this is the greedy order of a knapsack.
    report("choosing layers", 0, 1)
    names.sort(key=lambda name: -alone[name] * alone[name] / max(flops[name], 1))
    count = _fewest(len(names), lambda count: error(frozenset(names[:count])) <= tolerance)
    if (reached := error(frozenset(names[:count]))) > tolerance:
        raise OptionError(
            f"the error is {reached:.1e} even with every layer in f32, so a tolerance of {tolerance:g} cannot be met\n"
            "hint: a model that draws random numbers needs samples that turn its noise off"
        )
    keep = (*given, *names[:count])
    layers = tuple(Layer(x, alone[x], low_times[x], f32_times[x], x in keep) for x in names)
    return Budget(precision, tolerance, keep, reached, _measure(build(keep), feeds[0], ())[0], f32_seconds, layers)


def _builder(
    graph: Graph, precision: str, calibration: Sequence[Feed] | None, threads: int | None
) -> Callable[[Collection[str]], Model]:
    """Return a function from the layers to keep to a compiled model."""
    if calibration is None:
        return lambda keep: api.compile(graph, precision=precision, keep_f32=keep, threads=threads)
    optimized = optimize(graph, defaults=SIMPLIFY + FUSE)
    ranges = calibrate(optimized, calibration)
    return lambda keep: api.compile(quantized(optimized, keep, ranges), threads=threads)


def _fewest(most: int, suffices: Callable[[int], bool]) -> int:
    """Bisect. Errors do not always fall as layers are kept, but a count below `most` has been seen to suffice."""
    return 0 if suffices(0) else bisect.bisect_left(range(most), True, key=suffices)


def _name(step: Step) -> str:
    """Name a step after its product, and not after the reshapes and activations that it took in."""
    return next((x for x in step.origins if any(word in x.op for word in _PRODUCTS)), step.origins[0]).name


def _measure(model: Model, feed: Feed, names: Collection[str]) -> tuple[float, Mapping[str, float], Counter[str]]:
    """Return the seconds of a run, then the seconds and the arithmetic of each layer, conversions included."""
    watches = time_runs(model, feed, _TIMED_RUNS)
    meter, flops = Meter(watches[0].executor), Counter[str]()
    nanoseconds = {name: [0] * len(watches) for name in names}
    for turn, watch in enumerate(watches):
        for span in watch.spans:
            name = next((origin.name for origin in span.step.origins if origin.name in nanoseconds), None)
            if name is not None and not span.step.regions:
                nanoseconds[name][turn] += span.end - span.start
                flops[name] += 0 if turn else meter.count(span.step.flops)
    times = {name: statistics.median(each) / 1e9 for name, each in nanoseconds.items()}
    return statistics.median(watch.elapsed for watch in watches) / 1e9, times, flops
