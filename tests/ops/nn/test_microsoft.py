"""The operators of ONNX Runtime's own domain, against ONNX Runtime."""

import functools
import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from ops.nn import harness
from ops.nn.harness import Fixed, random

from glassine.errors import GlassineError
from glassine.onnxio import read

check = functools.partial(harness.check, domain="com.microsoft", opset=21)


def test_the_gelus():
    x = random(2, 3, 5)
    check("Gelu", x)
    check("BiasGelu", x, random(5))
    check("FastGelu", x)
    check("FastGelu", x, random(5))
    check("QuickGelu", x, alpha=1.3)


@pytest.mark.parametrize("flags", list(itertools.product((0, 1), repeat=4)), ids=str)
def test_fused_product(flags):
    attributes = dict(zip(("transA", "transB", "transBatchA", "transBatchB"), flags))
    check("FusedMatMul", random(3, 3, 3, 3), random(3, 3, 3, 3, seed=1), alpha=0.5, **attributes)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", None), ("LeakyRelu", [0.2]), ("Clip", [0.0, 2.0]), ("HardSigmoid", [0.3, 0.4])],
)
def test_fused_convolution(activation, parameters):
    inputs = random(1, 2, 5, 5), random(3, 2, 3, 3), random(3), random(1, 3, 5, 5)
    check("FusedConv", *inputs, pads=[1] * 4, activation=activation, activation_params=parameters)


def test_normalizations():
    x, skip, (gamma, beta, bias) = random(2, 3, 8), random(2, 3, 8, seed=1), random(3, 8)
    check("SkipLayerNormalization", x, skip[0], gamma)
    check("SkipLayerNormalization", x, skip, gamma, beta, bias, outputs=["y", "", "", "sum"])
    check("SkipSimplifiedLayerNormalization", x, skip, gamma, bias, epsilon=0.1, outputs=["y", "", "", "sum"])
    check("SimplifiedLayerNormalization", x, gamma, domain="")


def test_embedding():
    ids, mask = np.int32([[1, 4, 2], [0, 3, 3]]), np.int32([[1, 1, 1], [1, 0, 0]])
    words, places, segments, norm = random(5, 8), random(6, 8), random(2, 8), random(2, 8, seed=1)
    check("EmbedLayerNormalization", ids, mask, words, places, segments, *norm, mask, outputs=3)
    check("EmbedLayerNormalization", ids, None, words, places, None, *norm, None, ids[:1], outputs=2)


MASKS = {
    "none": None,
    "ends": np.int32([3, 2]),
    "ends and starts": np.int32([3, 2, 1, 0]),
    "keys": np.int32([[1, 1, 0], [1, 0, 1]]),
    "pairs": np.int32(random(2, 3, 3) > 0) | np.int32([1, 0, 0]),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("causal", [0, 1])
def test_attention_masks(mask, causal):
    inputs = random(2, 3, 6), random(6, 24), random(24), MASKS[mask], None, random(1, 2, 3, 3)
    check("Attention", *inputs, num_heads=2, unidirectional=causal, atol=1e-4)


def test_attention_with_a_cache_or_unequal_widths():
    x, past = random(2, 3, 6), random(2, 2, 2, 5, 4)
    check("Attention", x, random(6, 24), random(24), None, past, num_heads=2, unidirectional=1, outputs=2)
    check("Attention", x, random(6, 20), random(20), num_heads=2, qkv_hidden_sizes=[8, 8, 4], scale=0.2)


@pytest.mark.parametrize("mask", ["none", "ends", "keys", "pairs"])
def test_multi_head_attention_masks(mask):
    inputs = random(2, 3, 8), random(2, 3, 8, seed=1), random(2, 3, 6), random(22), MASKS[mask], random(2, 2, 3, 3)
    check("MultiHeadAttention", *inputs, num_heads=2)


def test_multi_head_attention_with_a_cache():
    (q, k, v), past = random(3, 2, 3, 8), random(2, 2, 2, 5, 4)
    check("MultiHeadAttention", q, k, v, None, None, None, *past, num_heads=2, unidirectional=1, outputs=3)
    check("MultiHeadAttention", q, *past, random(24), num_heads=2)
    check("MultiHeadAttention", q, random(2, 5, 8), random(2, 5, 8, seed=1), num_heads=2)


@pytest.mark.parametrize("ids", [np.int64([2]), np.int64([[0, 5, 2], [1, 1, 6]])], ids=["start", "each"])
@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(ids, interleaved):
    rest = ids, *random(2, 7, 2)
    check("RotaryEmbedding", random(2, 3, 12), *rest, interleaved=interleaved)
    check("RotaryEmbedding", random(2, 5, 3, 4), *rest, interleaved=interleaved)
    check("RotaryEmbedding", random(2, 3, 12), *rest, interleaved=interleaved, num_heads=2, rotary_embedding_dim=4)


@pytest.mark.parametrize(("batch", "past", "new"), [(2, 0, 5), (2, 4, 1), (1, 3, 4)])
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"do_rotary": 1, "scale": 0.3},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3},
        {"softcap": 2.0, "smooth_softmax": 1},
    ],
    ids=str,
)
def test_group_query_attention(batch, past, new, attributes):
    q, (k, v), caches = random(batch, new, 64), random(2, batch, new, 32), random(2, batch, 2, past, 16)
    rest = [*caches, np.int32([past + new - 1] * batch), np.int32(past + new)]
    rest += [*random(2, 9, 8)] * ("do_rotary" in attributes)
    attributes = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **attributes}
    check("GroupQueryAttention", q, k, v, *rest, **attributes)
    check("GroupQueryAttention", np.concatenate([q, k, v], 2), None, None, *rest, **attributes)


def test_group_query_attention_in_a_roomy_cache_of_ragged_texts():
    caches = random(2, 2, 2, 9, 16)
    caches[:, 0, :, 5:] = caches[:, 1, :, 2:] = 0
    inputs = random(2, 1, 64), *random(2, 2, 1, 32), *caches, np.int32([5, 2]), Fixed(6, np.int32), *random(2, 9, 8)
    extras = np.int64([[7], [1]]), random(2, 1, 1, 6), random(4)
    check("GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, do_rotary=1, outputs=3)
    check("GroupQueryAttention", *inputs, *extras, num_heads=4, kv_num_heads=2, do_rotary=1, outputs=3)


def test_what_is_missing_is_named():
    with pytest.raises(GlassineError, match="do_rotary is not supported"):
        harness.run("Attention", random(1, 2, 4), random(4, 12), num_heads=1, do_rotary=1, domain="com.microsoft")


def quantized(*shape, dtype=np.uint8, scale=0.05, seed=0):
    return random(*shape, dtype=dtype, seed=seed), Fixed(scale, np.float32), Fixed(9 + seed, dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_layers_on_quantized_tensors(dtype):
    """ONNX Runtime orders its multiplications otherwise, so a result near a tie may be off by one."""
    x, near = quantized(2, 3, 4, 5, dtype=dtype), functools.partial(check, atol=1)
    other, y, fine = (quantized(5, dtype=dtype, scale=scale, seed=1) for scale in (0.03, 0.11, 1 / 256))
    near("QLinearAdd", *x, *other, *y[1:])
    near("QLinearMul", *x, *other, *y[1:])
    near("QLinearSigmoid", *x, *fine[1:])
    near("QLinearLeakyRelu", *x, *y[1:], alpha=0.2)
    near("QLinearConcat", *y[1:], *x, *quantized(2, 1, 4, 5, dtype=dtype, scale=0.11, seed=1), axis=1)
    for opset in (11, 13):
        model, feed = harness.model_of("QLinearSoftmax", [*x, *fine[1:]], domain="com.microsoft", axis=2)
        model.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
        harness.assert_graph_gives(read(model), feed, harness.peer_run(model, feed), atol=1)
    for last in (0, 1):
        near("QLinearGlobalAveragePool", *x, *y[1:], channels_last=last)
        near("QLinearAveragePool", *x, *y[1:], channels_last=last, kernel_shape=[2, 3], pads=[1, 0, 0, 1])
    check("DequantizeLinear", *x)
    check("QuantizeLinear", random(3, 4), *x[1:])


def test_quantized_products():
    a, a_scale, a_zero = quantized(3, 9)
    b, b_scale, b_zero = random(9, 4, dtype=np.uint8), np.abs(random(4)) / np.float32(99), random(4, dtype=np.uint8)
    bias = np.int32([100, -2000, 0, 7])
    check("QGemm", a, a_scale, a_zero, b.T, b_scale, b_zero, bias, transB=1, alpha=0.5)
    check("QGemm", a.T, a_scale, a_zero, b, b_scale, b_zero, bias, *quantized(scale=0.4)[1:], transA=1, atol=1)
    check("MatMulIntegerToFloat", a, b, a_scale, b_scale, a_zero, b_zero, random(4))
    check("DynamicQuantizeMatMul", random(2, 3, 9), b, b_scale, b_zero, random(4))


@pytest.mark.parametrize(("bits", "zeros"), [*itertools.product((2, 4, 8), ("none", "packed")), (4, "real")])
@pytest.mark.parametrize("depth", [32, 70])
def test_products_with_packed_weights(bits, depth, zeros):
    blocks, attributes = -(-depth // 32), {"K": depth, "N": 5, "bits": bits, "block_size": 32}
    b, scales = random(5, blocks, 4 * bits, dtype=np.uint8), random(5, blocks) / 2**bits
    points = {"packed": Fixed(random(5, -(-blocks * bits // 8), dtype=np.uint8)), "real": Fixed(random(5, blocks))}
    inputs = random(2, 3, depth), Fixed(b), Fixed(scales), points.get(zeros), None, random(5)
    check("MatMulNBits", *inputs, atol=1e-4, **attributes)


def test_packed_weights_must_be_all_there():
    inputs = random(1, 32), random(5, 1, 15, dtype=np.uint8), random(5)
    with pytest.raises(GlassineError, match="75 bytes"):
        harness.run("MatMulNBits", *inputs, K=32, N=5, block_size=32, domain="com.microsoft")


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("with_zeros", [False, True])
def test_gathering_from_packed_bytes(bits, with_zeros):
    table, zeros = random(7, 6 * bits, dtype=np.uint8), random(7, -(-3 * bits // 8), dtype=np.uint8)
    inputs = Fixed(table), np.int64([[0, -1], [6, 9]]), Fixed(random(7, 3)), Fixed(zeros) if with_zeros else None
    check("GatherBlockQuantized", *inputs, bits=bits, block_size=16)


@pytest.mark.parametrize(("gather_axis", "quantize_axis"), list(itertools.product((0, 1), repeat=2)))
def test_gathering_from_nibbles(gather_axis, quantize_axis):
    shape = (2, 20) if quantize_axis == 0 else (20, 2)
    table, zeros = ((random(*sizes, dtype=np.int8) >> 4).astype(ml_dtypes.int4) for sizes in ((20, 20), shape))
    inputs = Fixed(table), np.int32([[0, -1, 17]]), Fixed(random(*shape)), Fixed(zeros)
    check("GatherBlockQuantized", *inputs, block_size=16, gather_axis=gather_axis, quantize_axis=quantize_axis)
