"""What survives a save, and how files are written."""

import os
import stat
import subprocess
import sys

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from onnxio.files import in_glassine, in_onnxruntime, op_types, parse, weighted_model, written
from onnxio.fuzzing import NESTED
from support import assert_same_outputs, random_array

import glassine
from glassine import ir, onnxio, ops
from glassine.dtypes import TensorType, f32
from glassine.errors import GraphError, ModelError, OptionError, UnsupportedError
from glassine.onnxio import target

X = {"x": random_array((3, 2))}
WITH_FUNCTION = """
net (float[n, 2] x) => (float[n, 2] y) {
    [first] a = local.Scale <factor = 2.0> (x)
    [second] y = local.Scale <factor = 3.0> (a)
}
<domain: "local", opset_import: ["": 17]>
Scale <factor> (x) => (y) { k = Constant <value_float: float = @factor> () r = Relu(x) y = Mul(r, k) }
"""


def as_text(model):
    """An empty field is as good as none."""
    return [line for line in text_format.MessageToString(model).splitlines() if not line.endswith(': ""')]


def test_names_and_metadata_survive():
    model, _, _ = weighted_model()
    model.producer_name, model.model_version, model.doc_string = "me", 7, "a model"
    model.graph.doc_string, model.graph.input[0].doc_string, model.graph.node[1].doc_string = "g", "größe", "n"
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    for message in (model, model.graph, model.graph.node[0], model.graph.output[0]):
        message.metadata_props.add(key="labels", value="猫,犬")
    assert as_text(written(onnxio.read(model))) == as_text(model)


def test_a_second_round_trip_changes_nothing():
    once = onnxio.to_bytes(onnxio.read(onnx.parser.parse_model(NESTED)))
    assert onnxio.to_bytes(onnxio.read(once)) == once


def test_writing_leaves_the_graph_as_it_was():
    graph = ir.trace(lambda x: ops.Gelu(ops.Softmax(x, axis=0)), x=f32[3, 2])
    before = str(graph)
    written(graph, 11)
    assert str(graph) == before


def test_calls_of_local_functions_survive():
    model = parse(WITH_FUNCTION, extra=', "local": 1')
    result = written(glassine.optimize(onnxio.read(model)))
    assert list(result.functions) == list(model.functions)
    assert [node.name for node in result.graph.node] == ["first", "second"]
    assert_same_outputs(in_onnxruntime(result, X), {"y": np.maximum(X["x"], 0) * 6})


def test_a_function_that_was_edited_stays_inlined():
    graph = onnxio.read(parse(WITH_FUNCTION, extra=', "local": 1'))
    relu = next(node for node in graph if node.op is ops.Relu)
    graph.replace_uses(relu.output, ops.Abs(relu.inputs[0]))
    result = written(graph)
    assert op_types(result) == ["Abs", "Mul", "Scale"]
    assert_same_outputs(in_onnxruntime(result, X), {"y": abs(X["x"]) * 6})


def test_functions_are_inlined_for_another_opset():
    result = written(onnxio.read(parse(WITH_FUNCTION, extra=', "local": 1')), 11)
    assert not result.functions and op_types(result) == ["Relu", "Mul"] * 2
    assert_same_outputs(in_onnxruntime(result, X), {"y": np.maximum(X["x"], 0) * 6})


def test_unknown_operators_survive():
    text = """net (float[n, 2] x) => (float[n, 2] y) <float[?, ?] h> {
        [odd] h = vendor.Odd <domain = "d", outputs = 3, gains = [1.0, 2.0], table = int8[2] {1, 2}> (x, , x)
        [act] y = Relu(h) }"""
    model = parse(text, extra=', "vendor": 4')
    model.graph.node[0].attribute.add(name="none", type=onnx.AttributeProto.STRINGS)
    result = written(glassine.optimize(onnxio.read(model)))
    table = result.graph.node[0].attribute[3].t
    assert onnx.numpy_helper.to_array(table).tolist() == [1, 2]
    table.CopyFrom(model.graph.node[0].attribute[3].t)
    assert as_text(result) == as_text(model)


def test_control_edges_survive():
    graph = onnxio.read(parse("net (float[2] x, float[2] z) => (float[2] y) { [a] y = Relu(x) [b] u = Neg(x) }"))
    nodes = {node.name: node for node in graph}
    nodes["a"].add_control_predecessor(nodes["b"])
    nodes["b"].add_control_predecessor(nodes["z"])
    result = written(graph)
    assert op_types(result) == ["Neg", "Relu"]
    edges = {node.name: [other.name for other in node.control_predecessors] for node in onnxio.read(result)}
    assert edges == {"x": [], "z": [], "b": ["z"], "a": ["b"]}


def test_control_edges_pass_to_the_parts_of_an_expanded_node():
    graph = ir.trace(lambda x: [ops.Neg(x), ops.Gelu(x), ops.Abs(x)], x=f32[2])
    first, middle, last = (value.producer for value in graph.outputs.values())
    middle.add_control_predecessor(first)
    last.add_control_predecessor(middle)
    back = onnxio.read(written(graph, 13))
    first, middle, last = (value.producer for value in back.outputs.values())
    assert list(last.control_predecessors) == [middle]
    assert all(list(node.control_predecessors) == [first] for node in back if node.op in (ops.Div, ops.Erf))


def test_outputs_that_are_inputs_constants_or_each_other():
    def aliases(x):
        y = ops.Neg(x)
        return {"x": x, "copy": x, "a": y, "b": y, "k": ops.Constant(value=np.ones(2, np.float32))}

    graph = ir.trace(aliases, x=f32["n", 2])
    result = written(graph)
    assert op_types(result) == ["Neg", "Identity", "Identity"]
    assert_same_outputs(in_onnxruntime(result, X), ir.interpret(graph, X))


def test_clashing_names_are_made_unique():
    graph = ir.trace(lambda x: ops.Abs(ops.Neg(ops.Relu(x))), x=f32["n", 2])
    for node in list(graph)[1:]:
        node.name, node.output.name = "same", "x"
    assert_same_outputs(in_onnxruntime(written(graph), X), ir.interpret(graph, X))


def test_an_input_keeps_its_default():
    model = parse("net (float[3, 2] x, float[2] k = {1, 2}) => (float[3, 2] y) { y = Mul(x, k) }")
    result = written(glassine.optimize(onnxio.read(model)))
    assert_same_outputs(in_onnxruntime(result, X), {"y": X["x"] * np.float32([1, 2])})
    assert_same_outputs(in_onnxruntime(result, X | {"k": np.ones(2, np.float32)}), {"y": X["x"]})


def test_pinned_sizes_reach_the_declarations():
    result = written(ir.pin(onnxio.read(weighted_model()[0]), {"n": 5}))
    ends = (*result.graph.input, *result.graph.output)
    assert [[size.dim_value for size in info.type.tensor_type.shape.dim] for info in ends] == [[5, 16], [5, 32]]


def test_regions_share_one_copy_of_a_weight():
    model, feed, expected = weighted_model()
    branching = parse("""net (float[n, 16] x, bool c) => (float[n, 32] y, float[n, 16] z, float[1] k) {
        y, z, k = If (c) <
            then_branch = a () => (p, s, t) { p = MatMul(x, w) s = Identity(x) t = Constant <value_floats = [1.0]> () },
            else_branch = b () => (p, s, t) { q = Neg(x) p = MatMul(q, w) s = Identity(q) t = ReduceSum(w1) }> }""")
    branching.graph.initializer.extend([*model.graph.initializer, onnx.numpy_helper.from_array(np.ones(1, "f"), "w1")])
    result = written(glassine.optimize(onnxio.read(branching)))
    assert result.ByteSize() < 2 * 2048
    for sign in (1, -1):
        wanted = {"y": sign * expected["y"], "z": sign * feed["x"], "k": np.ones(1, np.float32)}
        assert_same_outputs(in_onnxruntime(result, feed | {"c": np.array(sign > 0)}), wanted)


def test_whole_numbers_become_floats_where_onnx_wants_them():
    graph = ir.trace(lambda x: ops.LeakyRelu(x, alpha=2), x=f32["n", 2])
    assert_same_outputs(in_onnxruntime(written(graph), X), {"y": np.where(X["x"] < 0, 2 * X["x"], X["x"])})


def test_a_users_operator_is_expanded_or_kept_in_its_domain():
    twice = ir.composite(name="Twice", domain="test.writer")(lambda x: x + x)

    @ir.op(domain="test.writer")
    def Shake(x: TensorType, *, gain: float = 1.0) -> TensorType:
        return x

    result = written(ir.trace(lambda x: Shake(twice(x), gain=3), x=f32[2]))
    assert [(node.domain, node.op_type) for node in result.graph.node] == [("", "Add"), ("test.writer", "Shake")]
    assert result.graph.node[1].attribute[0].f == 3


def test_a_users_operator_cannot_pass_for_a_standard_one():
    homemade = ir.Op("Homemade", ir.Schema(infer=lambda x: x))
    graph = ir.trace(lambda x: homemade(x), x=f32[2])
    with pytest.raises(UnsupportedError, match=r"Homemade.*no such operator"):
        onnxio.to_bytes(graph)


def test_back_edges_are_refused():
    graph = ir.trace(lambda x: ops.Add(x, x), x=f32[2])
    total = graph.outputs["y"]
    total.producer.set_input(1, ir.Op("Next", ir.Schema(infer=lambda x: x, back_edge=True))(total))
    with pytest.raises(GraphError, match="back edges"):
        onnxio.to_bytes(graph)


@pytest.mark.parametrize("opset", [6, 99, "17", 17.0])
def test_an_impossible_opset_is_refused(opset):
    with pytest.raises(OptionError, match="from 7 to"):
        onnxio.to_bytes(onnxio.read(weighted_model()[0]), opset=opset)


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(target, "MAX_MESSAGE", 1024)


@pytest.fixture
def source(tmp_path):
    onnx.save(weighted_model()[0], tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    return tmp_path / "m.onnx"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_large_model_replaces_its_source_with_data_under_a_fresh_name(source, small_limit):
    _, feed, expected = weighted_model()
    before = contents(source.parent)
    glassine.save(glassine.load(source), source)
    after = contents(source.parent)
    assert len(after) == 3 and after["m.data"] == before["m.data"] and len(after["m.onnx"]) < 1024
    (source.parent / "m.data").unlink()
    onnx.checker.check_model(source, full_check=True)
    assert_same_outputs(in_onnxruntime(source, feed), expected)
    assert_same_outputs(in_glassine(source, feed), expected)


def test_a_large_model_has_no_bytes(source, small_limit):
    with pytest.raises(ModelError, match="save it to a file"):
        onnxio.to_bytes(glassine.load(source))


@pytest.mark.parametrize("failing", ["fsync", "replace"])
@pytest.mark.parametrize(("failure", "raised"), [(OSError, ModelError), (KeyboardInterrupt, KeyboardInterrupt)])
def test_a_failed_write_leaves_everything_as_it_was(source, small_limit, monkeypatch, failing, failure, raised):
    def fail(*arguments):
        raise failure

    before, graph = contents(source.parent), glassine.load(source)
    monkeypatch.setattr(os, failing, fail)
    with pytest.raises(raised):
        glassine.save(graph, source)
    assert contents(source.parent) == before


@pytest.mark.parametrize(
    ("name", "message"), [("m.data", "holds the weights"), ("", "is a folder"), ("no/m.onnx", "does not exist")]
)
def test_a_target_that_cannot_take_the_model_is_refused(source, name, message):
    before = contents(source.parent)
    with pytest.raises(ModelError, match=message):
        glassine.save(glassine.load(source), source.parent / name)
    assert contents(source.parent) == before


@pytest.mark.skipif(os.name != "posix", reason="needs links, pipes and modes")
def test_links_pipes_and_modes_are_respected(source):
    graph, before = glassine.load(source), source.read_bytes()
    link, pipe = source.with_name("link.onnx"), source.with_name("pipe")
    link.symlink_to(source)
    source.chmod(0o640)
    glassine.save(graph, link)
    assert source.read_bytes() == before and stat.S_IMODE(link.stat().st_mode) == 0o640
    os.mkfifo(pipe)
    with pytest.raises(ModelError, match="not a regular file"):
        glassine.save(graph, pipe)


def test_loading_and_saving_do_not_import_onnx(source):
    script = "import sys, glassine as g; g.save(g.optimize(g.load(sys.argv[1])), sys.argv[1]); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script, source], capture_output=True, text=True, check=True).stdout
    assert {"onnx", "ml_dtypes"}.isdisjoint(modules.split())


def test_an_old_label_encoder_moves_to_the_version_that_can_say_it():
    text = 'net (string[2] x) => (int64[2] y) { y = ai.onnx.ml.LabelEncoder <classes_strings = ["a", "b"]> (x) }'
    result = written(onnxio.read(parse(text, extra=', "ai.onnx.ml": 1')))
    assert in_onnxruntime(result, {"x": np.array(["b", "a"], object)})["y"].tolist() == [1, 0]
