"""The ways in which a program can carry a decoder's key-value cache through ONNX Runtime's interface."""

import functools
import importlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.engines import Engine

WAYS = "arrays", "bound buffers", "OrtValues"

_MODULES = {"glassine": "glassine.ort", "onnxruntime": "onnxruntime"}


@functools.lru_cache(1)
def _session(library: str, path: str, threads: int) -> tuple[Any, Any]:
    ort = importlib.import_module(_MODULES[library])
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return ort, ort.InferenceSession(path, options)


def decode(engine: Engine, path: str, way: str, past: int, tokens: int) -> tuple[list[float], np.ndarray]:
    """Feed seeded tokens after a seeded cache. Return the seconds inside each run, and the last logits."""
    (ort, session), random = _session(engine.library, path, engine.threads), np.random.default_rng(0)
    shapes = {x.name: x.shape for x in session.get_inputs() if x.name.startswith("past")}
    caches = {name: random.standard_normal((1, x[1], past, x[3]), np.float32) for name, x in shapes.items()}
    memory = [[np.ones(x[1] * (past + tokens) * x[3], np.float32) for x in shapes.values()] for _ in range(2)]
    durations: list[float] = []

    def timed(run: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        results = run(*arguments)
        durations.append(time.perf_counter() - start)
        return results

    for position in range(past, past + tokens):
        feed = {"input_ids": random.integers(1000, size=(1, 1)), "position_ids": np.array([[position]])}
        feed |= {"attention_mask": np.ones((1, position + 1), np.int64)} | caches
        if way == "arrays":
            logits, *presents = timed(session.run, None, feed)
        elif way == "OrtValues":
            wrap = ort.OrtValue.ortvalue_from_numpy
            feed = {name: wrap(x) if isinstance(x, np.ndarray) else x for name, x in feed.items()}
            logits, *presents = timed(session.run_with_ort_values, None, feed)
            logits = logits.numpy()
        else:
            grown = ((1, x[1], position + 1, x[3]) for x in shapes.values())
            presents = [np.ndarray(shape, np.float32, block) for shape, block in zip(grown, memory[position % 2])]
            timed(session.run_with_iobinding, binding := _bound(session, feed, presents))
            logits = binding.get_outputs()[0].numpy()
        caches = dict(zip(caches, presents))
    return durations, logits.copy()


def _bound(session: Any, feed: dict[str, np.ndarray], presents: list[np.ndarray]) -> Any:
    binding, (logits, *outputs) = session.io_binding(), session.get_outputs()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output(logits.name)
    for output, array in zip(outputs, presents):
        binding.bind_output(output.name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    return binding
