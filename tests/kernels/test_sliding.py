"""Thin groups, first layers, fused expansions and pooling."""

import numpy as np
import pytest
from native import assert_close, check, feed_for, weights

import glassine
from glassine import insight, ops
from glassine.dtypes import f32, u8
from glassine.ir import interpret, trace
from glassine.jit import target
from glassine.lower.auction import preferring
from glassine.ops import Conv

SIZES = [dict(zip("nhw", run)) for run in [(1, 1, 1), (2, 19, 75), (0, 3, 3)]]
GROUPS = [
    (37, 1, 1),
    (21, 1, 2),
    (9, 1, 3),
    (19, 4, 4),
    (3, 5, 2),
    (2, 6, 2 * target().lanes - 3),
    (1, 1, 20),
    (1, 3, 20),
]


@pytest.fixture(autouse=True)
def sliding(monkeypatch):
    monkeypatch.setenv("GLASSINE_CACHE", "off")
    with preferring("depthwise", "sliding"):
        yield


def check_groups(groups, channels, filters):
    w, attributes = weights(groups * filters, channels, 3, 3), {"group": groups, "pads": [1] * 4}
    steps = check(lambda x: Conv(x, w, **attributes), SIZES, x=f32["n", groups * channels, "h", "w"])
    assert "GEMM" not in steps[-1].detail


@pytest.mark.parametrize("shape", GROUPS)
def test_groups_of_every_width(shape):
    check_groups(*shape)


def test_groups_that_share_a_vector_on_each_target(each_target):
    check_groups(11, 3, 2)


@pytest.mark.parametrize("planar", [True, False])
@pytest.mark.parametrize(("groups", "channels", "filters"), GROUPS)
def test_sums_of_extreme_bytes_are_exact(groups, channels, filters, planar):
    random = np.random.default_rng(0)
    w = random.choice([-128, 127, 3], (groups * filters, channels, 2, 5)).astype(np.int8)
    x = random.choice([0, 255, 77], (2, groups * channels, 9, 37)).astype(np.uint8)
    x = x if planar else x.transpose(0, 2, 3, 1)

    def layer(x):
        x = x if planar else ops.Transpose(x, perm=(0, 3, 1, 2))
        return ops.ConvInteger(x, w, np.uint8(201), group=groups, pads=[1, 2, 2, 3], strides=[1, 1 + planar])

    graph = trace(layer, x=u8[x.shape])
    np.testing.assert_array_equal(glassine.compile(graph).run({"x": x})["y"], interpret(graph, {"x": x})["y"])


@pytest.mark.parametrize(
    ("space", "taps", "gaps"),
    [
        ((20, 17), (31, 31), (1, 1)),
        ((700,), (3,), (300,)),
        ((40, 9), (3, 3), (18, 18)),
        ((5, 9, 11), (3, 2, 3), (2, 1, 1)),
    ],
)
def test_large_and_dilated_windows(space, taps, gaps):
    attributes = {"group": 32, "dilations": gaps, "auto_pad": "SAME_UPPER"}
    check(lambda x: Conv(x, weights(32, 1, *taps), **attributes), x=f32[(2, 32, *space)])


def test_a_nan_reaches_only_its_own_group_and_windows():
    graph = trace(lambda x: Conv(x, weights(20, 4, 3, 3), group=5, pads=[1] * 4), x=f32[1, 20, 9, 40])
    feed = feed_for(graph, {})
    feed["x"][0, 5, 4, 13] = np.nan
    spoilt = np.isnan(glassine.compile(graph).run(feed)["y"])
    assert spoilt[0, 4:8, 3:6, 12:15].all()
    assert spoilt.sum() == 4 * 9


def block(x, activation=ops.Relu, taps=3, stride=1, filters=72):
    wide = activation(Conv(x, weights(filters, 9, 1, 1), weights(filters)))
    wide.name = "wide"
    return Conv(wide, weights(filters, 1, taps, taps), group=filters, pads=[taps // 2] * 4, strides=[stride] * 2)


@pytest.mark.parametrize(
    ("activation", "taps", "stride", "filters"),
    [(lambda x: ops.Clip(x, 0.0, 6.0), 3, 1, 96), (lambda x: x * ops.Sigmoid(x), 5, 2, 70)],
)
def test_an_expansion_shares_the_step_of_its_depthwise_convolution(each_target, activation, taps, stride, filters):
    steps = check(lambda x: block(x, activation, taps, stride, filters), SIZES, x=f32["n", 9, "h", "w"])
    assert "row by row" in steps[-1].detail


def test_an_expansion_that_something_else_reads_is_stored():
    def shared(x):
        y = block(x)
        return y + y.producer.input(0)

    assert not any("row by row" in step.detail for step in check(shared, x=f32[1, 9, 5, 30]))


def test_a_fused_expansion_can_be_captured_and_checked():
    graph = trace(block, x=f32[1, 9, 6, 30])
    model, feed = glassine.compile(graph), feed_for(graph, {})
    assert [origin.op for origin in model.plan.steps[-1].origins].count("Conv") == 2
    expected = np.einsum("nchw,fc->nfhw", feed["x"], weights(72, 9)) + weights(72, 1, 1)
    assert_close(model.run(feed, capture="wide")["wide"], np.maximum(expected, 0))
    assert insight.check(model, feed).ok


def test_rows_are_the_same_whatever_the_threads_and_the_batch():
    graph = trace(block, x=f32["n", 9, 61, 45])
    x = feed_for(graph, {"n": 3})["x"]
    alone = glassine.compile(graph, threads=1).run({"x": x[1:2]})["y"]
    np.testing.assert_array_equal(glassine.compile(graph, threads=2).run({"x": x})["y"][1:2], alone)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_split_that_is_joined_again_in_order_is_not_copied(order):
    def partial(x):
        parts = ops.Split(Conv(x, weights(32, 9, 1, 1)), axis=1, outputs=2)
        return ops.Concat(*(parts[i] for i in order), Conv(parts[1], weights(16, 16, 1, 1)), axis=1)

    details = [step.detail for step in check(partial, x=f32[2, 9, 5, 7])]
    assert ("concatenation" in details) == (order != (0, 1))


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (13, 1), (5, 3)])
def test_pooling_of_rows_longer_than_a_task(taps, stride):
    window = {"kernel_shape": [taps] * 2, "strides": [stride] * 2, "pads": [taps // 2] * 4, "ceil_mode": 1}

    def pools(x):
        return ops.MaxPool(x, **window), *(ops.AveragePool(x, count_include_pad=n, **window) for n in (0, 1))

    check(pools, [{"h": 1, "w": 1}, {"h": 7, "w": 200}], x=f32[1, 70, "h", "w"])
