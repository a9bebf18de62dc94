"""The measurements that are taken inside an engine's process. Imports here count towards every start-up time."""

import contextlib
import gc
import io
import os
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.engines import Engine, Feed, Outputs, Session

MEGABYTE = 1e6


class Probe:
    """One engine and the model that it has loaded."""

    session: Session

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def forbid(self, packages: tuple[str, ...]) -> None:
        """Make these packages fail to import, as if they were not installed."""
        sys.modules.update(dict.fromkeys(packages))

    def load(self, path: str) -> None:
        """Compile the model that later calls run."""
        self.session = self.engine.compile(path)

    def results(self, feeds: dict[str, Feed]) -> dict[str, Outputs]:
        """The outputs for each feed."""
        results = {label: self.session.run(feed) for label, feed in feeds.items()}
        _wait_until_quiet()
        return results

    def numpy_steps(self) -> int:
        """How many steps of glassine's plan are not native code."""
        return sum(step.kind == "numpy" for step in self.session.model.plan.walk())

    def timings(self, feed: Feed, seconds: float, least: int) -> list[float]:
        """The duration of each run, back to back for `seconds` and at least `least` times."""
        run, clock = self.session.run, time.perf_counter
        durations: list[float] = []
        deadline = clock() + seconds
        while len(durations) < least or clock() < deadline:
            start = clock()
            run(feed)
            durations.append(clock() - start)
        _wait_until_quiet()
        return durations

    def decode(self, path: str, way: str, past: int, tokens: int) -> tuple[list[float], np.ndarray]:
        """Time each token of an exported decoder behind ONNX Runtime's interface. Gives the last logits too."""
        from benchmarks.carrying import decode

        results = decode(self.engine, path, way, past, tokens)
        _wait_until_quiet()
        return results

    def first_result(self, path: str, feed: Feed) -> tuple[float, float]:
        """Load and run once. Gives the system's monotonic clock then, and the peak resident megabytes so far."""
        self.load(path)
        self.session.run(feed)
        return time.monotonic(), _megabytes("VmHWM")

    def pin(self, cores: list[int]) -> None:
        """Keep this thread, and those that it starts later, on `cores`."""
        os.sched_setaffinity(0, cores)

    def cpu_seconds(self, feed: Feed, requests: int, interval: float) -> float:
        """The CPU time of all threads per request, when one arrives every `interval` seconds."""
        start, used = time.perf_counter(), time.process_time()
        for served in range(1, requests + 1):
            self.session.run(feed)
            if (idle := start + served * interval - time.perf_counter()) > 0:
                time.sleep(idle)
        used = time.process_time() - used
        _wait_until_quiet()
        return used / requests

    def narrower_images(self, feed: Feed, widths: list[int]) -> tuple[float, float]:
        """Run the whole image, then crops of it. Gives the megabytes added, and the median first run over second."""
        self.timings(feed, 0, 2)
        before = _megabytes("VmRSS")
        ratios = []
        for width in widths:
            cropped = {name: np.ascontiguousarray(image[..., :width]) for name, image in feed.items()}
            run = partial(self.session.run, cropped)
            ratios.append(_seconds(run) / _seconds(run))
        return _megabytes("VmRSS") - before, float(np.median(ratios))

    def churn(self, path: str, feed: Feed, rounds: int) -> float:
        """Compile, run and drop a model `rounds` times. Gives the resident megabytes afterwards."""
        for _ in range(rounds):
            self.engine.compile(path).run(feed)
        gc.collect()
        return _megabytes("VmRSS")

    def peak_gflops(self) -> float:
        """The FMA peak of this machine, on glassine's target."""
        from glassine.kernels.peak import measure_gflops

        return measure_gflops(self.engine.threads)

    def optimize(self, source: str, target: str) -> float:
        """The seconds taken to read, simplify and write a model, imports aside."""
        if self.engine.library == "onnxslim":
            from onnxslim import slim

            with contextlib.redirect_stdout(io.StringIO()):  # it prints a long summary
                return _seconds(lambda: slim(source, target))

        from glassine import load, optimize, save

        return _seconds(lambda: save(optimize(load(source)), target))


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _wait_until_quiet() -> None:
    """Return once this process's pool has stopped spinning, so that it takes no core from the next engine."""
    nap = 0.02
    for _ in range(50):
        used = time.process_time()
        time.sleep(nap)
        if time.process_time() - used < nap / 20:
            return


def _megabytes(field: str) -> float:
    """A size from Linux's account of this process. `getrusage` would not do: its peak starts at the parent's."""
    with open("/proc/self/status") as status:
        kibibytes = next(line.split()[1] for line in status if line.startswith(f"{field}:"))
    return int(kibibytes) * 1024 / MEGABYTE
