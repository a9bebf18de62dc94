"""What the tests of the reader and the writer share."""

import numpy as np
import onnx
import onnxruntime

from glassine import ir, onnxio


def parse(text, opset=17, extra=""):
    """Return the model whose graph is `text`, in ONNX's text syntax."""
    header = f'<ir_version: 10, producer_name: "test", opset_import: ["": {opset}{extra}]>'
    return onnx.parser.parse_model(f"{header}\n{text}")


def written(graph, opset=None):
    """Return the model that the writer makes of `graph`, once ONNX's checker has passed it."""
    model = onnx.load_from_string(onnxio.to_bytes(graph, opset=opset))
    onnx.checker.check_model(model, full_check=True)
    return model


def session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString() if hasattr(model, "graph") else str(model), options)


def in_onnxruntime(model, feed):
    loaded = session(model)
    return dict(zip((output.name for output in loaded.get_outputs()), loaded.run(None, feed)))


def in_glassine(source, feed):
    return ir.interpret(onnxio.read(source), feed)


def op_types(model):
    return [node.op_type for node in model.graph.node]


def weighted_model():
    """Return a model with 2 KB of weights, a feed and the right outputs."""
    weights = np.arange(512, dtype=np.float32).reshape(16, 32)
    model = parse("net (float[n, 16] x) => (float[n, 32] y) { [product] h = MatMul(x, w)\n [act] y = Relu(h) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    x = np.eye(2, 16, dtype=np.float32)
    return model, {"x": x}, {"y": x @ weights}
