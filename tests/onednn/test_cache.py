"""The primitive cache, through calls that each compile and run a model of their own."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from native import assert_close

import glassine
from glassine import onednn, ops
from glassine.dtypes import f32
from glassine.errors import GlassineError, OptionError
from glassine.ir import interpret, trace
from glassine.onednn import PrimitiveCache, using
from glassine.onednn.problems import Layout, Operation, Problem

pytestmark = pytest.mark.usefixtures("cache")

SHAPE = (1, 16, 32, 64)
SCOPES = pytest.mark.parametrize("scope", ["structure", "name"])


def drawn(shape, seed):
    return np.random.default_rng(seed).uniform(10, 20, shape).astype(np.float32)


def convolution(name="x", kernel=SHAPE, pads=(0, 0, 0, 0), seed=0, threads=1):
    """Return a new model, and a function that runs and checks it."""
    graph = trace(lambda x, w: ops.Conv(x, w, pads=pads), x=f32[SHAPE], w=f32[kernel])
    graph.inputs[0].name = name
    model = glassine.compile(graph, backend="onednn", threads=threads)
    feed = {name: drawn(SHAPE, seed), "w": drawn(kernel, seed + 1000)}
    (expected,) = interpret(graph, feed).values()
    return lambda: assert_close(*model.run(feed).values(), expected, 1e-3)


def call(**options):
    convolution(**options)()


def counts(cache):
    return cache.entry_count, cache.object_count, cache.hits, cache.misses, cache.evictions


def test_a_new_cache_is_empty(cache):
    assert counts(cache) == (0, 0, 0, 0, 0)
    assert (cache.capacity, cache.key_scope) == (1024, "structure")


@SCOPES
def test_the_same_call_misses_and_then_hits(scope):
    with using(PrimitiveCache(key_scope=scope)) as cache:
        call()
        assert counts(cache) == (1, 9, 0, 1, 0)
        call()
        assert counts(cache) == (1, 9, 1, 1, 0)


@pytest.mark.parametrize(("scope", "expected"), [("name", (2, 18, 0, 2, 0)), ("structure", (1, 9, 1, 1, 0))])
def test_input_names_count_only_in_the_name_scope(scope, expected):
    with using(PrimitiveCache(key_scope=scope)) as cache:
        call(name="first")
        call(name="second")
    assert counts(cache) == expected


def test_names_are_separate_fields():
    problem = Problem(Operation("softmax", ("src", "dst")), (Layout((2, 3), (0, 1)),) * 2)
    cache = PrimitiveCache(key_scope="name")
    assert cache._get(problem, ("ab", "c")) is not cache._get(problem, ("a", "bc"))


@SCOPES
@pytest.mark.parametrize("other", [{"pads": (1, 1, 1, 1)}, {"kernel": (1, 16, 31, 64)}, {"threads": 2}], ids=str)
def test_equal_names_do_not_hide_another_structure(scope, other):
    with using(PrimitiveCache(key_scope=scope)) as cache:
        call()
        call(**other)
    assert counts(cache) == (2, 18, 0, 2, 0)


def test_fused_operations_and_attributes_are_in_the_key(cache):
    feed = {"x": drawn((1, 4, 1, 1), 0) - 15, "w": drawn((4, 4, 1, 1), 1) - 15}
    for function in (
        lambda x, w: ops.Conv(x, w),
        lambda x, w: ops.Conv(x, w, strides=(2, 2)),
        lambda x, w: ops.LeakyRelu(ops.Conv(x, w), alpha=0.5),
        lambda x, w: ops.LeakyRelu(ops.Conv(x, w), alpha=0.25),
    ):
        graph = trace(function, x=f32[1, 4, 1, 1], w=f32[4, 4, 1, 1])
        assert_close(*glassine.compile(graph, backend="onednn").run(feed).values(), *interpret(graph, feed).values())
    assert (cache.entry_count, cache.hits) == (4, 0)


def test_a_hit_computes_with_the_new_values(cache):
    call(seed=1)
    call(seed=2)
    assert counts(cache) == (1, 9, 1, 1, 0)


def test_models_that_share_an_entry_keep_their_own_constant_weights(cache):
    feed = {"x": drawn(SHAPE, 0)}
    graphs = [trace(lambda x, seed=seed: ops.Conv(x, drawn(SHAPE, seed) - 15), x=f32[SHAPE]) for seed in (1, 2)]
    models = [glassine.compile(graph, backend="onednn", threads=1) for graph in graphs]
    for graph, model in [*zip(graphs, models)] * 2:
        assert_close(*model.run(feed).values(), *interpret(graph, feed).values(), 1e-3)
    assert counts(cache) == (1, 9, 1, 1, 0)


def test_the_least_recently_used_entry_is_evicted_whole():
    p, q, r = ((1, 16, rows, 64) for rows in (32, 31, 30))
    with using(PrimitiveCache(2)) as cache:
        for kernel in (p, q, p, r):
            call(kernel=kernel)
        assert counts(cache) == (2, 18, 1, 3, 1)
        call(kernel=p)
        call(kernel=r)
        assert counts(cache) == (2, 18, 3, 3, 1)


@pytest.mark.parametrize("op", [ops.Softmax, ops.Relu, ops.Add, ops.Mul], ids=str)
def test_other_primitives_miss_and_then_hit(cache, op):
    names = ("x", "y") if op in (ops.Add, ops.Mul) else ("x",)
    for turn in range(2):
        graph = trace(lambda **given: op(*given.values()), **dict.fromkeys(names, f32[SHAPE]))
        feed = {name: drawn(SHAPE, turn * 2 + seed) - 15 for seed, name in enumerate(names)}
        model = glassine.compile(graph, backend="onednn", threads=1)
        assert_close(*model.run(feed).values(), *interpret(graph, feed).values())
        assert (cache.entry_count, cache.misses, cache.hits) == (1, 1, turn)


def test_threads_that_make_the_same_call_share_one_entry(cache):
    calls, together = [convolution(seed=seed) for seed in range(6)], threading.Barrier(6)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda run: [together.wait(), *(run() for _ in range(10))], calls))
    assert counts(cache) == (1, 9, 5, 1, 0)


def test_eviction_and_clearing_do_not_disturb_calls():
    with using(PrimitiveCache(1)) as cache:
        calls = [convolution(kernel=(1, 16, rows, 64)) for rows in (32, 31, 30)]
    with ThreadPoolExecutor(3) as pool:
        running = [pool.submit(lambda run=run: [run() for _ in range(50)]) for run in calls]
        for future in running:
            cache.clear()
            gc.collect()
            future.result()
    cache.clear()
    for run in calls:
        run()
    assert counts(cache) == (0, 0, 0, 0, 0)


def test_a_capacity_of_zero_keeps_nothing():
    with using(PrimitiveCache(0)) as cache:
        call()
        call()
    assert counts(cache) == (0, 0, 0, 2, 0)


@pytest.mark.parametrize(("options", "kept"), [({}, 1024), ({"capacity": None}, 1030)])
def test_the_bound_is_1024_unless_lifted(options, kept):
    cache = PrimitiveCache(key_scope="name", **options)
    problem = Problem(Operation("softmax", ("src", "dst")), (Layout((2, 3), (0, 1)),) * 2)
    for number in range(1030):
        cache._get(problem, (str(number),))
    assert (cache.entry_count, cache.evictions) == (kept, 1030 - kept)


def test_a_failed_build_stores_nothing(cache):
    misfits = tuple(Layout(shape, (0, 1)) for shape in ((2, 3), (4, 5), (2, 5)))
    with pytest.raises(GlassineError, match="matmul"):
        cache._get(Problem(Operation("matmul", ("src", "weights", "dst")), misfits))
    assert (cache.entry_count, cache.object_count) == (0, 0)


def test_one_cache_is_shared_by_default(cache):
    with ThreadPoolExecutor(1) as outside:  # a new thread is in no `using` block
        shared = outside.submit(onednn.current_cache).result()
        shared.clear()
        outside.submit(call).result()
        outside.submit(call).result()
    assert (counts(shared), counts(cache)) == ((1, 9, 1, 1, 0), (0, 0, 0, 0, 0))


@pytest.mark.parametrize("options", [{"capacity": -1}, {"capacity": 1.5}, {"key_scope": "names"}], ids=str)
def test_bad_options_are_refused(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        PrimitiveCache(**options)
