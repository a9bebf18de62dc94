"""Runs a language model token by token inside an engine's process, each with its fastest way to keep the cache."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.engines import Feed
from benchmarks.probe import Probe, _wait_until_quiet

Step = Callable[[Feed], np.ndarray]
"""From the new tokens and the whole mask to the logits. A mask as long as the tokens begins a new text."""


@dataclass(frozen=True)
class Reading:
    """One pass over a text: the prompt at once, then each further token alone."""

    prompt_seconds: float
    token_seconds: list[float]
    prompt_logits: np.ndarray
    token_logits: np.ndarray


def _glassine(path: str, threads: int, _longest: int) -> Step:
    import glassine

    stream = glassine.Stream(path, {"present.*": "past_key_values.*"}, threads=threads)
    return lambda feed: stream.run(feed)["logits"]


def _onnxruntime(path: str, threads: int, longest: int) -> Step:
    """Bind each past and its present to one buffer, as onnxruntime-genai does."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    binding, caches = session.io_binding(), []
    for past in (port for port in session.get_inputs() if port.name.startswith("past_key_values.")):
        caches.append(onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((1, past.shape[1], longest, HEAD), np.float32)))
        binding.bind_ortvalue_input(past.name, caches[-1])
    binding.bind_output("logits")
    for present, cache in zip(session.get_outputs()[1:], caches, strict=True):
        binding.bind_ortvalue_output(present.name, cache)

    def step(feed: Feed) -> np.ndarray:
        for name, value in feed.items():
            binding.bind_cpu_input(name, value)
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
        return binding.get_outputs_as_ortvaluevector()[0].numpy()

    return step


HEAD = 64
"""The width of SmolLM2's heads, which its file leaves symbolic."""

DECODERS = {"glassine": _glassine, "onnxruntime": _onnxruntime}

_loaded: dict[Probe, Step] = {}


def load(probe: Probe, path: str, longest: int) -> None:
    """Compile the model that `read` runs."""
    _loaded[probe] = DECODERS[probe.engine.library](path, probe.engine.threads, longest)


def read(probe: Probe, ids: np.ndarray, prompt: int) -> Reading:
    """Feed every engine the same tokens, whatever it would have chosen, so that their logits can be compared."""
    seconds, logits = [], []
    for start, stop in zip((0, *range(prompt, len(ids))), range(prompt, len(ids) + 1)):
        feed = {"input_ids": ids[None, start:stop], "attention_mask": np.ones((1, stop), np.int64)}
        began = time.perf_counter()
        result = _loaded[probe](feed)
        seconds.append(time.perf_counter() - began)
        logits.append(result[0].copy())
    _wait_until_quiet()
    return Reading(seconds[0], seconds[1:], logits[0], np.concatenate(logits[1:]))
