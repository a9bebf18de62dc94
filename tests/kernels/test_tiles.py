"""The kernels on tile registers: on AMX where the CPU has it, and in their plain vector form everywhere."""

import os
from dataclasses import replace

import numpy as np
import pytest
from native import assert_close, feed_for, weights
from plan_check import PlanCheck
from small_models import python

import glassine
from glassine import insight, ops
from glassine.dtypes import bf16, boolean, f32, u8
from glassine.ir import interpret, trace
from glassine.jit import target
from glassine.jit.launch import compiling_for
from glassine.lower.auction import preferring
from glassine.ops.nn.microsoft_quantized import MatMulNBits

needs_amx = pytest.mark.skipif(not target().has_tiles, reason="this CPU has no AMX")
PLAIN = replace(target(), emulates_tiles=True)


def compiled(graph, on=PLAIN, **options):
    with compiling_for(on), preferring("bf16 tiles", "int8 tiles", "blockwise tiles"):
        return glassine.compile(graph, backend="jit", threads=2, **options)


def run(graph, feeds, **options):
    """Return the results of the plain form and its plan. The real unit must give the same bits."""
    models = [compiled(graph, on, **options) for on in [PLAIN, *[target()] * target().has_tiles]]
    assert all("on AMX" in " ".join(step.detail for step in model.plan.steps) for model in models)
    plain, *real = ([model.run(feed, observers=[PlanCheck()])["y"] for feed in feeds] for model in models)
    for results in real:
        np.testing.assert_equal(results, plain)
    return plain, models[0].plan


def rounded(x):
    return x.astype(bf16.numpy).astype(np.float32)


def octets(*shape, dtype=np.uint8):
    return np.random.default_rng(len(shape)).integers(0, 256, shape).astype(dtype)


SIZES = [(1, 1), (33, 16), (64, 17), (95, 130), (1001, 40)]
ROWS = (0, 1, 16, 17, 33, 270)


@pytest.mark.parametrize(("depth", "columns"), SIZES)
def test_bf16_products_are_the_f32_sums_of_rounded_factors(depth, columns):
    w, feeds = weights(depth, columns), [{"x": weights(rows, depth, seed=2)} for rows in ROWS]
    feeds[-1]["x"][:4, 0] = np.nan, np.inf, 1e-39, -1e30
    results, _ = run(trace(lambda x: x @ w, x=f32["n", depth]), feeds, precision="bf16")
    for found, feed in zip(results, feeds):
        np.testing.assert_allclose(found, rounded(feed["x"]) @ rounded(w), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("depth", "columns"), SIZES)
def test_products_of_bytes_are_exact(depth, columns):
    w, feeds = octets(depth, columns, dtype=np.int8), [{"x": octets(rows, depth)} for rows in ROWS]
    results, _ = run(trace(lambda x: ops.MatMulInteger(x, w), x=u8["n", depth]), feeds)
    np.testing.assert_equal(results, [feed["x"].astype(np.int32) @ w for feed in feeds])


GEOMETRIES = [
    ((20, 3, 7, 7), {"strides": (2, 2), "pads": (3, 3, 3, 3)}),
    ((40, 18, 3, 3), {"pads": (1, 0, 1, 2), "dilations": (2, 1)}),
    ((34, 9, 1, 1), {"group": 2}),
]


@pytest.mark.parametrize(("shape", "attributes"), GEOMETRIES)
def test_convolutions(shape, attributes):
    image = (2, shape[1] * attributes.get("group", 1), 9, 8)
    w, x = octets(*shape, dtype=np.int8), {"x": octets(*image)}
    graph = trace(lambda x: ops.ConvInteger(x, w, np.uint8(7), **attributes), x=u8[image])
    np.testing.assert_array_equal(run(graph, [x])[0][0], interpret(graph, x)["y"])

    w, x = rounded(weights(*shape)), {"x": rounded(weights(*image))}
    graph = trace(lambda x: ops.Conv(x, w, weights(len(w)), **attributes), x=f32[image])
    assert_close(run(graph, [x], precision="bf16")[0][0], interpret(graph, x)["y"])


def test_activations_stay_in_bf16_between_convolutions_and_along_their_shortcut():
    def block(x):
        x = ops.Relu(ops.Conv(x, weights(32, 16, 1, 1) / 4))
        inner = ops.Relu(ops.Conv(x, weights(16, 32, 3, 3) / 16, weights(16), pads=(1, 1, 1, 1)))
        return ops.Conv(inner, weights(32, 16, 1, 1, seed=2) / 4) + x

    graph = trace(block, x=f32["n", 16, 7, 5])
    feed = feed_for(graph, {"n": 2})
    (found,), plan = run(graph, [feed], precision="bf16")
    stored = [plan.slots[step.outputs[0]].type.dtype.bits for step in plan.steps if step.operator != "Copy"]
    assert stored == [16, 16, 32]
    assert_close(found, interpret(graph, feed)["y"], 1e-2)


def test_the_residual_stream_of_a_transformer_stays_in_f32():
    def layer(x):
        x = ops.Tanh(x)
        return ops.Gelu(x @ weights(32, 64)) @ np.zeros((64, 32), np.float32) + x

    graph = trace(layer, x=f32[20, 32])
    feed = feed_for(graph, {})
    assert_close(run(graph, [feed], precision="bf16")[0][0], np.tanh(feed["x"]))


@pytest.mark.parametrize(("depth", "features", "scale"), [(20, 5, 1 / 6), (64, 40, 1 / 6), (2, 3, 1.25)])
def test_attention(depth, features, scale):
    def attend(q, k, v, bias, keep):
        return ops.Softmax(ops.Where(keep, q @ k * scale + bias, np.finfo(np.float32).min), axis=-1) @ v

    inputs = {"q": f32[2, "s", depth], "k": f32[2, depth, "t"], "v": f32[2, "t", features], "bias": f32["s", "t"]}
    graph = trace(attend, **inputs, keep=boolean[2, 1, "t"])
    feeds = [feed_for(graph, {"s": s, "t": t}) for s, t in ((1, 1), (17, 33), (35, 300), (0, 4), (3, 0))]
    feeds[1]["keep"][0] = False
    feeds[2]["keep"][0, :, :270] = False
    feeds[2]["k"][0, :, :270], feeds[2]["v"][0, :270] = np.nan, 1e38
    for found, feed in zip(run(graph, feeds, precision="bf16")[0], feeds):
        assert_close(found, interpret(graph, feed)["y"], 1e-2)


@pytest.mark.parametrize(("bits", "block", "depth"), [(4, 32, 75), (8, 64, 128), (2, 128, 5000)])
def test_blockwise_weights(bits, block, depth):
    blocks = -(-depth // block)
    packed, scales = octets(37, blocks, block * bits // 8), weights(37 * blocks)
    sizes = {"K": depth, "N": 37, "bits": bits, "block_size": block}
    graph = trace(lambda a: MatMulNBits(a, packed, scales, accuracy_level=4, **sizes), a=f32["n", depth])
    feeds = [feed_for(graph, {"n": rows}) for rows in (1, 23, 24, 50)]
    for found, feed in zip(run(graph, feeds)[0], feeds):
        assert_close(found, interpret(graph, feed)["y"], 1e-2)


def test_bf16_stays_in_f32_where_it_would_be_slower():
    slow = replace(target(), cpu="x86-64-v4", features=tuple(x for x in target().features if "amx" not in x))
    if not slow.has_bf16:
        pytest.skip("this CPU has no bf16 dot product")
    with compiling_for(slow):
        model = glassine.compile(trace(lambda x: x @ weights(256, 256), x=f32[64, 256]), precision="bf16")
    (step,) = model.plan.steps
    assert step.decision.precision == "f32"
    assert "not GEMM in bf16: about" in str(insight.explain(model, step.name))


@needs_amx
def test_a_profile_measures_each_step_against_its_own_units():
    model = glassine.compile(trace(lambda x: x @ weights(256, 256), x=f32[64, 256]), precision="bf16")
    profile = insight.profile(model, {"x": weights(64, 256)}, runs=3)
    (cost,) = profile.steps
    assert cost.share_of_peak == pytest.approx(cost.gflops / profile.peaks["bf16 tiles"])


SCRIPT = """
    import os, sys
    import numpy as np
    import glassine
    from glassine.jit import targets

    if sys.argv[2] == "refused":
        targets.cpu.may_use_tiles = lambda: False
    model = glassine.compile(sys.argv[1], precision="bf16", threads=2)
    feed = {"x": np.ones((300, 256), np.float32)}
    expected = model.run(feed)["y"]
    if not os.fork():
        os._exit(int((model.run(feed)["y"] != expected).any()))
    print("AMX" in model.plan.steps[0].detail, "glassine.lower" in sys.modules, os.wait()[1])
"""


@needs_amx
def test_permission_is_asked_from_the_cache_holds_after_a_fork_and_may_be_refused(tmp_path):
    glassine.save(trace(lambda x: x @ weights(256, 256), x=f32["n", 256]), path := tmp_path / "m.onnx")
    environment = os.environ | {"GLASSINE_CACHE": str(tmp_path / "cache"), "PYTHONWARNINGS": "ignore"}
    answers = [python(SCRIPT, path, answer, env=environment) for answer in ("granted", "granted", "refused")]
    assert answers == ["True True 0", "True False 0", "False True 0"]
