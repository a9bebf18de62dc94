"""Good manners in a server."""

import gc
import itertools
import os
import pickle
import signal
import socket
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from small_models import assert_dense, dense, parsed, python, rows, weights

import glassine
from glassine import ops
from glassine.dtypes import f32
from glassine.errors import MemoryLimitError, ModelError, OptionError, RunTimeoutError
from glassine.ir import trace
from glassine.jit import compiler
from glassine.rewrite import rule
from glassine.runtime.resources import default_memory_limit, default_threads

both_kinds = pytest.mark.parametrize("executor", ["serial", "dag"])
backends = pytest.mark.parametrize("backend", ["jit", "reference"])
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

WIDE = 4096
COUNTING = """g (int64 trips, float[1] x) => (float[1] y) {
    y = Loop(trips, , x) <body = b (int64 i, bool go, float[1] a) => (bool on, float[1] next) {
        on = Identity(go) one = Constant<value = float[1] {1}>() next = Add(a, one)
    }>
}"""
FOREVER = {"trips": 1 << 60, "x": [0]}


@both_kinds
def test_many_threads_may_run_one_model(executor):
    model = glassine.compile(dense(columns=WIDE), threads=2, executor=executor)
    cases = [({"x": rows(count)}, np.maximum(rows(count) @ weights(columns=WIDE), 0)) for count in (0, 1, 7, 40, 90)]
    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(lambda case: np.array_equal(model.run(case[0])["y"], case[1]), cases * 60))


@both_kinds
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_model_works_in_a_child_forked_while_another_thread_runs_it(executor):
    model, done = glassine.compile(dense(columns=WIDE), threads=2, executor=executor), threading.Event()
    feed, expected = {"x": rows(300)}, np.maximum(rows(300) @ weights(columns=WIDE), 0)
    inherited = model.run(feed)["y"]

    def keep_running():
        while not done.is_set():
            assert np.array_equal(model.run(feed)["y"], expected)

    def child():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        inherited[...] = 0
        return not all(np.array_equal(model.run({"x": 2 * feed["x"]})["y"], 2 * expected) for _ in range(3))

    with ThreadPoolExecutor(1) as thread:
        running, statuses = thread.submit(keep_running), []
        for _ in range(5):
            if (process := os.fork()) == 0:
                try:
                    os._exit(child())
                finally:
                    os._exit(2)
            statuses.append(os.waitpid(process, 0)[1])
        done.set()
        running.result()
    assert statuses == [0] * 5
    np.testing.assert_array_equal(inherited, expected)


@backends
def test_a_pickled_model_works_in_a_new_process_without_its_file(backend, tmp_path):
    onnx.save(dense(), path := tmp_path / "model.onnx")
    model = glassine.compile(path, backend=backend)
    model.attach(glassine.Observer())
    assert_dense(model)
    path.write_bytes(pickle.dumps((model, {"x": rows()})))
    script = "import pickle, sys; model, feed = pickle.load(open(sys.argv[1], 'rb')); print(model.run(feed)['y'].sum())"
    assert float(python(script, path)) == np.maximum(rows() @ weights(), 0).sum()


def test_a_model_of_a_deep_graph_pickles():
    def deep(x):
        for _ in range(400):
            x = ops.Neg(x)
        return x

    model = pickle.loads(pickle.dumps(glassine.compile(trace(deep, x=f32[2]), backend="reference")))
    assert [y.tolist() for y in model.run({"x": [1, 2]}).values()] == [[1, 2]]


def test_a_model_unpickled_on_another_cpu_is_compiled_again(monkeypatch):
    @rule(lambda x: ops.Abs(x))
    def unpicklable(x):
        return None

    plain, with_pass = (pickle.dumps(glassine.compile(dense(), passes=passes)) for passes in ([], [unpicklable]))
    assert_dense(pickle.loads(with_pass))
    monkeypatch.setattr("glassine.jit.cpu.identity", lambda: "another")
    assert_dense(pickle.loads(plain))
    with pytest.raises(OptionError, match="passes could not be pickled"):
        pickle.loads(with_pass)


@pytest.mark.parametrize(
    ("groups", "limits", "threads", "memory"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 8, None),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "400000 100000", "a/b/memory.max": "4096"}, 3, 4096),
        ("0::/hidden", {"cpu.max": "10000 100000", "memory.max": "8192"}, 1, 8192),
        ("0::/", {"cpu.max": "6400000 100000"}, 8, None),
        (
            "4:cpu,cpuacct:/job\n3:memory:/job",
            {
                "cpu/job/cpu.cfs_quota_us": "200",
                "cpu/job/cpu.cfs_period_us": "100",
                "memory/memory.limit_in_bytes": "5",
            },
            2,
            5,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8, None),
    ],
)
def test_defaults_respect_affinity_and_control_groups(groups, limits, threads, memory, tmp_path, monkeypatch):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in limits.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(8)), raising=False)
    assert default_threads(tmp_path) == threads
    assert default_memory_limit(tmp_path) == (memory or default_memory_limit(tmp_path / "bare"))


@on_linux
def test_models_share_one_pool():
    assert_dense(glassine.compile(dense(columns=WIDE), threads=3), columns=WIDE, count=200)
    before = set(os.listdir("/proc/self/task"))
    models = [glassine.compile(dense(columns=WIDE), threads=3, executor=kind) for kind in ("serial", "dag") * 2]
    for model in models:
        assert_dense(model, columns=WIDE, count=200)
    assert len(set(os.listdir("/proc/self/task")) - before) <= 1  # the last compiler thread may still be ending


@backends
@both_kinds
def test_a_timeout_stops_a_run_and_leaves_the_model_usable(backend, executor):
    model = glassine.compile(parsed(COUNTING), backend=backend, executor=executor)
    with pytest.raises(RunTimeoutError):
        model.run(FOREVER, timeout=0.02)
    with pytest.raises(OptionError, match="timeout"):
        model.run(FOREVER, timeout=-1)
    assert model.run({"trips": 50, "x": [0]})["y"] == 50


@backends
@both_kinds
def test_ctrl_c_stops_a_run_and_leaves_the_model_usable(backend, executor):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals go to the main thread")
    model = glassine.compile(parsed(COUNTING), backend=backend, executor=executor)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            model.run(FOREVER, timeout=60)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert model.run({"trips": 50, "x": [0]})["y"] == 50


def test_an_interrupt_at_any_line_of_a_run_leaves_the_model_usable():
    model, feed, previous = glassine.compile(dense()), {"x": rows()}, sys.gettrace()

    def interrupt(frame, event, argument):
        if next(countdown) == 0:
            raise KeyboardInterrupt
        return interrupt

    for lines in itertools.count():
        assert_dense(model)
        countdown = itertools.count(lines, -1)
        sys.settrace(interrupt)
        try:
            model.run(feed)
            break
        except KeyboardInterrupt:
            continue
        finally:
            sys.settrace(previous)
    assert lines > 20


@backends
@pytest.mark.parametrize(("limit", "side"), [(10**7, 10**4), (None, 10**7)])
def test_a_run_over_the_memory_limit_is_refused_before_it_allocates(backend, limit, side):
    text = "g (float[1] x, int64[2] shape) => (float[a, b] y) { wide = Expand(x, shape) y = Neg(wide) }"
    model = glassine.compile(parsed(text), backend=backend, memory_limit=limit)
    tracemalloc.start()
    try:
        with pytest.raises(MemoryLimitError, match="memory_limit"):
            model.run({"x": [1], "shape": [side, side]})
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
    assert model.run({"x": [1], "shape": [1, 2]})["y"].tolist() == [[-1, -1]]


@both_kinds
def test_dropping_a_model_frees_its_weights_arenas_and_code_at_once(executor):
    model = glassine.compile(dense(columns=1234, last="Softmax"), executor=executor)
    model.operators[0].attach(glassine.Observer())
    model.run({"x": rows(500)})
    arenas = model._usual.idle[0]._machine.arenas.blocks.values()
    memory = [weakref.ref(x) for x in (*arenas, *model._compiled.program.constants.values())]
    code = weakref.ref(model.plan.steps[0].launches[0].code)
    del arenas
    gc.disable()
    try:
        del model
        assert [reference() for reference in memory] == [None] * len(memory)
    finally:
        gc.enable()
    # A bounded number of recent kernels is kept for the next model.
    compiler._recent.clear()
    sys.modules["glassine.jit.launch"]._trace.cache_clear()
    gc.collect()
    assert code() is None


def test_the_graphs_of_many_compiles_do_not_pile_up():
    source = dense(columns=40_000).SerializeToString()
    gc.collect()
    gc.disable()
    try:
        before = sum(type(found) is glassine.Graph for found in gc.get_objects())
        counts = []
        for _ in range(8):
            glassine.compile(source)
            counts.append(sum(type(found) is glassine.Graph for found in gc.get_objects()) - before)
    finally:
        gc.enable()
    assert min(counts) == 0


def test_nothing_touches_the_network(monkeypatch, tmp_path):
    attempts = []
    for name in ("socket", "getaddrinfo"):
        monkeypatch.setattr(socket, name, lambda *arguments, **keywords: attempts.append(arguments))
    onnx.save(dense(), tmp_path / "model.onnx")
    assert_dense(glassine.compile(tmp_path / "model.onnx"))
    with pytest.raises(ModelError, match="does not exist"):
        glassine.compile("owner/repository/model.onnx")
    assert attempts == []
