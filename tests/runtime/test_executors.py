"""Workspaces, plans written by hand, and the rules that both executors keep."""

import threading

import numpy as np
import pytest

from glassine import ir
from glassine.dtypes import f32
from glassine.errors import GlassineError, GraphError, OptionError, RunError, SchemaError
from glassine.runtime import Executor, Plan, PythonStep, Workspace, apply

KINDS = ["serial", "dag"]
PATIENCE = 20


def operator(kernel=lambda *inputs, **attributes: None, **schema):
    made = ir.Op("Probe", ir.Schema(**schema))
    made.kernel(kernel)
    return made


def python(name, inputs, outputs, function, after=()):
    return PythonStep(name=name, inputs=tuple(inputs), outputs=tuple(outputs), function=function, after=tuple(after))


def test_a_slot_may_exist_and_be_empty():
    workspace = Workspace()
    workspace.create("x")
    assert "x" in workspace and workspace["x"] is None
    with pytest.raises(GraphError, match='no slot "y"'):
        workspace["y"]


def test_building_creates_the_output_slots_and_runs_nothing():
    calls = []
    probe, workspace = operator(lambda x: calls.append(x)), Workspace({"in": None})
    steps = apply(probe, ["in"], ["hidden"]), apply(probe, ["hidden"], ["out"])
    executor = Executor(Plan(steps=steps, inputs=("in",), outputs=("out",)), workspace)
    assert (executor.kind, list(workspace), calls) == ("serial", ["in", "hidden", "out"], [])


@pytest.mark.parametrize("declared", [(), ("in",)])
def test_an_input_must_be_in_the_workspace_or_written_earlier(declared):
    with pytest.raises(GraphError, match='Probe "out" needs "in"'):
        Executor(Plan(steps=(apply(operator(), ["in"], ["out"]),), inputs=declared), Workspace())


def test_an_unknown_kind_is_an_error():
    with pytest.raises(OptionError, match="parallel"):
        Executor(Plan(steps=(), executor="parallel"))


def test_the_cpu_kernel_is_picked():
    probe = operator(lambda: "cpu")
    probe.kernel(lambda: "other", device="other")
    assert Executor(Plan(steps=(apply(probe, [], ["y"]),), outputs=("y",))).run() == {"y": "cpu"}


def test_a_name_is_shared_only_by_an_in_place_pair():
    probe = operator(in_place=[(0, 0), (1, 1)])
    assert Executor(Plan(steps=(apply(probe, ["x"], ["x"]),), outputs=("x",)), Workspace({"x": 5})).run() == {"x": 5}
    with pytest.raises(SchemaError, match="input 0 and output 1"):
        Executor(Plan(steps=(apply(probe, ["x"], ["y", "x"]),)), Workspace({"x": 5}))


@pytest.mark.parametrize(
    ("op", "problem"),
    [
        ("NoSuchOperator", "NoSuchOperator"),
        (ir.Op("Unregistered"), "Unregistered"),
        (operator(inputs=(2, 2)), "input"),
        (operator(outputs=(2, 2)), "output"),
        (operator(input_names=("x",), dtypes={"x": [f32]}), "i64"),
        (operator(required=("axis",)), "axis"),
    ],
)
def test_schemas_are_checked_before_anything_runs(op, problem):
    with pytest.raises(GlassineError, match=problem):
        Executor(Plan(steps=(apply(op, ["x"], ["y"]),)), Workspace({"x": np.arange(3)}))


@pytest.mark.parametrize("kind", KINDS)
def test_registered_operators_run_by_name_on_what_the_workspace_holds(kind):
    import glassine.ops  # noqa: F401

    steps = apply("Neg", ["x"], ["a"]), apply("Abs", ["x"], ["b"]), apply("Sub", ["a", "b"], ["y"])
    workspace = Workspace({"x": np.float32([1, -2])})
    executor = Executor(Plan(steps=steps, inputs=("x",), outputs=("y",), executor=kind), workspace)
    assert executor.run()["y"].tolist() == workspace["y"].tolist() == [-2, 0]
    workspace["x"] = np.int32([[3]])
    assert executor.run()["y"].tolist() == [[-6]]


@pytest.mark.parametrize("seed", range(10))
def test_the_dag_keeps_every_hazard_on_names_that_are_written_many_times(seed):
    random, names = np.random.default_rng(seed), list("abcde")

    def mix(number):
        def function(inputs):
            threading.Event().wait(0.0002 * (number % 3))
            return [hash((number, *inputs))]

        return function

    steps = tuple(
        python(str(n), random.choice(names, 2).tolist(), random.choice(names, 1).tolist(), mix(n)) for n in range(40)
    )
    serial, dag = (
        Executor(Plan(steps=steps, outputs=tuple(names), executor=kind), Workspace(dict.fromkeys(names, 0)), threads=4)
        for kind in KINDS
    )
    assert dag.run() == serial.run()


def test_the_dag_runs_independent_steps_at_once_and_honours_control_edges():
    meeting, log = threading.Barrier(2, timeout=PATIENCE), []

    def meet(inputs):
        meeting.wait()
        log.append("met")
        return []

    a, b = python("a", [], [], meet), python("b", [], [], meet)
    last = python("last", [], [], lambda inputs: log.append("last") or [], after=[a, b])
    Executor(Plan(steps=(a, b, last), executor="dag"), threads=3).run()
    assert log == ["met", "met", "last"]


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_the_dag_never_uses_more_threads_than_it_is_given(threads):
    seen = set()

    def note(inputs):
        seen.add(threading.current_thread())
        threading.Event().wait(0.001)
        return []

    Executor(Plan(steps=tuple(python(str(n), [], [], note) for n in range(20)), executor="dag"), threads=threads).run()
    assert 1 <= len(seen) <= threads


def test_after_a_failure_running_steps_finish_and_none_starts():
    began, log = threading.Event(), []

    def fail(inputs):
        assert began.wait(PATIENCE)
        raise ValueError("first")

    def slow(inputs):
        began.set()
        threading.Event().wait(0.2)
        log.append("finished")
        raise ValueError("second")

    steps = python("a", [], [], fail), python("b", [], [], slow), python("c", [], [], lambda _: log.append("c") or [])
    with pytest.raises(RunError, match='step "a": ValueError: first'):
        Executor(Plan(steps=steps, executor="dag"), threads=2).run()
    assert log == ["finished"]


@pytest.mark.parametrize("kind", KINDS)
def test_an_executor_that_is_running_cannot_start_again(kind):
    executor = Executor(Plan(steps=(python("a", [], [], lambda inputs: executor.run()),), executor=kind))
    with pytest.raises(RunError, match="already running"):
        executor.run()
