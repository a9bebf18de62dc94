"""Faults planted in real models: one command must name the right place."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import glassine
from glassine import insight

WRONG_RULE = """
from glassine.ops import HardSigmoid
from glassine.rewrite import rule

@rule(HardSigmoid)
def round_slope(node):
    if node.name == "{name}" and node.attributes["alpha"] != 0.201:
        return HardSigmoid(node.inputs[0], alpha=0.201, beta=0.5)
"""


def nodes_of(graph, op_type):
    return [node for node in graph.node if node.op_type == op_type]


def edit_constant(graph, name, change):
    held = [node.attribute[0].t for node in nodes_of(graph, "Constant") if node.output[0] == name]
    (tensor,) = held or [tensor for tensor in graph.initializer if tensor.name == name]
    array = numpy_helper.to_array(tensor).copy()
    change(array)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


@pytest.fixture
def classifier(real, cli):
    path, feed = real("ocr-cls")
    np.savez("feed.npz", x=feed["x"][:1])
    return onnx.load(path)


def test_a_negative_variance_is_traced_to_its_batch_normalization(classifier, cli):
    planted = nodes_of(classifier.graph, "BatchNormalization")[7]
    edit_constant(classifier.graph, planted.input[4], lambda variance: variance.put(3, -0.5))
    onnx.save(classifier, "model.onnx")

    outcome = cli("check", "model.onnx", "--input", "feed.npz", "--save", "small.onnx", "--json")
    (finding,) = json.loads(outcome.out)["findings"]
    assert (outcome.status, finding["kind"], finding["node"]["name"]) == (1, "nan", planted.name)
    assert (finding["inputs"][4]["name"], finding["inputs"][4]["min"]) == (planted.input[4], -0.5)

    assert [node.op_type for node in onnx.load("small.onnx").graph.node if node.input] == ["BatchNormalization"]
    again = cli("check", "small.onnx", "--input", "small.npz")
    assert again.status == 1
    assert f'BatchNormalization "{planted.name}" turns finite inputs into NaN' in again.out


def test_a_subtly_wrong_rule_is_named_with_the_node_that_it_rewrote(classifier, cli, tmp_path):
    planted = nodes_of(classifier.graph, "HardSigmoid")[4].name
    (tmp_path / "rules.py").write_text(WRONG_RULE.format(name=planted))
    onnx.save(classifier, "model.onnx")

    words = "check", "model.onnx", "--input", "feed.npz"
    outcome = cli(*words, "--passes", "rules.py", "--save", "small.onnx", "--json")
    (finding,) = json.loads(outcome.out)["findings"]
    assert (outcome.status, finding["kind"]) == (1, "fault")
    assert (finding["culprit"]["rule"], finding["culprit"]["node"]["name"]) == ("round_slope", planted)
    assert finding["error"] < 1e-2
    assert len([node for node in onnx.load("small.onnx").graph.node if node.input]) <= 3
    assert cli(*words).status == 0


def test_a_layer_norm_over_the_wrong_axis_is_explained(real, cli):
    model, scope = onnx.load(real("minilm-16")[0]), "/encoder/layer.2/output/LayerNorm/"
    for node in nodes_of(model.graph, "ReduceMean"):
        if node.name.startswith(scope):
            node.attribute[0].ints[:] = [1]
    onnx.save(model, "model.onnx")

    (miss,) = [miss for miss in cli("explain", "model.onnx", "--json").json["misses"] if "norm" in miss["rule"]]
    assert (miss["rule"], miss["node"]["name"]) == ("fuse_normalization", f"{scope}Div")
    assert f'ReduceMean "{scope}ReduceMean_1" is not over the last axes' in miss["reason"]

    told = cli("explain", "model.onnx", f"{scope}Pow", "/encoder/layer.3/output/LayerNorm/Pow").out
    missed, fused = told.split("\n\n")
    assert "fuse_normalization stopped at" in missed
    assert "fuse_normalization made 1 node of it" in fused
    assert "is LayerNormalization on jit" in fused


def test_a_nan_inside_a_branch_is_found_there(real, cli):
    path, feed = real("silero")
    model = onnx.load(path)
    (branching,) = nodes_of(model.graph, "If")
    taken = next(attribute.g for attribute in branching.attribute if attribute.name == "then_branch")
    root = nodes_of(taken, "Sqrt")[0]
    next(node for node in taken.node if node.output[0] == root.input[0]).op_type = "Sub"
    onnx.save(model, "model.onnx")
    np.savez("feed.npz", **feed)

    outcome = cli("check", "model.onnx", "--input", "feed.npz", "--save", "small.onnx", "--json")
    finding = json.loads(outcome.out)["findings"][0]
    assert (outcome.status, finding["kind"], finding["node"]["name"]) == (1, "nan", root.name)
    assert [around["op"] for around in finding["inside"]] == ["If"]
    assert finding["inputs"][0]["min"] < 0
    assert [node.op_type for node in onnx.load("small.onnx").graph.node] == ["Sqrt"]


@pytest.mark.parametrize("name", ["silero", "minilm-16"])
def test_a_sound_model_has_no_findings_and_every_node_has_a_fate(real, name):
    path, feed = real(name)
    if "attention_mask" in feed:
        feed["attention_mask"][:, 11:] = 0
    model = glassine.compile(path)
    assert insight.check(model, feed, against="onnxruntime").findings == ()
    assert insight.profile(model, feed, runs=1).accounted == 1
