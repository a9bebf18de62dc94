"""The serialised form of a compiled program holds plain records of a closed set of types, and has a version."""

import dataclasses
import gc
import math
import pickle
import weakref

import ml_dtypes
import numpy as np
import onnx
import pytest

import glassine
from glassine import cache, ops
from glassine.api.recipe import Recipe
from glassine.cache import records
from glassine.dtypes import f32
from glassine.ir import Graph, Node, Op, Schema, Value, trace
from glassine.runtime import Program, PythonStep, Slot
from glassine.runtime.calls import OperatorCall, Region
from glassine.runtime.program import Edge

MODEL = """
<ir_version: 9, opset_import: ["": 20]>
main (float[n, 2] x, bool flag) => (float[n, 2] y, string[2] words) {
    w = Constant <value = float[2, 2] {1, 2, 3, 4}> ()
    product = MatMul(x, w)
    start = Constant <value = float[2] {0, 0}> ()
    total, y = Scan (start, product) <num_scan_inputs = 1, body = step (float[2] sum, float[2] row) => (next, out) {
        next = Add(sum, row)
        out = If (flag) <
            then_branch = yes () => (float[2] a) { a = Neg(next) },
            else_branch = no () => (float[2] b) { b = Identity(next) }
        >
    }>
    stem = Constant <value = string[2] {"a", "b"}> ()
    ending = Cast <to = 8> (total)
    words = StringConcat(stem, ending)
}
"""
FEED = {"x": np.float32([[1, 0], [0, 1]]), "flag": np.array(True)}


def model_bytes():
    return onnx.parser.parse_model(MODEL).SerializeToString()


def assert_works(model):
    results = model.run(FEED)
    np.testing.assert_array_equal(results["y"], [[-1, -2], [-4, -6]])
    assert [(word[0], float(word[1:])) for word in results["words"]] == [("a", 4), ("b", 6)]


def round_trip(root):
    image = records.dump(root)
    return records.load(image.pickled, np.concatenate(list(image.arrays.data())))


def contents(item):
    """Yield all that the fields of records and the elements of containers lead to."""
    yield item
    if dataclasses.is_dataclass(item):
        item = [getattr(item, field.name) for field in dataclasses.fields(item)]
    if isinstance(item, dict | list | tuple | frozenset):
        for part in item.items() if isinstance(item, dict) else item:
            yield from contents(part)


@pytest.fixture
def compiles(monkeypatch):
    calls, compile_graph = [], Recipe._compile
    monkeypatch.setattr(Recipe, "_compile", lambda *arguments: calls.append(1) or compile_graph(*arguments))
    return calls


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_program_holds_no_node_operator_or_graph(backend, compiles):
    assert_works(glassine.compile(model_bytes(), backend=backend))
    cached = glassine.compile(model_bytes(), backend=backend)
    assert_works(cached)  # its calls have now built their nodes, which must not be written
    copy = pickle.loads(pickle.dumps(cached))
    kinds = {type(item) for item in contents(copy._compiled)}
    assert OperatorCall in kinds and (Region in kinds or backend == "auto")
    assert kinds.isdisjoint({Node, Value, Op, Graph})
    assert_works(copy)
    assert len(compiles) == 1


@pytest.mark.parametrize("stranger", [Node(ops.Relu), Node(ops.Abs).output, ops.Relu, Graph(), Graph, math.sqrt, trace])
def test_other_types_can_be_neither_written_nor_loaded(stranger):
    with pytest.raises(pickle.PicklingError, match="cannot hold"):
        records.dump(Slot(constant=np.array([None, {"key": stranger}], object)))
    version = records.dump(None).pickled[:4]
    with pytest.raises(pickle.UnpicklingError, match="cannot hold"):
        records.load(version + pickle.dumps(stranger), np.zeros(0, np.uint8))


@pytest.mark.parametrize(
    "value",
    [
        np.arange(6).reshape(2, 3).T, np.zeros((0, 3), np.float16), np.array(True), np.array([["a"], ["é"]], object),
        np.array(["ab"]), np.ones(3, ml_dtypes.bfloat16), np.ones(3, ml_dtypes.float8_e5m2), np.float32(1.5),
        np.str_(""), ml_dtypes.int4(-3), np.dtype(">i4"), (math.inf, 1j, range(3), slice(1, None), ...), Edge(3, True),
        f32["n", 2],
    ],
    ids=repr,
)  # fmt: skip
def test_plain_values_come_back_the_same(value):
    copy = round_trip(value)
    assert type(copy) is type(value) and repr(copy) == repr(value)


def test_a_program_of_another_format_version_is_compiled_again(compiles, monkeypatch):
    pickled = pickle.dumps(glassine.compile(model_bytes(), backend="reference"))
    monkeypatch.setattr(Program, "FORMAT_VERSION", Program.FORMAT_VERSION + 1)
    assert [entry.source for entry in cache.entries()] == ["(unreadable)"]
    for _ in range(2):
        assert_works(glassine.compile(model_bytes(), backend="reference"))
    assert len(compiles) == 2
    cache.clear()
    assert_works(pickle.loads(pickled))
    assert len(compiles) == 3


def test_a_call_keeps_neither_its_graph_nor_the_weights_alive():
    graph = trace(lambda x: x + np.ones(2, np.float32), x=f32[2])
    (node,) = (value.producer for value in graph.outputs.values())
    call, watched = OperatorCall.of(node), [weakref.ref(graph), weakref.ref(node.input(1).array)]
    del graph, node
    gc.collect()
    assert [reference() for reference in watched] == [None, None]
    np.testing.assert_array_equal(call([np.float32([1, 2]), np.float32([3, 4])]), [[4, 6]])


def test_an_unregistered_operator_runs_but_is_not_written():
    twice = Op("Twice", Schema(infer=lambda x: x))
    twice.reference(lambda x: 2 * x)
    model = glassine.compile(trace(lambda x: twice(x), x=f32[2]))
    assert [y.tolist() for y in model.run({"x": np.float32([1, 2])}).values()] == [[2, 4]]
    with pytest.raises(pickle.PicklingError, match="Twice is not registered"):
        records.dump([step for step in model.plan.steps if isinstance(step, PythonStep)])
