"""Finding the library, agreeing with its headers, and what a server needs: no threads, no leaks, pickles and forks."""

import ctypes
import gc
import os
import pickle
import re
import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from native import assert_close, weights

import glassine
from glassine import onednn, ops
from glassine.dtypes import f32
from glassine.errors import RunError
from glassine.ir import trace
from glassine.onednn import header, primitives, site
from glassine.onednn.library import SETTING, CallError, Handle, library

W = weights(300, 200)
PRELUDE = """
import os, pickle, signal, sys, threading
import numpy as np
import glassine
from glassine import ops
from glassine.dtypes import f32
from glassine.ir import trace

def layer(backend):
    graph = trace(lambda x: ops.MatMul(x, np.ones((300, 200), np.float32)), x=f32["n", 300])
    return glassine.compile(graph, backend=backend, threads=2)

def is_right(model, rows):
    return bool((next(iter(model.run({"x": np.ones((rows, 300), np.float32)}).values())) == 300).all())
"""


def in_new_process(script, **environment):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def layer(**options):
    return glassine.compile(trace(lambda x: ops.MatMul(x, W), x=f32["n", 300]), backend="onednn", threads=2, **options)


def assert_right(model, rows):
    x = weights(rows, 300, seed=rows)
    assert_close(*model.run({"x": x}).values(), x @ W)


def site_of(model):
    (launch,) = (launch for step in model.plan.steps for launch in step.launches)
    return launch.keep


def test_without_the_library_auto_works_and_onednn_says_what_to_install(tmp_path):
    script = """
        from glassine import onednn
        assert is_right(layer("auto"), 3) and not onednn.status()
        graph = trace(lambda x, w: ops.ConvTranspose(x, w), x=f32[1, 1, 2], w=f32[1, 1, 2])
        assert glassine.compile(graph).run({"x": np.ones((1, 1, 2), "f"), "w": np.ones((1, 1, 2), "f")})
        try:
            glassine.compile(trace(lambda x: ops.Exp(x), x=f32[3]), backend="onednn")
        except glassine.GlassineError as error:
            print(error)
    """
    message = in_new_process(script, **{SETTING: str(tmp_path)})
    assert 'install "glassine[onednn]"' in message and str(tmp_path) in message


def test_a_file_that_is_not_the_library_is_reported(tmp_path):
    (path := tmp_path / "text.so").write_text("no library")
    assert f"none: cannot use {path}" in in_new_process(
        "from glassine import onednn; print(onednn.status())", **{SETTING: str(path)}
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_auto_does_not_load_it_and_onednn_starts_no_threads(cache):
    script = """
        import ctypes, time
        def threads():
            return len(os.listdir("/proc/self/task"))

        assert is_right(layer("auto"), 500) and "libdnnl" not in open("/proc/self/maps").read()
        before, model = threads(), layer("onednn")
        from glassine.onednn.library import library
        get, put = library().openmp or (lambda: 3, int)
        put(3)
        assert all(is_right(model, rows) for rows in (500, 1, 77)) and get() == 3
        for _ in range(500):  # the thread that built the last primitive may still be ending
            time.sleep(0.01 * (threads() > before))
        assert threads() <= before
    """
    in_new_process(script, OMP_NUM_THREADS="4", **{SETTING: onednn.status().path})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_runs_old_and_new_sizes_though_another_thread_was_running(cache):
    script = """
        model, stop = layer("onednn"), threading.Event()
        assert is_right(model, 200)
        def keep_running(rows=0):
            while not stop.is_set():
                is_right(model, rows := rows % 150 + 1)
        (other := threading.Thread(target=keep_running)).start()
        statuses = []
        for _ in range(5):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(not (is_right(model, 200) and is_right(model, 333)))
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
        other.join()
        assert statuses == [0] * 5
    """
    in_new_process(script)


def test_a_model_that_has_run_pickles_into_another_process(cache, tmp_path):
    assert_right(model := layer(), 70)
    (path := tmp_path / "model.pickle").write_bytes(pickle.dumps((model, W)))
    script = f"""
        model, w = pickle.load(open({str(path)!r}, "rb"))
        assert [step.kind for step in model.plan.steps] == ["onednn"]
        assert np.allclose(*model.run({{"x": np.eye(300, dtype="f")}}).values(), w)
    """
    in_new_process(script)


@pytest.mark.skipif(os.name != "posix", reason="it needs POSIX signals")
def test_ctrl_c_while_a_primitive_is_built_reaches_the_caller(cache):
    script = """
        from glassine.onednn.primitives import Primitive
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model, build = layer("onednn"), Primitive.of
        def interrupted(descriptor):
            Primitive.of = build
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return build(descriptor)
        Primitive.of = interrupted
        try:
            is_right(model, 5)
        except KeyboardInterrupt:
            print(is_right(model, 5))
    """
    assert in_new_process(script) == "True\n"


def test_a_known_size_runs_without_python(cache, monkeypatch):
    assert_right(model := layer(), 150)
    monkeypatch.setattr(site.Site, "admit", None)
    assert_right(model, 150)


def test_a_step_keeps_few_variants_while_threads_run_many_sizes(cache, monkeypatch):
    monkeypatch.setattr(site, "KEPT", 4)
    model = layer()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: assert_right(model, rows), [*range(1, 40)] * 3))
    assert len(site_of(model).variants) == 4


def test_results_do_not_depend_on_threads_or_executor(cache):
    def branches(x):
        return [ops.Conv(x, weights(48, 32, 3, 3, seed=seed), pads=(1, 1, 1, 1)) for seed in range(3)]

    graph, feed = trace(branches, x=f32[2, 32, 30, 30]), {"x": weights(2, 32, 30, 30)}
    first, *others = (
        glassine.compile(graph, backend="onednn", threads=threads, executor=executor).run(feed)
        for threads, executor in ((1, "serial"), (3, "serial"), (3, "dag"))
    )
    for other in others:
        np.testing.assert_equal(other, first)


@pytest.mark.parametrize(("error", "said"), [(CallError("no", 3), "status 3"), (MemoryError(), "out of memory")])
def test_a_refusal_fails_the_run_and_leaves_the_model_usable(cache, monkeypatch, error, said):
    def refuse(descriptor):
        raise error

    model = layer()
    with monkeypatch.context() as patch, pytest.raises(RunError, match=said):
        patch.setattr(primitives.Primitive, "of", refuse)
        assert_right(model, 5)
    assert cache.entry_count == 0
    assert_right(model, 5)


def test_a_primitive_lives_as_long_as_its_model_and_then_every_handle_is_freed(cache, monkeypatch):
    live, own = set(), Handle.__init__

    def counted(self, address, destroy):
        live.add(address)
        own(self, address, lambda address: (live.remove(address), destroy(address)))

    monkeypatch.setattr(Handle, "__init__", counted)
    assert_right(model := layer(), 100)
    cache.clear()
    gc.collect()
    assert live
    assert_right(model, 100)
    dropped = weakref.ref(site_of(model))
    del model
    gc.collect()
    assert (dropped(), live) == (None, set())


def test_runs_leave_nothing_on_the_c_heap(cache):
    if not hasattr(c := ctypes.CDLL(None), "mallinfo2"):
        pytest.skip("it needs glibc's mallinfo2")

    class Heap(ctypes.Structure):
        _fields_ = (("before", ctypes.c_size_t * 7), ("used", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))

    c.mallinfo2.restype, model, feed = Heap, layer(), {"x": weights(1, 300)}
    model.run(feed)
    before = c.mallinfo2().used
    for _ in range(5000):
        model.run(feed)
    assert c.mallinfo2().used - before < 5000 * 16


@pytest.fixture
def headers(cache):
    folder = Path(library().path).parent.parent / "include/oneapi/dnnl"
    if not folder.is_dir():
        pytest.skip("oneDNN's headers are not installed beside it (the wheel onednn-devel-cpu-gomp has them)")
    text = "".join(path.read_text() for path in folder.glob("dnnl*.h"))
    return re.sub(r"//.*", "", text)


def test_constants_are_those_of_the_headers(headers):
    values = {}
    for body in re.findall(r"typedef enum \{(.*?)\}", re.sub(r"#.*", "", headers), re.DOTALL):
        value = -1
        for name, given in re.findall(r"dnnl_(\w+)\s*(?:=\s*([^,]+))?,", body):
            literal = re.fullmatch(r"(0x[\da-fA-F]+|\d+)U?", given.strip())
            value = values[name] = int(literal[1], 0) if literal else values.get(given[5:], -1) if given else value + 1
    assert {name: values[name] for name in header.ENUMS} == header.ENUMS

    macros = dict(re.findall(r"#define (DNNL_\w+) (\w+)", headers))

    def macro(name):
        return macro(macros[name]) if name in macros else int(name)

    assert {name: macro(f"DNNL_ARG_{name.upper()}") for name in header.ARGUMENTS} == header.ARGUMENTS
    assert macro("DNNL_MAX_NDIMS") == header.MAX_NDIMS
    assert macro("DNNL_ARG_ATTR_MULTIPLE_POST_OP_BASE") == primitives.post_op_base()


def test_signatures_are_those_of_the_headers(headers):
    enums = re.findall(r"typedef enum \{[^}]*\} (\w+);", headers)
    scalars = {"float": ctypes.c_float, "size_t": ctypes.c_size_t, "unsigned": ctypes.c_uint}
    scalars |= dict.fromkeys(["int", *enums], ctypes.c_int)
    for name, ours in (header.CHECKED | {name: given[1:] for name, given in header.UNCHECKED.items()}).items():
        declared = re.search(rf"DNNL_API[\s*]+dnnl_{name}\(([^)]*)\)", headers)[1].replace("const ", "").split(",")
        theirs = [ctypes.c_void_p if "*" in one else scalars.get(one.split()[0], ctypes.c_void_p) for one in declared]
        assert list(ours) == ([] if declared == ["void"] else theirs), name
