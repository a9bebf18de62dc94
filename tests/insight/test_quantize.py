"""int8 and bf16 as options: what is quantised, what is kept, and the error budget."""

import json
import warnings

import numpy as np
import onnx
import pytest
from support import random_array

import glassine
from glassine import ir, ops
from glassine.cli import main
from glassine.dtypes import f32
from glassine.errors import InputError, OptionError
from glassine.insight import budget, check, quantize
from glassine.insight.agreement import relative_error
from glassine.jit import target
from glassine.jit.targets import SETTING, runnable

PRECISIONS = [
    "int8",
    pytest.param("bf16", marks=pytest.mark.skipif(not target().has_bf16, reason="this CPU has no bf16")),
]


def named(name, value):
    value.producer.name = name
    return value


def weights(*shape, seed=0):
    return random_array(shape, seed=seed) / np.float32(8)


def perceptron():
    def forward(x):
        hidden = ops.Relu(named("block/first", x @ weights(67, 64)) + weights(64))
        return named(
            "block/second", ops.Gemm(hidden, weights(33, 64, seed=1), weights(33), transB=1, alpha=0.5, beta=2.0)
        )

    return ir.trace(forward, x=f32["n", 67])


def residual():
    def forward(x):
        x = ops.Relu(ops.Conv(x, weights(32, 5, 3, 3), weights(32), pads=(1, 1, 1, 1)))
        return ops.Conv(x, weights(32, 32, 3, 3, seed=1), pads=(1, 1, 1, 1)) + x

    return ir.trace(forward, x=f32["n", 5, 7, 6])


def fragile():
    """The middle layer takes small differences of large numbers, which only f32 keeps."""

    def forward(x):
        x = ops.Tanh(named("first", x @ weights(64, 32)))
        cancelling = np.concatenate([weights(32, 64, seed=1), -weights(32, 64, seed=1)])
        x = ops.Tanh(named("fragile", (ops.Concat(x, -x, axis=1) + 200.0) @ cancelling))
        return named("last", x @ weights(64, 48, seed=2))

    return ir.trace(forward, x=f32["n", 64])


def feed_for(graph, rows=9, seed=0):
    return {"x": random_array((rows, *graph.inputs[0].shape[1:]), seed=seed)}


def coarse_steps(model, precision):
    return [step.name for step in model.plan.walk() if precision in step.detail]


@pytest.mark.parametrize("build", [perceptron, residual])
def test_int8_multiplies_bytes_and_stays_close_to_f32(build, each_target):
    graph = build()
    model = glassine.compile(graph, precision="int8")
    assert len(coarse_steps(model, "int8")) == 2
    for rows in (0, 1, 19):
        feed = feed_for(graph, rows)
        assert relative_error(model.run(feed), ir.interpret(graph, feed)) < 0.03


def test_a_row_in_int8_does_not_depend_on_the_others():
    model, x = glassine.compile(perceptron(), precision="int8"), random_array((5, 67))
    assert sum(step.operator == "QuantizeRows" for step in model.plan.steps) == 2
    (alone,) = model.run({"x": x[:1]}).values()
    x[1], x[2], x[3, 40] = 1e6, 0, np.nan
    (together,) = model.run({"x": x}).values()
    np.testing.assert_array_equal(together[:1], alone)
    assert np.isnan(together).any(axis=1).tolist() == [False, False, False, True, False]


def test_a_channel_of_small_weights_keeps_its_precision():
    w = weights(64, 3) * np.array([1e-6, 0, 1e6], np.float32)
    x = random_array((50, 64))
    (y,) = glassine.compile(ir.trace(lambda x: x @ w, x=f32["n", 64]), precision="int8").run({"x": x}).values()
    assert max(relative_error(y[:, column], x @ w[:, column]) for column in range(3)) < 0.02


@pytest.mark.parametrize("precision", PRECISIONS)
def test_named_layers_stay_in_f32_and_are_part_of_the_cache_key(precision, tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSINE_CACHE", str(tmp_path / "cache"))
    glassine.save(fragile(), path := tmp_path / "model.onnx")
    for keep, left in [(None, ["first", "fragile", "last"]), ("fragile", ["first", "last"]), (["f*"], ["last"])]:
        assert coarse_steps(glassine.compile(path, precision=precision, keep_f32=keep), precision) == left
    with pytest.raises(OptionError, match='no node "fragil"; did you mean "fragile"'):
        glassine.compile(path, precision=precision, keep_f32="fragil")
    with pytest.raises(OptionError, match="keep_f32 takes the names of nodes"):
        glassine.compile(path, precision=precision, keep_f32=3)


def test_bf16_without_the_instructions_warns_every_time_and_runs_f32(tmp_path, monkeypatch):
    monkeypatch.setenv(SETTING, runnable()[-1])
    monkeypatch.setenv("GLASSINE_CACHE", str(tmp_path / "cache"))
    glassine.save(graph := perceptron(), path := tmp_path / "model.onnx")
    for _ in ("compiled", "from the cache"):
        with pytest.warns(UserWarning, match="runs in f32"):
            model = glassine.compile(path, precision="bf16")
        assert relative_error(model.run(feed_for(graph)), ir.interpret(graph, feed_for(graph))) < 1e-5
    with warnings.catch_warnings(action="error"):
        glassine.compile(path)


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("build", [perceptron, residual])
def test_a_quantised_file_is_standard_onnx_that_onnx_runtime_runs_too(build, is_static, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    graph = build()
    feed = feed_for(graph)
    glassine.save(quantize(graph, [feed_for(graph, seed=1), feed] if is_static else None), path := tmp_path / "q.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    model = glassine.compile(path)
    assert len(coarse_steps(model, "int8")) == 2
    found = model.run(feed)
    assert 1e-4 < relative_error(found, ir.interpret(graph, feed)) < 0.03
    if target().is_x86 and not (target().has("avx512vnni") or target().has("avxvnni")):
        pytest.skip("without VNNI, ONNX Runtime's sums of bytes saturate")
    assert relative_error(onnxruntime.InferenceSession(path).run(None, feed), list(found.values())) < 5e-3


def test_calibration_needs_finite_inputs():
    with pytest.raises(InputError, match="no calibration inputs"):
        quantize(perceptron(), [])
    with pytest.raises(InputError, match=r"input 2 gives .*block/first.* not finite"):
        quantize(perceptron(), [{"x": random_array((1, 67))}, {"x": np.full((1, 67), np.inf, np.float32)}])


@pytest.mark.parametrize(("precision", "static"), [("int8", False), ("int8", True), ("bf16", False)])
def test_a_budget_keeps_just_the_fragile_layer(precision, static):
    if precision == "bf16" and not target().has_bf16:
        pytest.skip("this CPU has no bf16")
    graph = fragile()
    feeds = [feed_for(graph, seed=seed) for seed in range(2)]
    found = budget(graph, feeds, 0.04, precision=precision, static=static)
    assert found.keep_f32 == ("fragile",)
    assert [(layer.error > 0.04, layer.is_kept) for layer in found.layers] == [
        (True, True),
        (False, False),
        (False, False),
    ]
    assert all(layer.seconds > 0 < layer.f32_seconds for layer in found.layers)
    if static:
        model = glassine.compile(quantize(graph, feeds, keep_f32=found.keep_f32))
    else:
        model = glassine.compile(graph, precision=precision, keep_f32=found.keep_f32)
    errors = [relative_error(model.run(feed), ir.interpret(graph, feed)) for feed in feeds]
    assert max(errors) == pytest.approx(found.error, abs=1e-3)


def test_a_budget_keeps_nothing_or_everything_at_the_extremes():
    graph = perceptron()
    assert budget(graph, feed_for(graph), 0.5, precision="int8").keep_f32 == ()
    assert sorted(budget(graph, feed_for(graph), 1e-5, precision="int8").keep_f32) == ["block/first", "block/second"]
    for tolerance, options in [(0, {}), (0.1, {"precision": "f32"}), (0.1, {"static": True})]:
        with pytest.raises(OptionError):
            budget(graph, feed_for(graph), tolerance, **options)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_check_compares_a_precision_with_f32(precision):
    graph = fragile()
    coarse = check(glassine.compile(graph, precision=precision), feed_for(graph))
    assert not coarse.ok and "fragile" in str(coarse)
    spared = check(glassine.compile(graph, precision=precision, keep_f32="fragile"), feed_for(graph))
    assert spared.ok and 1e-4 < spared.output_error < 0.04


def test_the_command_calibrates_keeps_to_a_budget_and_refuses_mistakes(tmp_path, monkeypatch, capsys):
    def command(*words):
        with pytest.raises(SystemExit) as ending:
            main(["quantize", "model.onnx", *words])
        return ending.value.code or 0, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    glassine.save(graph := fragile(), "model.onnx", opset=11)
    (tmp_path / "samples").mkdir()
    assert "not a folder with .npz" in command("-o", "q.onnx", "--calibration", "samples")[2]
    for seed in range(2):
        np.savez(f"samples/{seed}.npz", **feed_for(graph, seed=seed))
    result = json.loads(command("-o", "q.onnx", "--calibration", "samples", "--budget", "0.04", "--json")[1])
    assert (result["mode"], result["layers"], result["budget"]["keep_f32"]) == ("static", 2, ["fragile"])
    assert relative_error(glassine.compile("q.onnx").run(feed_for(graph)), ir.interpret(graph, feed_for(graph))) < 0.04
    assert "3 layers in dynamic int8" in command("-o", "q.onnx")[1]
    assert "1 of 3 layers stay in f32" in command("--budget", "0.04")[1]
    if target().has_bf16:
        assert "1 of 3 layers" in command("--budget", "0.04", "--precision", "bf16", "--calibration", "samples")[1]
    for words in [
        (),
        ("-o", "model.onnx"),
        ("-o", "r.onnx", "--precision", "bf16"),
        ("-o", "r.onnx", "--keep-f32", "*"),
    ]:
        assert command(*words)[0] == 2
    assert not (tmp_path / "r.onnx").exists()
