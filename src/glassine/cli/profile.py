"""`glassine profile`."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from glassine.cli.files import check_writable, replacing
from glassine.cli.loading import compile_model, load_to_run, make_feed
from glassine.cli.options import (
    Backend,
    Inputs,
    Json,
    KeepF32,
    Padding,
    Precision,
    Seed,
    Shapes,
    Source,
    Strict,
    Threads,
)
from glassine.cli.terminal import format_seconds, print_json, progress
from glassine.errors import OptionError
from glassine.insight.profiler import GROUPINGS, Cost, Profile, profile
from glassine.insight.tables import format_bytes

_ALIVE_SHOWN = 5


def command(
    source: Source,
    inputs: Inputs = None,
    shapes: Shapes = None,
    by: Annotated[str, Option("--by", metavar="step|operator|scope", help="What to add the costs up by.")] = "step",
    depth: Annotated[int, Option("--depth", min=1, metavar="N", help="How many levels of scope count.")] = 3,
    top: Annotated[int, Option("--top", min=0, metavar="N", help="The rows to print; 0 for all.")] = 25,
    runs: Annotated[int | None, Option("--runs", min=1, metavar="N", help="Default: a second's worth.")] = None,
    trace: Annotated[Path | None, Option("--trace", metavar="FILE.json", help="Save a timeline for Perfetto.")] = None,
    executor: Annotated[str, Option("--executor", metavar="auto|serial|dag", help="How steps are run.")] = "auto",
    seed: Seed = 0,
    threads: Threads = None,
    precision: Precision = "f32",
    keep_f32: KeepF32 = None,
    strict: Strict = False,
    padding: Padding = "keep",
    backend: Backend = "auto",
    json: Json = False,
) -> None:
    """Show where the time and the memory go, step by step, in the model's own names."""
    if by not in GROUPINGS:
        raise OptionError(f'--by takes {", ".join(GROUPINGS)}, not "{by}"')
    if trace:
        check_writable(trace, source, *(text.rpartition("=")[2] for text in inputs or ()))
    feed = make_feed(load_to_run(source), inputs, shapes, seed)
    model = compile_model(
        source,
        threads=threads,
        precision=precision,
        keep_f32=keep_f32,
        strict=strict,
        padding=padding,
        backend=backend,
        executor=executor,
    )
    with progress("profiling"):
        result = profile(model, feed, runs=runs)
    if trace:
        with replacing(trace) as file:
            file.write(dumps(result.trace()).encode())

    costs = result.grouped(by, depth)
    if json:
        summary = {key: getattr(result, key) for key in ("seconds", "runs", "threads", "peak_gflops", "accounted")}
        details = {"memory": asdict(result.memory), "nodes": list(map(asdict, result.fates))}
        print_json(summary | {"costs": [_as_json(cost) for cost in costs]} | details)
        return
    print(result.table(by, depth, top or None), end="\n\n")
    if rest := costs[top:] if top else ():
        print(f"{len(rest):,} more take {sum(cost.share for cost in rest):.1%}; --top 0 lists them.")
    _print_summary(result)
    if trace:
        print(f"Saved {trace}, which Perfetto opens.")


def _as_json(cost: Cost) -> dict[str, Any]:
    return asdict(cost) | {"gflops": cost.gflops, "share_of_peak": cost.share_of_peak}


def _print_summary(result: Profile) -> None:
    gflops = sum(cost.flops for cost in result.steps) / result.seconds / 1e9
    share = sum(cost.seconds_at_peak for cost in result.steps) / result.seconds
    peaks = ", ".join(f"{rate:,.0f} in {units}" for units, rate in result.peaks.items())
    of_peak = f", {share:.0%} of this machine's peak ({peaks})" if peaks else ""
    print(
        f"A run takes {format_seconds(result.seconds)} (median of {result.runs}, threads: {result.threads}): "
        f"{gflops:,.1f} GFLOP/s{of_peak}."
    )
    words = {"step": "in steps", "constant": "constants", "view": "views"}
    fates = Counter(words.get(f.status) or " by ".join(filter(None, (f.status, f.by))) for f in result.fates)
    listed = ", ".join(f"{count:,} {fate}" for fate, count in fates.most_common())
    print(f"{result.accounted:.0%} of the {len(result.fates):,} nodes are accounted for: {listed}.")
    memory = result.memory
    print(
        f'Values peak at {format_bytes(memory.peak)} in step "{memory.step}"; '
        f"the memory plan sets aside {format_bytes(memory.arenas)}. Alive then:"
    )
    for name, size in list(memory.alive.items())[:_ALIVE_SHOWN]:
        print(f"  {format_bytes(size):>10}  {name}")
    if len(memory.alive) > _ALIVE_SHOWN:
        print(f"  and {len(memory.alive) - _ALIVE_SHOWN:,} more")
