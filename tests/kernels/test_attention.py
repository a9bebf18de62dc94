import numpy as np
import pytest
from native import assert_close, check, feed_for

import glassine
from glassine.dtypes import boolean, f32
from glassine.ir import interpret, trace
from glassine.jit import target
from glassine.lower.auction import preferring
from glassine.ops import Concat, IsNaN, Reshape, Shape, Softmax, Transpose, Where

LENGTHS = [{"s": s, "t": t} for s, t in [(1, 1), (5, 7), (16, 16), (77, 140), (197, 300), (0, 3), (3, 0)]]
HEADS = {"q": f32[2, 3, "s", 20], "k": f32[2, 3, "t", 20], "v": f32[2, 3, "t", 9]}


def scores(q, k):
    return q @ Transpose(k, perm=(0, 1, 3, 2))


def fused(steps):
    return sum("attention" in step.detail for step in steps)


@pytest.mark.parametrize("mask", [(2, 1, 1, "t"), ("s", "t"), (2, 3, "s", "t")])
def test_scaled_and_masked_attention_is_one_step(each_target, mask):
    steps = check(lambda q, k, v, m: Softmax(scores(q, k) / 4.0 + m) @ v, LENGTHS, **HEADS, m=f32[mask])
    assert fused(steps) == 1


def test_the_form_with_a_nan_guard_and_keys_transposed_in_three_axes():
    def attend(q, k, v, keep):
        flat = Reshape(k, Concat([6], Shape(k, start=2), axis=0), allowzero=1)
        full = Concat([2, 3, 20], Shape(k, start=2, end=3), axis=0)
        keys = Reshape(Transpose(flat, perm=(0, 2, 1)), full, allowzero=1)
        p = Softmax((q * 0.5) @ (keys * 0.5) + Where(keep, np.float32(0), np.float32(-np.inf)))
        return Where(IsNaN(p), 0.0, p) @ v

    assert fused(check(attend, [*LENGTHS, {"s": 40, "t": 2}], **HEADS, keep=boolean["s", "t"])) == 1


@pytest.mark.parametrize("queries", [1, 7])
def test_a_scale_over_one_does_not_overflow_a_huge_query(queries):
    graph = trace(lambda q, k, v: Softmax(scores(q, k) * 3.0) @ v, **HEADS | {"q": f32[2, 3, queries, 20]})
    model, feed = glassine.compile(graph), feed_for(graph, {"t": 19})
    feed["q"][..., 4], feed["k"][..., 4] = np.finfo(np.float32).min, 0
    assert fused(model.plan.steps) == 1
    assert_close(model.run(feed)["y"], interpret(graph, feed)["y"])


@pytest.mark.parametrize("low", [-np.inf, np.finfo(np.float32).min, -1e4])
def test_rows_with_every_key_masked_keep_their_meaning(low):
    check(
        lambda q, k, v, m: Softmax(Where(m, scores(q, k), np.float32(low))) @ v,
        [{"s": 40, "t": 2}],
        **HEADS,
        m=boolean["s", "t"],
    )


@pytest.mark.parametrize(("queries", "depth", "features"), [(1, 64, 64), (4, 1, 1), ("s", 33, 80), ("s", "d", "f")])
def test_heads_of_any_size(each_target, queries, depth, features):
    inputs = {"q": f32[3, queries, depth], "k": f32[3, depth, "t"], "v": f32[3, "t", features]}
    runs = [{"s": 50, "t": t, "d": d, "f": f} for t, d, f in [(1, 2, 3), (64, 16, 130), (256, 7, 16), (513, 8, 65)]]
    assert fused(check(lambda q, k, v: Softmax(q @ k / 8.0) @ v, runs, **inputs)) == 1


@pytest.mark.parametrize("columns", [1, 70])
def test_masks_that_are_transposed_or_broadcast_as_the_model_runs(columns):
    def attend(q, k, v, m):
        return Softmax(scores(q, k) + Transpose(m, perm=(1, 0))) @ v

    check(attend, [{"s": 13, "t": 70, "c": columns}], **HEADS, m=f32["c", "s"])


def test_later_keys_may_outweigh_all_the_earlier_ones():
    graph = trace(lambda q, k, v, m: Softmax(scores(q, k) + m) @ v, **HEADS, m=f32[3, "t"])
    feed = feed_for(graph, {"s": 3, "t": 700})
    feed["m"][0, :600], feed["m"][1, 300:], feed["m"][2] = -np.inf, -np.inf, np.arange(700) // 256 * 8
    assert_close(glassine.compile(graph).run(feed)["y"], interpret(graph, feed)["y"])


def test_weights_that_are_also_an_output_are_not_fused_away():
    assert fused(check(lambda q, k, v: [p := Softmax(scores(q, k)), p @ v], LENGTHS[:2], **HEADS)) == 0


@pytest.mark.skipif(not target().has("avx512bf16"), reason="this CPU has no bf16 dot product")
@pytest.mark.parametrize("depth", [20, 33])
def test_attention_in_bf16_is_right_to_its_precision(depth):
    heads = HEADS | {"q": f32[2, 3, "s", depth], "k": f32[2, 3, "t", depth]}
    graph = trace(lambda q, k, v, m: Softmax(scores(q, k) / 6.0 + m) @ v, **heads, m=f32["s", "t"])
    with preferring("bf16"):
        model = glassine.compile(graph, precision="bf16", backend="jit")
    assert "bf16" in model.plan.steps[-1].detail
    for sizes in LENGTHS:
        feed = feed_for(graph, sizes)
        assert_close(model.run(feed)["y"], interpret(graph, feed)["y"], 1e-2)


def test_a_nan_spoils_only_its_own_query():
    graph = trace(lambda q, k, v: Softmax(scores(q, k)) @ v, **HEADS)
    feed = feed_for(graph, {"s": 20, "t": 150})
    feed["q"][0, 1, 7, 3] = np.nan
    assert_close(glassine.compile(graph).run(feed)["y"], interpret(graph, feed)["y"])


@pytest.mark.parametrize("low", [-np.inf, np.finfo(np.float32).min, -1e4])
@pytest.mark.parametrize("spoil", [None, ("k", 1e6), ("k", np.nan), ("v", np.inf), ("q", -1e6)])
def test_keys_are_skipped_only_where_the_mask_surely_excludes_them(low, spoil):
    graph = trace(lambda q, k, v, m: Softmax(scores(q, k) + m) @ v, **HEADS, m=f32[2, 1, "s", "t"])
    feed, (query, key) = feed_for(graph, {"s": 300, "t": 300}), np.indices((300, 300))
    feed["m"][:, 0] = np.where([key <= query, (key > 20) & (key < 70) & (query != 8)], 0, low)
    if spoil:
        feed[spoil[0]][:, 1, 280, 3] = spoil[1]
    assert_close(glassine.compile(graph).run(feed)["y"], interpret(graph, feed)["y"], 1e-3)
