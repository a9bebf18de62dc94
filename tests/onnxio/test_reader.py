"""Files as people really have them."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxio.files import in_glassine, in_onnxruntime, parse, weighted_model, written
from support import assert_same_outputs, random_array

import glassine
from glassine import ir, onnxio

needs_links = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")


def assert_works(source, feed=None, expected=None):
    """Check that `source` gives the right results: as read, optimised, and written again."""
    if feed is None:
        _, feed, expected = weighted_model()
    graph = glassine.load(source)
    assert_same_outputs(ir.interpret(graph, feed), expected)
    assert_same_outputs(in_onnxruntime(written(glassine.optimize(graph)), feed), expected)


@pytest.fixture
def model():
    return weighted_model()[0]


@pytest.mark.parametrize("name", ["m.onnx", "M.ONNX", "m.Onnx", "model", "m.pb", "m.json", "模型 é/größe 1.onnx"])
def test_the_name_of_the_file_does_not_matter(tmp_path, model, name):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    glassine.save(glassine.load(model), path)
    assert_works(path)
    assert_works(str(path))


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview, onnx.load_from_string])
def test_a_model_need_not_be_a_file(model, form):
    assert_works(form(model.SerializeToString()))


@pytest.mark.parametrize("form", ["onnxtxt", "textproto", "json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_forms_are_recognised_by_content(tmp_path, model, form, encoding, newline):
    text = onnx.serialization.registry.get(form).serialize_proto(model).decode()
    (tmp_path / "m.onnx").write_text(text, encoding, newline=newline)
    assert_works(tmp_path / "m.onnx")


def test_unsorted_nodes(model):
    model.graph.node.reverse()
    assert_works(model)


def test_a_region_may_read_what_a_later_node_produces():
    text = """net (float[2] x, bool c) => (float[2] y) {
        y = If (c) <then_branch = a () => (p) { p = Abs(late) }, else_branch = b () => (q) { q = Neg(late) }>
        late = Neg(x) }"""
    x = np.float32([1, -2])
    assert_works(parse(text), {"x": x, "c": np.array(False)}, {"y": x})


@pytest.mark.parametrize("name", ["", "twin"])
def test_unnamed_and_same_named_nodes(model, name):
    for node in model.graph.node:
        node.name = name
    assert_works(model)
    assert len(set(onnxio.read(model).info["origins"])) == 2


def test_unused_opset_imports(model):
    model.opset_import.extend(helper.make_opsetid(*pair) for pair in [("ai.onnx.ml", 99), ("org.pytorch.aten", 1)])
    assert_works(model)


def test_the_long_name_of_the_default_domain(model):
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"
    assert_works(model)


@pytest.mark.parametrize("size", [-1, "?", None, "one name"])
def test_sizes_that_are_no_numbers_are_each_their_own(size):
    model = parse("net (float[a, b] x) => (float[b, a] y) { y = Transpose(x) }")
    for info in (model.graph.input[0], model.graph.output[0]):
        info.CopyFrom(helper.make_tensor_value_info(info.name, onnx.TensorProto.FLOAT, [size, size]))
    x = random_array((2, 5))
    assert_works(model, {"x": x}, {"y": x.T})


def test_stale_declarations_are_not_believed(model):
    model.graph.value_info.append(helper.make_tensor_value_info("h", onnx.TensorProto.INT64, [1, 7, 7]))
    model.graph.value_info.append(helper.make_tensor_value_info("gone", onnx.TensorProto.FLOAT, [3]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, 1000]))
    assert_works(model)


@pytest.mark.parametrize(("ir_version", "inputs"), [(3, ["x"]), (4, ["x", "w"])])
def test_initializers_that_are_also_inputs(model, ir_version, inputs):
    model.ir_version = ir_version
    model.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [16, 32]))
    assert [value.name for value in onnxio.read(model).inputs] == inputs
    assert_works(model)


def test_sparse_initializers():
    model = parse("net (float[2, 2] x) => (float[2, 2] y) { y = Add(x, w) }")
    values, indices = numpy_helper.from_array(np.float32([5, 7]), "w"), numpy_helper.from_array(np.int64([1, 2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    assert_works(model, {"x": np.zeros((2, 2), np.float32)}, {"y": np.float32([[0, 5], [7, 0]])})


@pytest.mark.parametrize("code", sorted(helper.get_all_tensor_dtypes()))
def test_every_element_type_in_typed_fields_and_as_raw_bytes(code):
    numbers = ["a", "é", "", "d", "e"] if code == onnx.TensorProto.STRING else [1, 1, 0, 1, 1]
    typed = helper.make_tensor("w", code, [5], numbers)
    expected = numpy_helper.to_array(typed)
    for tensor in (typed, numpy_helper.from_array(expected, "w")):
        graph = helper.make_graph([], "net", [], [helper.make_tensor_value_info("w", code, [5])], [tensor])
        read = onnxio.read(helper.make_model(graph))
        for found in (read.outputs["w"].constant, numpy_helper.to_array(written(read).graph.initializer[0])):
            assert found.dtype == expected.dtype and found.tolist() == expected.tolist()


@pytest.mark.parametrize("location", ["m.onnx_data", "weights/größe.bin"])
def test_external_data(tmp_path, model, location):
    (tmp_path / "weights").mkdir()
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location=location)
    assert_works(tmp_path / "m.onnx")


@needs_links
def test_external_data_in_the_layout_of_the_hubs_cache(tmp_path, model):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc" / "onnx"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    onnx.save(model, snapshot / "m.onnx", save_as_external_data=True, location="m.onnx_data")
    for index, path in enumerate(list(snapshot.iterdir())):
        path.rename(blobs / f"{index}")
        path.symlink_to(f"../../../blobs/{index}")
    assert_works(snapshot / "m.onnx")


@needs_links
def test_external_data_beside_the_real_file_of_a_link(tmp_path, model):
    (tmp_path / "store").mkdir()
    onnx.save(model, tmp_path / "store" / "m.onnx", save_as_external_data=True, location="m.data")
    (tmp_path / "latest.onnx").symlink_to("store/m.onnx")
    assert_works(tmp_path / "latest.onnx")


@pytest.mark.parametrize("is_external", [False, True])
def test_nothing_holds_the_users_files_once_load_returns(tmp_path, is_external):
    model, feed, expected = weighted_model()
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=is_external, location="m.data")
    graph = glassine.load(tmp_path / "m.onnx")
    if sys.platform == "linux":
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
        assert not any(str(tmp_path) in os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    for path in tmp_path.iterdir():
        path.write_bytes(b"")  # what an export does first; reading a mapping would now kill the process
    assert_same_outputs(ir.interpret(graph, feed), expected)


def test_a_chain_of_thousands_of_nodes_in_reverse_order_needs_no_recursion():
    model = parse("net (float[1] v0) => (float[1] v3000) { }")
    model.graph.node.extend(helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(3000)))
    assert in_glassine(onnxio.to_bytes(onnxio.read(model)), {"v0": np.float32([2])})["v3000"] == 2
