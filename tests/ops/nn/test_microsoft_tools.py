"""What ONNX Runtime's quantiser and optimiser write runs natively and gives its results, or is refused with advice."""

import functools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from ops.nn import harness
from ops.nn.harness import Fixed, random
from ops.peer import check_model, parse

import glassine
from glassine.errors import SchemaError, UnsupportedError

onnxruntime = pytest.importorskip("onnxruntime")
quantization = pytest.importorskip("onnxruntime.quantization")

check = functools.partial(harness.check, domain="com.microsoft", opset=21)


def with_weights(text, **weights):
    model = parse(text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def optimized(model, folder, level):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    settings.optimized_model_filepath, settings.log_severity_level = str(folder / "optimized.onnx"), 4
    onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return onnx.load(folder / "optimized.onnx")


def statically_quantized(model, feed, folder, **options):
    class Reader(quantization.CalibrationDataReader):
        get_next = functools.partial(next, iter([feed]), None)

    onnx.save(model, folder / "float.onnx")
    quantization.quantize_static(folder / "float.onnx", folder / "bytes.onnx", Reader(), reduce_range=True, **options)
    return onnx.load(folder / "bytes.onnx")


def own_operators(model):
    return {node.op_type for node in model.graph.node if node.domain == "com.microsoft"}


@pytest.mark.parametrize(
    "activation",
    [
        "Relu",
        "Tanh",
        "Softplus",
        "Softsign",
        "LeakyRelu<alpha=0.3>",
        "Selu<alpha=1.5, gamma=0.7>",
        "Elu",
        "HardSigmoid",
    ],
)
def test_an_optimised_gemm(activation, tmp_path):
    text = f"g (float[n, 5] x) => (float[n, 7] y) {{ t = Gemm<transB=1, alpha=0.5>(x, w, b)  y = {activation}(t) }}"
    model = optimized(with_weights(text, w=random(7, 5), b=random(7)), tmp_path, "EXTENDED")
    assert own_operators(model) == {"FusedGemm"}
    check_model(model, {"x": random(3, 5)})


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_bert(per_channel, tmp_path):
    text = """g (int32[b, n] ids, int32[b, n] kinds, int32[b, n] mask) => (float[b, n, 16] y) {
        x, lengths = com.microsoft.EmbedLayerNormalization(ids, kinds, words, places, segments, g, h, mask)
        y = com.microsoft.Attention<num_heads=2>(x, w, bias, lengths)
    }"""
    tables = {"words": random(9, 16), "places": random(8, 16), "segments": random(2, 16)}
    model = with_weights(text, **tables, g=random(16), h=random(16, seed=1), w=random(16, 48) / 4, bias=random(48))
    for index, node in enumerate(model.graph.node):
        node.name = f"node{index}"
    options = {"per_channel": per_channel, "extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT}}
    quantization.quantize_dynamic(model, tmp_path / "bytes.onnx", reduce_range=True, **options)
    model = onnx.load(tmp_path / "bytes.onnx")
    assert own_operators(model) == {"QAttention", "QEmbedLayerNormalization"}
    mask = np.int32([[1, 1, 1, 1], [1, 1, 0, 0]])
    check_model(model, {"ids": np.int32([[1, 8, 2, 0], [3, 3, 5, 7]]), "kinds": 1 - mask, "mask": mask}, atol=1e-4)


def test_quantised_attention_with_a_past():
    x, weights = random(2, 3, 8, dtype=np.uint8), Fixed(random(8, 24, dtype=np.int8) // 2)
    inputs = x, weights, random(24), np.float32(0.01), np.float32(0.02), None, np.uint8(120), None
    check("QAttention", *inputs, random(2, 2, 2, 4, 4), num_heads=2, unidirectional=1, outputs=2, atol=1e-4)


def test_a_quantised_where(tmp_path):
    text = "g (bool[n, 1] c, float[n, 6] a, float[6] b) => (float[n, 6] y) { y = Where(c, a, b) }"
    feed = {"c": np.array([[True], [False], [True]]), "a": random(3, 6), "b": random(6) * 3}
    options = {"quant_format": quantization.QuantFormat.QOperator, "extra_options": {"ForceQuantizeNoInputCheck": True}}
    model = statically_quantized(parse(text), feed, tmp_path, **options)
    assert own_operators(model) == {"QLinearWhere"}
    check_model(model, feed)


def test_a_quantised_network_optimised_to_channels_last(tmp_path):
    text = """g (float[n, 3, h, w] x) => (float[n, 8, p, q] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w1, b1)
        b = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(a)
        y = Conv<group=8>(b, w2)
    }"""
    model, feed = with_weights(text, w1=random(8, 3, 3, 3), b1=random(8), w2=random(8, 1, 3, 3)), random(2, 3, 9, 12)
    options = {"quant_format": quantization.QuantFormat.QOperator, "activation_type": quantization.QuantType.QUInt8}
    model = optimized(statically_quantized(model, {"x": feed}, tmp_path, per_channel=True, **options), tmp_path, "ALL")
    assert own_operators(model) == {"QLinearConv", "NhwcMaxPool"}
    check_model(model, {"x": feed})


@pytest.mark.parametrize("channels_last", [0, 1])
def test_convolution_and_pooling_along_one_axis(channels_last):
    x, w = random(2, 4, 4, dtype=np.uint8), random(6, 2, 2, dtype=np.int8) // 2
    inputs = x, np.float32(0.02), np.uint8(99), w, np.float32(0.01), np.int8(0), np.float32(0.03), np.uint8(128)
    check("QLinearConv", *inputs, group=2, pads=[1, 0], channels_last=channels_last)
    check("NhwcMaxPool", random(2, 8, 3, dtype=np.int8), kernel_shape=[3], strides=[2], ceil_mode=channels_last)


def test_an_unknown_activation_is_named():
    model, _ = harness.model_of("FusedGemm", [random(2, 2), random(2, 2)], domain="com.microsoft", activation="Step")
    with pytest.raises(SchemaError, match="'Step'"):
        glassine.compile(model)


@pytest.mark.parametrize(
    ("domain", "name", "advice"),
    [
        ("com.microsoft", "BeamSearch", "export the decoder"),
        ("com.microsoft", "GreedySearch", "export the decoder"),
        ("com.microsoft", "MoE", "experts in standard operators"),
        ("com.microsoft.nchwc", "Conv", "ORT_ENABLE_EXTENDED"),
    ],
)
def test_a_refusal_says_what_to_do(domain, name, advice):
    model, _ = harness.model_of(name, [random(2, 2)], domain=domain)
    if "Search" in name:
        decoder = parse("g (float[n] x) => (float[n] y) { y = Relu(x) }").graph
        model.graph.node[0].attribute.append(helper.make_attribute("decoder", decoder))
    with pytest.raises(UnsupportedError, match=f"{domain}.{name} .1 node.\nhint: .*{advice}"):
        glassine.compile(model)
