"""The runtime on a system without POSIX, as far as a stand-in for Windows's library can show."""

from small_models import python

WINDOWS = """
import ctypes, mmap, os, time, types
import numpy as np
import pytest
import glassine
from glassine import ir, ops
from glassine.dtypes import f32
from glassine.errors import MemoryLimitError, RunTimeoutError

from glassine.jit.launch import routine
from glassine.jit.tensor import memory
from glassine.runtime import host
from glassine.runtime.instructions import Fixed, now

def function(body):
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda at: body(ctypes.cast(at, ctypes.POINTER(ctypes.c_int64))))

def ticks(words):
    words[0] = time.monotonic_ns() * 3 // 125

def frequency(words):
    words[0] = 24_000_000

def status(words):
    words[1] = 5_000_000 * (words[0] == 64)

library = types.SimpleNamespace(
    QueryPerformanceCounter=function(ticks),
    QueryPerformanceFrequency=function(frequency),
    GlobalMemoryStatusEx=function(status),
    SwitchToThread=ctypes.CFUNCTYPE(None)(lambda: None),
)
host.IS_POSIX, host._windows = False, lambda: library
for module, names in (
    (os, "sysconf sched_getaffinity geteuid statvfs O_NOFOLLOW O_NONBLOCK"),
    (time, "clock_gettime clock_gettime_ns CLOCK_MONOTONIC"),
    (mmap, "MAP_PRIVATE MAP_ANONYMOUS MADV_HUGEPAGE"),
):
    for name in names.split():
        vars(module).pop(name, None)

model = glassine.compile(ir.trace(lambda x: ops.Softmax(ops.Softmax(x, axis=0), axis=1), x=f32["n", 8]))
(y,) = model.run({"x": np.ones((50_000, 8), np.float32)}, timeout=600).values()
assert np.allclose(y, 1 / 8)
with pytest.raises(RunTimeoutError):
    model.run({"x": np.ones((50_000, 8), np.float32)}, timeout=1e-6)
with pytest.raises(MemoryLimitError, match="5.0 MB"):
    model.run({"x": np.ones((500_000, 8), np.float32)})

read = routine(lambda registers, timespec: now(memory(registers), timespec))()
registers, timespec, before = (ctypes.c_int64 * len(Fixed))(), (ctypes.c_int64 * 2)(), host.clock()
registers[Fixed.CLOCK], registers[Fixed.CLOCK_ID], _ = host.services()
native = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)(read.address)
assert before <= native(registers, timespec) <= host.clock()
host.trim_heap()
print("ran")
"""


def test_a_model_runs_within_its_limits_without_posix():
    assert "ran" in str(python(WINDOWS))
