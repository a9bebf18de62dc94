import onnx.parser
import onnxruntime
import pytest

import glassine.ort

onnxruntime.set_default_logger_severity(4)


@pytest.fixture(params=[onnxruntime, glassine.ort], ids=["real", "ours"])
def ort(request):
    """Each test runs on both packages, so that what it expects of ours is what the real one does."""
    return request.param


@pytest.fixture
def serialize():
    """Turn a graph in ONNX's text syntax into a model's bytes."""

    def serialize(graph, header="", opset=17):
        head = f'<ir_version: 9, opset_import: ["": {opset}, "ai.onnx.ml": 3, "custom": 1]{header}>'
        return onnx.parser.parse_model(head + graph).SerializeToString()

    return serialize
