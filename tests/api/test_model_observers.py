"""Observers on a model and on its steps."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from small_models import dense, parsed, rows, weights

import glassine

both_kinds = pytest.mark.parametrize("executor", ["serial", "dag"])


class Recording(glassine.Observer):
    def __init__(self):
        self.seen = []

    def stop(self, running):
        self.seen.append(([str(origin) for origin in running.origins], [x.copy() for x in running.outputs.values()]))


class OnEveryStep(glassine.Observer):
    def __init__(self, observer, subjects=lambda running: running.operators):
        self.observer, self.subjects = observer, subjects

    def start(self, running):
        for operator in self.subjects(running):
            operator.attach(self.observer)


@both_kinds
def test_an_observer_of_one_step_sees_its_origins_and_tensors_in_every_thread(executor):
    model = glassine.compile(dense(last="Softmax"), executor=executor)
    first = model.operators[0]
    handle = first.attach(recording := Recording())
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(model.run, [{"x": rows()}] * 20))
    assert first.detach(handle).subject is first
    model.run({"x": rows()})
    np.testing.assert_equal(recording.seen, [(['MatMul "product"'], [rows() @ weights()])] * 20)


@both_kinds
@pytest.mark.parametrize("through_model", [False, True])
def test_an_observer_of_the_model_may_watch_every_step_for_one_run(executor, through_model):
    model, recording = glassine.compile(dense(last="Softmax"), executor=executor), Recording()
    handle = model.attach(OnEveryStep(recording, lambda running: (model if through_model else running).operators))
    expected = model.run({"x": rows()})["y"]
    assert (len(recording.seen), model.observer_count) == (len(model.plan.steps), 1)
    model.detach(handle)
    np.testing.assert_array_equal(model.run({"x": rows()})["y"], expected)
    assert len(recording.seen) == len(model.plan.steps)


def test_a_step_stays_observed_when_a_run_needs_the_general_plan():
    model = glassine.compile(parsed('g (float[a] x, float[b] y) => (float[c] z) { ["sum"] z = Add(x, y) }'))
    model.operators[0].attach(recording := Recording())
    model.run({"x": [1], "y": [1, 2]})
    np.testing.assert_equal(recording.seen, [(['Add "sum"'], [[2, 3]])])


@both_kinds
def test_with_no_observer_a_run_is_one_native_call(executor):
    model = glassine.compile(dense(last="Softmax"), executor=executor)
    handle = model.operators[0].attach(Recording())
    model.run({"x": rows()})
    model.operators[0].detach(handle)
    lane, calls = model._usual.idle[0]._lanes[0], []
    lane.resume = lambda *arguments, resume=lane.resume: calls.append(arguments) or resume(*arguments)
    model.run({"x": rows()})
    model.run({"x": rows(2)})
    assert len(calls) == 2
