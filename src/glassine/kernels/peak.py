"""The rate at which this machine multiplies and adds: the roof that profiles and benchmarks measure against."""

from __future__ import annotations

import time

import numpy as np

from glassine.dtypes import f32
from glassine.jit import Lanes, Out, Tensor, accumulator, kernel, loop, parallel, target
from glassine.jit.direct import run

_CHAINS = 12
_STEPS = 50_000
_TASKS_PER_THREAD = 32
_TRIES = 5


@kernel
def _multiply_add(y: Out) -> None:
    """Run independent chains of multiply-adds in registers."""
    whole = Lanes(0, target().lanes)
    for task in parallel(y.shape[0], cost=_STEPS * _CHAINS // 2):
        factor, sums = y[task, 0, whole], [accumulator(y[task, chain, whole]) for chain in range(_CHAINS)]
        for _ in loop(_STEPS):
            for total in sums:
                total += total * factor
        for chain, total in enumerate(sums):
            y[task, chain, whole] = total


def measure_gflops(threads: int) -> float:
    """Return the best rate of f32 multiply-adds on `threads` threads, in GFLOP/s. It takes a tenth of a second."""
    y = np.zeros((threads * _TASKS_PER_THREAD, _CHAINS, target().lanes), np.float32)
    launch, best = _multiply_add.launch(Tensor.dense("y", f32, y.shape)), float("inf")
    for _ in range(_TRIES):
        start = time.perf_counter()
        run(launch, {"y": y}, threads=threads)
        best = min(best, time.perf_counter() - start)
    return 2 * y.size * _STEPS / best / 1e9
