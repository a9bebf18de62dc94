import numpy as np
import pytest
from native import check

import glassine
from glassine import ops
from glassine.dtypes import SequenceType, TensorType, boolean, f32, i64
from glassine.errors import GlassineError
from glassine.ir import Graph, building, trace

SIZES = [{"n": 5}, {"n": 6}, {"n": 11}]


def at(sequence, position):
    return ops.SequenceAt(sequence, np.int64(position))


@pytest.mark.parametrize("size", [7, "n"])
@pytest.mark.parametrize("position", [0, 2, -1])
@pytest.mark.parametrize(("split", "keepdims"), [(None, 0), (None, 1), (np.int64(1), 0), (np.int64(2), 0)])
def test_a_piece_of_a_split_needs_no_sequence(size, position, split, keepdims):
    def pick(x):
        pieces = ops.SplitToSequence(x, split, axis=-1, keepdims=keepdims)
        return at(pieces, position), ops.SequenceLength(pieces)

    check(pick, SIZES, x=f32[2, size])


def test_chunks_of_a_size_that_only_the_run_knows():
    def halves(x):
        pieces = ops.SplitToSequence(x, (ops.Gather(ops.Shape(x), np.int64(0)) + 1) / 2)
        return at(pieces, 0), at(pieces, 1)

    check(halves, SIZES, x=f32["n", 3])


@pytest.mark.parametrize("split", [None, np.int64(2)])
@pytest.mark.parametrize("position", [4, -5])
def test_a_piece_that_is_not_there_is_still_an_error(split, position):
    model = glassine.compile(trace(lambda x: at(ops.SplitToSequence(x, split), position), x=f32["n"]))
    for size in 3, 4:
        with pytest.raises(GlassineError):
            model.run({"x": np.zeros(size, np.float32)})


@pytest.mark.parametrize("new_axis", [0, 1])
def test_an_edited_list_is_joined_by_a_concat(new_axis):
    def join(x, y):
        pieces = ops.SequenceInsert(ops.SplitToSequence(x, [2, 2, 2]), y, np.int64(-1))
        pieces = ops.SequenceInsert(ops.SequenceErase(pieces, np.int64(0)), -y)
        return ops.ConcatFromSequence(pieces, axis=-1, new_axis=new_axis)

    check(join, SIZES, x=f32[6, "n"], y=f32[2, "n"])


def listing(step, *, axis=0, new_axis=1):
    """`cat([state := step(state, row, i) for i, row in enumerate(x.unbind())])`, as TorchScript exports it."""
    body, sequence = Graph("body"), SequenceType(TensorType(f32, None))
    types = i64[()], boolean[()], sequence, f32[2, 3], sequence
    i, going, results, state, rows = (body.add_input(f"in{n}", each) for n, each in enumerate(types))
    body.captures = 1
    with building(body):
        state, result = step(state, ops.SequenceAt(rows, i), i)
        for name, value in {"going": going, "results": ops.SequenceInsert(results, result), "state": state}.items():
            body.set_output(name, value)

    def function(x, start):
        rows = ops.SplitToSequence(x, np.int64(1), keepdims=0)
        results, last = ops.Loop(ops.SequenceLength(rows), None, ops.SequenceEmpty(), start, rows, body=body, outputs=2)
        return ops.ConcatFromSequence(results, axis=axis, new_axis=new_axis), last

    return function


@pytest.mark.parametrize(("axis", "new_axis"), [(0, 1), (-1, 1), (1, 0)])
def test_a_list_that_a_loop_fills_is_a_stacked_output(axis, new_axis):
    function = listing(lambda state, row, i: (ops.Tanh(state + row), state * row), axis=axis, new_axis=new_axis)
    check(function, SIZES, x=f32["n", 2, 3], start=f32[2, 3])


def test_a_list_of_tensors_that_differ_in_shape_stays_a_list():
    function = listing(lambda state, row, i: (state, ops.Cast(ops.Range(0, i + 1, 1), to=f32)), new_axis=0)
    model = glassine.compile(trace(function, x=f32["n", 2, 3], start=f32[2, 3]))
    joined, _ = model.run({"x": np.zeros((3, 2, 3), np.float32), "start": np.zeros((2, 3), np.float32)}).values()
    assert joined.tolist() == [0, 0, 1, 0, 1, 2]


@pytest.mark.parametrize("backend", ["jit", "reference"])
def test_pieces_of_length_one_lose_their_axis_as_in_onnx_runtime(backend):
    graph = trace(lambda x: at(ops.SplitToSequence(x, np.int64(1), keepdims=0), 1), x=f32[2, 3])
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert glassine.compile(graph, backend=backend).run({"x": x})["y"].tolist() == [3, 4, 5]
