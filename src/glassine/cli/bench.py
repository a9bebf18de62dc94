"""`glassine bench`."""

from __future__ import annotations

import math
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from glassine import torchio
from glassine.cli.loading import compile_model, load_graph, load_to_run, make_feed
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
from glassine.cli.peers import Peer, parse_peers, time_runs
from glassine.cli.terminal import describe, format_seconds, print_json, print_table, progress
from glassine.errors import OptionError, RunError
from glassine.insight.agreement import Standard, relative_error
from glassine.ir import Graph
from glassine.onnxio import resolve, save
from glassine.runtime.resources import default_threads

_ROUNDS = 3
_PAUSE_SECONDS = 0.1  # for the last engine's threads to stop spinning


@dataclass
class _Engine:
    """An engine and what was measured of it. Durations are those of its best round."""

    time_runs: Callable[[float], list[float]]
    load: float = 0.0
    error: float | None = None
    failure: str = ""
    durations: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.durations) if self.durations else math.inf


def command(
    source: Source,
    against: Annotated[
        list[str] | None, Option(metavar="onnxruntime,openvino", help="Race these, and compare results.")
    ] = None,
    seconds: Annotated[float, Option(metavar="S", help="How long to run each engine.")] = 3.0,
    inputs: Inputs = None,
    shapes: Shapes = None,
    seed: Seed = 0,
    threads: Threads = None,
    precision: Precision = "f32",
    keep_f32: KeepF32 = None,
    strict: Strict = False,
    padding: Padding = "keep",
    backend: Backend = "auto",
    json: Json = False,
) -> None:
    """Time a model, alone or against other runtimes.

    Engines take turns for three rounds, and each is judged by the median of its best round.
    """
    if not 0 <= seconds < math.inf:
        raise OptionError(f"--seconds must be 0 or more, not {seconds}")
    peers, threads = parse_peers(against or ()), threads or default_threads()
    loaded = load_graph(source) if peers else load_to_run(source)  # other runtimes need the ONNX file
    feed = make_feed(loaded, inputs, shapes, seed)
    standard = Standard.of(loaded, precision) if isinstance(loaded, Graph) else None
    del loaded
    began = time.perf_counter()
    model = compile_model(
        source, threads=threads, precision=precision, keep_f32=keep_f32, strict=strict, padding=padding, backend=backend
    )
    precision = model._recipe.options.precision  # a built file has its own
    engines = {"glassine": _Engine(partial(time_runs, model.run, feed), time.perf_counter() - began)}

    with ExitStack() as processes, progress("warming up") as report:
        ours = list(model.run(feed).values())
        file = _onnx_file(source, processes) if peers else None
        for name in peers:
            report(f"loading the model in {name}", 0, 1)
            peer = processes.enter_context(Peer(name))
            engine = engines[name] = _Engine(peer.time_runs)
            try:
                engine.load, theirs = peer.start(str(file), threads, feed)
                engine.error = relative_error(ours, theirs)
            except RunError as error:
                engine.failure = str(error)
        turns = [name for start in range(_ROUNDS) for name in np.roll(list(engines), -start).tolist()]
        for done, name in enumerate(turns):
            report(f"timing {name}", done, len(turns))
            time.sleep(_PAUSE_SECONDS if peers else 0)
            _take_turn(engines[name], seconds / _ROUNDS, is_peer=name in peers)

    figures = {name: _figures(engine, engines["glassine"], standard) for name, engine in engines.items()}
    if json:
        types = {name: describe(value) for name, value in feed.items()}
        print_json({"inputs": types, "threads": threads, "precision": precision, "engines": figures})
    else:
        _print(figures, f"{threads} thread{'s' * (threads > 1)}, {precision}")


def _onnx_file(source: str, cleanup: ExitStack) -> Path | bytes:
    """Return the file that other runtimes read. They get an exported program as ONNX."""
    if not torchio.is_exported(source):
        return resolve(source)
    file = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
    save(load_graph(source), file)
    return file


def _take_turn(engine: _Engine, seconds: float, *, is_peer: bool) -> None:
    if engine.failure:
        return
    try:
        durations = engine.time_runs(seconds)
    except RunError as error:
        if not is_peer:
            raise
        engine.failure = str(error)
    else:
        if statistics.median(durations) < engine.median:
            engine.durations = durations


def _figures(engine: _Engine, ours: _Engine, standard: Standard | None) -> dict[str, Any]:
    if engine.failure:
        return {"failure": engine.failure}
    least, p90 = np.percentile(engine.durations, [0, 90])
    seconds = {"load": engine.load, "min": least, "median": engine.median, "p90": p90}
    figures = {"seconds": seconds, "runs": len(engine.durations)}
    if engine.error is None or standard is None:
        return figures
    verdict = standard.verdict(engine.error)
    return figures | {"speedup": engine.median / ours.median, "error": engine.error, "results": verdict}


def _print(engines: dict[str, dict[str, Any]], conditions: str) -> None:
    rows = []
    for name, figures in engines.items():
        if "failure" not in figures:
            row = [name, *map(format_seconds, figures["seconds"].values()), figures["runs"], "", ""]
            if "error" in figures:
                row[-2:] = f"{figures['speedup']:.2f}x", f"{figures['results']} (relative error {figures['error']:.1e})"
            rows.append(row)
    headings = ["Engine", "Load", "Min", "Median", "90%", "Runs", "glassine's speed", "Results"]
    columns = len(headings) if len(rows) > 1 else -2
    print_table(headings[:columns], [row[:columns] for row in rows], "<>>>>>>")
    for name, figures in engines.items():
        if "failure" in figures:
            print(f"{name} failed: {figures['failure']}")
    print(f"{conditions}; the best of {_ROUNDS} rounds.")
