"""Other runtimes, each in a process of its own, so that no two share threads and a crash ends only its own row."""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from types import TracebackType
from typing import Any, Self

from glassine.errors import OptionError, RunError, UnsupportedError

Run = Callable[[dict[str, Any]], list[Any]]

_LEAST_RUNS = 3


def _onnxruntime(path: str, threads: int) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def _openvino(path: str, threads: int) -> Run:
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # it reports its import over the network
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # or it picks bf16 where the CPU has it
        "ENABLE_HYPER_THREADING": True,  # or it starts fewer threads than asked for where they would share a core
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feed: list(request.infer(feed, share_inputs=True).to_tuple())


PEERS = {"onnxruntime": _onnxruntime, "openvino": _openvino}


def parse_peers(lists: Iterable[str]) -> list[str]:
    """Return the names in each `--against`, having checked that they are installed."""
    names = list(dict.fromkeys(name.strip().lower() for text in lists for name in text.split(",") if name.strip()))
    for name in names:
        if name not in PEERS:
            raise OptionError(f'--against takes {" and ".join(PEERS)}, not "{name}"')
        if importlib.util.find_spec(name) is None:
            raise UnsupportedError(f"{name} is not installed; run: pip install {name}")
    return names


def time_runs(run: Callable[[Any], Any], feed: dict[str, Any], seconds: float) -> list[float]:
    """Return the duration of each run in about `seconds` of runs."""
    durations: list[float] = []
    end = time.perf_counter() + seconds
    while (began := time.perf_counter()) < end or len(durations) < _LEAST_RUNS:
        run(feed)
        durations.append(time.perf_counter() - began)
    return durations


class Peer:
    """One model in another runtime. Whatever goes wrong there is a `RunError` here."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def start(self, path: str, threads: int, feed: dict[str, Any]) -> tuple[float, list[Any]]:
        """Load the model and run it once. Return the seconds that loading took, and the outputs."""
        return self._call(_start, self.name, path, threads, feed)

    def time_runs(self, seconds: float) -> list[float]:
        """Call `time_runs` in the other process."""
        return self._call(_time_runs, seconds)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._process.submit(_plainly, function, *arguments).result()
        except Exception as error:
            raise RunError(" ".join(str(error).split())) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._process.shutdown(cancel_futures=True)


_loaded: list[Any] = []
"""In a peer's process: its way to run the model, and the feed."""


def _plainly(function: Callable[..., Any], *arguments: Any) -> Any:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches this process too, which has nothing to say about it
    try:
        return function(*arguments)
    except Exception as error:
        raise RuntimeError(str(error)) from None  # the peer's own classes may not pickle


def _start(name: str, path: str, threads: int, feed: dict[str, Any]) -> tuple[float, list[Any]]:
    began = time.perf_counter()
    run = PEERS[name](path, threads)
    seconds = time.perf_counter() - began
    _loaded[:] = run, feed
    return seconds, run(feed)


def _time_runs(seconds: float) -> list[float]:
    run, feed = _loaded
    return time_runs(run, feed, seconds)
