"""Inputs that only NumPy reads, whose sizes guards show to be equal."""

import numpy as np
import pytest
from ops.peer import check_model, parse

import glassine
from glassine.errors import GlassineError

CODE = 'ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_floats = [1.0, 2.0]>'
MODELS = {
    "joined": "(string[?,1] p, string[?,1] q) => (string[?,2] y) { y = Concat<axis = 1>(p, q) }",
    "fixed by the other": "(string[?,1] p, string[3,1] q) => (string[3,2] y) { y = Concat<axis = 1>(p, q) }",
    "broadcast": "(string[?,1] p, string[?,1] q) => (bool[?,1] y) { y = Equal(p, q) }",
    "encoded and output": f"""(string[?,1] p, string[?,1] q) => (float[?,1] y, string[?,1] r, string[1,?] t) {{
        a = {CODE}(p)  b = {CODE}(q)  y = Add(a, b)  r = Identity(q)  t = Transpose(p) }}""",
    "captured": f"""(string[?,1] p, string[?,1] q) => (float[?,2] y) {{
        both = Concat<axis = 1>(p, q)  codes = {CODE}(both)  top = ReduceMax<keepdims = 0>(codes)
        yes = Cast<to = 9>(top)
        y = If(yes) <then_branch = t () => (float[?,2] a) {{ c = {CODE}(q)  a = Add(codes, c) }},
                     else_branch = e () => (float[?,2] b) {{ b = Neg(codes) }}> }}""",
}


def column(text):
    return np.array(list(text), object)[:, None]


@pytest.mark.parametrize("name", MODELS)
def test_columns_of_strings_share_a_batch_size(name):
    feeds = [{"p": column("aba"), "q": column("bbc")}, {"p": column("b"), "q": column("a")}]
    check_model(parse("g " + MODELS[name], 19), *feeds[: 1 if "fixed" in name else 2], native=False)


def test_columns_of_different_lengths_are_refused():
    model = glassine.compile(parse("g " + MODELS["joined"]))
    with pytest.raises(GlassineError, match="Concat"):
        model.run({"p": column("ab"), "q": column("abc")})


@pytest.mark.parametrize("dtype", ["complex64", "int4", "float8e4m3fn"])
@pytest.mark.parametrize("rows", [0, 3])
def test_other_types_without_kernels_share_a_batch_size(dtype, rows):
    text = f"g ({dtype}[?,1] p, {dtype}[?,1] q) => ({dtype}[?,2] y) {{ y = Concat<axis = 1>(p, q) }}"
    model = glassine.compile(parse(text, 21))
    p = np.arange(rows).astype(model.inputs[0].type.dtype.numpy)[:, None]
    assert model.run({"p": p, "q": p[::-1]})["y"].tobytes() == np.hstack([p, p[::-1]]).tobytes()
