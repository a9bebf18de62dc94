import numpy as np
import onnx.parser
import pytest
from native import assert_close, feed_for

import glassine
from glassine.ir import interpret

HEADER = '<ir_version: 9, opset_import: ["" : 18]>\n'
MODELS = {
    "branches of different sizes": """g (float[n,3] x, bool c) => (float[?,3] y) {
        t = Transpose(x)
        z = If(c) <then_branch = a () => (float[?,?] p) { p = Concat<axis=0>(x, x) },
                   else_branch = b () => (float[?,?] q) { r = Relu(t)  q = Transpose(r) }>
        y = Add(z, z) }""",
    "a loop whose state grows": """g (float[n,3] x, bool c) => (float[?,3] y, float[?] s) <int64 trips = {4}> {
        y, s = Loop(trips, c, x) <body = b (int64 i, bool go, float[?,3] v) => (bool on, float[?,3] w, float f) {
            on = Identity(go)  f = Cast<to=1>(i)  u = Mul(x, f)  w = Concat<axis=0>(v, u) }> }""",
    "a scan in both directions": """g (float[3] h, float[3,n] x, float[n,3] z) => (float[3] last, float[3,n] all) {
        last, all = Scan(h, x, z) <num_scan_inputs=2, scan_input_axes=[1,0], scan_input_directions=[1,0],
            scan_output_axes=[1], scan_output_directions=[1],
            body = b (float[3] s, float[3] a, float[3] e) => (float[3] t, float[3] o) {
                m = Mul(s, a)  t = Add(m, e)  o = Sub(t, h) }> }""",
}


@pytest.mark.parametrize("name", MODELS)
def test_regions_run_natively(name):
    graph = glassine.load(onnx.parser.parse_model(HEADER + MODELS[name]))
    model = glassine.compile(graph)
    assert "numpy" not in {step.kind for step in model.plan.walk()}
    for seed, n in enumerate([5, 0, 1, 40, 5, 2, 3]):
        feed = feed_for(graph, {"n": n}, seed)
        for found, expected in zip(model.run(feed).values(), interpret(graph, feed).values(), strict=True):
            assert_close(found, expected)


def test_a_branch_that_cannot_work_is_an_error_only_when_taken():
    model = glassine.compile(
        onnx.parser.parse_model(
            HEADER
            + """g (float[2,3] x, bool c) => (float[2,3] y) {
        y = If(c) <then_branch = a () => (float[2,3] p) { p = Relu(x) },
                   else_branch = b () => (float[2,3] q) { q = MatMul(x, x) }> }"""
        )
    )
    x = np.ones((2, 3), "f")
    with pytest.raises(glassine.GlassineError, match="MatMul"):
        model.run({"x": x, "c": np.array(False)})
    assert (model.run({"x": x, "c": np.array(True)})["y"] == x).all()
