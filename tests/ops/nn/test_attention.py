"""Attention and the rest of a transformer's block."""

import numpy as np
import pytest
from ops.nn.harness import assert_graph_gives, check, decomposed, peer, random, run

from glassine import ops
from glassine.dtypes import f32
from glassine.errors import GlassineError
from glassine.ir import trace

Q, K, V = random(2, 4, 3, 8), random(2, 2, 5, 8), random(2, 2, 5, 6)


@pytest.mark.parametrize("mask", [None, random(3, 5), random(2, 1, 3, 5) > -1], ids=["none", "float", "bool"])
@pytest.mark.parametrize("attributes", [{}, {"is_causal": 1}, {"softcap": 2.0, "scale": 0.7}], ids=str)
def test_attention(mask, attributes):
    check("Attention", Q, K, V, mask, **attributes)


@pytest.mark.parametrize("mode", [0, 3])
def test_packed_heads_with_a_cache(mode):
    inputs = random(2, 3, 32), random(2, 3, 16), random(2, 3, 12), None, K, V
    check("Attention", *inputs, q_num_heads=4, kv_num_heads=2, is_causal=1, qk_matmul_output_mode=mode, outputs=4)


def test_a_fully_masked_row_gives_zeros():
    mask = np.ones((3, 5), bool)
    mask[1] = False
    (expected,) = peer("Attention", Q, K, V)
    expected[:, :, 1] = 0
    check("Attention", Q, K, V, mask, expected=[expected])


def test_windows_and_lengths_are_masks():
    lengths = np.int64([5, 4])
    keys, ends = np.arange(5), lengths[:, None, None, None]
    queries = np.arange(3)[:, None] + ends - 3
    expected = peer("Attention", Q, K, V, (keys >= queries - 1) & (keys <= queries + 2) & (keys < ends))
    windows = {"left_window_size": 1, "right_window_size": 2}
    check("Attention", Q, K, V, None, None, None, lengths, opset=25, expected=expected, **windows)


def test_no_keys_give_zeros():
    check("Attention", Q, K[:, :, :0], V[:, :, :0], expected=[np.zeros((2, 4, 3, 6), np.float32)])


def test_heads_must_be_shared_evenly():
    with pytest.raises(GlassineError, match="3 query heads"):
        run("Attention", Q[:, :3], K, V)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("width", [0, 4])
def test_rotary_embedding(interleaved, width):
    half, attributes = (width or 8) // 2, {"interleaved": interleaved, "rotary_embedding_dim": width}
    ids = np.int64([[0, 5, 2], [1, 1, 6]])
    check("RotaryEmbedding", Q, random(7, half), random(7, half, seed=1), ids, **attributes)
    check(
        "RotaryEmbedding", random(2, 3, 16), random(2, 3, half), random(2, 3, half, seed=1), num_heads=2, **attributes
    )


def test_flex_attention_passes_scores_through_its_region():
    bias = random(3, 5)
    region = trace(lambda scores: scores + bias, scores=f32["b", "h", "i", "j"])
    types = {"q": f32["n", 4, 3, 8], "k": f32["n", 2, 5, 8], "v": f32["n", 2, 5, 6]}
    graph = trace(lambda q, k, v: ops.FlexAttention(q, k, v, score_mod=region), **types)
    for form in (graph, decomposed(graph)):
        assert_graph_gives(form, {"q": Q, "k": K, "v": V}, peer("Attention", Q, K, V, bias))


def test_gated_units():
    gate, x = random(3, 5), random(3, 5, seed=1)
    check("GeGLU", gate, x, opset=29, expected=[peer("Gelu", gate)[0] * x])
    check("SwiGLU", gate, x, opset=29, alpha=0.5, expected=[gate / (1 + np.exp(-0.5 * gate)) * x])
    with pytest.raises(GlassineError, match="second input"):
        run("SwiGLU", gate, x[:1], opset=29)


def test_grouped_products():
    x, weights, indices, bias = random(3, 4), random(5, 2, 4), np.int64([[0, 4], [4, 4], [2, 0]]), random(5, 2)
    expected = np.einsum("mk,msnk->msn", x, weights[indices]) + bias[indices]
    check("GroupedMatMul", x, weights, indices, bias, transB=1, opset=29, expected=[expected])
    with pytest.raises(GlassineError, match="indices"):
        run("GroupedMatMul", x, weights, indices - 1, transB=1, opset=29)


@pytest.mark.parametrize(("batch", "length"), [(0, 3), (2, 0)])
def test_empty_batches_and_texts(batch, length):
    x, angles = random(batch, length, 8), random(batch, length, 2)
    check("Attention", x, x, x, q_num_heads=2, kv_num_heads=2, is_causal=1, expected=[x])
    check("RotaryEmbedding", x, angles, angles, num_heads=2, interleaved=1, expected=[x])
