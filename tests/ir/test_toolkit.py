import subprocess
import sys

import numpy as np
import pytest
from support import assert_same_results, operators, random_feed

from glassine import ir
from glassine.dtypes import boolean, f32
from glassine.errors import GraphError, OptionError, ShapeError
from glassine.ops import Abs, Concat, Exp, If, Neg, Relu, Softmax


def named(value, name):
    value.name = name
    return value


@pytest.fixture
def graph():
    def net(x, z):
        doubled = named(Concat(named(Relu(x), "active"), x, axis=0), "doubled")
        return {"p": named(Softmax(doubled * 0.5, axis=0), "p"), "q": Exp(z)}

    return ir.trace(net, x=f32["batch", 3], z=f32["length"])


def test_the_text_form_reads_like_a_program(graph):
    graph.outputs["q"].producer.add_control_predecessor(graph.outputs["p"].producer)
    assert str(graph).splitlines() == [
        "graph net(%x: f32[batch, 3], %z: f32[length]):",
        "  %active: f32[batch, 3] = Relu(%x)",
        "  %doubled: f32[2*batch, 3] = Concat(%active, %x, axis=0)",
        "  %1: f32[2*batch, 3] = Mul(%doubled, 0.5)",
        "  %p: f32[2*batch, 3] = Softmax(%1, axis=0)",
        "  %2: f32[length] = Exp(%z) after %p",
        "  return p=%p, q=%2",
    ]


def branching():
    then, otherwise = (ir.trace(lambda x, op=op: op(x), x=f32["n"]) for op in (Abs, Neg))
    then.captures = otherwise.captures = 1
    return ir.trace(lambda c, x: If(c, x, then_branch=then, else_branch=otherwise), c=boolean[()], x=f32["n"])


def test_regions_are_printed_drawn_cloned_and_pinned():
    graph = branching()
    assert "    then_branch(%x#2: f32[n]):\n      %2: f32[n] = Abs(%x#2)" in str(graph)
    assert ir.to_dot(graph).count("subgraph") == 2
    assert "f32[n]" not in str(ir.pin(graph, {"n": 4}))
    assert "f32[4]" not in str(graph)


def test_the_part_before_a_value_needs_only_its_own_inputs(graph):
    part = ir.extract(graph, outputs=["active"])
    assert (operators(part), [x.name for x in part.inputs], list(part.outputs)) == (["Relu"], ["x"], ["active"])
    assert len(operators(graph)) == 5


def test_two_parts_compute_what_the_whole_does(graph):
    head, tail = ir.extract(graph, ["x"], ["doubled"]), ir.extract(graph, ["doubled"], ["p"])
    ir.validate(tail)
    feed = random_feed(graph)
    assert str(tail.inputs[0].type) == "f32[doubled_0, 3]"
    np.testing.assert_array_equal(ir.interpret(tail, ir.interpret(head, feed))["p"], ir.interpret(graph, feed)["p"])


def test_a_cut_keeps_the_control_edges_that_it_can_serve(graph):
    graph.outputs["p"].producer.add_control_predecessor(graph.outputs["q"].producer)
    assert "Exp" in operators(ir.extract(graph, ["doubled", "z"], ["p"]))
    assert "Exp" not in operators(ir.extract(graph, ["doubled"], ["p"]))


@pytest.mark.parametrize(
    ("inputs", "outputs", "problem"),
    [(["active"], ["p"], "also depend on 'x'"), (None, ["activ"], 'did you mean "active"'), (None, [], "at least one")],
)
def test_a_bad_cut_says_what_is_wrong(graph, inputs, outputs, problem):
    with pytest.raises(GraphError, match=problem):
        ir.extract(graph, inputs, outputs)


@pytest.mark.parametrize("sizes", [{"batch": 5}, {"x": (5, 3)}, {"x": [5, None]}, {"batch": np.int64(5)}])
def test_pinning_fixes_every_size_that_follows(graph, sizes):
    pinned = ir.pin(graph, sizes)
    assert (pinned.outputs["p"].type, pinned.outputs["q"].type) == (f32[10, 3], f32["length"])
    assert_same_results(pinned, graph)


@pytest.mark.parametrize(
    ("sizes", "error", "problem"),
    [
        ({"bach": 1}, OptionError, '"batch", "length"'),
        ({"x": 1}, OptionError, "whole shape"),
        ({"batch": -1}, OptionError, "whole number"),
        ({"batch": 1.5}, OptionError, "whole number"),
        ({"batch": "2"}, OptionError, "whole number"),
        ({"z": "2"}, OptionError, "whole shape"),
        ({"w": (1,)}, OptionError, 'no input "w"'),
        ({"x": (1, 4)}, ShapeError, r"cannot be \[1, 4\]"),
        ({"x": (1,)}, ShapeError, "cannot be"),
        ({"batch": 2, "x": (1, 3)}, ShapeError, "cannot be"),
    ],
)
def test_a_bad_pin_says_what_is_wrong(graph, sizes, error, problem):
    with pytest.raises(error, match=problem):
        ir.pin(graph, sizes)


def test_pinned_sizes_that_clash_name_the_node():
    with pytest.raises(ShapeError, match=r"Add.*2 and 3 do not broadcast"):
        ir.pin(ir.trace(lambda a, b: a + b, a=f32["n"], b=f32["m"]), {"n": 2, "m": 3})


def test_renaming_keeps_distinct_sizes_distinct(graph):
    renamed = ir.rename(graph, {"batch": "n", "length": "n"})
    assert [str(value.type) for value in renamed.outputs.values()] == ["f32[2*n, 3]", "f32[n]"]
    assert renamed.inputs[0].shape[0] != renamed.inputs[1].shape[0]


def test_a_graph_can_be_inlined_into_another():
    step = ir.trace(lambda x: Relu(x) - 1.0, x=f32["n"])
    twice = ir.trace(lambda x: ir.inline(step, x.graph, ir.inline(step, x.graph, [x])), x=f32[2])
    assert twice.outputs["y0"].type == f32[2]
    assert ir.interpret(twice, {"x": np.float32([-3, 5])})["y0"].tolist() == [-1, 3]


def test_a_node_can_be_inserted_after_a_value(graph):
    x = graph.inputs[0]
    graph.replace_uses(x, inserted := Abs(x))
    ir.validate(graph)
    assert x.consumers == [inserted.producer] and len(inserted.consumers) == 2


def test_a_node_in_use_cannot_be_erased(graph):
    with pytest.raises(GraphError, match="in use"):
        graph.erase(graph.outputs["p"].producer)


def test_a_graph_outputs_only_its_own_values(graph):
    with pytest.raises(GraphError, match='output "y"'):
        graph.set_output("y", ir.Graph().add_input("stranger", f32[1]))
    with pytest.raises(GraphError, match='output "y1"'):
        ir.trace(lambda x: (x, 3), x=f32[1])
    with pytest.raises(GraphError, match="must return"):
        ir.trace(lambda x: None, x=f32[1])


def test_verification_finds_an_edge_that_leaves_the_graph(graph):
    graph.outputs["q"].producer.set_input(0, ir.Graph().add_input("stranger", f32[1]))
    with pytest.raises(GraphError, match='reads Input "stranger", which is not in the graph'):
        ir.verify(graph)


def test_arithmetic_on_values_works_before_any_operator_is_imported():
    program = "from glassine import dtypes, ir; assert len(ir.trace(lambda x: x @ x + x, x=dtypes.f32[2, 2])) == 3"
    subprocess.run([sys.executable, "-c", program], check=True)
