"""The kernels of language models, and streams that carry their caches."""

import numpy as np
import pytest
from native import assert_close, check, weights

import glassine
from glassine import ops
from glassine.dtypes import f32, i4, i8, i32, i64, u4, u8
from glassine.errors import InputError, OptionError, RunError
from glassine.ir import interpret, trace
from glassine.lower.auction import preferring
from glassine.ops.nn.microsoft_attention import GroupQueryAttention
from glassine.ops.nn.microsoft_quantized import GatherBlockQuantized, MatMulNBits


def random_bytes(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def product(bits, block, zero_points, level, depth=75, columns=37):
    blocks = -(-depth // block)
    scales = weights(columns, blocks)
    if zero_points is None:  # such scales are stored in 16 bits
        scales = (scales.view(np.uint32) >> 16 << 16).view(np.float32)
    zeros = {None: None, "packed": random_bytes(columns, -(-blocks * bits // 8)), "real": weights(columns, blocks) + 7}
    given = random_bytes(columns, blocks, block * bits // 8), scales, zeros[zero_points], None, weights(columns)
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    return lambda a: ops.Relu(MatMulNBits(a, *given, **attributes))


FORMATS = [(4, 32, None), (8, 16, "packed"), (4, 64, "real"), (2, 16, "packed")]


@pytest.mark.parametrize(("bits", "block", "zero_points"), FORMATS[:2])
def test_packed_product_in_float(each_target, bits, block, zero_points):
    (step,) = check(product(bits, block, zero_points, 0), [{"n": n} for n in (0, 1, 5, 140)], a=f32["n", 75])
    assert step.detail == f"GEMM over {bits}-bit weights, with f32 activations"


@pytest.mark.parametrize(("bits", "block", "zero_points"), FORMATS)
def test_rounding_activations_loses_nothing_but_their_rounding(each_target, bits, block, zero_points):
    graph = trace(product(bits, block, zero_points, 4), a=f32[2, "n", 75])
    with preferring("blockwise"):
        model = glassine.compile(graph)
    assert [step.detail for step in model.plan.steps] == [f"GEMM over {bits}-bit weights, with int8 activations"]
    for rows in (1, 2, 70):
        a = random_bytes(2, rows, 75).clip(1) - np.float32(128)
        a[..., ::block] = -127  # so every block is whole multiples of its scale
        a *= np.exp2(np.arange(75) // block, dtype=np.float32)
        a[0, 0, :block] = 0
        assert_close(*(next(iter(outputs.values())) for outputs in (model.run({"a": a}), interpret(graph, {"a": a}))))


def test_a_broadcast_vector_is_rounded_only_up_to_its_length():
    (step,) = check(lambda a: product(4, 32, None, 4)(ops.Expand(a, [75])), a=f32[1])
    assert step.detail.endswith("int8 activations")


def test_a_nan_survives_the_rounding_of_activations():
    a = np.ones((2, 75), np.float32)
    a[1, 40] = np.nan
    (y,) = glassine.compile(trace(product(4, 32, None, 4), a=f32[2, 75])).run({"a": a}).values()
    assert np.isnan(y).sum(1).tolist() == [0, 37]


@pytest.mark.parametrize(("dtype", "bits"), [(u8, 4), (u8, 8), (i4, 4), (u4, 4), (i8, 8)], ids=str)
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_gather_from_a_packed_table(dtype, bits, has_zero_points):
    each = 8 // bits if dtype is u8 else 1
    data, zeros = (random_bytes(7, -(-width // each)).view(np.int8).astype(dtype.numpy) for width in (42, 3))

    def look_up(indices):
        given = weights(7, 3), zeros if has_zero_points else None
        return GatherBlockQuantized(data, indices, *given, bits=bits, block_size=16)

    (step,) = check(look_up, [{"n": 20}], indices=i64[2, "n"])
    assert step.detail == f"gather from a {bits}-bit table"


def test_a_table_that_is_computed_stays_packed_too():
    def look_up(data, indices):
        return GatherBlockQuantized(ops.Reshape(data, [7, 32]), indices, weights(7, 2), block_size=32)

    (step,) = check(look_up, data=u8[7, 2, 16], indices=i32[9])
    assert step.detail == "gather from a 4-bit table"


def decoder(heads=6, shared=2, width=20, packed=True, pairs=8, past=True, **attributes):
    """One attention layer, with the inputs that ONNX Runtime's model builder gives it."""
    angles = weights(300, pairs)

    def layer(x, mask, past_key=None, past_value=None):
        last = ops.Cast(ops.ReduceSum(mask, [1], keepdims=0) - 1, to=i32)
        total = ops.Cast(ops.Gather(ops.Shape(mask), np.int64(1)), to=i32)
        parts = (
            (x, None, None) if packed else ops.Split(x, [n * width for n in (heads, shared, shared)], axis=2, outputs=3)
        )
        given = *parts, past_key, past_value, last, total, np.cos(angles), np.sin(angles)
        results = GroupQueryAttention(*given, num_heads=heads, kv_num_heads=shared, outputs=3, **attributes)
        return dict(zip(("y", "present_key", "present_value"), results))

    caches = dict.fromkeys(("past_key", "past_value") * past, f32["batch", shared, "past", width])
    return trace(layer, x=f32["batch", "new", (heads + 2 * shared) * width], mask=i64["batch", "total"], **caches)


def feed_of(graph, new, lengths, room=None, seed=0):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    feed = {"x": weights(len(lengths), new, graph.inputs[0].shape[2], seed=seed), "mask": mask}
    for index, cache in enumerate(graph.inputs[2:] if room is not None else ()):
        feed[cache.name] = weights(len(lengths), cache.shape[1], room, cache.shape[3], seed=index)
    return feed


LAYERS = {
    "rotary": {"do_rotary": 1},
    "windowed": {"heads": 2, "width": 72, "local_window_size": 3, "softcap": 2.0, "scale": 0.3, "packed": False},
    "interleaved": {"heads": 5, "shared": 1, "do_rotary": 1, "rotary_interleaved": 1, "pairs": 10, "causal": 0},
}


@pytest.mark.parametrize("kind", LAYERS)
def test_attention_over_a_cache(each_target, kind):
    graph = decoder(**LAYERS[kind])
    model = glassine.compile(graph)
    assert model.plan.steps[-1].detail == "attention over a copy of its cache"
    for new, lengths, room in [(9, [9, 4], 0), (1, [38, 5], 37), (3, [21], 18), (1, [6], 40)]:
        feed = feed_of(graph, new, lengths, room)
        for found, expected in zip(model.run(feed).values(), interpret(graph, feed).values(), strict=True):
            assert_close(found, expected)


def test_attention_without_a_past():
    graph = decoder(past=False)
    feed = feed_of(graph, 5, [5])
    assert_close(glassine.compile(graph).run(feed)["y"], interpret(graph, feed)["y"])


def test_lengths_that_lead_outside_the_cache_are_refused():
    graph = decoder(do_rotary=1)
    model = glassine.compile(graph)
    with pytest.raises(RunError, match="gives a text 2 tokens"):
        model.run(feed_of(graph, 3, [7, 2], 4))
    with pytest.raises(RunError, match="gives a text 63 tokens"):
        model.run(feed_of(graph, 3, [7], 4) | {"mask": np.full((1, 7), 9)})
    with pytest.raises(RunError, match="position 300 is outside the rotary tables"):
        model.run(feed_of(graph, 1, [301], 300))


CARRY = {"present_*": "past_*"}


@pytest.mark.parametrize("backend", ["jit", "reference"])
def test_a_stream_gives_what_feeding_the_cache_back_gives(backend):
    graph = decoder(do_rotary=1)
    stream, model, total = glassine.Stream(graph, CARRY, backend=backend), glassine.compile(graph), 0
    assert [port.name for port in stream.inputs] == ["x", "mask"]
    past = {name: value for name, value in feed_of(graph, 1, [1, 1], 0).items() if name.startswith("past")}
    for new in (3, 1, 1, 59, 1, 1, 200, 1):
        total += new
        feed = feed_of(graph, new, [total] * 2, seed=total)
        expected = model.run(feed | past)
        past = {"past_key": expected["present_key"], "past_value": expected["present_value"]}
        # A list has no shape to guess from, so a long one is run again once the cache has grown.
        found = stream.run(feed | {"mask": feed["mask"].tolist()})
        assert list(found) == ["y"]
        assert_close(found["y"], expected["y"])


def test_a_cache_stays_where_it_is():
    graph = decoder()
    stream = glassine.Stream(graph, CARRY)
    stream.run(feed_of(graph, 2, [2]))
    cache = stream._state["past_key"]
    stream.run(feed_of(graph, 1, [3]))
    assert stream._state["past_key"] is cache
    assert cache[0, 0].any(1).sum() == 3


def test_forks_resets_and_given_caches():
    graph = decoder(do_rotary=1)
    stream, first, second = glassine.Stream(graph, CARRY), feed_of(graph, 1, [5], 4), feed_of(graph, 1, [6], seed=1)
    before = first["past_key"].copy()
    assert_close(stream.run(first)["y"], interpret(graph, first)["y"])
    np.testing.assert_array_equal(first["past_key"], before)
    fork = stream.fork()
    stream.run(feed_of(graph, 6, [6], seed=2))
    other = fork.run(second)["y"]
    stream.reset()
    stream.run(first)
    np.testing.assert_array_equal(stream.run(second)["y"], other)


def test_a_run_that_fails_does_not_count():
    graph = decoder()
    stream, feed = glassine.Stream(graph, CARRY), feed_of(graph, 2, [2])
    with pytest.raises(glassine.GlassineError):
        stream.run(feed | {"mask": np.ones((3, 2), np.int64)})
    assert_close(stream.run(feed)["y"], interpret(graph, feed_of(graph, 2, [2], 0))["y"])


def test_any_output_can_be_carried():
    graph = trace(lambda x, state: {"y": x * 2.0 + state, "next": x + state}, x=f32["n", 2], state=f32["n", 2])
    stream = glassine.Stream(graph, {"next": "state"})
    assert [stream.run({"x": np.ones((3, 2), np.float32)})["y"][2, 1] for _ in range(3)] == [2, 3, 4]
    with pytest.raises(InputError, match='lacks input "x"'):
        stream.run({})
    with pytest.raises(InputError, match="a feed is a dict"):
        stream.run(None)


@pytest.mark.parametrize(
    ("carry", "message"),
    [
        ({"presnt_key": "past_key"}, 'no output "presnt_key"'),
        ({"present_*": "old_*"}, 'no input "old_key"'),
        ({"present_*": "past_key"}, "two outputs"),
        (["y"], "must be a dict"),
    ],
)
def test_pairs_that_do_not_exist_are_refused(carry, message):
    with pytest.raises(OptionError, match=message):
        glassine.Stream(decoder(), carry)
