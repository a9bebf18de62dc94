import onnx
import onnx.parser
import pytest

from benchmarks.sources import UnavailableError
from benchmarks.workloads import EVERYTHING


@pytest.fixture(scope="session")
def real():
    """Return the file and the feed of a small real model, or skip if it is out of reach."""

    def fetch(name):
        try:
            return EVERYTHING[name].path(), EVERYTHING[name].feed()
        except UnavailableError as error:
            pytest.skip(str(error))

    return fetch


@pytest.fixture(scope="session")
def parse():
    """Return a model given in ONNX's text syntax. Each node is named after its first output, in capitals."""

    def name_nodes(graph):
        for node in graph.node:
            node.name = node.name or node.output[0].upper()
            for attribute in node.attribute:
                name_nodes(attribute.g)

    def model(text):
        parsed = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18]>' + text)
        name_nodes(parsed.graph)
        return parsed

    return model
