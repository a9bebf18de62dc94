"""Plans of native steps, written by hand: sizes, reuse of memory, regions and the native scheduler."""

import dataclasses
import itertools

import numpy as np
import pytest

import glassine
from glassine import dims
from glassine.dtypes import boolean, f32, i64
from glassine.errors import MemoryLimitError, RunError, RunTimeoutError, ShapeError
from glassine.guards import Guard
from glassine.ir import trace
from glassine.jit import Tensor, fail_if, kernel, lanes, parallel
from glassine.jit.tensor import memo
from glassine.runtime import Executor, IfStep, LoopStep, NativeStep, Observer, Plan, PythonStep, Slot

both_kinds = pytest.mark.parametrize("kind", ["serial", "dag"])
N, M = dims.symbol("n"), dims.symbol("m")
WIDTH = 19


@kernel
def blend(a, b, y):
    for i in parallel(y.shape[0], cost=5000):
        fail_if(a[i, 0] > 1e30, "row {} is too large", i)
        for j in lanes(WIDTH):
            y[i, j] = a[i, j] * 0.5 + b[i, j]


def step(a, b, y, rows=N, **fields):
    launch = blend.launch(*(Tensor.dense(name, f32, (rows, WIDTH)) for name in (a, b, y)))
    return NativeStep(name=y, inputs=(a, b), outputs=(y,), launches=(launch,), **fields)


def slots(*names, rows=N):
    return {name: Slot(f32[rows, WIDTH]) for name in names}


def rows(count):
    return np.random.default_rng(count).integers(-8, 8, (count, WIDTH)).astype(np.float32)


def chain(length, kind="serial"):
    names = ["x", *(f"v{index}" for index in range(length))]
    steps = tuple(step(a, "x", y) for a, y in itertools.pairwise(names))
    return Plan(steps=steps, inputs=("x",), outputs=(names[-1],), slots=slots(*names), executor=kind)


@both_kinds
def test_sizes_may_change_between_runs_and_results_stay_the_callers(kind):
    executor = Executor(chain(3, kind), threads=2)
    results = {count: executor.call([rows(count)])[0] for count in (5, 0, 4000, 1, 6, 3999)}
    for count, result in results.items():
        np.testing.assert_array_equal(result, rows(count) * 1.875)


def test_a_chain_reuses_its_buffers():
    executor = Executor(chain(30))
    executor.call([x := rows(1000)])
    assert executor.memory < 3.1 * x.nbytes


@pytest.mark.parametrize("seed", range(6))
def test_the_dag_gives_the_bits_of_the_serial_executor(seed):
    random, names, steps = np.random.default_rng(seed), ["x"], []
    for index in range(60):
        a, b = random.choice(names[-8:], 2).tolist()
        steps.append(step(a, b, f"v{index}", in_place=((a, f"v{index}"),)))
        names.append(f"v{index}")
    plan = Plan(steps=tuple(steps), inputs=("x",), outputs=tuple(names[-5:]), slots=slots(*names))
    serial, dag, watched = (
        Executor(dataclasses.replace(plan, executor=kind), threads=3) for kind in ("serial", "dag", "dag")
    )
    watched.operators[7].attach(Observer())
    for count in (300, 1, 0, 301, 17):
        expected = np.stack(serial.call([rows(count)]))
        np.testing.assert_array_equal(np.stack(dag.call([rows(count)])), expected)
        np.testing.assert_array_equal(np.stack(watched.call([rows(count)])), expected)


@both_kinds
def test_a_failing_kernel_is_named_and_the_executor_still_works(kind):
    executor, x = Executor(chain(3, kind), threads=2), rows(50)
    x[31, 0] = 1e31
    with pytest.raises(RunError, match='step "v0": row 31 is too large'):
        executor.call([x])
    np.testing.assert_array_equal(executor.call([rows(50)])[0], rows(50) * 1.875)


@both_kinds
def test_an_observer_sees_the_tensors_of_a_native_step(kind):
    seen = {}

    class Copying(Observer):
        def stop(self, operator):
            seen.update({name: value.copy() for name, value in (operator.inputs | operator.outputs).items()})

    executor = Executor(chain(3, kind), threads=2)
    executor.operators[1].attach(Copying())
    executor.call([x := rows(4)])
    np.testing.assert_equal(seen, {"x": x, "v0": x * 1.5, "v1": x * 1.75})


@both_kinds
def test_timing_gives_one_span_for_each_step_of_each_run(kind):
    executor = Executor(chain(30, kind), threads=2)
    with executor.timing() as spans:
        for _ in range(80):
            executor.call([rows(1)])
    assert [span.step.name for span in spans] == [f"v{index}" for index in range(30)] * 80
    assert all(span.start <= span.end for span in spans)


@both_kinds
def test_a_python_step_may_decide_a_size(kind):
    positive = PythonStep(name="p", inputs=("a",), outputs=("p",), function=lambda xs: [xs[0][xs[0][:, 0] > 0]])
    plan = Plan(
        steps=(step("x", "x", "a"), positive, step("p", "p", "y", M)),
        inputs=("x",),
        outputs=("y", "a"),
        slots=slots("x", "a") | slots("p", "y", rows=M),
        executor=kind,
    )
    executor = Executor(plan, threads=2)
    for x in map(rows, (9, 3000, 0, 10)):
        np.testing.assert_equal(executor.call([x]), [x[x[:, 0] > 0] * 2.25, x * 1.5])


def test_a_guard_is_checked_before_any_step():
    executor = Executor(dataclasses.replace(chain(1), guards=(Guard(N, "<=", 4, "{} rows", (N,), where="here"),)))
    with pytest.raises(ShapeError, match=r'here: 5 rows\nhint: .* input "x", f32\[5, 19\]'):
        executor.call([rows(5)])
    assert executor.call([rows(4)])[0].shape == (4, WIDTH)


def test_a_run_over_the_limit_is_refused_before_it_allocates():
    executor = Executor(chain(3), memory_limit=100_000)
    with pytest.raises(MemoryLimitError, match=r"memory_limit is 100\.0 kB"):
        executor.call([rows(2000)])
    assert executor.memory == 0
    np.testing.assert_array_equal(executor.call([rows(20)])[0], rows(20) * 1.875)


@both_kinds
def test_a_branch_runs_one_of_its_plans(kind):
    then, otherwise = (
        Plan(steps=(step("x", "x", "t"),), outputs=("t",), slots=slots("t")),
        Plan(steps=(), outputs=("x",)),
    )
    branch = IfStep(name="if", inputs=("c", "x"), outputs=("y",), then=then, otherwise=otherwise)
    declared = slots("x", "y", "z") | {"c": Slot(boolean[()])}
    plan = Plan(steps=(branch, step("y", "x", "z")), inputs=("c", "x"), outputs=("z",), slots=declared, executor=kind)
    executor = Executor(plan, threads=2)
    for condition, count in ((True, 3), (False, 3), (False, 900), (True, 900), (True, 2)):
        result = executor.call([np.array(condition), rows(count)])[0]
        np.testing.assert_array_equal(result, rows(count) * (1.75 if condition else 1.5))


def looping(kind, stacked):
    body = Plan(
        steps=(step("carried", "x", "next"),),
        inputs=("i", "going", "carried"),
        outputs=("going", "next", "carried"),
        slots=slots("carried", "next") | {"i": Slot(i64[()]), "going": Slot(boolean[()])},
    )
    loop = LoopStep(name="loop", inputs=("trips", None, "x"), outputs=("last", stacked), body=body, carried=1)
    declared = slots("x", "last") | {"trips": Slot(i64[()]), "all": Slot(f32[M, N, WIDTH])}
    outputs = tuple(filter(None, loop.outputs))
    return Executor(
        Plan(steps=(loop,), inputs=("trips", "x"), outputs=outputs, slots=declared, executor=kind), threads=2
    )


@both_kinds
def test_a_loop_carries_and_stacks(kind):
    executor = looping(kind, "all")
    for trips, count in ((3, 2), (0, 2), (9, 700), (1, 1)):
        expected = [rows(count) * (2 - 0.5**index) for index in range(trips + 1)]
        last, stacked = executor.call([np.array(trips), rows(count)])
        np.testing.assert_array_equal(last, expected[-1])
        np.testing.assert_array_equal(stacked, np.stack(expected)[:-1])


@both_kinds
def test_an_endless_loop_stops_at_its_timeout(kind):
    executor = looping(kind, None)
    with pytest.raises(RunTimeoutError, match=r"0\.02 s"):
        executor.call([np.array(1 << 60), rows(1)], timeout=0.02)
    np.testing.assert_array_equal(executor.call([np.array(1), rows(1)])[0], rows(1) * 1.5)


def test_a_large_output_is_given_away_and_its_block_used_again_only_when_it_is_dropped():
    executor, x = Executor(chain(1)), rows(20_000)
    first = executor.call([x])[0]
    assert executor.memory < x.nbytes
    address, corner = first.ctypes.data, first[:1, :1]
    del first
    second = executor.call([x])[0]
    assert second.ctypes.data != address
    del corner
    assert executor.call([2 * x])[0].ctypes.data == address
    np.testing.assert_array_equal(second, x * 1.5)


def test_outputs_that_are_large_together_are_given_away_and_never_change():
    graph = trace(lambda x: {f"y{i}": x + float(i) for i in range(1, 10)}, x=f32["n"])
    model, x = glassine.compile(graph), np.arange(1 << 15, dtype=np.float32)
    held = [model.run({"x": x * run}) for run in range(6)]
    assert not any(y.flags.owndata for y in held[-1].values())
    for run, outputs in enumerate(held):
        np.testing.assert_array_equal(list(outputs.values()), [x * run + i for i in range(1, 10)])


def test_an_arena_that_keeps_growing_is_seldom_replaced():
    executor, sizes = Executor(chain(3)), set()
    for count in range(500, 700):
        executor.call([rows(count)])
        sizes.add(executor.memory)
    assert len(sizes) < 8


@kernel
def read_memo(y):
    note = memo()
    for i in parallel(y.shape[0], cost=5000):
        y[i] = note[0]
        note[0] = y.address()


@both_kinds
def test_a_launch_never_sees_the_memo_of_another(kind):
    names = tuple("abcdef")
    steps = [NativeStep(name=y, outputs=(y,), launches=(read_memo.launch(Tensor.dense(y, i64, (99,))),)) for y in names]
    plan = Plan(steps=tuple(steps), outputs=names, slots=dict.fromkeys(names, Slot(i64[99])), executor=kind)
    notes = [note for y in Executor(plan, threads=2).call([]) for note in set(y.tolist()) - {0}]
    assert len(notes) == len(set(notes)) == len(names)
