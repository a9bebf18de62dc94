"""Padded batches run on their real tokens alone, and give what the model gives."""

import numpy as np
import pytest
from native import assert_close, weights
from plan_check import PlanCheck

import glassine
from glassine import ops
from glassine.dtypes import boolean, f32, i64
from glassine.errors import OptionError
from glassine.insight import check, explain
from glassine.ir import interpret, trace
from glassine.ops.spelling import extents, positions, reshape
from glassine.runtime import Observer

WIDTH, HEADS, LOWEST = 16, 2, np.finfo(np.float32).min
PATTERNS = ["1111111", "1110000", "0000111", "0101100", "0000000", "1000000", "0000001"]


def keys(mask):
    return ops.Unsqueeze(mask, [1, 2])


def causal(mask):
    length = extents(mask)[1]
    return ops.And(
        ops.LessOrEqual(positions(mask, length), positions(mask, length, 1)), ops.Cast(keys(mask), to=boolean)
    )


MASKS = {
    "additive": lambda scores, mask: scores + (1.0 - ops.Cast(keys(mask), to=f32)) * -10000.0,
    "lowest": lambda scores, mask: scores + (1.0 - ops.Cast(keys(mask), to=f32)) * LOWEST,
    "where": lambda scores, mask: ops.Where(ops.Equal(keys(mask), 0), np.float32(-np.inf), scores),
    "causal": lambda scores, mask: scores + ops.Where(causal(mask), np.float32(0), LOWEST),
}


def encode(x, mask, masked=MASKS["lowest"], layers=2):
    """Layers with a table by position, flat products and a gate, as exporters write them."""
    batch, length = extents(mask)
    if x.dtype is i64:
        x = ops.Gather(weights(11, WIDTH), x)
    table = ops.Cos(ops.Cast(positions(x, length, 1), to=f32) * weights(WIDTH // HEADS))
    for seed in range(0, 10 * layers, 10):
        parts = (
            ops.Reshape(x @ (weights(WIDTH, WIDTH, seed=seed + i) / 4), [0, 0, HEADS, WIDTH // HEADS]) for i in range(3)
        )
        q, k, v = (ops.Transpose(part, perm=(0, 2, 1, 3)) for part in parts)
        scores = masked((q * table) @ ops.Transpose(k, perm=(0, 1, 3, 2)), mask)
        mixed = ops.Transpose(ops.Softmax(scores, axis=-1) @ v, perm=(0, 2, 1, 3))
        flat = reshape(mixed, batch * length, WIDTH) @ (weights(WIDTH, 2 * WIDTH, seed=seed + 4) / 4)
        gate, up = ops.Split(reshape(flat, batch, length, 2 * WIDTH), axis=2, outputs=2)
        x = ops.LayerNormalization(x + ops.Sigmoid(gate) * up, weights(WIDTH, seed=seed + 5))
    return x


def weighted(x, mask):
    return ops.Expand(ops.Cast(ops.Unsqueeze(mask, [2]), to=f32), ops.Shape(x))


def last_real(x, mask):
    last = ops.ArgMax(mask, axis=1, select_last_index=1)
    return ops.GatherND(x, ops.Concat(positions(x, extents(x)[0], 1), last, axis=1))


HEADS_ON_TOP = {
    "first": lambda x, mask: ops.Gather(x, np.array(0), axis=1),
    "last": lambda x, mask: ops.Slice(x, [-1], [2**62], [1]),
    "last real": last_real,
    "sum": lambda x, mask: ops.ReduceSum(x * weighted(x, mask), [1]),
    "max": lambda x, mask: ops.ReduceMax(ops.Where(ops.Equal(ops.Unsqueeze(mask, [2]), 0), -1e9, x), [1]),
    "nothing": lambda x, mask: x,
    "plain mean": lambda x, mask: ops.ReduceMean(x, [1]),
}


def graph_of(head, masked="lowest", shape=("b", "n"), x=None):
    def function(x, mask):
        return HEADS_ON_TOP[head](encode(x, mask, MASKS[masked]), mask)

    return trace(function, x=x or i64[shape], mask=i64[shape])


def feed_of(patterns, stretch=1):
    mask = np.array([[int(bit) for bit in pattern] for pattern in patterns]).repeat(stretch, axis=1)
    return {"x": np.random.default_rng(0).integers(11, size=mask.shape), "mask": mask}


def packed_rows(model, feed):
    """Run the model, and return its result and how many tokens it kept."""
    counts = []

    class Counter(Observer):
        def stop(self, running):
            counts.append(next(iter(running.outputs.values())).shape[1])

    class Finder(Observer):
        def start(self, running):
            [*(x for x in running.operators if x.step.operator == "FindSpans")][-1].attach(Counter())

    return model.run(feed, observers=[Finder()])["y"], *counts


def is_packed(model):
    return any(step.operator == "PackedAttention" for step in model.plan.steps)


@pytest.mark.parametrize(
    ("head", "masked"),
    [
        ("first", "additive"),
        ("first", "where"),
        ("last", "causal"),
        ("last real", "causal"),
        ("sum", "lowest"),
        ("max", "lowest"),
    ],
)
def test_padding_that_reaches_no_output_is_skipped(head, masked):
    graph = graph_of(head, masked)
    model = glassine.compile(graph, threads=2)
    assert is_packed(model)
    assert all(step.kind != "numpy" for step in model.plan.steps)
    # Adding -10000 to a whole row rounds its scores to three decimals.
    tolerance = 5e-3 if masked == "additive" else 1e-4
    for feed in (feed_of(PATTERNS), feed_of(PATTERNS[1:5], stretch=43), feed_of(["1"])):
        assert_close(model.run(feed, observers=[PlanCheck()])["y"], interpret(graph, feed)["y"], tolerance)
    assert packed_rows(model, feed_of(["1111111", "1100000"] if head != "last" else ["1111111", "0000011"]))[1] == 9


def test_a_sample_does_not_depend_on_its_batch():
    model, feed = glassine.compile(graph_of("first"), threads=2), feed_of(PATTERNS, stretch=9)
    together = model.run(feed)["y"]
    for i in range(len(PATTERNS)):
        assert (model.run({name: x[i : i + 1] for name, x in feed.items()})["y"] == together[i]).all()
    assert model.run({name: x[:0] for name, x in feed.items()})["y"].shape == (0, WIDTH)


@pytest.mark.parametrize(
    ("masked", "shape", "precision"),
    [
        ("where", ("b", "n"), "f32"),
        ("causal", (7, 70), "f32"),
        ("lowest", (1, 70), "int8"),
        ("lowest", ("b", "n"), "bf16"),
    ],
)
@pytest.mark.filterwarnings("ignore:this CPU lacks")
def test_skip_gives_zeros_at_padded_positions(masked, shape, precision):
    graph, feed = graph_of("nothing", masked, shape), feed_of(PATTERNS[3:4] if shape[0] == 1 else PATTERNS, stretch=10)
    model = glassine.compile(graph, padding="skip", precision=precision)
    found, real = model.run(feed)["y"], feed["mask"] == 1
    assert is_packed(model)
    assert (found[~real] == 0).all()
    assert_close(found[real], interpret(graph, feed)["y"][real], 1e-4 if precision == "f32" else 0.15)


@pytest.mark.parametrize(
    ("head", "options", "reason"),
    [
        ("nothing", {}, 'in the output "y"; padding="skip"'),
        ("plain mean", {"padding": "skip"}, "ReduceMean"),
        ("nothing", {"padding": "skip", "strict": True}, "strict=True"),
    ],
)
def test_explain_says_why_padding_is_computed(head, options, reason):
    graph, feed = graph_of(head), feed_of(PATTERNS)
    model = glassine.compile(graph, **options)
    assert_close(model.run(feed)["y"], interpret(graph, feed)["y"], 1e-4)
    assert not is_packed(model)
    assert reason in str(explain(model))


def test_a_weak_mask_lets_huge_raw_inputs_through_as_the_model_does():
    graph = graph_of("first", "additive", x=f32["b", "n", WIDTH])
    feed = feed_of(["1110000"]) | {"x": weights(1, 7, WIDTH)}
    feed["x"][0, 3:] *= 1e6
    assert_close(glassine.compile(graph).run(feed)["y"], interpret(graph, feed)["y"], 1e-3)


def test_capture_check_and_explain_answer_under_the_names_of_the_model():
    graph, feed = graph_of("first"), feed_of(PATTERNS[:4])
    model, plain = glassine.compile(graph), glassine.compile(graph, backend="reference")
    found, expected = (each.run(feed, capture="LayerNormalization*") for each in (model, plain))
    assert len(expected) == 3
    for name, value in expected.items():
        assert_close(found[name], value, 1e-4)
    assert check(model, feed).ok
    assert all(story.fate.status == "step" for story in explain(model, "MatMul*").stories)
    assert all(story.fate.status != "lost" for story in explain(model, "*").stories)
    assert explain(model).padding == ('The padding that "mask" marks is skipped in 2 layers.',)


def test_explain_lists_what_the_plan_assumes():
    model = glassine.compile(trace(lambda x, y: x + y, x=f32["n"], y=f32["m"]))
    (assumption,) = explain(model).assumptions
    assert "n == m" in assumption
    assert assumption in str(explain(model))


def test_an_unknown_padding_is_refused():
    with pytest.raises(OptionError, match='padding must be one of "keep", "skip"'):
        glassine.compile(graph_of("first"), padding="drop")
