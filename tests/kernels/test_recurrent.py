import numpy as np
import pytest
from native import check, weights

import glassine
from glassine.dtypes import f32, i32
from glassine.ir import interpret, trace
from glassine.ops import GRU, LSTM, RNN

RUNS = [{"t": t, "n": n} for t, n in [(1, 1), (5, 2), (3, 13), (0, 2), (2, 0)]]
UNITS = 21


def parameters(gates, ways):
    shapes = (ways, gates * UNITS, 7), (ways, gates * UNITS, UNITS), (ways, 2 * gates * UNITS)
    return [weights(*shape, seed=seed) / 4 for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    ("cell", "gates", "attributes"),
    [
        (RNN, 1, {"direction": "reverse", "activations": ["Relu"]}),
        (GRU, 3, {}),
        (GRU, 3, {"direction": "bidirectional", "linear_before_reset": 1}),
        (LSTM, 4, {"direction": "bidirectional", "clip": 0.5}),
        (LSTM, 4, {"layout": 1, "input_forget": 1}),
    ],
)
def test_layers_match_the_reference(cell, gates, attributes):
    ways, layout = 1 + (attributes.get("direction") == "bidirectional"), attributes.get("layout")
    x, h = (f32["n", "t", 7], f32["n", ways, UNITS]) if layout else (f32["t", "n", 7], f32[ways, "n", UNITS])
    outputs = 3 if cell is LSTM else 2
    check(lambda x, h: cell(x, *parameters(gates, ways), None, h, outputs=outputs, **attributes), RUNS, x=x, h=h)


def test_computed_weights_and_peepholes():
    w, r, bias = parameters(4, 1)
    check(
        lambda x, w: LSTM(x, w, r, bias, None, None, None, weights(1, 3 * UNITS)),
        RUNS,
        x=f32["t", "n", 7],
        w=f32[w.shape],
    )


def test_rows_rest_past_their_length_and_a_length_too_great_is_refused():
    def layer(x, lengths):
        return LSTM(x, *parameters(4, 2), lengths, direction="bidirectional", outputs=3)

    graph = trace(layer, x=f32[4, 3, 7], lengths=i32[3])
    model, feed = glassine.compile(graph), {"x": weights(4, 3, 7), "lengths": np.array([4, 0, 2], "i4")}
    for found, expected in zip(model.run(feed).values(), interpret(graph, feed).values()):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.raises(glassine.GlassineError, match="from 0 to 4, not 5"):
        model.run(feed | {"lengths": np.array([5, 0, 2], "i4")})


@pytest.mark.parametrize(("cell", "gates", "attributes"), [(GRU, 3, {"linear_before_reset": 1}), (LSTM, 4, {})])
def test_threads_share_out_the_units_of_a_large_layer_and_change_no_bit(cell, gates, attributes):
    w, r = weights(1, gates * 203, 7), weights(1, gates * 203, 203, seed=1) / 20
    graph = trace(lambda x: cell(x, w, r, outputs=2, **attributes), x=f32["t", "n", 7])
    alone, shared = (glassine.compile(graph, threads=threads) for threads in (1, 3))
    assert len(shared.plan.steps[0].launches) > len(alone.plan.steps[0].launches)
    for shape in [(40, 1, 7), (9, 13, 7), (0, 2, 7), (2, 0, 7)]:
        feed = {"x": weights(*shape)}
        for found, same, expected in zip(
            *(x.values() for x in (shared.run(feed), alone.run(feed), interpret(graph, feed)))
        ):
            np.testing.assert_array_equal(found, same)
            np.testing.assert_allclose(found, expected, atol=1e-5)
