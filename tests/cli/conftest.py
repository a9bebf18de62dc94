import onnx
import onnx.parser
import pytest


@pytest.fixture
def write_model(tmp_path):
    """Save a graph given in ONNX's text syntax, and return its path."""

    def write(graph, name="model.onnx", opset=17):
        header = f'<ir_version: 9, opset_import: ["": {opset}, "ai.onnx.ml": 3, "custom": 1]>'
        onnx.save(onnx.parser.parse_model(header + graph), tmp_path / name)
        return tmp_path / name

    return write
