"""Decides whether an engine's results are right, with ONNX Runtime as the reference."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.engines import Engine, Feed, Outputs
from benchmarks.probe import Probe
from benchmarks.worker import Worker
from benchmarks.workloads import Workload

QUANTIZED_MARGIN = 1.2
"""How many times ONNX Runtime's own quantisation error another engine's may be."""


@dataclass(frozen=True)
class Verdict:
    """The error that was measured, and what is wrong, if anything."""

    error: float
    problem: str = ""


def relative_error(found: Outputs, expected: Outputs) -> float:
    """The largest relative L2 error of any output: infinite for a NaN, or for another count, shape or dtype."""
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
        return math.inf
    worst = 0.0
    for ours, theirs in zip(found, expected):
        exact = theirs.astype(np.float64)
        error = float(np.linalg.norm(ours - exact)) / (float(np.linalg.norm(exact)) or 1.0)
        worst = max(worst, math.inf if math.isnan(error) else error)
    return worst


def reference_results(path: Path, feeds: dict[str, Feed]) -> dict[str, Outputs]:
    """What ONNX Runtime makes of a file."""
    with Worker(Engine("onnxruntime")) as worker:
        worker.call(Probe.load, str(path))
        return worker.call(Probe.results, feeds)


class Judge:
    """The feeds that a workload is checked on, and the results that they should give."""

    def __init__(self, workload: Workload, *, variants: bool = False) -> None:
        self.workload = workload
        self.feed = workload.feed()
        self.feeds = {"main": self.feed} | (workload.variants() if variants or workload.unquantized else {})
        self._expected = reference_results(workload.path(), self.feeds)
        self._tolerance = workload.tolerance
        if workload.unquantized:
            quantized, self._expected = self._expected, reference_results(workload.unquantized.path(), self.feeds)
            self._tolerance = QUANTIZED_MARGIN * statistics.mean(self._errors(quantized).values())

    def examine(self, worker: Worker) -> Verdict:
        """Run every feed on the model that `worker` has loaded, and judge the results."""
        return self.verdict(worker.call(Probe.results, self.feeds))

    def verdict(self, results: dict[str, Outputs]) -> Verdict:
        """Judge the results of `feeds`: by the worst of them, or by their mean for a quantised model."""
        errors = self._errors(results)
        if self.workload.unquantized:
            error, what = statistics.mean(errors.values()), "mean error against the f32 model"
        else:
            label = max(errors, key=errors.__getitem__)
            error, what = errors[label], f"error on the {label} feed"
        if error <= self._tolerance:
            return Verdict(error)
        if math.isinf(error):
            return Verdict(error, f"{what}: a value is not finite, or a shape or dtype differs")
        return Verdict(error, f"{what} is {error:.2e}, over {self._tolerance:.2e}")

    def _errors(self, results: dict[str, Outputs]) -> dict[str, float]:
        canonical = self.workload.canonical
        return {label: relative_error(canonical(results[label]), canonical(x)) for label, x in self._expected.items()}
