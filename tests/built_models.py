"""A model for the tests of built files. Run this file to write the sample of today's version of the format."""

import lzma
import tempfile
from pathlib import Path

import numpy as np
import onnx

import glassine
from glassine.built.container import VERSION

WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4) - 5
SAMPLES = Path(__file__).parent / "built" / "samples"


def classifier():
    """A product, an assumption that two sizes are equal, an input with a default, an index, and a NumPy step."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17], producer_name: "tests", model_version: 3>
        classifier (float[rows, 3] x, float[others, 4] shift, int64[picks] ids, float gain)
            => (float[rows, 4] y, float[picks, 4] picked, string[picks] names) <float gain = {2.0}> {
            ["/dense/MatMul"] product = MatMul(x, weights)
            ["/dense/Add"] shifted = Add(product, shift)
            ["/head/Mul"] y = Mul(shifted, gain)
            ["/table/Gather"] picked = Gather(weights, ids)
            ["/table/Cast"] names = Cast<to = 8>(ids)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "weights"))
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    return model


def feed(rows=5, others=None, **more):
    random = np.random.default_rng(rows)
    x, shift = (random.integers(-4, 4, shape).astype(np.float32) for shape in ((rows, 3), (others or rows, 4)))
    return {"x": x, "shift": shift, "ids": np.array([2, 0]), **more}


def assert_classifies(model, **keywords):
    given = feed(**keywords)
    outputs = model.run(given)
    np.testing.assert_array_equal(outputs["y"], (given["x"] @ WEIGHTS + given["shift"]) * given.get("gain", 2))
    np.testing.assert_array_equal(outputs["picked"], WEIGHTS[[2, 0]])
    assert outputs["names"].tolist() == ["2", "0"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sample.glassine")
        glassine.build(classifier().SerializeToString(), path, targets="x86_64-linux-sse2")
        SAMPLES.mkdir(exist_ok=True)
        (SAMPLES / f"version-{VERSION}.glassine.xz").write_bytes(lzma.compress(path.read_bytes()))
