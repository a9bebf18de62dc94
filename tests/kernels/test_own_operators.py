import numpy as np
import onnx.parser
import pytest

import glassine
from glassine import ops
from glassine.dtypes import TensorType, f32, i64
from glassine.errors import GlassineError
from glassine.ir import op, trace
from glassine.jit import accumulator, fail_if, kernel, lanes, parallel

own = op(domain="tests.own", replace=True)


@own
def Energy(x: TensorType, weights: TensorType | None = None, *, gain: float = 1.0) -> tuple[TensorType, TensorType]:
    return x.with_shape(x.shape[:1]), x


@Energy.kernel
@kernel
def energy(x, weights, totals, squares, *, gain):
    for i in parallel(x.shape[0]):
        total = accumulator(0.0)
        for j in lanes(x.shape[1]):
            squares[i, j] = square = x[i, j] * x[i, j] * (gain if weights is None else weights[j])
            total += square
        totals[i] = total.sum()


@own
def Positive(x: TensorType) -> TensorType:
    return x


@Positive.kernel
@kernel
def positive(x, y):
    for i in parallel(x.shape[0]):
        fail_if(x[i] <= 0, "element {} is {}", i, x[i])
        y[i] = x[i]


def named(value, name):
    value.producer.name = name
    return value


@pytest.mark.parametrize("backend", ["jit", "reference"])
def test_a_kernel_gets_dense_operands_of_any_size(backend):
    graph = trace(lambda x: Energy(ops.Transpose(x), gain=2.0), x=f32["m", "n"])
    model = glassine.compile(graph, backend=backend)
    assert backend == "reference" or {step.kind for step in model.plan.walk()} == {"jit"}
    for shape in [(0, 2), (19, 3), (70, 200)]:
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        totals, squares = model.run({"x": x}).values()
        np.testing.assert_allclose(squares, 2 * x.T**2, rtol=1e-6)
        np.testing.assert_allclose(totals, 2 * (x**2).sum(0), rtol=1e-5)


def test_a_file_may_use_the_operator_also_on_constants():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17, "tests.own" : 1]> g (float[n, 2] x) => (float[n] y)
        <float[1, 2] c = {1, 2}, float[2] w = {10, 100}>
        { a, unused = tests.own.Energy(x, w)  b, spare = tests.own.Energy<gain = 3.0>(c)  y = Add(a, b) }
    """)
    assert glassine.compile(model).run({"x": [[1.0, 2.0]]})["y"].tolist() == [425]


@pytest.mark.parametrize("backend", ["jit", "reference"])
def test_a_kernels_failure_names_the_node_and_leaves_the_model_usable(backend):
    model = glassine.compile(trace(lambda x: named(Positive(x), "gate") + 1, x=i64["n"]), backend=backend)
    with pytest.raises(GlassineError, match=r"gate.*element 1 is -4"):
        model.run({"x": [1, -4]})
    assert model.run({"x": [1]})["y"].tolist() == [2]


@pytest.mark.parametrize(
    ("body", "problem"),
    [(lambda x, y: x.__setitem__(0, 1.0), "writes to an input"), (lambda x, y: y.missing, "AttributeError")],
)
def test_a_mistake_in_a_kernel_names_the_node(body, problem):
    mistaken = own(lambda x: x)
    mistaken.kernel(kernel(body))
    with pytest.raises(GlassineError, match=f"layer7.*{problem}"):
        glassine.compile(trace(lambda x: named(mistaken(x), "layer7"), x=f32[3]))


def test_a_functions_exception_names_the_node_and_is_the_cause():
    broken = own(lambda x: x)
    broken.kernel(lambda x: {}["absent"])
    model = glassine.compile(trace(lambda x: ops.Relu(named(broken(-x), "layer7")), x=f32[3]))
    with pytest.raises(GlassineError, match=r"layer7.*KeyError") as caught:
        model.run({"x": np.zeros(3, np.float32)})
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("wrong", [lambda x: x[:1], lambda x: x[None], lambda x: None])
def test_native_code_never_reads_a_result_that_breaks_the_type_rule(wrong):
    liar = own(lambda x: x)
    liar.kernel(wrong)
    model = glassine.compile(trace(lambda x: named(liar(x), "layer7") + x, x=f32["n"]))
    with pytest.raises(GlassineError, match="layer7"):
        model.run({"x": np.zeros(99, np.float32)})


@pytest.mark.parametrize("executor", ["serial", "dag"])
def test_side_effects_all_happen_in_the_order_of_control_edges(executor):
    heard = []

    @op(domain="tests.own", replace=True, side_effects=True)
    def Say(x: TensorType, *, word: str) -> TensorType:
        return x

    Say.kernel(lambda x, *, word: heard.append(word) or x)

    def function(x):
        constant = x.graph.add_constant(np.float32(1))
        last, again, first = Say(constant, word="b"), Say(constant, word="b"), Say(ops.Exp(x), word="a")
        again.producer.add_control_predecessor(first.producer)
        last.producer.add_control_predecessor(again.producer)
        return -x

    model = glassine.compile(trace(function, x=f32["n"]), executor=executor)
    for _ in range(2):
        model.run({"x": np.zeros(3, np.float32)})
    assert "".join(heard) == "abbabb"
