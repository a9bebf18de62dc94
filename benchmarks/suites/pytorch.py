"""`torch.compile(module, backend="glassine")` against eager PyTorch, and against Inductor with freezing."""

import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from benchmarks.engines import Outputs
from benchmarks.probe import Probe
from benchmarks.race import LEAST_RUNS, ROUND_SECONDS, alternating
from benchmarks.suites import Settings
from benchmarks.table import Column, Table, ratio_column
from benchmarks.worker import EngineError, Worker

_MODELS = ("minilm", "bert", "t5-enc", "distilgpt2", "resnet50", "dinov2", "whisper-enc", "wav2vec2")
PYTORCH_ROWS = TORCH_COLD_ROWS = _MODELS
PYTORCH_ENGINES = ("glassine", "eager", "inductor")
TORCH_COLD_ENGINES = ("glassine", "inductor")

SPEEDUP, ERROR = "over the faster", "error, 1e-6"
_TOLERANCE = 1e-4
_CACHES = ("GLASSINE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")  # Inductor keeps precompiled headers in the last


def pytorch(settings: Settings) -> list[Table]:
    """PyTorch modules through torch.compile, against eager and Inductor with freezing."""
    from benchmarks import modules

    engines = settings.engines(PYTORCH_ENGINES)
    columns = [*(Column(engine.label) for engine in engines), ratio_column(SPEEDUP), Column(ERROR)]
    table = Table(f"PyTorch {modules.torch.__version__} modules, one sample, ms, {settings.conditions}", columns)
    for name in settings.only or _MODELS:
        with table.row(name), ExitStack() as processes:
            feed, workers = modules.sample(name), {x.label: processes.enter_context(Worker(x)) for x in engines}
            with ThreadPoolExecutor() as threads:  # nothing is timed yet, so they may all compile at once
                starts = {label: threads.submit(x.call, modules.start, name, feed) for label, x in workers.items()}
            results = {label: started.result()[1] for label, started in starts.items()}
            if {"glassine", "eager"} <= results.keys():
                table.put(name, ERROR, 1e6 * _checked_error(results["glassine"], results["eager"]))
            for label in alternating(list(workers), settings.rounds):
                durations = workers[label].call(Probe.timings, feed, ROUND_SECONDS, LEAST_RUNS)
                table.put_least(name, label, 1e3 * statistics.median(durations))
            peers = filter(None, (table.number(name, engine.label) for engine in engines if engine.is_peer))
            table.put_ratio(name, SPEEDUP, min(peers, default=None), table.number(name, "glassine"))
    return [table]


def torch_cold(settings: Settings) -> list[Table]:
    """From a loaded PyTorch module to its first result with empty caches, once, against Inductor."""
    from benchmarks import modules

    engines = settings.engines(TORCH_COLD_ENGINES)
    columns = [*(Column(engine.label) for engine in engines), ratio_column("over inductor")]
    table = Table(f"Loaded module to first result, caches empty, s, {settings.conditions}", columns)
    for name in settings.only or _MODELS:
        with table.row(name):
            for engine in engines:
                with table.attempt(name, engine), tempfile.TemporaryDirectory() as folder:
                    environment = {**engine.environment, **dict.fromkeys(_CACHES, folder)}
                    with Worker(replace(engine, environment=environment)) as worker:
                        table.put(name, engine.label, worker.call(modules.start, name, modules.sample(name))[0])
            table.put_ratio(name, "over inductor", table.number(name, "inductor"), table.number(name, "glassine"))
    return [table]


def _checked_error(found: Outputs, expected: Outputs) -> float:
    """The largest relative L2 error of any output."""
    error = float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)]))
    if not error < _TOLERANCE:
        raise EngineError(f"glassine's results are off by {error:.1e}")
    return error


SUITES = [pytorch, torch_cold]
