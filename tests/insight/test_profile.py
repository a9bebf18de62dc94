import itertools
import json

import numpy as np
import onnx
import pytest

import glassine
from glassine import insight, ir
from glassine.errors import OptionError
from glassine.ir.scopes import scope_of

MIXED = """g (float[n, 3] x) => (float[n, 3] y) <float[3, 3] w = {1, 2, 3, 4, 5, 6, 7, 8, 9}, bool yes = {1}> {
    two = Constant <value_float = 2.0> ()
    four = Mul(two, two)
    same = Identity(x)
    unused = Exp(x)
    ["/a/b/product"] product = MatMul(same, w)
    ["/a/b/scaled"] scaled = Add(product, four)
    ["/a/c/soft"] soft = Softmax <axis = 0> (scaled)
    y = If(yes) <
        then_branch = t () => (float[n, 3] a) { ["/d/kept"] a = MatMul(soft, w) },
        else_branch = e () => (float[n, 3] b) { b = Neg(soft) }
    >
}"""

LOOP = """g (float[4] x, int64 n) => (float[4] y) {
    y = Loop(n, "", x) <body = b (int64 i, bool go, float[4] carried) => (bool on, float[4] next) {
        on = Identity(go)
        next = Softmax(carried)
    }>
}"""


@pytest.fixture(scope="module")
def mixed(parse):
    return insight.profile(glassine.compile(parse(MIXED)), {"x": np.ones((5, 3), np.float32)}, runs=3)


def test_every_node_has_its_fate(mixed):
    assert {fate.node.name: (fate.status, fate.by) for fate in mixed.fates} == {
        "TWO": ("constant", ""),
        "FOUR": ("folded", "fold_constants"),
        "SAME": ("removed", "remove_identities"),
        "UNUSED": ("removed", "remove_dead_code"),
        "/a/b/product": ("step", "/a/b/product"),
        "/a/b/scaled": ("step", "/a/b/product"),
        "/a/c/soft": ("step", "/a/c/soft"),
        "Y": ("removed", "inline_constant_branch"),
        "/d/kept": ("step", "/d/kept"),
        "B": ("removed", "inline_constant_branch"),
    }


def test_a_model_of_views_alone_has_no_steps_and_loses_no_node(parse):
    text = "g (float[2, 3] x) => (float[2] y) <int64 i = {1}> { t = Transpose(x)  y = Gather(t, i) }"
    result = insight.profile(glassine.compile(parse(text)), {"x": np.ones((2, 3), np.float32)}, runs=1)
    assert (result.steps, [fate.status for fate in result.fates]) == ((), ["view", "view"])


def test_a_node_whose_origin_a_pass_drops_is_not_counted_as_known(parse):
    def forget(node, visit):
        if node.name == "/a/c/soft":
            node.origins.clear()

    result = insight.profile(glassine.compile(parse(MIXED), passes=forget), {"x": np.ones((1, 3), np.float32)}, runs=1)
    assert [fate.node.name for fate in result.fates if fate.status == "lost"] == ["/a/c/soft"]
    assert result.accounted == 0.9


def test_work_is_counted_at_the_sizes_of_the_run_and_groups_add_up(mixed):
    assert [cost.flops for cost in mixed.steps if cost.operator == "MatMul"] == [2 * 5 * 3 * 3] * 2
    assert next(cost.bytes for cost in mixed.steps if cost.operator == "Softmax") == 2 * 5 * 3 * 4
    assert {cost.name: cost.calls for cost in mixed.grouped("operator")} == {"MatMul": 2, "Softmax": 1}
    assert {cost.name: cost.calls for cost in mixed.grouped("scope", depth=1)} == {"/a": 2, "/d": 1}
    for by in ("step", "operator", "scope"):
        assert sum(cost.share for cost in mixed.grouped(by)) == pytest.approx(1)


def test_the_memory_peak_lists_what_is_alive_then(parse):
    text = """g (float[4, 8] x) => (float[4, 8] y) <int64[1] axis = {0}> {
        early = Softmax(x)
        both = Concat <axis = 0> (early, x, x, x)
        large = Softmax <axis = 0> (both)
        small = ReduceSum(large, axis)
        y = Add(small, early)
    }"""
    model = glassine.compile(parse(text), backend="reference")
    memory = insight.profile(model, {"x": np.ones((4, 8), np.float32)}, runs=1).memory
    assert (memory.peak, memory.step, memory.alive) == (1152, "LARGE", {"both": 512, "large": 512, "early": 128})


def test_steps_in_a_loop_are_counted_each_time_and_not_again_for_the_loop(parse):
    result = insight.profile(glassine.compile(parse(LOOP)), {"x": np.ones(4, np.float32), "n": np.array(3000)}, runs=1)
    assert {cost.operator: cost.calls for cost in result.steps} == {"Loop": 1, "Softmax": 3000}
    whole = result.timeline[0]
    assert sum(cost.seconds for cost in result.steps) == pytest.approx((whole.end - whole.start) / 1e9)


def test_the_command_prints_a_table_and_writes_a_trace(parse, cli, tmp_path):
    onnx.save(parse(MIXED), "model.onnx")
    outcome = cli("profile", "model.onnx", "--runs", 2, "--executor", "dag", "--trace", "trace.json")
    assert "100% of the 10 nodes are accounted for" in outcome.out
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert [event["name"] for event in slices] == ["/a/b/product", "/a/c/soft", "/d/kept"]
    assert {event["tid"] for event in slices} == {event["tid"] for event in events if event["ph"] == "M"}
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(slices))

    result = cli("profile", "model.onnx", "--runs", 1, "--by", "operator", "--json").json
    assert {cost["name"] for cost in result["costs"]} == {"MatMul", "Softmax"}
    assert cli("profile", "model.onnx", "--by", "layer").status == 2


def test_a_profile_displays_its_names_as_text(parse):
    model = glassine.compile(parse('g (float[2] x) => (float[2] y) { ["<b>"] y = Neg(x) }'))
    assert "<td>&lt;b&gt;</td>" in insight.profile(model, {"x": np.ones(2, np.float32)}, runs=1)._repr_html_()


def test_scopes_come_from_the_modules_that_pytorch_lists():
    node = ir.Node(ir.lookup("Relu"), name="node_relu_3")
    node.metadata["pkg.torch.onnx.name_scopes"] = "['', 'encoder', 'encoder.layer.0', 'encoder.layer.0.act', 'relu_3']"
    assert scope_of(node) == ("encoder", "layer.0", "act")


def test_bad_arguments_are_refused(parse, mixed):
    with pytest.raises(OptionError, match="runs must be"):
        insight.profile(glassine.compile(parse(LOOP)), {}, runs=0)
    with pytest.raises(OptionError, match="grouped by"):
        mixed.grouped("layer")
