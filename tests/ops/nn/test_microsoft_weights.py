"""DynamicQuantizeLSTM and MatMulBnb4, compiled and saved, against ONNX Runtime."""

import numpy as np
import pytest
from ops.nn.harness import Fixed, check, model_of, peer, random, run
from ops.peer import check_model, saved

import glassine
from glassine.errors import GlassineError

MICROSOFT = {"domain": "com.microsoft", "opset": 17}


def lstm_inputs(ways=1, per_channel=False, dtype=np.int8, optional="", lengths=(5, 2, 4), hold=Fixed):
    """Weights have 7 bits, because ONNX Runtime's products of bytes saturate on some CPUs."""
    middle, shape = (0 if dtype is np.int8 else 64), ((ways, 16) if per_channel else (ways,))
    w, r = (hold((random(ways, depth, 16, dtype=np.int8) // 2 + middle).astype(dtype)) for depth in (6, 4))
    scales = [hold(np.abs(random(*shape, seed=seed)) / 200 + 0.002) for seed in (1, 2)]
    zero = Fixed(np.full(shape, middle, dtype))
    extras = {
        "b": hold(random(ways, 32)),
        "l": np.int32(lengths),
        "h": random(ways, 3, 4, seed=3),
        "c": random(ways, 3, 4, seed=4),
        "p": hold(random(ways, 12)),
    }
    given = [x if letter in optional else None for letter, x in extras.items()]
    return random(5, 3, 6), w, r, *given, scales[0], zero, scales[1], zero


def check_lstm(inputs, outputs=3, **options):
    model, feed = model_of("DynamicQuantizeLSTM", inputs, outputs=outputs, hidden_size=4, **MICROSOFT, **options)
    check_model(model, feed, atol=1e-4)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("optional", "per_channel", "dtype", "symbolic"),
    [("", False, np.int8, True), ("bhcp", True, np.uint8, False), ("blhcp", True, np.int8, True)],
)
def test_quantized_lstm(direction, optional, per_channel, dtype, symbolic):
    inputs = lstm_inputs(1 + (direction == "bidirectional"), per_channel, dtype, optional)
    check_lstm(inputs, direction=direction, symbolic=symbolic)


def test_quantized_lstm_with_short_and_empty_sequences():
    check_lstm(lstm_inputs(2, optional="blhc", lengths=(1, 0, 3)), direction="bidirectional")


def test_quantized_lstm_with_only_its_last_state():
    """No lengths here: without its first output, ONNX Runtime lets stale rows into the range of the hidden state."""
    check_lstm(lstm_inputs(2, optional="bhc"), ["", "h"], direction="bidirectional")


def test_quantized_lstm_with_weights_as_inputs():
    check_lstm(lstm_inputs(optional="bp", hold=np.asarray), outputs=1, symbolic=True)


@pytest.mark.parametrize(
    "attributes",
    [
        {"clip": 0.4},
        {"input_forget": 1},
        {"activations": ["HardSigmoid", "Softsign", "Relu"], "activation_alpha": [0.3], "activation_beta": [0.4]},
    ],
    ids=lambda attributes: next(iter(attributes)),
)
def test_quantized_lstm_attributes(attributes):
    check_lstm(lstm_inputs(optional="bp"), **attributes)


def test_quantized_lstm_refuses_misfits():
    inputs = lstm_inputs()
    with pytest.raises(GlassineError, match="zero point for R"):
        run("DynamicQuantizeLSTM", *inputs[:-1], **MICROSOFT)
    with pytest.raises(GlassineError, match="W has size 1 on axis 0"):
        run("DynamicQuantizeLSTM", *inputs, direction="bidirectional", **MICROSOFT)
    with pytest.raises(GlassineError, match=r"(?s)DynamicQuantizeLSTM.*out of range"):
        run("DynamicQuantizeLSTM", *lstm_inputs(optional="l", lengths=(6, 1, 1)), **MICROSOFT)


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize(
    ("batch", "columns", "depth", "block"),
    [((3,), 4, 32, 16), ((2, 3), 5, 13, 16), ((), 3, 7, 64), ((1,), 520, 256, 64)],
)
def test_bitsandbytes_product(quant_type, batch, columns, depth, block):
    count = columns * depth
    codes, scales = random((count + 1) // 2, dtype=np.uint8), np.abs(random(-(-count // block)))
    inputs = random(*batch, depth), Fixed(codes), Fixed(scales)
    attributes = {"K": depth, "N": columns, "block_size": block, "quant_type": quant_type}
    check_model(*model_of("MatMulBnb4", inputs, symbolic=True, **MICROSOFT, **attributes), atol=1e-4)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"quant_type": 2}, "quant_type"), ({"N": 3}, "bytes"), ({"block_size": 32}, "scales"), ({"K": 8}, "features")],
)
def test_bitsandbytes_product_refuses_misfits(wrong, message):
    attributes = {"K": 16, "N": 2, "block_size": 16, "quant_type": 1} | wrong
    with pytest.raises(GlassineError, match=message):
        run("MatMulBnb4", random(1, 16), random(16, dtype=np.uint8), random(2), **MICROSOFT, **attributes)


def test_bitsandbytes_product_without_transposing():
    """ONNX Runtime has no right answer for this on the CPU, so the weights are read off the usual product."""
    packed = Fixed(random(72, dtype=np.uint8)), Fixed(random(9))
    attributes = {"K": 24, "N": 6, "block_size": 16, "quant_type": 1, **MICROSOFT}
    (weights,) = peer("MatMulBnb4", np.eye(24, dtype=np.float32), *packed, **attributes)
    check("MatMulBnb4", random(2, 6), *packed, expected=[random(2, 6) @ weights.T], transB=0, **attributes)


def test_bitsandbytes_weights_are_unpacked_before_the_run_but_not_in_a_file():
    inputs = random(2, 512), Fixed(random(512 * 256, dtype=np.uint8)), Fixed(random(512 * 8))
    model, _ = model_of("MatMulBnb4", inputs, K=512, N=512, block_size=64, quant_type=0, **MICROSOFT)
    assert len(glassine.compile(model).plan.steps) == 1
    assert saved(model).ByteSize() < 1.1 * model.ByteSize()
