"""Ordinary inputs keep a plan's assumptions, a failed one is paid for once, and sizes cost in step with the graph."""

import logging

import numpy as np
import pytest
from ops.nn.harness import peer_run, random
from ops.peer import parse

import glassine
from glassine import dims
from glassine.api.recipe import Recipe
from glassine.cache import toolchain
from glassine.runtime.plan import NativeStep

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] minus = {-1}, int64[1] three = {3},
    int64[1] eight = {8}, int64[1] middle = {200}, int64[1] end = {9223372036854775807}>"""

IDIOMS = {
    "dividing by the last element": "last = Slice(x, minus, end)  y = Div(x, last)",
    "broadcasting what a clamp leaves": "k = Min(n, one)  head = Slice(x, zero, k)  y = Add(x, head)",
    "a table read from its middle": """
        size = Add(middle, middle)  table = Expand(eight, size)  a = Sub(middle, n)
        part = Slice(table, a, middle)  real = Cast<to=1>(part)  y = Add(x, real)""",
    "rolling a padded axis": """
        negative = Neg(n)  extra = Mod(negative, eight)  pads = Concat<axis=0>(zero, extra)  padded = Pad(x, pads)
        a = Slice(padded, three, end)  b = Slice(padded, zero, three)  rolled = Concat<axis=0>(a, b)
        total = Add(rolled, padded)  y = Slice(total, zero, n)""",
    "dropping a remainder from the end": "extra = Mod(n, eight)  stop = Neg(extra)  y = Slice(x, zero, stop)",
    "counting with NonZero": """
        ones = ConstantOfShape<value = int64[1] {1}>(n)  places = NonZero(ones)  flat = Squeeze(places, zero)
        real = Cast<to=1>(flat)  y = Mul(x, real)""",
}


def model_of(body):
    return parse(f"g (float[length] x) => (float[?] y) {CONSTANTS} {{ n = Shape(x) {body} }}")


@pytest.fixture
def compiles(monkeypatch):
    """Whether each compile so far was of a general plan."""
    made, compile_ = [], Recipe._compile

    def counted(self, general, *others):
        made.append(general)
        return compile_(self, general, *others)

    monkeypatch.setattr(Recipe, "_compile", counted)
    return made


@pytest.mark.parametrize("idiom", IDIOMS)
def test_ordinary_inputs_need_one_plan(idiom, compiles):
    source = model_of(IDIOMS[idiom])
    model = glassine.compile(source)
    assert all(isinstance(step, NativeStep) and not step.binds for step in model.plan.walk())
    for length in (1, 2, 7, 8, 33, 200):
        feed = {"x": random(length)}
        np.testing.assert_allclose(model.run(feed)["y"], peer_run(source, feed)[0], rtol=1e-6, strict=True)
    assert compiles == [False]


@pytest.mark.parametrize("idiom", IDIOMS)
def test_an_empty_input_still_runs(idiom):
    assert glassine.compile(model_of(IDIOMS[idiom])).run({"x": random(0)})["y"].shape == (0,)


def test_a_failed_assumption_is_named_and_compiled_for_once(compiles, caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(toolchain, "is_as_imported", lambda: True)
    source = parse("g (float[n] a, float[m] b) => (float[n] y) { [sum] y = Add(a, b) }").SerializeToString()
    feed = {"a": random(3), "b": random(1)}
    with caplog.at_level(logging.INFO, "glassine"):
        for model in (glassine.compile(source), glassine.compile(source)):
            for _ in range(2):
                np.testing.assert_array_equal(model.run(feed)["y"], feed["a"] + feed["b"])
    assert compiles == [False, True]
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]
    assert all('assumes n == m at Add "sum", but this run has 3 and 1' in line for line in caplog.messages)


def test_nested_sizes_cost_in_step_with_the_graph(monkeypatch):
    """Each layer's size holds the one before several times, so as a tree the last would have billions of leaves."""

    def costs(depth):
        layers = " ".join(
            f"""n{i} = Shape(x{i})  rest{i} = Mod(n{i}, three)  cut{i} = Sub(one, rest{i})
            part{i} = Slice(x{i}, cut{i}, end)  both{i} = Concat<axis=0>(part{i}, x{i})
            x{i + 1} = Slice(both{i}, one, middle)"""
            for i in range(depth)
        )
        source, made = model_of(f"x0 = Identity(x) {layers} y = Neg(x{depth})"), []
        with monkeypatch.context() as patch:
            initialise = dims.Apply.__init__
            patch.setattr(dims.Apply, "__init__", lambda *given: made.append(initialise(*given)))
            model = glassine.compile(source)
        return len(made), len(model._compiled.program.instructions)

    short, long = costs(12), costs(24)
    assert all(b <= 2.5 * a for a, b in zip(short, long))
