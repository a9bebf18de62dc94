"""A stream appends in place to the caches that a model extends with Concat."""

import pickle

import numpy as np
import onnx
import pytest
from native import assert_close, weights

import glassine
from glassine.errors import GlassineError
from glassine.ir import interpret

CARRY = {"present_*": "past_*"}
DECODER = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
    g (float[b,2,s,8] x, float[b,2,8,n] past_key, float[b,2,n,8] past_value)
    => (float[b,2,s,8] y, float[b,2,s,n] old, float[b,2,8,?] present_key, float[b,2,?,8] present_value) {
        k = Transpose<perm=[0,1,3,2]>(x)  v = Neg(x)
        present_key = Concat<axis=-1>(past_key, k)  present_value = Concat<axis=2>(past_value, v)
        scores = MatMul(x, present_key)  p = Softmax(scores)  y = MatMul(p, present_value)
        old = MatMul(x, past_key) }""")
GRAPH = glassine.load(DECODER)


def tokens(count, seed=0, batch=2):
    return {"x": weights(batch, 2, count, 8, seed=seed)}


def past(length):
    return {"past_key": weights(2, 2, 8, length), "past_value": weights(2, 2, length, 8, seed=2)}


@pytest.mark.parametrize("executor", ["serial", "dag"])
def test_appending_in_place_gives_what_feeding_the_cache_back_gives(executor):
    stream, state = glassine.Stream(DECODER, CARRY, executor=executor), past(0)
    assert [port.name for port in stream.inputs] == ["x"]
    places = set()
    for seed, count in enumerate((3, 1, 0, 60, 1, 200, 1)):
        expected, found = interpret(GRAPH, tokens(count, seed) | state), stream.run(tokens(count, seed))
        state = {"past_key": expected["present_key"], "past_value": expected["present_value"]}
        assert list(found) == ["y", "old"]
        for name, value in found.items():
            assert_close(value, expected[name])
        places.add(stream._state["past_key"].contents.ctypes.data)
    assert len(places) <= 5


def test_given_caches_forks_pickles_and_failed_runs_change_nothing_else():
    stream, given = glassine.Stream(DECODER, CARRY), past(5)
    first = interpret(GRAPH, tokens(1) | given)
    assert_close(stream.run(tokens(1) | given)["y"], first["y"])
    np.testing.assert_equal(given, past(5))
    others = stream.fork(), pickle.loads(pickle.dumps(stream))
    with pytest.raises(GlassineError):
        stream.run(tokens(100, batch=3))
    state = {"past_key": first["present_key"], "past_value": first["present_value"]}
    for seed, each in enumerate((stream, *others)):
        each.run(tokens(1, seed))
    for seed, each in enumerate((stream, *others)):
        expected = interpret(GRAPH, tokens(1, seed) | state)
        assert_close(each.run(tokens(2))["old"], tokens(2)["x"] @ expected["present_key"])


def test_a_cache_that_nothing_reads_in_the_same_run_is_still_extended():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        g (float[s] x, float[n] past_x) => (float[n] y, float[?] present_x) {
            present_x = Concat<axis=0>(past_x, x)  y = Identity(past_x) }""")
    stream = glassine.Stream(model, CARRY)
    results = [stream.run({"x": x})["y"] for x in ([1.0, 2.0], [3.0], [4.0])]
    results[1][:] = 0
    assert results[2].tolist() == stream.run({"x": [5.0]})["y"][:3].tolist() == [1, 2, 3]
