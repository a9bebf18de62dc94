"""Layers that carry a state."""

import numpy as np
import pytest
from ops.nn.harness import check, peer, random, run

from glassine.errors import GlassineError

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def operands(cell, directions=1, lengths=None):
    width = GATES[cell] * 5
    weights = [random(directions, width, 2), random(directions, width, 5), random(directions, 2 * width)]
    inputs = [random(4, 3, 2), *weights, lengths and np.int32(lengths), random(directions, 3, 5)]
    return inputs + [random(directions, 3, 5, seed=1), random(directions, 15)] * (cell == "LSTM")


def options(cell):
    return {"hidden_size": 5, "outputs": 2 + (cell == "LSTM"), "atol": 1e-4}


@pytest.mark.parametrize("cell", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, [4, 0, 2]])
def test_directions_and_lengths(cell, direction, lengths):
    check(cell, *operands(cell, 1 + (direction == "bidirectional"), lengths), direction=direction, **options(cell))


@pytest.mark.parametrize(
    ("cell", "attributes"),
    [
        *((cell, {"clip": 0.5}) for cell in GATES),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"activations": ["HardSigmoid", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4]}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"activations": ["Sigmoid", "LeakyRelu", "Elu"], "activation_alpha": [0.1, 0.7]}),
    ],
)
def test_options(cell, attributes):
    check(cell, *operands(cell), **attributes, **options(cell))


@pytest.mark.parametrize("cell", GATES)
def test_the_batch_may_come_first(cell):
    inputs, attributes = operands(cell, 2)[:6], {"hidden_size": 5, "direction": "bidirectional", "outputs": 2}
    y, last = peer(cell, *inputs, **attributes)
    inputs[0], inputs[5] = inputs[0].swapaxes(0, 1), inputs[5].swapaxes(0, 1)
    check(cell, *inputs, layout=1, expected=[y.transpose(2, 0, 1, 3), last.swapaxes(0, 1)], atol=1e-4, **attributes)


def test_no_steps_leave_the_state_as_it_was():
    x, *rest = operands("LSTM")
    check("LSTM", x[:0], *rest, expected=[random(0, 1, 3, 5), *rest[4:6]], **options("LSTM"))


@pytest.mark.parametrize("index", range(1, 8))
def test_every_operand_must_fit(index):
    inputs = operands("LSTM", lengths=[1, 2, 3])
    inputs[index] = inputs[index][..., 1:]
    with pytest.raises(GlassineError, match="is needed"):
        run("LSTM", *inputs, hidden_size=5)


def test_lengths_must_lie_within_the_sequence():
    with pytest.raises(GlassineError, match="sequence_lens"):
        run("GRU", *operands("GRU", lengths=[1, 5, 2]), hidden_size=5)


@pytest.mark.parametrize("cut", [0, 1, 5])
def test_a_causal_convolution_resumes_from_its_state(cut):
    x, w, bias, attributes = random(2, 3, 7), random(3, 1, 3), random(3), {"dilation": 2, "outputs": 2, "opset": 29}
    (whole,) = peer("Conv", x, w, bias, group=3, dilations=[2], pads=[4, 0])
    _, state = run("CausalConvWithState", x[..., :cut], w, bias, **attributes)
    check("CausalConvWithState", x[..., cut:], w, bias, state, expected=[whole[..., cut:], x[..., 3:]], **attributes)


def test_plain_linear_attention_is_causal_attention_without_softmax():
    q, k, v = random(2, 5, 3), random(2, 5, 3, seed=1), random(2, 5, 4)
    expected = [np.tril(q @ k.swapaxes(1, 2)) @ v, (k.swapaxes(1, 2) @ v)[:, None]]
    attributes = {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear", "scale": 1.0}
    check("LinearAttention", q, k, v, expected=expected, outputs=2, opset=29, **attributes)
