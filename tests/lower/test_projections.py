import numpy as np
import pytest
from native import check, weights

import glassine
from glassine.dtypes import f32
from glassine.ir import trace
from glassine.ops import Relu, Reshape, Transpose

Q, K, V = (weights(40, columns, seed=columns) for columns in (64, 24, 20))


def heads(x):
    return Transpose(Reshape(x, [0, -1, 4]), perm=(1, 0, 2))


def products(steps):
    return sum("GEMM" in step.detail for step in steps)


def projections(x, k=K):
    return heads(x @ Q + weights(64)), heads(x @ k), heads(weights(20) + x @ V)


def test_queries_keys_and_values_are_one_product(each_target):
    assert products(check(projections, [{"n": 1}, {"n": 13}], x=f32["n", 40])) == 1


def test_products_with_an_epilogue_stay_apart():
    assert products(check(lambda x: Relu(x @ Q) * (x @ weights(40, 64)), x=f32[7, 40])) == 2


def test_weights_that_need_plain_sums_are_not_hidden_among_others():
    assert products(check(lambda x: projections(x, np.round(K * 3)), x=f32[7, 40])) == 3


def test_the_merged_step_answers_for_every_node():
    graph, feed = trace(projections, x=f32[7, 40]), {"x": weights(7, 40)}
    model = glassine.compile(graph)
    (merged,) = (step for step in model.plan.steps if "GEMM" in step.detail)
    assert sum(origin.name.startswith(("MatMul", "Add")) for origin in merged.origins) == 5
    expected = glassine.compile(graph, backend="reference").run(feed, capture="*")
    for name, value in model.run(feed, capture="*").items():
        assert value == pytest.approx(expected[name], abs=1e-4)
