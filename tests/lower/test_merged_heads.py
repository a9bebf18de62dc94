"""Attention that is spelled with `bmm` over merged heads is fused like any other."""

import numpy as np
import pytest
from native import assert_close, check, weights

import glassine
from glassine import ops
from glassine.dtypes import boolean, f32
from glassine.insight import explain, profile
from glassine.ir import interpret, trace
from glassine.ops.spelling import extents, reshape

HEADS, DEPTH = 3, 4
RUNS = [{"b": 1, "n": 1}, {"b": 2, "n": 7}, {"b": 3, "n": 40}]


def attend(x, mask, *, softmax_first=False, extra=lambda scores: scores):
    batch, length = extents(mask)

    def merged(seed):
        heads = reshape(x @ (weights(12, 12, seed=seed) / 3), batch, length, HEADS, DEPTH)
        return reshape(ops.Transpose(heads, perm=(0, 2, 1, 3)), batch * HEADS, length, DEPTH)

    def merge(scores):
        return reshape(scores, batch * HEADS, length, length)

    scores = extra(merged(1) @ ops.Transpose(merged(2), perm=(0, 2, 1)) * 0.5)
    bias = ops.Where(ops.Unsqueeze(mask, [1, 2]), np.float32(0), np.finfo(np.float32).min)
    scores = reshape(scores, batch, HEADS, length, length) + bias
    p = merge(ops.Softmax(scores, axis=3)) if softmax_first else ops.Softmax(merge(scores), axis=2)
    y = reshape(p @ merged(3), batch, HEADS, length, DEPTH)
    return reshape(ops.Transpose(y, perm=(0, 2, 1, 3)), batch, length, HEADS * DEPTH)


@pytest.mark.parametrize("softmax_first", [False, True])
def test_it_is_fused_and_no_head_is_copied(softmax_first):
    steps = check(
        lambda x, mask: attend(x, mask, softmax_first=softmax_first), RUNS, x=f32["b", "n", 12], mask=boolean["b", "n"]
    )
    assert [step.operator for step in steps if step.operator != "Where"] == ["MatMul", "FusedAttention"]


def test_a_bias_for_each_merged_head_is_split_too():
    def function(x, mask, slopes):
        return attend(x, mask, extra=lambda scores: scores + reshape(slopes, -1, 1, extents(mask)[1]))

    runs = [sizes | {"c": sizes["b"]} for sizes in RUNS]
    steps = check(function, runs, x=f32["b", "n", 12], mask=boolean["b", "n"], slopes=f32["c", HEADS, "n"])
    assert "FusedAttention" in [step.operator for step in steps]


def test_its_padding_is_skipped_and_every_node_is_accounted_for():
    graph = trace(attend, x=f32["b", "n", 12], mask=boolean["b", "n"])
    feed = {"x": weights(2, 9, 12), "mask": np.arange(9) < np.array([[9], [4]])}
    model = glassine.compile(graph, padding="skip")
    assert explain(model).padding == ('The padding that "mask" marks is skipped in 1 layer.',)
    assert_close(model.run(feed)["y"], interpret(graph, feed)["y"] * feed["mask"][..., None])
    assert profile(model, feed, runs=1).accounted == 1


def test_a_reshape_that_moves_scores_between_rows_is_left_alone():
    def function(q, k, v):
        scores = ops.Reshape(ops.Reshape(q @ k, [2, 3, 8, 2]) + weights(3, 8, 2), [6, 4, 4])
        return ops.Softmax(scores, axis=-1) @ v

    check(function, q=f32[6, 4, 5], k=f32[6, 5, 4], v=f32[6, 4, 5])
