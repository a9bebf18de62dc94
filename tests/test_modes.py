"""The poisoned arena and the plan check each catch a planted fault, and forcing changes the kernel."""

import numpy as np
import pytest
from forcing import KERNELS, forced
from native import assert_close, feed_for, weights
from plan_check import PlanCheck, PlanError

import glassine
from glassine import dims, ops
from glassine.dtypes import boolean, f32, i64
from glassine.ir import interpret, trace
from glassine.jit import Tensor, kernel, lanes, parallel
from glassine.jit.tensor import memo, scratch
from glassine.kernels.movement.copy import copy
from glassine.runtime import Executor, Plan
from glassine.runtime.arenas import LENT
from glassine.runtime.plan import LoopStep, NativeStep, Slot

N = dims.symbol("n")
X, Y, Z = (Tensor.dense(name, f32, (N,)) for name in "xyz")
HEAD, TAIL = Y.sliced(0, 0, 2), Y.sliced(0, 2, N - 2)
SLOTS = {name: Slot(f32[N]) for name in "xyz"} | {"head": Slot(f32[2], view=HEAD), "tail": Slot(f32[N - 2], view=TAIL)}


def step(source, result, *launches, **fields):
    return NativeStep(name=f"to {result}", inputs=(source,), outputs=(result,), launches=launches, **fields)


def executor(*steps, outputs=("y",)):
    return Executor(Plan(steps=steps, inputs=("x",), outputs=outputs, slots=SLOTS), threads=1)


def checked(*steps, outputs=("y",)):
    return executor(*steps, outputs=outputs).call([weights(6)], observers=(PlanCheck(),))


def head_step(result="head"):
    return step("x", result, copy(X.sliced(0, 0, 2), HEAD))


def tail_step():
    return step("x", "tail", copy(X.sliced(0, 2, N - 2), TAIL))


@kernel
def leak_scratch(y):
    for _ in parallel(1):
        memo()  # the one word that each launch clears
        unwritten = scratch(f32, 64)
        for j in lanes(y.shape[0]):
            y[j] = unwritten[j]


def test_a_new_block_is_poisoned():
    (y,) = executor(head_step()).call([weights(6)])
    assert np.isnan(y).tolist() == [False] * 2 + [True] * 4


@pytest.mark.parametrize("size", [6, LENT // 4], ids=["kept", "lent and reclaimed"])
def test_what_an_earlier_run_left_is_poisoned(size):
    count = dims.symbol("count")
    partly = step("x", "y", copy(X.sliced(0, 0, count), Y.sliced(0, 0, count)))
    plan = Plan(steps=(partly,), inputs=("x", "limit"), outputs=("y",), slots=SLOTS | {"limit": Slot(f32[count])})
    running, x = Executor(plan, threads=1), weights(size)
    assert not np.isnan(running.call([x, x])[0]).any()
    assert np.isnan(running.call([x, x[:2]])[0][2:]).all()


def test_scratch_is_poisoned():
    assert np.isnan(executor(step("x", "y", leak_scratch.launch(Y))).call([weights(6)])[0]).all()


def test_parts_may_fill_a_whole_that_is_then_taken_over():
    in_place = step("y", "z", copy(Y, Z), in_place=(("y", "z"),))
    np.testing.assert_array_equal(checked(head_step(), tail_step(), in_place, outputs=("z",))[0], weights(6))


def test_the_written_part_of_a_storage_may_be_read():
    np.testing.assert_array_equal(checked(head_step(), outputs=("head",))[0], weights(6)[:2])


@pytest.mark.parametrize("claimed", ["head", "y"])
def test_a_hole_in_an_output_is_found_whatever_the_step_claims(claimed):
    with pytest.raises(PlanError, match=r'gives "y", with 4 elements that no step has written, from \[2\] on'):
        checked(head_step(claimed))


def test_a_read_of_a_hole_is_found():
    with pytest.raises(PlanError, match=r'"to z" reads "tail", with 4 elements that no step has written'):
        checked(head_step(), step("tail", "z", copy(TAIL, Z.sliced(0, 2, N - 2))), outputs=("head",))


def test_a_write_beyond_a_part_is_found():
    with pytest.raises(PlanError, match="2 elements that have been overwritten"):
        checked(head_step(), step("x", "tail", copy(X.sliced(0, N - 1, N, -1), Y)))


def test_a_launch_on_undeclared_storage_is_found():
    with pytest.raises(PlanError, match='on "y", which it does not declare'):
        checked(step("x", "y", copy(X, Y)), step("x", "z", copy(Y, Z)), outputs=("z",))


def test_a_hole_in_the_body_of_a_loop_is_found():
    slots = {"i": Slot(i64[()]), "going": Slot(boolean[()])}
    body = Plan(steps=(head_step("y"),), inputs=("i", "going"), outputs=("going", "y"), slots=slots)
    loop = LoopStep(name="loop", inputs=("trips", None, "x"), outputs=("stack",), body=body, carried=0)
    slots = SLOTS | {"trips": Slot(i64[()], np.array(2)), "stack": Slot(f32[2, N])}
    running = Executor(Plan(steps=(loop,), inputs=("x",), outputs=("stack",), slots=slots), threads=1)
    with pytest.raises(PlanError, match='gives "y", with 4 elements that no step has written'):
        running.call([weights(6)], observers=(PlanCheck(),))


SIGNS = {"dots": "dot products", "paired": "paired", "winograd": "Winograd", "onednn": "oneDNN"}


@pytest.mark.parametrize("name", KERNELS)
def test_a_forced_kernel_is_chosen_and_right(name):
    def layers(x):
        hidden = ops.Relu(ops.Conv(x, weights(16, 3, 1, 1)))
        return ops.Conv(hidden, weights(64, 16, 3, 3), pads=(1, 1, 1, 1)), ops.MatMul(x, weights(6, 1))

    graph = trace(layers, x=f32[2, 3, 5, 6])
    with forced(name):
        model = glassine.compile(graph, threads=1)
    details = " ".join(step.detail for step in model.plan.steps)
    used = {kernel for kernel, sign in SIGNS.items() if sign in details}
    assert not used if name == "direct" else name in used
    feed = feed_for(graph, {})
    for output, expected in interpret(graph, feed).items():
        assert_close(model.run(feed)[output], expected)
