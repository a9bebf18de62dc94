"""The rate at which this machine multiplies and adds: the roof that profiles and benchmarks measure against."""

from __future__ import annotations

import contextlib
import time

import numpy as np

from glassine.dtypes import f32
from glassine.jit import In, Lanes, Out, Tensor, accumulator, kernel, loop, parallel, target
from glassine.jit.direct import aligned, run
from glassine.jit.tiles import using_tiles
from glassine.kernels.matmul.amx import TileFormat
from glassine.kernels.matmul.format import Format
from glassine.kernels.matmul.formats import FORMATS

_CHAINS = 12
_STEPS = 50_000
_TASKS_PER_THREAD = 32
_TRIES = 5
_WORDS, _REPEATS = 96, 300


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


@kernel
def _multiply_tiles(form: Format, a: In, b: In, c: Out) -> None:
    """Run a format's tile over operands that stay in L1."""
    with using_tiles() if isinstance(form, TileFormat) else contextlib.nullcontext():
        for task in parallel(c.shape[0], cost=_STEPS):
            for _ in loop(_REPEATS):
                form.multiply(a, form.height, b, c[task])


def measure_gflops(threads: int, units: str = "f32") -> float:
    """Return the best rate of products in a number format on `threads` threads, in GFLOP/s."""
    tasks = threads * _TASKS_PER_THREAD
    if units == "f32":
        arrays = {"y": aligned((tasks, _CHAINS, target().lanes), np.float32)}
        launch, products = _multiply_add.launch(Tensor.dense("y", f32, arrays["y"].shape)), arrays["y"].size * _STEPS
    else:
        form = next(each for each in FORMATS if each.name == units)
        rows, width = form.height, form.width(1 << 10)
        shapes = {"a": (rows, _WORDS), "b": (1, _WORDS, width), "c": (tasks, 1, rows, width)}
        arrays = {name: aligned(shape, np.float32) for name, shape in shapes.items()}
        launch = _multiply_tiles.launch(form, *(Tensor.dense(name, form.sums, shape) for name, shape in shapes.items()))
        products = arrays["c"].size * _REPEATS * _WORDS * (4 if form.precision == "int8" else 2)
    best = float("inf")
    for _ in range(_TRIES):
        start = time.perf_counter()
        run(launch, arrays, threads=threads)
        best = min(best, time.perf_counter() - start)
    return 2 * products / best / 1e9
