"""Checks each integer operator of a model bit for bit, on the inputs that it gets in the engine's own run."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.engines import Engine, Feed
from benchmarks.probe import Probe
from benchmarks.worker import Worker

INTEGER_OPERATORS = ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger")


def exact_operators(path: Path, feed: Feed, engine: Engine) -> tuple[int, list[str]]:
    """Return how many integer operators the model has, and the names of those that differ from ONNX's reference.

    Their inputs and results are made outputs of the model, so that the engine's kernels have to store them.
    """
    import onnx
    from onnx.reference import ReferenceEvaluator

    model = onnx.load(path)
    nodes = [node for node in model.graph.node if node.op_type in INTEGER_OPERATORS]
    if not nodes:
        return 0, []
    values = feed | {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    names = [output.name for output in model.graph.output]
    touched = dict.fromkeys(name for node in nodes for name in (*node.input, *node.output))
    added = [name for name in touched if name and name not in values and name not in names]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in added)
    with tempfile.TemporaryDirectory() as scratch, Worker(engine) as worker:
        onnx.save(model, opened := Path(scratch, path.name))
        worker.call(Probe.load, str(opened))
        values |= dict(zip(names + added, worker.call(Probe.results, {"": feed})[""], strict=True))

    def is_exact(node: onnx.NodeProto) -> bool:
        expected = ReferenceEvaluator(node).run(None, {name: values[name] for name in node.input if name})
        return all(np.array_equal(values[name], result) for name, result in zip(node.output, expected))

    return len(nodes), [node.name for node in nodes if not is_exact(node)]
