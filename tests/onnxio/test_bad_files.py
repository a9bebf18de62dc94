"""A bad file gets a message that says what it is and what to do."""

import gzip
import io
import json
import os
import pickle
import random
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxio import fuzzing
from onnxio.files import parse, weighted_model

import glassine
from glassine import ops
from glassine.errors import GlassineError, GraphError, ModelError, UnsupportedError
from glassine.onnxio import proto, wire

GOOD = weighted_model()[0].SerializeToString()
HEADER = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, b"contents")
    return buffer.getvalue()


STRANGERS = {
    "is empty.*repeat": b"",
    "is truncated.*download or export it again": GOOD[: len(GOOD) // 2],
    "Git LFS pointer.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90387606\n",
    "HTML page.*download the raw file": b"\n<!DOCTYPE html>\n<html><head><title>model.onnx</title>",
    "PyTorch file.*torch.onnx.export": zipped("archive/data.pkl"),
    "PyTorch checkpoint.*torch.onnx.export": pickle.dumps({"weight": [1.0]}, 2),
    "safetensors.*export it to ONNX": len(HEADER).to_bytes(8, "little") + HEADER + bytes(4),
    "GGUF.*ONNX export": b"GGUF\x03\0\0\0" + bytes(32),
    "TFLite.*convert": b"\x1c\0\0\0TFL3" + bytes(32),
    "zip archive.*unpack": zipped("model.onnx"),
    "compressed.*unpack": gzip.compress(GOOD, mtime=0),
    "JSON.*pass the .onnx file": b'{\n  "architectures": ["BertModel"]\n}',
    "as text, but does not parse": b'<ir_version: 8, opset_import: ["": 17]> net (float x) => (float y) { y = Relu(x',
    "not an ONNX model: it starts with": b"Entry not found",
}


@pytest.mark.parametrize("message", STRANGERS)
def test_what_is_not_onnx_is_named(tmp_path, message):
    (tmp_path / "m.onnx").write_bytes(STRANGERS[message])
    with pytest.raises(ModelError, match=rf"m\.onnx: .*{message}"):
        glassine.load(tmp_path / "m.onnx")


def test_a_file_cut_anywhere_is_refused():
    for length in range(len(GOOD)):
        with pytest.raises(ModelError, match=r"empty|truncated"):
            glassine.load(GOOD[:length])


def test_a_wrong_path_leads_to_the_right_one(tmp_path):
    (tmp_path / "model.onnx").write_bytes(GOOD)
    with pytest.raises(ModelError, match=r'does not exist; did you mean "model\.onnx"'):
        glassine.load(tmp_path / "modle.onnx")
    with pytest.raises(ModelError, match=r"is a folder.*holds model\.onnx"):
        glassine.load(tmp_path)


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "folder" / "m.onnx"
    path.parent.mkdir()
    onnx.save(weighted_model()[0], path, save_as_external_data=True, location="m.data")
    (tmp_path / "outside").write_bytes(bytes(4096))
    return path


def with_entry(path, key, value):
    model = onnx.load(path, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value
    path.write_bytes(model.SerializeToString())
    return path


def test_missing_and_short_external_data(external):
    external.with_name("m.data").write_bytes(bytes(100))
    with pytest.raises(ModelError, match=r'"w".*has only 100.*fetch it again'):
        glassine.load(external)
    external.with_name("m.data").unlink()
    with pytest.raises(ModelError, match=r'"m\.data" is missing; put that file beside the model'):
        glassine.load(external)
    with pytest.raises(ModelError, match="pass the model's path"):
        glassine.load(external.read_bytes())


@pytest.mark.parametrize("location", ["../outside", "a/../../outside", "{}/outside", "C:\\outside"])
def test_external_data_may_not_lie_outside_the_folder(tmp_path, external, location):
    with pytest.raises(ModelError, match="outside the model's folder"):
        glassine.load(with_entry(external, "location", location.format(tmp_path)))


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_external_data_may_not_link_outside_the_folder(external):
    external.with_name("link").symlink_to("../outside")
    with pytest.raises(ModelError, match="links outside the model's folder"):
        glassine.load(with_entry(external, "location", "link"))


@pytest.mark.parametrize(("key", "value"), [("offset", "-8"), ("offset", str(2**63)), ("length", "4"), ("length", "x")])
def test_external_data_must_have_a_possible_range(external, key, value):
    with pytest.raises(ModelError, match='tensor "w"'):
        glassine.load(with_entry(external, key, value))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ([16, 33], r"holds 2,048 bytes, but f32\[16, 33\] takes 2,112"),
        ([16], "holds 2,048 bytes"),
        ([1 << 20, 1 << 20], "holds 2,048 bytes"),
        ([-16, -32], "impossible"),
        ([(1 << 62) + 128, 4], "impossible"),  # the product wraps round to the true size
        ([1] * 40 + [512], "the limit is 32"),
    ],
)
def test_a_tensor_whose_bytes_do_not_fit_its_shape(shape, message):
    model = weighted_model()[0]
    model.graph.initializer[0].dims[:] = shape
    with pytest.raises(ModelError, match=f'tensor "w".*{message}'):
        glassine.load(model)


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [
        ("[p] a = Add(x, y) [q] y = Neg(a)", GraphError, 'cycle: .*Add "p"'),
        ("hidden = Neg(x) [q] y = Neg(hiden)", GraphError, 'Neg "q" reads "hiden".*did you mean "hidden"'),
        ("a = Neg(x)", GraphError, 'outputs reads "y"'),
        ("y = Neg(x) y = Abs(x)", GraphError, '"y" is produced twice'),
        ("[q] y = Concat <axis = 0.0> (x, x)", ModelError, 'Concat "q": its attribute "axis" must be an integer'),
        ("[q] y = Transpose <perm = 0> (x)", ModelError, '"perm" must be a list of integers'),
        ("[q] unused = Or(x) y = Neg(x)", GlassineError, 'Or "q" has 1 inputs'),
        ("[q] y = Add(x)", GlassineError, 'Add "q" has 1 inputs'),
    ],
)
def test_a_graph_that_is_not_well_formed(nodes, error, message):
    with pytest.raises(error, match=message):
        glassine.load(parse(f"net (float[2] x) => (float[2] y) {{ {nodes} }}"))


def test_an_ill_typed_node_that_nothing_needs_never_reaches_a_pass():
    graph = glassine.load(parse("net (float[2] x) => (y) { a = Concat <axis = 5> (x, x) b = Abs(a) y = Neg(x) }"))
    assert [node.op.name for node in graph] == ["Input", "Neg"]


def test_an_opset_from_the_future():
    with pytest.raises(UnsupportedError, match=r"opset 99.*export the model at"):
        glassine.load(parse("net (float[2] x) => (float[2] y) { y = Neg(x) }", 99))


def nested_ifs(depth):
    """Return the bytes of a model, built by hand because protobuf's own limit on nesting is lower."""

    def graph_of(level, **fields):
        return proto.GraphProto(name="g", node=[proto.NodeProto(output=[f"y{level}"], **fields)], output=[out(level)])

    def out(level):
        return proto.ValueInfoProto(name=f"y{level}")

    graph = graph_of(0, op_type="Neg", input=["x"])
    for level in range(1, depth + 1):
        branches = {"then_branch": graph, "else_branch": graph_of(level - 1, op_type="Abs", input=["x"])}
        attributes = [proto.AttributeProto(name=name, type=5, g=branch) for name, branch in branches.items()]
        graph = graph_of(level, op_type="If", input=["c"], attribute=attributes)
    model = wire.decode(proto.ModelProto, parse("net (float[2] x, bool c) => () { }").SerializeToString())
    graph.input, model.graph = model.graph.input, graph
    return wire.to_bytes(model)


def test_regions_nest_64_deep_and_no_deeper():
    again = glassine.load(glassine.onnxio.to_bytes(glassine.load(nested_ifs(64))))
    assert again.count(ops.If) == 64
    for depth in (65, 200):
        with pytest.raises(ModelError, match="more than 64 levels"):
            glassine.load(nested_ifs(depth))


def test_text_cannot_nest_without_limit():
    with pytest.raises(ModelError, match="more than 64 levels"):
        glassine.load(b'<ir_version: 8, opset_import: ["": 17]> net (' + b"seq(" * 100_000)


@pytest.mark.parametrize(("last", "message"), [("l.F0(x)", "calls itself"), ("Neg(x)", "more than 1,000,000 nodes")])
def test_functions_cannot_expand_without_limit(last, message):
    header = '<domain: "l", opset_import: ["": 17, "l": 1]>'
    doubling = [f"{header} F{i} (x) => (y) {{ h = l.F{i + 1}(x) y = l.F{i + 1}(h) }}" for i in range(40)]
    text = f"net (float x) => (float y) {{ y = l.F0(x) }} {' '.join(doubling)} {header} F40 (x) => (y) {{ y = {last} }}"
    with pytest.raises(ModelError, match=message):
        glassine.load(parse(text, extra=', "l": 1'))


def test_a_sparse_tensor_cannot_be_huge():
    model = parse("net () => (y) { y = Neg(w) }")
    values, indices = (onnx.numpy_helper.from_array(np.ones(1, dtype), "w") for dtype in (np.float32, np.int64))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [1 << 20, 1 << 20]))
    with pytest.raises(ModelError, match="too large to be made dense"):
        glassine.load(model)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ConstantOfShape(huge)",
        "y = Expand(one, huge)",
        "s = Mul(x, x) v = ReduceMean <axes = [-1]> (s) e = Add(v, one) r = Sqrt(e) y = Div(x, r)",
    ],
)
def test_a_small_file_cannot_make_optimize_allocate_much(nodes):
    text = f"net (float[1, {1 << 40}] x) => (y) <int64[2] huge = {{1000000, 1000000}}, float one = {{1}}> {{ {nodes} }}"
    assert len(glassine.onnxio.to_bytes(glassine.optimize(glassine.load(parse(text))))) < 1000


@pytest.mark.parametrize("damage", [fuzzing.damage_bytes, fuzzing.damage_field])
def test_a_damaged_model_is_read_or_refused(damage):
    chance, outcomes = random.Random(0), []
    nested, *others = fuzzing.originals(60)
    for original in [nested] * 300 + others * 8:
        outcomes.append(fuzzing.exercise(damage(original, chance)))
    assert 0.02 < np.mean(outcomes) < 0.9
