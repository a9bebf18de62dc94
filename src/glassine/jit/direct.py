"""Run a launch on NumPy arrays, outside any plan: for tests, measurements and preparing weights."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim
from glassine.errors import RunError
from glassine.jit import targets
from glassine.jit.launch import Address, Launch, Resident, compiling_for, target
from glassine.jit.pool import dispatch, pool
from glassine.jit.system import FAILURE_WORDS
from glassine.jit.tensor import ALIGNMENT


def aligned(shape: int | tuple[int, ...], dtype: Any = np.uint8) -> np.ndarray:
    """Return an array of zeros that starts on a cache line."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def on_this_machine() -> AbstractContextManager[None]:
    """Within this block, compile kernels that can run now, even if the model is being compiled for another machine."""
    chosen = target()
    return compiling_for(chosen if targets.can_run(chosen) and not chosen.for_linker else targets.current())


def run(launch: Launch, arrays: Mapping[str, np.ndarray], sizes: Mapping[str, int] = {}, threads: int = 1) -> None:
    """Run `launch` on the contiguous `arrays` of its slots, with these values for its symbols, by name."""

    def value(dim: Dim | Resident) -> int:
        if isinstance(dim, Resident):
            return dim.address
        return dims.substitute(dim, {found: sizes[found.name] for found in dims.symbols_of(dim)})  # type: ignore[return-value]

    failure = np.zeros(FAILURE_WORDS, np.int64)
    words = [
        arrays[x.slot].ctypes.data + value(x.offset) if isinstance(x, Address) else value(x) for x in launch.arguments
    ]
    block = np.array([failure.ctypes.data, *words], np.int64)
    stride = value(launch.scratch)
    scratch = aligned(stride * threads)
    pool.reserve(threads)
    job = (launch.code.address, block.ctypes.data, value(launch.iterations), value(launch.cost))
    native = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 8)(dispatch().address)
    native(pool.address, threads, *job, scratch.ctypes.data, stride)
    if failure[0]:
        raise RunError(launch.failures[failure[0] - 1].format(*failure[1:].tolist()))
