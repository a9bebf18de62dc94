"""Compare a whole model with unoptimised ONNX Runtime: compiled, in NumPy, and once optimised and saved."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from ops.nn.harness import peer_run

import glassine
from glassine.runtime.plan import PythonStep


def parse(text, opset=17):
    imports = f'"": {opset}, "ai.onnx.ml": 2, "com.microsoft": 1'
    return onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{imports}]> {text}")


def assert_same(found, expected, atol):
    for result, wanted in zip(found, expected, strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=atol, strict=True)
        else:
            np.testing.assert_array_equal(result, wanted, strict=True)


def saved(model):
    with tempfile.TemporaryDirectory() as folder:
        glassine.save(glassine.optimize(glassine.load(model)), Path(folder, "model.onnx"))
        return onnx.load(Path(folder, "model.onnx"))


def check_model(model, *feeds, native=True, atol=1e-5):
    """With `native`, no step of the compiled model may run in NumPy."""
    compiled, reference, written = glassine.compile(model), glassine.compile(model, backend="reference"), saved(model)
    assert not native or not [step.detail for step in compiled.plan.walk() if isinstance(step, PythonStep)]
    for feed in feeds:
        expected = peer_run(model, feed)
        assert_same(reference.run(feed).values(), expected, atol)
        assert_same(compiled.run(feed).values(), expected, atol)
        assert_same(peer_run(written, feed), expected, atol)
