"""What a token costs after a long text, by how the program carries the key-value cache."""

import statistics
from contextlib import ExitStack

from benchmarks.carrying import WAYS
from benchmarks.engines import Engine
from benchmarks.judge import relative_error
from benchmarks.probe import Probe
from benchmarks.race import alternating
from benchmarks.suites import Settings
from benchmarks.suites.generation import CASES, SPEED, TOLERANCE
from benchmarks.table import Column, Table, ratio_column
from benchmarks.worker import EngineError, Worker

CACHES_ROWS = WAYS

_PAST, _TOKENS = 2000, 12


def caches(settings: Settings) -> list[Table]:
    """A token of SmolLM2 after 2,000 others, with the cache in arrays, bound buffers or OrtValues."""
    ours, theirs = engines = [Engine(name, settings.threads) for name in ("glassine", "onnxruntime")]
    title = f"A token of SmolLM2 after {_PAST:,} others, ms, {settings.conditions}"
    table = Table(title, [Column(ours.label), Column(theirs.label), ratio_column(SPEED)], corner="Cache in")
    path = str(CASES["smollm2"].model.path() / "model.onnx")
    with ExitStack() as processes:
        workers = [(engine.label, processes.enter_context(Worker(engine))) for engine in engines]
        for way in settings.only or WAYS:
            with table.row(way):
                logits = {}
                for label, worker in alternating(workers, settings.rounds):
                    durations, logits[label] = worker.call(Probe.decode, path, way, _PAST, _TOKENS)
                    table.put_least(way, label, 1e3 * statistics.median(durations))
                if not (error := relative_error([logits[ours.label]], [logits[theirs.label]])) <= TOLERANCE:
                    raise EngineError(f"its error is {error:.1e}")
                table.put_ratio(way, SPEED, table.number(way, theirs.label), table.number(way, ours.label))
    return [table]
