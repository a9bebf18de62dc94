"""The generator itself: its judge demands the promise and no more, and a failure comes out small."""

import operator
import os
from contextlib import closing

import numpy as np
import onnx.parser
import pytest
from generator.__main__ import main
from generator.cases import Case, generate, plain_case
from generator.judge import Judge
from generator.report import report
from generator.shrink import shrink
from generator.trial import check, check_reference
from generator.worker import Worker
from native import weights

from glassine import onnxio
from glassine.ir import interpret
from glassine.jit.launch import _trace
from glassine.kernels.elementwise.functions import FUNCTIONS


def model_of(inputs, body, **constants):
    signature = ", ".join(f"float{list(x.shape)} {name}" for name, x in inputs.items())
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    model = onnx.parser.parse_model(f"{header} g ({signature}) => (float[] y) {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(x), name) for name, x in constants.items())
    return model


def accepts(body, x, change, strict=False, **constants):
    """Say whether the judge accepts the reference's result once `change` is made to it."""
    feed = {"x": np.asarray(x, np.float32)}
    graph = onnxio.read(model_of(feed, body, **constants))
    result = np.asarray(change(interpret(graph, feed)["y"]), np.float32)
    return not list(Judge(graph, strict).differences(feed, {"y": result}))


def test_a_seed_always_gives_the_same_case():
    first, again, other = generate(7), generate(7), generate(8)
    assert first.model == again.model != other.model
    np.testing.assert_equal(first.feeds, again.feeds)


def test_only_a_value_that_may_round_falls_either_way_on_a_step():
    assert accepts("t = Tanh(x) y = Floor(t)", [20, 0.5], lambda y: [0, 0])
    assert not accepts("t = Tanh(x) y = Floor(t)", [20, 0.5], lambda y: [1, -1])
    assert not accepts("t = Div(x, c) y = Floor(t)", [41, 82], lambda y: [0, 2], c=41)


def test_a_sum_on_a_step_must_be_exact_only_if_it_is_so_in_any_order():
    body, ones = "t = MatMul(x, w) y = Floor(t)", np.ones((4, 1))
    assert accepts(body, [[0.1, 0.2, 0.3, 0.4]], lambda y: 1 - y, w=ones)
    assert not accepts(body, [[1, 2, 3, 4]], lambda y: y - 1, w=ones)


def test_a_multiply_add_may_skip_a_rounding_unless_it_is_strict_or_reaches_a_root():
    body = "a = Mul(x, x) b = Mul(x, x) t = Sub(a, b) y = {}(t)"
    assert accepts(body.format("Abs"), [1.1], lambda y: [1e-8])
    assert not accepts(body.format("Abs"), [1.1], lambda y: [1e-8], strict=True)
    assert not accepts(body.format("Sqrt"), [1.1], lambda y: [1e-4])


def test_a_large_allowance_does_not_hide_a_small_one():
    body = """n = InstanceNormalization<epsilon = 0.01>(x, one, shift) s = Mul(n, n)
        m = ReduceMean<axes = [2]>(n) p = ReduceMean<axes = [2]>(s) q = Mul(m, m) v = Sub(p, q) y = Sqrt(v)"""
    assert accepts(body, np.full((1, 1, 5), 1.7e9), lambda y: y * np.nan, one=[1], shift=[0.5])


def test_a_huge_feature_excuses_only_the_results_that_weigh_it():
    x, w = [[1e9, *weights(7)]], weights(8, 2)
    w[0, 0] = 0
    assert accepts("y = MatMul(x, w)", x, lambda y: y + np.array([0, 100]), w=w)
    assert not accepts("y = MatMul(x, w)", x, lambda y: y + np.array([1e-3, 0]), w=w)


def test_a_nan_may_leave_its_window_only_after_a_product():
    x, constants = weights(1, 1, 9), {"w": weights(1, 1, 3), "v": weights(1, 1, 1)}
    x[..., -1] = np.nan
    assert accepts("t = Conv(x, v) y = Conv(t, w)", x, lambda y: y * np.nan, **constants)
    assert not accepts("t = Conv(x, v) y = Conv(t, w)", x, lambda y: y * np.nan, strict=True, **constants)
    assert not accepts("t = Mul(x, v) y = Conv(t, w)", x, lambda y: y * np.nan, **constants)


def test_a_deep_product_is_held_to_four_times_the_error_of_a_plain_sum():
    x, w = weights(8, 1024), weights(1024, 32, seed=2)
    exact = x.astype(np.float64) @ w
    error = np.cumsum(x[:, :, None] * w, axis=1)[:, -1] - exact
    assert accepts("y = MatMul(x, w)", x, lambda y: exact + 3 * error, w=w)
    assert not accepts("y = MatMul(x, w)", x, lambda y: exact + 5 * error, w=w)


@pytest.mark.parametrize("seed", range(10))
def test_the_judge_accepts_another_runtime(seed):
    assert check_reference(plain_case(seed)) is None


def test_a_planted_fault_is_found_and_shrunk_to_its_node(monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "Sub", operator.add)
    feeds = [{"x": weights(3, 13, seed=seed)} for seed in range(3)]
    model = model_of(feeds[0], "a = Tanh(x) b = Transpose(a) c = Abs(b) d = Sub(c, b) y = Relu(d)")
    case = Case(model, feeds, {"threads": 1, "backend": "jit"})
    try:
        small, failure = shrink(case, check(case), check)
    finally:
        _trace.cache_clear()  # it holds the faulty kernels
    assert ([node.op_type for node in small.model.graph.node], len(small.feeds)) == (["Sub"], 1)
    text = report(5, small, failure)
    assert "wrong result" in text and "d = Sub (c, b)" in text and text.endswith("--seed 5 --count 1")


def test_a_worker_outlives_a_crash():
    with closing(Worker()) as worker:
        assert worker.call(os._exit, 1).kind == "crash"
        assert worker.call(abs, -2) == 2


def test_the_command_tries_its_seeds(capsys):
    assert main(["--seed", "3", "--count", "2", "--jobs", "1"]) == 0
    assert capsys.readouterr().out.startswith("0 of 2 models failed")
