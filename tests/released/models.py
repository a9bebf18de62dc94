"""The tiny models of the samples. Their weights and rows are whole numbers, so that sums are exact."""

import numpy as np
import onnx
from onnx import numpy_helper

WEIGHTS = (np.arange(32, dtype=np.float32).reshape(4, 8) * 5) % 7 - 3
ROWS = (np.arange(48, dtype=np.float32).reshape(12, 4) * 3) % 11 - 5
BAD_ROWS = (1, 10)
"""The rows of the batch job's data that are null."""
DATA_TIME = (1_000_000_000, 1_000_000_000)
"""The times of the batch job's data, which its record includes and git does not keep."""

_HEAD = '<ir_version: 9, opset_import: ["" : 17]>'
_SHIFTED = """g (float[n, 4] x, float[m, 8] z) => (float[n, 8] y) {
    [product] h = MatMul(x, w) [shift] s = Add(h, z) [relu] y = Relu(s)
}"""
_DENSE = "g (float[n, 4] x) => (float[n, 8] y) { y = MatMul(x, w) }"
_BRANCHING = """g (float[n, 4] x, float[m, 8] z) => (float[n, 8] y) {
    [product] h = MatMul(x, w) yes = Constant<value = bool {1}>() [shift] s = Add(h, z)
    y = If(yes) <then_branch = t () => (float[n, 8] a) { a = Relu(s) },
                 else_branch = e () => (float[n, 8] b) { b = Neg(s) }>
}"""
RUNNING_SUM = _HEAD + "g (float[4] x, float[4] s) => (float[4] y, float[4] t) { t = Add(x, s) y = Neg(t) }"
_CALLING = """<ir_version: 9, opset_import: ["" : 17, "local" : 1]>
g (float[n, 4] x, float[m, 8] z) => (float[n, 8] y) { h = MatMul(x, w) y = local.Shift(h, z) }
<domain: "local", opset_import: ["" : 17]> Shift (a, b) => (c) { s = Add(a, b) t = Identity(s) c = Relu(t) }"""
DECODER = """<ir_version: 9, opset_import: ["" : 17, "com.microsoft" : 1]>
g (float[1, new, 8] x, float[1, 1, old, 8] past_k, float[1, 1, old, 8] past_v, int32[1] last, int32 total)
=> (float[1, new, 8] y, float[1, 1, all, 8] present_k, float[1, 1, all, 8] present_v) {
    y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
        x, x, x, past_k, past_v, last, total)
}"""
TOKENS = ROWS.reshape(6, 8) / 8


def token_feed(index):
    """The feed of `DECODER` for one of `TOKENS`."""
    return {"x": TOKENS[None, [index]], "last": np.int32([index]), "total": np.int32(index + 1)}


def _with_weights(text):
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    return model


def shifted():
    """y = relu(x @ w + z)."""
    return _with_weights(_HEAD + _SHIFTED)


def branching():
    """The same function as `shifted`, by way of an If."""
    return _with_weights(_HEAD + _BRANCHING)


def calling():
    """The same function as `shifted`, by way of a local function."""
    return _with_weights(_CALLING)


def dense():
    """y = x @ w."""
    return _with_weights(_HEAD + _DENSE)
