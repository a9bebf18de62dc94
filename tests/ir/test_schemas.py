import importlib
import pickle

import numpy as np
import pytest

from glassine import dtypes, ir, ops
from glassine.dtypes import f32, i64
from glassine.errors import GraphError, RunError, SchemaError, ShapeError
from glassine.ir import After, Graph, Node, Op, Schema


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    module = importlib.import_module("glassine.ir.op")
    monkeypatch.setattr(module, "_registry", dict(module._registry))


def alone(op, *types, outputs=1, **attributes):
    """Return a graph that applies `op`, unchecked, to inputs of these types."""
    graph = Graph()
    inputs = [graph.add_input(f"x{index}", given) for index, given in enumerate(types)]
    graph.set_output("y", graph.add(Node(op, inputs, attributes, outputs=outputs, name="it")).output)
    return graph


def test_a_type_has_one_schema_unless_it_is_replaced():
    first = ir.register("Twice", Schema())
    with pytest.raises(SchemaError, match="Twice is already registered"):
        ir.register("Twice", Schema())
    assert ir.lookup("Twice") is first
    assert ir.register("Twice", Schema(), domain="other") is not first
    assert ir.register("Twice", Schema(), replace=True) is ir.lookup("Twice") is not first


def test_a_type_has_one_kernel_for_each_device_and_the_cpu_one_runs():
    probe = ir.register("Anywhere", Schema(in_place=((0, 0), (1, 1))))
    probe.kernel(lambda: np.array(1), device="npu")
    probe.kernel(lambda: np.array(2))
    with pytest.raises(SchemaError, match='already has a kernel for "cpu"'):
        probe.kernel(lambda: np.array(3))
    assert ir.interpret(alone(probe), {})["y"] == 2
    probe.kernel(lambda: np.array(3), replace=True)
    assert ir.interpret(alone(probe), {})["y"] == 3


@pytest.mark.parametrize("check", [ir.validate, ir.infer])
@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: alone(Op("Mystery"), f32[2]), "no operator Mystery"),
        (lambda: alone(ops.Relu, f32[2], f32[2]), "2 inputs, but takes 1"),
        (lambda: alone(ops.StopGradient, f32[2], outputs=2), "2 outputs, but takes 1"),
        (lambda: alone(ops.Exp, i64[2]), '"x" is i64'),
        (lambda: alone(ops.Concat, f32[2]), 'lacks its attribute "axis"'),
    ],
)
def test_schemas_are_enforced_by_validation_and_inference_but_not_by_editing(check, make, problem):
    graph = make()
    ir.verify(graph)
    with pytest.raises(SchemaError, match=f'"it".*{problem}'):
        check(graph)


def test_a_required_input_must_be_connected():
    graph = alone(ops.Add, f32[2], f32[2])
    graph.outputs["y"].producer.set_input(1, None)
    with pytest.raises(SchemaError, match="lacks its input b"):
        ir.validate(graph)


@pytest.mark.parametrize("name", "f16 f32 f64 i8 i16 i32 i64 u8 u16 u32 u64 boolean".split())  # noqa: SIM905
def test_stop_gradient_keeps_shape_and_dtype(name):
    given = getattr(dtypes, name)[2, 1, 5, 3]
    graph = alone(ops.StopGradient, given)
    ir.infer(graph)
    assert graph.outputs["y"].type == given
    assert (ops.StopGradient.schema.input_names, ops.StopGradient.schema.output_names) == (("x",), ("y",))


def test_inference_and_validators_see_control_predecessors():
    graph = alone(After)
    with pytest.raises(SchemaError, match="needs an input, or a control predecessor"):
        ir.validate(graph)
    graph.outputs["y"].producer.add_control_predecessor(graph.add_input("k", i64[4, 2]).producer)
    ir.infer(graph)
    assert graph.outputs["y"].type == i64[4, 2]
    assert After(graph.add_input("x", f32[3])).type == f32[3]


def test_a_rule_is_asked_once_for_equal_nodes_unless_it_looks_at_the_node():
    asked = []
    Plain = ir.op(lambda x, *, k=0: asked.append(k) or x, name="Plain")
    Nosy = ir.op(lambda x: f32[len(ir.current_node().inputs[0].name)], name="Nosy")
    graph = ir.trace(lambda a, bc: [Nosy(a), Nosy(bc), Plain(a), Plain(bc), Plain(a, k=1)], a=f32[7], bc=f32[7])
    assert [value.shape for value in graph.outputs.values()] == [(1,), (2,), (7,), (7,), (7,)]
    assert asked == [0, 1]


def test_an_operator_is_a_type_rule_and_a_numpy_function():
    @ir.op(domain="mine")
    def Repeat(x, *, times=2):
        return x.with_shape((x.shape[0] * times,))

    Repeat.reference(lambda x, *, times: np.tile(x, times))
    graph = ir.trace(lambda x: Repeat(x, times=3), x=f32["n"])
    assert str(graph.outputs["y"].type) == "f32[3*n]"
    assert ir.interpret(graph, {"x": np.float32([1, 2])})["y"].tolist() == [1, 2] * 3
    assert pickle.loads(pickle.dumps(Repeat)) is Repeat


def test_a_composite_operator_needs_only_its_decomposition():
    @ir.composite(domain="mine")
    def Lerp(a, b, *, t):
        return a + (b - a) * t

    graph = ir.trace(lambda a, b: Lerp(a, b, t=0.25), a=f32["n", 1], b=f32[2])
    assert graph.outputs["y"].type == f32["n", 2]
    assert ir.interpret(graph, {"a": np.float32([[4]]), "b": np.float32([8, 0])})["y"].tolist() == [[5, 3]]


def test_the_exception_of_a_kernel_names_its_node():
    fragile = ir.register("Fragile", Schema())
    fragile.kernel(lambda: 1 // 0)
    with pytest.raises(RunError, match='Fragile "it": ZeroDivisionError') as caught:
        ir.interpret(alone(fragile), {})
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_an_unknown_name_comes_with_a_suggestion():
    with pytest.raises(SchemaError, match='did you mean "Softmax"'):
        ir.lookup("SoftMax")


def test_a_refused_call_adds_nothing():
    graph = Graph()
    x = graph.add_input("x", f32[2, 3])
    with pytest.raises(ShapeError, match="do not broadcast"):
        x + np.ones(4, np.float32)
    with pytest.raises(GraphError, match="not in the graph being built"):
        x + Graph().add_input("other", f32[3])
    with pytest.raises(SchemaError, match="axes"):
        ops.Softmax(x, axes=1)
    assert len(graph) == 1 and not x.uses


def test_an_operator_can_start_an_empty_graph():
    graph = Graph()
    with ir.building(graph):
        assert ops.Range(0, 4, 2).constant.tolist() == [0, 2]
    with pytest.raises(GraphError, match="building"):
        ops.Range(0, 4, 2)


@pytest.mark.parametrize("dtype", [dtypes.f16, dtypes.f64, dtypes.i32])
def test_a_python_number_takes_the_dtype_beside_it(dtype):
    assert ir.trace(lambda x: 1 - x * 2, x=dtype[3]).outputs["y"].type == dtype[3]


def test_a_constant_is_typed_again_when_its_value_changes():
    graph = Graph()
    graph.set_output("y", constant := graph.add_constant(np.float32([1])))
    constant.producer.attributes["value"] = np.int64([1, 2])
    ir.infer(graph)
    assert constant.type == i64[2]
