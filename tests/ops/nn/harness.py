"""Check one layer in every way that it can be computed: its reference, its types and its decomposition."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from glassine import dims
from glassine.dtypes import TensorType
from glassine.ir import Graph, Input, building, interpret, order
from glassine.onnxio import read


class Fixed:
    """An input that the model holds as a constant."""

    def __init__(self, array, dtype=None):
        self.array = np.asarray(array, dtype)


def random(*shape, dtype=np.float32, seed=0):
    generator = np.random.default_rng([seed, *shape])
    if np.issubdtype(dtype, np.integer):
        return np.asarray(generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    return np.asarray(generator.standard_normal(shape)).astype(dtype)


def model_of(name, inputs, *, outputs=1, domain="", opset=23, symbolic=False, **attributes):
    """Return a model of one node, and its feed."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    feed = {key: np.asarray(x) for key, x in zip(names, inputs) if key and not isinstance(x, Fixed)}
    declared = [
        helper.make_tensor_value_info(
            key,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [f"{key}_{i}" for i in range(x.ndim)] if symbolic else x.shape,
        )
        for key, x in feed.items()
    ]
    results = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    graph = helper.make_graph(
        [helper.make_node(name, names, results, domain=domain, **attributes)],
        name,
        declared,
        [helper.make_empty_tensor_value_info(key) for key in results if key],
        [numpy_helper.from_array(x.array, key) for key, x in zip(names, inputs) if isinstance(x, Fixed)],
    )
    opsets = [helper.make_opsetid("", opset), *[helper.make_opsetid(domain, 1)] * bool(domain)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=11), feed


def run(name, *inputs, **options):
    model, feed = model_of(name, inputs, **options)
    return list(interpret(read(model), feed).values())


def peer(name, *inputs, **options):
    return peer_run(*model_of(name, inputs, **options))


def peer_run(model, feed):
    onnxruntime = pytest.importorskip("onnxruntime")
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), settings).run(None, feed)


class _Decomposer:
    def __init__(self, graph):
        self.graph = graph

    def call(self, op, inputs, attributes):
        with building(self.graph):
            results = op(*inputs, **attributes)
        node = (results[0] if isinstance(results, tuple) else results).producer
        if op.decompose is None or ".nn." not in op.decompose.__module__:
            return results
        spelled = op.decompose(*node.inputs, **node.attributes)
        if isinstance(spelled, tuple) and len(spelled) == 1:
            return spelled[0]
        return results if spelled is None else spelled


def decomposed(graph):
    """Return a copy of `graph` with every layer replaced by its decomposition, all the way down."""
    copy = Graph()
    values = {None: None} | {value: copy.add_input(value.name, value.type) for value in graph.inputs}
    with building(_Decomposer(copy)):
        for node in order(graph):
            if node.op is not Input:
                results = node.op(*(values[value] for value in node.inputs), **node.attributes)
                values.update(zip(node.outputs, results if isinstance(results, tuple) else (results,)))
    for name, value in graph.outputs.items():
        copy.set_output(name, values[value])
    return copy


def assert_graph_gives(graph, feed, expected, rtol=1e-4, atol=1e-5):
    """The results are the expected ones, the inferred types describe them, and no guard rejects the feed."""
    known = {
        dims.as_symbol(size): actual
        for value in graph.inputs
        for size, actual in zip(value.shape, feed[value.name].shape)
        if dims.as_symbol(size)
    }
    for node in order(graph):
        for guard in node.guards:
            violation = dims.substitute(guard.violation, known)
            assert violation == 0 or not isinstance(violation, int), guard.explain(known)
    found = interpret(graph, feed)
    assert len(found) == len(expected)
    for value, result, wanted in zip(graph.outputs.values(), found.values(), expected):
        assert TensorType.of(result) == TensorType.of(np.asarray(wanted))
        if value.has_shape:
            for size, actual in zip(value.type.substitute(known).shape, result.shape, strict=True):
                assert size == actual or not isinstance(size, int)
        np.testing.assert_allclose(result.astype(float), np.asarray(wanted).astype(float), rtol=rtol, atol=atol)


def check(name, *inputs, expected=None, rtol=1e-4, atol=1e-5, **options):
    """Compare with ONNX Runtime, or with `expected`: for fixed and symbolic sizes, whole and decomposed."""
    expected = peer(name, *inputs, **options) if expected is None else expected
    for symbolic in (False, True):
        model, feed = model_of(name, inputs, symbolic=symbolic, **options)
        graph = read(model)
        assert_graph_gives(graph, feed, expected, rtol, atol)
        assert_graph_gives(decomposed(graph), feed, expected, rtol, atol)
