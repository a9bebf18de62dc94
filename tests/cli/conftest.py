import json
from dataclasses import dataclass

import onnx
import onnx.parser
import pytest

from glassine.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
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


@pytest.fixture
def write_model(tmp_path):
    """Save a graph given in ONNX's text syntax, and return its path."""

    def write(graph, name="model.onnx", opset=17):
        header = f'<ir_version: 9, opset_import: ["": {opset}, "ai.onnx.ml": 3, "custom": 1]>'
        onnx.save(onnx.parser.parse_model(header + graph), tmp_path / name)
        return tmp_path / name

    return write
