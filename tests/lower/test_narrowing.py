"""Work on positions that nothing reads is left out."""

import numpy as np
import pytest
from native import check, weights

from glassine import ops
from glassine.dtypes import f32


def block(x):
    hidden = ops.LayerNormalization(x, weights(8), weights(8, seed=2)) @ weights(8, 24) + weights(24)
    return x + (hidden * ops.Sigmoid(hidden)) @ weights(24, 8)


def product_flops(steps):
    return sum(step.flops for step in steps if step.operator == "MatMul")


@pytest.mark.parametrize("index", [0, -1, [3]])
def test_only_the_picked_token_goes_through_the_last_block(index):
    whole = check(block, x=f32[2, 5, 8])
    picked = check(lambda x: ops.Gather(block(x), np.array(index), axis=1), x=f32[2, 5, 8])
    assert 5 * product_flops(picked) == product_flops(whole) > 0


def test_the_last_token_is_picked_at_any_length():
    runs = [{"b": 0, "n": 3}, {"b": 1, "n": 1}, {"b": 3, "n": 17}]
    check(lambda x: ops.Gather(block(x) * weights(1, 1, 8), np.array(-1), axis=1), runs, x=f32["b", "n", 8])


def test_a_result_that_is_also_read_whole_is_computed_once():
    def both(x):
        y = block(x)
        return ops.Gather(y, np.array(0), axis=1), ops.Gather(y, np.array(1), axis=1), ops.Relu(y)

    assert product_flops(check(both, x=f32[2, 5, 8])) == product_flops(check(block, x=f32[2, 5, 8]))


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: ops.LayerNormalization(x, weights(8, 8), axis=1),
        lambda x: ops.Softmax(x, axis=1),
        lambda x: weights(8, 8) @ x,
        lambda x: x @ x,
        lambda x: x + weights(8, 1),
    ],
)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_positions_that_depend_on_each_other_stay_right(mix, axis):
    check(lambda x: ops.Gather(mix(block(x)), np.array(1), axis=axis), x=f32[2, 8, 8])


def attention_block(x):
    """Attention and a flat product, as GPT-2 is exported."""
    q, k, v = (
        ops.Transpose(ops.Reshape(x @ weights(8, 8, seed=seed), [0, 0, 2, 4]), perm=(0, 2, 1, 3)) for seed in range(3)
    )
    mixed = ops.Softmax(q @ ops.Transpose(k, perm=(0, 1, 3, 2)) * 0.1 + weights(6, 6), axis=-1) @ v
    flat = ops.Reshape(ops.Transpose(mixed, perm=(0, 2, 1, 3)), [-1, 8]) @ weights(8, 8, seed=4)
    return x + ops.Reshape(flat, [-1, 6, 8])


@pytest.mark.parametrize(
    ("pick", "count"),
    [(lambda y: ops.Slice(y, [-1], [99], [1]), 1), (lambda y: ops.Gather(y, np.array([[4], [0]]), axis=1), 2)],
)
def test_attention_keeps_its_keys_and_loses_its_other_queries(pick, count):
    steps = check(lambda x: pick(attention_block(x)), x=f32[3, 6, 8])
    assert product_flops(steps) == 2 * 3 * 8 * 8 * (2 * 6 + 2 * count)
