"""The loader of object code."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
from small_models import python

from glassine.dtypes import i64
from glassine.errors import UnsupportedError
from glassine.jit import cases, loader, loop, targets
from glassine.jit.control import give
from glassine.jit.emitter import ENTRY
from glassine.jit.launch import compiling_for, invoke, routine
from glassine.jit.tensor import local


@routine
def square(x):
    return x * x


@routine
def table_of_calls(x):
    for case in cases(x, range(12)):
        give(invoke(square(), x + case * case) - 3 * case)
    return -1


def test_jump_tables_and_calls_are_linked():
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(table_of_calls().address)
    assert list(map(function, range(13))) == [(x + x * x) ** 2 - 3 * x for x in range(12)] + [-1]


def test_a_missing_routine_is_named():
    with pytest.raises(UnsupportedError, match=square().symbol):
        loader.load(table_of_calls().image, ENTRY, {})


def test_code_for_another_machine_is_compiled_but_never_loaded():
    other = targets.named("neon" if targets.host().is_x86 else "sse2")
    with compiling_for(other):
        code = square()
    with pytest.raises(UnsupportedError, match=f"this code is for {other.full_name}"):
        code.pin()
    with pytest.raises(UnsupportedError, match=f"this code is for {other.architecture}"):
        loader.load(code.image, ENTRY, {})


@routine
def large_frame(x):
    words = local(i64, 1 << 15)
    for i in loop(words.shape[0]):  # from the far end of the stack, which Windows grows only a page at a time
        words[i] = x + i
    return words[x]


def test_a_frame_of_many_pages_runs_on_a_new_thread():
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(large_frame().address)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(function, 21).result() == 42


def test_a_frame_of_many_pages_is_probed_on_windows():
    with compiling_for(targets.named("x86_64-windows-sse2")):
        image = large_frame().image
    with pytest.raises(UnsupportedError, match="__chkstk"):
        loader.link(image, ENTRY, {})
    linked, _ = loader.link(image, ENTRY, {"__chkstk": 0x0123456789ABCDEF})
    assert (0x0123456789ABCDEF).to_bytes(8, "little") in linked
    with compiling_for(targets.named("aarch64-windows-neon")):
        linked, _ = loader.link(large_frame().image, ENTRY, {})
    assert bytes.fromhex("ff0300f9") in linked  # str xzr, [sp]


FRAGMENTED = """
import ctypes, mmap, sys
import numpy as np
import glassine
from glassine import ir, ops
from glassine.dtypes import f32
from glassine.jit import loader

addresses, gaps, place = [], [], loader.executable

def reserve(size):
    if sys.platform == "win32":
        return ctypes.CDLL("kernel32").VirtualAlloc(None, ctypes.c_size_t(size), 0x2000, 1)
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE, prot=0)

def far_from_the_others(code):
    # Reserve ranges of all sizes, until the system has no room left near other code.
    while True:
        pages, address = place(code)
        if all(abs(address - other) > 1 << 32 for other in addresses):
            addresses.append(address)
            return pages, address
        gaps.append((pages, reserve(1 << 32 - len(gaps) % 17)))

loader.executable = far_from_the_others
x, w = np.random.default_rng(0).random((2, 48, 48), np.float32)
model = glassine.compile(ir.trace(lambda x: ops.Mod(ops.Softmax(x @ w, axis=1), x, fmod=1), x=f32["n", 48]), threads=2)
scores = np.exp(x @ w)
expected = np.fmod(scores / scores.sum(1, keepdims=True), x)
np.testing.assert_allclose(*model.run({"x": x}).values(), expected, atol=1e-4)
print(len(addresses))
"""


def test_a_model_runs_with_each_function_gigabytes_from_the_others():
    """Its kernels call the tile and the C library, and read constants. No near reference reaches so far."""
    assert int(python(FRAGMENTED)) > 4
