"""A padded batch of mixed lengths, against the same rows with no padding."""

import itertools
import statistics
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from benchmarks.engines import Engine, Feed
from benchmarks.probe import Probe
from benchmarks.race import LEAST_RUNS, ROUND_SECONDS, alternating
from benchmarks.sources import exported
from benchmarks.suites import Settings
from benchmarks.table import Column, Table, ratio_column
from benchmarks.worker import EngineError, Worker
from benchmarks.workloads import EVERYTHING

_MODELS = {
    "reranker": (exported("reranker", "reranker", dynamo=False).path, {}),
    "minilm-skip": (EVERYTHING["minilm-b16"].path, {"padding": "skip"}),
}
PADDING_ROWS = tuple(_MODELS)
PADDING_ENGINES = ("glassine", "onnxruntime", "openvino")

UNPADDED, OVER_UNPADDED, ERROR = "glassine, unpadded", "time over unpadded", "error, 1e-6"
_LENGTHS = (256, 128, 128, *[64] * 4, *[40] * 4, *[24] * 5)
_TOLERANCE = 1e-4


def padding(settings: Settings) -> list[Table]:
    """16 padded rows of 24 to 256 tokens, against the same rows unpadded in groups of one length."""
    engines = settings.engines(PADDING_ENGINES)
    columns = [
        *(Column(engine.label) for engine in engines),
        Column(UNPADDED),
        ratio_column(OVER_UNPADDED),
        Column(ERROR),
    ]
    table = Table(f"16 padded rows of 24 to 256 tokens, ms, {settings.conditions}", columns)
    padded = _batch()
    for name in settings.only or _MODELS:
        with table.row(name), ExitStack() as processes:
            path, options = str(_MODELS[name][0]()), _MODELS[name][1]
            rivals: list[tuple[str, Worker, list[Feed]]] = []
            for engine in engines:
                worker = _loaded(processes, engine if engine.is_peer else replace(engine, options=options), path)
                rivals.append((engine.label, worker, [padded]))
                if not engine.is_peer:
                    table.put(name, ERROR, 1e6 * _checked_error(worker, path, padded))
                    rivals.append((UNPADDED, _loaded(processes, engine, path), _groups(padded)))
            for label, worker, feeds in alternating(rivals, settings.rounds):
                timings = (worker.call(Probe.timings, feed, ROUND_SECONDS / len(feeds), LEAST_RUNS) for feed in feeds)
                table.put_least(name, label, 1e3 * sum(map(statistics.median, timings)))
            table.put_ratio(name, OVER_UNPADDED, table.number(name, "glassine"), table.number(name, UNPADDED))
    return [table]


def _loaded(processes: ExitStack, engine: Engine, path: str) -> Worker:
    worker = processes.enter_context(Worker(engine))
    worker.call(Probe.load, path)
    return worker


def _batch() -> Feed:
    mask = (np.arange(max(_LENGTHS)) < np.array(_LENGTHS)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def _groups(padded: Feed) -> list[Feed]:
    runs = ((length, list(rows)) for length, rows in itertools.groupby(range(len(_LENGTHS)), _LENGTHS.__getitem__))
    return [{name: np.ascontiguousarray(x[rows, :length]) for name, x in padded.items()} for length, rows in runs]


def _checked_error(worker: Worker, path: str, feed: Feed) -> float:
    """The largest difference from ONNX Runtime, whose padded positions count as zeros."""
    with ExitStack() as processes:
        (expected,) = _loaded(processes, Engine("onnxruntime"), path).call(Probe.results, {"": feed})[""]
    (found,) = worker.call(Probe.results, {"": feed})[""]
    expected = expected * feed["attention_mask"][..., None] if expected.ndim == 3 else expected
    error = float(np.abs(found - expected).max())
    if not error < _TOLERANCE:
        raise EngineError(f"results are off by {error:.1e}")
    return error
