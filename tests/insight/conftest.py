import json
from dataclasses import dataclass

import onnx
import onnx.parser
import pytest

from benchmarks.sources import UnavailableError
from benchmarks.workloads import EVERYTHING
from glassine.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def call(*words):
        with pytest.raises(SystemExit) as ending:
            main([str(word) for word in words])
        return Outcome(ending.value.code or 0, *capsys.readouterr())

    return call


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
