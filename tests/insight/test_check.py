import numpy as np
import onnx
import pytest
from support import random_array

import glassine
from glassine import insight, ops
from glassine.errors import OptionError
from glassine.kernels.elementwise import functions
from glassine.rewrite import rule

X = np.array([[1, 0, 2], [0, 3, 4]], np.float32)
NUMBERS = "<float low = {-3e38}, float zero = {0}, float big = {1000}, float minus = {-inf}, float plus = {inf}>"


@pytest.fixture
def findings(parse):
    def run(body, x=X, **options):
        model = glassine.compile(parse(f"g (float[2, 3] x) => (float[2, 3] y) {NUMBERS} {{ {body} }}"), **options)
        return [(found.kind, found.node.name) for found in insight.check(model, {"x": x}).findings]

    return run


@pytest.mark.parametrize(
    ("body", "kind", "node"),
    [
        ("n = Neg(x)  r = Sqrt(n)  y = Add(r, x)", "nan", "R"),
        ("s = Mul(x, big)  e = Exp(s)  y = Sub(e, e)", "infinity", "E"),
        ("l = Log(x)  y = Add(l, x)", "infinity", "L"),
        ("l = Log(x)  y = Mul(l, x)", "infinity", "L"),
        ("q = Div(x, x)  g = Greater(q, zero)  y = Cast <to = 1> (g)", "nan", "Q"),
        ("m = Add(x, minus)  y = Softmax(m)", "nan", "Y"),
        ("m = Log(x)  n = Neg(x)  r = Sqrt(n)  s = Add(m, r)  y = Softmax(s)", "nan", "R"),
    ],
)
def test_the_node_that_makes_the_first_harmful_value_is_named(findings, body, kind, node):
    assert findings(body) == [(kind, node)]


@pytest.mark.parametrize(
    "body",
    [
        "c = Greater(x, zero)  m = Where(c, x, minus)  y = Softmax(m)",
        "c = Greater(x, zero)  m = Where(c, zero, low)  twice = Add(m, m)  s = Add(x, twice)  y = Softmax(s)",
        "m = Log(x)  y = Softmax(m)",
        "m = Add(x, minus)  p = Softmax(m)  bad = IsNaN(p)  y = Where(bad, zero, p)",
        "c = Greater(x, zero)  y = Where(c, x, minus)",
        "m = Add(x, minus)  p = Softmax(m)  z = CastLike(zero, p)  bad = IsNaN(p)  y = Where(bad, z, p)",
        "y = Clip(x, zero, plus)",
        "r = RandomNormalLike(x)  y = Add(r, x)",
    ],
)
def test_masks_guards_and_random_numbers_are_not_findings(findings, body):
    assert findings(body) == []


def test_a_nan_in_the_feed_is_shown_at_its_first_reader(findings):
    assert findings("n = Neg(x)  y = Abs(n)", np.where(X == 0, np.nan, X)) == [("nan", "N")]


COUNTDOWN = """g (float[2] x, int64 n) => (float[2] y, float[n, 2] roots) {
    y, roots = Loop(n, "", x) <body = b (int64 i, bool go, float[2] left) => (bool on, float[2] less, float[2] root) {
        on = Identity(go)
        one = Constant <value_float = 1.0> ()
        less = Sub(left, one)
        root = Sqrt(less)
    }>
}"""


def test_a_nan_in_a_loop_has_its_iteration_and_a_sub_model_that_shows_it(parse):
    result = insight.check(glassine.compile(parse(COUNTDOWN)), {"x": np.array([2.5, 9], np.float32), "n": np.array(5)})
    (found,) = result.findings
    assert (found.node.name, found.iteration, [around.op for around in found.inside]) == ("ROOT", 2, ["Loop"])
    part, feed = result.smallest()
    assert [node.op.name for node in part if node.inputs] == ["Sqrt"]
    np.testing.assert_array_equal(feed["less"], [-0.5, 6])


def test_a_wrong_rule_in_a_loop_is_named(parse):
    @rule(ops.Sqrt)
    def root_as_power(node):
        return node.inputs[0] ** 0.499

    model = glassine.compile(parse(COUNTDOWN), passes=root_as_power)
    (found,) = insight.check(model, {"x": np.array([20, 9], np.float32), "n": np.array(3)}).findings
    assert (found.kind, found.culprit.rule, found.culprit.node.name) == ("fault", "root_as_power", "ROOT")


def test_a_rule_that_brings_in_a_nan_is_blamed_for_it(parse):
    @rule(ops.Abs)
    def abs_as_root(node):
        return ops.Sqrt(node.inputs[0]) ** 2

    text = "g (float[n] x) => (float[n] y, int64[1] s) { s = Shape(x)  n = Neg(x)  y = Abs(n) }"
    (found,) = insight.check(glassine.compile(parse(text), passes=abs_as_root), {"x": X[0]}).findings
    assert (found.kind, found.culprit.rule, found.result.nans) == ("fault", "abs_as_root", 2)


def test_a_wrong_kernel_is_not_blamed_on_a_rule(parse, monkeypatch, tmp_path):
    monkeypatch.setenv("GLASSINE_CACHE", str(tmp_path))
    monkeypatch.setitem(functions.FUNCTIONS, "Floor", functions.FUNCTIONS["Ceil"])
    model = glassine.compile(parse("g (float[7, 13] x) => (float[7, 13] y) { i = Identity(x)  y = Floor(i) }"))
    (found,) = insight.check(model, {"x": random_array((7, 13))}).findings
    assert (found.kind, found.culprit, found.step) == ("fault", None, "Y")
    assert "suspect the kernel" in str(found)


def test_rounding_that_a_model_amplifies_is_told_from_a_fault(parse):
    # Doubling an angle again and again is chaotic. The outputs keep the rounds from being fused into one step.
    rounds = "".join(f"a{i} = Mul(y{i}, k)  y{i + 1} = Sin(a{i}) " for i in range(30))
    outputs = ", ".join(f"float[64] y{i + 1}" for i in range(30))
    model = glassine.compile(parse(f"g (float[64] y0) => ({outputs}) <float k = {{3.1}}> {{ {rounds} }}"))
    result = insight.check(model, {"y0": random_array(64)})
    (found,) = result.findings
    assert found.kind == "rounding"
    assert result.step_error < 1e-5 < 1e-3 < found.error <= result.output_error


def test_a_reference_that_onnx_runtime_contradicts_is_reported(parse, monkeypatch):
    monkeypatch.setitem(ops.Hardmax.kernels, "cpu", lambda x, axis: np.ones_like(x))
    model = glassine.compile(
        parse("g (float[2, 3] x) => (float[2, 3] y) { h = Hardmax(x)  y = Neg(h) }"), backend="reference"
    )
    assert insight.check(model, {"x": X}).ok
    (found,) = insight.check(model, {"x": X}, against="onnxruntime").findings
    assert (found.kind, found.node.name) == ("disagreement", "H")


def test_bad_arguments_are_refused(parse):
    model = glassine.compile(parse("g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }"))
    for options in ({"against": "torch"}, {"tolerance": 0}, {"tolerance": "tight"}):
        with pytest.raises(OptionError):
            insight.check(model, {"x": X}, **options)
    with pytest.raises(OptionError, match="compiled model"):
        insight.check("model.onnx", {"x": X})
    with pytest.raises(OptionError, match="found nothing"):
        insight.check(model, {"x": X}).smallest()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--save", "model.onnx"], "this command reads it"),
        (["--save", "small.npz"], "ends in .onnx"),
        (["--passes", "absent.py"], "there is no file"),
        (["--passes", "empty.py"], "defines no rule"),
        (["--passes", "model.onnx"], "model.onnx failed"),
        (["--against", "torch"], "--against takes"),
    ],
)
def test_the_command_refuses_mistakes(parse, cli, tmp_path, words, message):
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), "model.onnx")
    (tmp_path / "empty.py").touch()
    outcome = cli("check", "model.onnx", *words)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
