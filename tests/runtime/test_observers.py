"""When observers are called, and how long attachments last."""

import threading

import pytest

from glassine import ir
from glassine.errors import OptionError, RunError
from glassine.runtime import Executor, Observer, Plan, Workspace, apply

both_kinds = pytest.mark.parametrize("kind", ["serial", "dag"])


def probes(kind=None, kernel=lambda x: None):
    probe = ir.Op("Probe", ir.Schema(in_place=[(0, 0), (1, 1)]))
    probe.kernel(kernel)
    steps = apply(probe, ["in"], ["hidden"]), apply(probe, ["hidden"], ["out"])
    plan = Plan(steps=steps, inputs=("in",), outputs=("out",), **({"executor": kind} if kind else {}))
    return Executor(plan, Workspace({"in": None}), threads=2)


class Counter:
    def __init__(self):
        self.total, self.lock = 0, threading.Lock()

    def add(self, amount):
        with self.lock:
            self.total += amount

    def take(self):
        total, self.total = self.total, 0
        return total


class CountingOperator(Observer):
    def __init__(self, counter):
        self.counter = counter

    def start(self, operator):
        self.counter.add(100)

    def stop(self, operator):
        self.counter.add(1)


class Counting(Observer):
    def __init__(self, counter, persist=False):
        self.counter, self.persist = counter, persist

    def start(self, executor):
        self.counter.add(1000)
        for operator in executor.operators:
            operator.attach(CountingOperator(self.counter), persist=self.persist)

    def stop(self, executor):
        self.counter.add(10)


class Logging(Observer):
    def __init__(self, log, name, failing=""):
        self.log, self.name, self.failing = log, name, failing

    def start(self, running):
        self.note("start")

    def stop(self, running):
        self.note("stop")

    def note(self, event):
        if event == self.failing:
            raise ValueError(self.name)
        self.log.append(f"{event} {self.name}")


def test_the_default_executor_is_serial_and_calls_everyone():
    executor, counter = probes(), Counter()
    executor.attach(Counting(counter))
    executor.run()
    assert (executor.kind, counter.total) == ("serial", 1212)


def test_detach_returns_the_observer_and_calls_nothing():
    executor, counter = probes(), Counter()
    handle = executor.attach(observer := Counting(counter))
    assert observer.subject is executor
    executor.run()
    assert executor.detach(handle) is observer
    assert counter.total == 1212


def test_a_detached_observer_hears_nothing_and_its_handle_is_spent():
    executor, counter = probes(), Counter()
    executor.detach(handle := executor.attach(Counting(counter)))
    executor.run()
    assert counter.total == 0
    with pytest.raises(OptionError, match="handle"):
        executor.detach(handle)


def test_a_handle_is_good_only_on_its_own_subject():
    executor = probes()
    with pytest.raises(OptionError, match="handle"):
        executor.operators[0].detach(executor.attach(Observer()))


@both_kinds
def test_attachments_made_in_a_callback_last_for_the_run(kind):
    executor, counter = probes(kind), Counter()
    executor.attach(Counting(counter))
    for _ in range(2):
        executor.run()
        assert counter.take() == 1212
        assert [operator.observer_count for operator in executor.operators] == [0, 0]


@both_kinds
def test_persistent_attachments_pile_up(kind):
    executor, counter = probes(kind), Counter()
    executor.attach(Counting(counter, persist=True))
    for expected in (1212, 1414):
        executor.run()
        assert counter.take() == expected


def test_a_hundred_observers_come_and_go_on_the_dag():
    executor, counter = probes("dag"), Counter()
    for _ in range(30):
        handles = [executor.attach(Counting(counter)) for _ in range(100)]
        executor.run()
        assert (counter.take(), executor.observer_count) == (121200, 100)
        for handle in handles:
            executor.detach(handle)
        assert executor.observer_count == 0


@both_kinds
def test_when_the_first_operator_raises_the_second_never_starts(kind):
    executor, counter = probes(kind, lambda x: 1 / 0), Counter()
    executor.attach(Counting(counter))
    with pytest.raises(RunError, match='Probe "hidden": ZeroDivisionError'):
        executor.run()
    assert counter.total == 1111


@both_kinds
def test_starts_go_in_order_and_stops_in_reverse(kind):
    log = []
    executor = probes(kind, lambda x: log.append("kernel"))
    for subject, names in ((executor, "AB"), (executor.operators[0], "ab")):
        for name in names:
            subject.attach(Logging(log, name))
    executor.run()
    assert ", ".join(log) == "start A, start B, start a, start b, kernel, stop b, stop a, kernel, stop B, stop A"


@both_kinds
@pytest.mark.parametrize(
    ("culprit", "event", "expected"),
    [
        ("B", "start", "start A, stop A"),
        ("b", "start", "start A, start B, start a, stop a, stop B, stop A"),
        ("b", "stop", "start A, start B, start a, start b, kernel, stop a, stop B, stop A"),
        ("B", "stop", "start A, start B, start a, start b, kernel, stop b, stop a, kernel, stop A"),
    ],
)
def test_a_failing_callback_fails_the_run_and_every_completed_start_gets_its_stop(kind, culprit, event, expected):
    log = []
    executor = probes(kind, lambda x: log.append("kernel"))
    for subject, names in ((executor, "AB"), (executor.operators[0], "ab")):
        for name in names:
            subject.attach(Logging(log, name, event if name == culprit else ""))
    with pytest.raises(ValueError, match=culprit):
        executor.run()
    assert ", ".join(log) == expected


def test_a_subject_keeps_to_the_snapshot_that_it_took_as_it_started():
    log = []

    def meddle(x):
        if first.observer_count:
            first.detach(handle)
            executor.attach(Logging(log, "late"))

    executor = probes(kernel=meddle)
    first = executor.operators[0]
    handle = first.attach(Logging(log, "a"))
    executor.run()
    assert log == ["start a", "stop a"]


@both_kinds
def test_attaching_and_detaching_from_other_threads_keeps_starts_and_stops_paired(kind):
    executor, log = probes(kind), []

    def churn(subject):
        for _ in range(300):
            handle = subject.attach(Logging(log, "x"))
            threading.Event().wait(0.0001)
            subject.detach(handle)

    threads = [threading.Thread(target=churn, args=[subject]) for subject in (executor, *executor.operators)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        executor.run()
    assert log.count("start x") == log.count("stop x") > 0
    assert [subject.observer_count for subject in (executor, *executor.operators)] == [0, 0, 0]
