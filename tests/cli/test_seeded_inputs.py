import math

import numpy as np
import pytest

import glassine
from glassine import ir, ops
from glassine.dtypes import TensorType, f32, i64, u8
from glassine.errors import InputError
from glassine.insight.agreement import Standard, relative_error
from glassine.insight.feeds import seeded_feed


def test_a_text_model_gets_known_tokens_a_full_mask_and_a_length_that_it_can_take():
    words, positions = np.ones((50, 4), np.float32), np.ones((20, 4), np.float32)

    def model(ids, attention_mask, token_type_ids, input_lengths):
        seen = ops.Slice(positions, [0], ops.Shape(ids, start=1), [0])
        return ops.Gather(words, ops.Identity(ids)) + seen

    text = i64["batch", "length"]
    graph = ir.trace(model, ids=text, attention_mask=text, token_type_ids=text, input_lengths=i64["batch"])
    feed = seeded_feed(graph)
    assert {name: x.shape for name, x in feed.items()} == dict.fromkeys(feed, (1, 20)) | {"input_lengths": (1,)}
    assert 25 < feed["ids"].max() < 50
    assert (feed["attention_mask"].min(), feed["token_type_ids"].max(), feed["input_lengths"][0]) == (1, 0, 20)


def test_an_image_gets_the_channels_of_its_first_convolution():
    graph = ir.trace(lambda x: ops.Conv(x, np.ones((2, 5, 3, 3), np.float32)), x=f32["n", "c", "h", "w"])
    assert seeded_feed(graph)["x"].shape == (1, 5, 224, 224)


def test_a_signal_is_long_enough_to_leave_no_tensor_empty():
    graph = ir.trace(lambda x: ops.Conv(x, np.ones((1, 1, 192), np.float32), strides=[128]), x=f32[1, 1, "t"])
    assert seeded_feed(graph)["x"].shape == (1, 1, 192)


def test_a_scalar_picks_a_branch_and_the_sizes_suit_that_branch(write_model):
    model = write_model("""g (float[?, ?] sound, float[2, ?, 576] state, int64 rate) => (float[?, ?, ?] y)
        <int64 usual = {16000}> {
        is_usual = Equal(rate, usual)
        y = If(is_usual) <
            then_branch = a () => (float[?, ?, ?] p) { p = Add(sound, state) },
            else_branch = b () => (float[?, ?, ?] q) { q = Neg(state) }>
    }""")
    feed = seeded_feed(glassine.load(model))
    assert (feed["rate"], feed["sound"].shape, feed["state"].shape) == (16000, (1, 576), (2, 1, 576))


def test_seeded_inputs_follow_the_sizes_of_given_ones_and_leave_them_alone(write_model):
    graph = glassine.load(write_model("g (float[n, k] a, float[m, k] b) => (float[n, k] y) { y = Add(a, b) }"))
    given = np.zeros((4, 7), np.float32)
    feed = seeded_feed(graph, {"a": given})
    assert feed["a"] is given
    assert feed["b"].shape == (4, 7)


def test_an_input_with_a_default_keeps_it(write_model):
    graph = "g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }"
    assert list(seeded_feed(glassine.load(write_model(graph)))) == ["x"]


def test_an_input_of_unknown_rank_needs_a_shape():
    graph = ir.trace(lambda x: ops.Identity(x), x=TensorType(u8, None))
    with pytest.raises(InputError, match='what shape input "x" has'):
        seeded_feed(graph)
    assert seeded_feed(graph, shapes={"x": (2, 3)})["x"].shape == (2, 3)


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        (np.array([3, 4.5]), np.array([3, 4.0]), 0.1),
        (np.array([3e300, 4.5e300]), np.array([3e300, 4e300]), 0.1),
        (np.array([0, 0.5]), np.zeros(2), 0.5),
        (np.array([np.nan, -np.inf, 1]), np.array([np.nan, -np.inf, 1]), 0),
        (np.array([np.nan]), np.array([1.0]), math.inf),
        (np.zeros(2), np.zeros((1, 2)), math.inf),
        (np.zeros(0), np.zeros(0), 0),
        (np.array(["a"], object), np.array(["b"], object), math.inf),
        ([{"a": 1.0, "b": 3.0}], [{"a": 1.0, "b": 2.0}], 0.5),
        ([np.ones(1)], [], math.inf),
    ],
)
def test_relative_error(found, expected, error):
    assert relative_error(found, expected) == pytest.approx(error)


def test_only_a_model_that_really_draws_numbers_is_excused():
    def verdict(function):
        return Standard.of(ir.trace(function, x=f32[3])).verdict(0.5)

    assert verdict(lambda x: ops.Dropout(x)) == "different"
    assert verdict(lambda x: ops.Dropout(x, 0.5, np.array(True))) == "not comparable"
    assert verdict(lambda x: ops.RandomNormalLike(x)) == "not comparable"
