import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from support import random_array

import glassine
from glassine import ir, ops
from glassine.dtypes import f32
from glassine.errors import ModelError, OptionError

IMAGE = """image (float[n, 4, 6, 5] x) => (float[n, 30, 4] y) <
    float[4, 4, 1, 1] w = {1, 2, 3, 4, 0, 1, 0, 1, -1, 2, -3, 4, 2, 2, 0, -1}, float[4, 1, 1] gain = {1, 2, 3, 4},
    int64[3] flat = {0, 4, 30}
> {
    convolved = Conv(x, w)
    scaled = Mul(convolved, gain)
    active = Relu(scaled)
    pooled = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (active)
    negated = Neg(pooled)
    rows = Reshape(negated, flat)
    columns = Transpose <perm = [0, 2, 1]> (rows)
    y = Softmax(columns)
}"""

CONTROL = """control (float[3] x, int64 n) => (float[3] y) {
    y = Loop(n, "", x) <body = body (int64 i, bool go, float[3] carried) => (bool again, float[3] next) {
        again = Identity(go)
        two = Constant <value_int = 2> ()
        early = Less(i, two)
        next = If(early) <
            then_branch = yes () => (float[3] a) { doubled = Add(carried, carried)  a = Neg(doubled) },
            else_branch = no () => (float[3] b) { inner = Mul(carried, x)  b = Abs(inner) }
        >
    }>
}"""

BRANCH = """branch (float[3] x, bool c) => (float[3] y) {
    y = If(c) <
        then_branch = yes () => (float[3] a) { same = Neg(x)  a = Exp(same) },
        else_branch = no () => (float[3] b) { same = Abs(x)  b = Sqrt(same) }
    >
}"""


@pytest.mark.parametrize("options", [{}, {"executor": "dag"}, {"backend": "reference"}])
def test_every_value_comes_back_in_its_own_layout_and_the_outputs_keep_every_bit(parse, options):
    proto, feed = parse(IMAGE), {"x": random_array((2, 4, 6, 5))}
    model = glassine.compile(proto, **options)
    plan, plain = model.plan, model.run(feed)
    captured = model.run(feed, capture="*")
    assert model.plan is plan
    assert next(iter(captured)) == "y"
    assert captured["y"].tobytes() == plain["y"].tobytes()

    names = [node.output[0] for node in proto.graph.node[:-1]]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    for name, expected in zip(names, onnxruntime.InferenceSession(proto.SerializeToString()).run(names, feed)):
        np.testing.assert_allclose(captured[name], expected, rtol=1e-5, atol=1e-5, err_msg=name)


def test_only_what_was_fused_away_is_marked_as_recomputed(parse):
    captured = glassine.compile(parse(IMAGE)).run({"x": random_array((1, 4, 6, 5))}, capture=["conv*", "active", "w"])
    assert list(captured) == ["y", "convolved", "active", "w"]
    assert captured.recomputed == {"convolved"}


def test_captured_arrays_belong_to_the_caller(parse):
    model, feed = glassine.compile(parse(IMAGE)), {"x": random_array((1, 4, 6, 5))}
    first = model.run(feed, capture="*")
    expected = {name: array.copy() for name, array in first.items()}
    for name, array in first.items():
        np.testing.assert_array_equal(array, expected[name], err_msg=name)
        array[...] = 0
    for name, array in model.run(feed, capture="*").items():
        np.testing.assert_array_equal(array, expected[name], err_msg=name)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_value_in_a_loop_is_a_list_of_what_it_held(parse, backend):
    x = np.array([1, -2, 3], np.float32)
    model = glassine.compile(parse(CONTROL), backend=backend)
    captured = model.run({"x": x, "n": np.array(4)}, capture=["doubled", "inner", "i", "next"])
    np.testing.assert_array_equal(captured["i"], range(4))
    np.testing.assert_array_equal(captured["doubled"], [2 * x, -4 * x])
    np.testing.assert_array_equal(captured["inner"], [4 * x * x, 4 * x**3])
    np.testing.assert_array_equal(captured["next"][-1], captured["y"])
    assert model.run({"x": x, "n": np.array(0)}, capture="inner")["inner"] == []


def test_a_branch_gives_its_values_only_if_it_is_taken(parse):
    x, model = np.array([1, -2, 3], np.float32), glassine.compile(parse(BRANCH))
    for taken, (same, absent) in {True: (-x, "b"), False: (abs(x), "a")}.items():
        captured = model.run({"x": x, "c": np.array(taken)}, capture=["same", "a", "b"])
        np.testing.assert_array_equal(captured["same"], same)
        assert captured[absent] is None


def test_capture_follows_a_run_into_the_general_plan(parse):
    model = glassine.compile(parse("g (float[n] a, float[m] b) => (float[k] y) { s = Add(a, b)  y = Softmax(s) }"))
    captured = model.run({"a": np.ones(3, np.float32), "b": np.ones(1, np.float32)}, capture="s")
    np.testing.assert_array_equal(captured["s"], [2, 2, 2])


def test_a_graph_built_by_hand_has_names_too():
    model = glassine.compile(ir.trace(lambda x: ops.Relu(ops.Neg(x)), x=f32[2]))
    captured = model.run({"x": np.array([1, -2], np.float32)}, capture="Neg*")
    np.testing.assert_array_equal(captured["Neg_0_output_0"], [-1, 2])


def test_threads_capture_at_once_without_mixing(parse):
    model, wrong = glassine.compile(parse(BRANCH)), []

    def work(number):
        x = np.full(3, number, np.float32)
        for _ in range(20):
            if not np.allclose(model.run({"x": x, "c": np.array(True)}, capture="a")["a"], np.exp(-x)):
                wrong.append(number)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert not wrong


@pytest.mark.parametrize(
    ("name", "message"),
    [("poled", 'did you mean "pooled"'), ("POOLED", 'its output is "pooled"'), (3, "named by a string")],
)
def test_a_wrong_name_is_refused_with_help(parse, name, message):
    with pytest.raises(OptionError, match=message):
        glassine.compile(parse(IMAGE)).run({"x": random_array((1, 4, 6, 5))}, capture=[name])


def test_a_large_file_that_has_changed_is_an_error(parse, tmp_path):
    proto, path = parse("g (float[1, 2100] x) => (float[1, 2100] y) { p = MatMul(x, w)  y = Relu(p) }"), tmp_path / "m"
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((2100, 2100), np.float32), "w"))
    path.write_bytes(proto.SerializeToString())
    model, feed = glassine.compile(path), {"x": np.ones((1, 2100), np.float32)}
    assert model.run(feed, capture="p")["p"][0, 0] == 2100
    proto.graph.initializer[0].raw_data = np.zeros((2100, 2100), np.float32).tobytes()
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(ModelError, match="has changed"):
        model.run(feed, capture="p")


def test_the_command_saves_and_marks_captured_values(parse, cli):
    onnx.save(parse(IMAGE), "model.onnx")
    outputs = cli("run", "model.onnx", "--capture", "scaled", "-o", "out.npz", "--json").json["outputs"]
    assert outputs["scaled"]["recomputed"]
    assert np.load("out.npz")["scaled"].shape == (1, 4, 6, 5)
