"""The bit-for-bit check of integer operators."""

import numpy as np
import onnx.parser

from benchmarks.engines import Engine
from benchmarks.exact import exact_operators

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
layer (float[3, 2] x) => (float[3, 1] y) <int8[2, 1] w = {127, -128}> {
    [quantize] q, scale, zero = DynamicQuantizeLinear(x)
    [multiply] sums = MatMulInteger(q, w, zero)
    real = Cast<to = 1>(sums)
    y = Mul(real, scale)
}
"""


def test_each_operator_is_judged_on_its_own_inputs(tmp_path, monkeypatch):
    onnx.save(onnx.parser.parse_model(MODEL), path := tmp_path / "layer.onnx")
    feed = {"x": np.random.default_rng(0).standard_normal((3, 2), np.float32)}
    assert exact_operators(path, feed, Engine("glassine")) == (2, [])
    monkeypatch.setattr("onnx.reference.ops.op_matmul_integer.MatMulInteger._run", lambda *_: (np.zeros((3, 1)),))
    assert exact_operators(path, feed, Engine("glassine")) == (2, ["multiply"])
