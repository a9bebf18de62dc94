"""What compiling and loading leave behind in the process, and in a child forked meanwhile."""

import gc
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from small_models import assert_dense, dense, python

import glassine
from glassine import cache

WIDE = 20_000  # columns enough for the weights to be mapped
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@on_linux
@pytest.mark.parametrize("columns", [8, WIDE])
@pytest.mark.parametrize("is_external", [False, True])
def test_models_hold_no_descriptors(tmp_path, columns, is_external):
    path = tmp_path / "m.onnx"
    onnx.save(dense(columns=columns), path, save_as_external_data=is_external, size_threshold=0)
    before = set(os.listdir("/proc/self/fd"))
    models = [glassine.compile(path) for _ in range(4)]
    for model in models:
        assert_dense(model, columns=columns)
    assert len(cache.entries()) == 1 and len(os.listdir("/proc/self/fd")) <= len(before)


@on_linux
def test_an_entry_stays_mapped_exactly_as_long_as_one_of_its_arrays_lives(folder):
    glassine.compile(source := dense(columns=WIDE))
    model = glassine.compile(source)
    packed = max((slot.constant for slot in model.plan.slots.values() if slot.constant is not None), key=np.size)
    expected = packed.copy()
    del model
    gc.collect()
    assert str(folder) in Path("/proc/self/maps").read_text()
    np.testing.assert_array_equal(packed, expected)
    with pytest.raises(ValueError, match="WRITEABLE"):
        packed.flags.writeable = True
    del packed
    assert str(folder) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("was_enabled", [True, False])
def test_overlapping_compiles_leave_the_collector_as_it_was(was_enabled):
    both = threading.Barrier(2, timeout=60)

    def compile_beside_the_other(seed):
        return glassine.compile(dense(seed), progress=lambda stage, *_: stage == "simplifying" and both.wait())

    (gc.enable if was_enabled else gc.disable)()
    try:
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(compile_beside_the_other, range(2)))
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()


FORK = """
import gc, os, signal, sys, threading, time, warnings
import numpy as np
from glassine import compile

warnings.simplefilter("ignore", DeprecationWarning)
path, moment = sys.argv[1:]
reached, forked = threading.Event(), threading.Event()

def fork():
    if (child := os.fork()) == 0:
        signal.alarm(60)
        is_collecting = gc.isenabled()
        y = compile(path, threads=2, shapes={"n": 1}).run({"x": np.ones((1, 16), "f")})["y"]
        print(is_collecting, gc.isenabled(), y.shape == (1, 8), flush=True)
        os._exit(0)
    forked.set()
    print(os.waitpid(child, 0)[1])

def linger():
    # A fork should wait for this thread here, so it cannot wait for the fork in turn.
    if not reached.is_set():
        reached.set()
        time.sleep(0.2)

def progress(stage, done, total):
    if stage == moment and not reached.is_set():
        reached.set()
        forked.wait()
    elif (stage, moment) == ("packing weights", "its own callback"):
        fork()
        reached.set()

def work():
    compile(path, progress=progress)
    if moment == "a call into LLVM":
        import llvmlite.binding as llvm
        llvm.ffi.register_lock_callback(linger, lambda: None)
        llvm.get_process_triple()

sys.addaudithook(lambda event, details: event == "import" and details[0] == moment and linger())
thread = threading.Thread(target=work)
thread.start()
assert reached.wait(60)
if not forked.is_set():
    fork()
thread.join()
print(gc.isenabled())
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.parametrize(
    "moment",
    ["glassine.onnxio.wire", "llvmlite.binding.ffi", "compiling kernels", "its own callback", "a call into LLVM"],
)
def test_a_child_forked_during_a_first_compile_can_compile_and_collect(tmp_path, monkeypatch, moment):
    monkeypatch.setenv("GLASSINE_CACHE", "off")
    onnx.save(dense(), tmp_path / "m.onnx")
    script = "import sys; sys.stderr = sys.stdout" + FORK
    assert python(script, tmp_path / "m.onnx", moment).split() == ["True", "True", "True", "0", "True"]
