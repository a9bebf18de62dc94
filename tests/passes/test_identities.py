import numpy as np
import pytest
from support import assert_same_results, operators, rewritten

from glassine import ir
from glassine.dtypes import f32, i64
from glassine.errors import GlassineError, PassError
from glassine.ir import Graph, Node, Op
from glassine.ir.foreign import FrameworkOp
from glassine.ops import Abs, Identity, Size, StopGradient
from glassine.passes import IdentityRemoval
from glassine.rewrite import drive

REMOVAL = IdentityRemoval()


def sandwich(op, **attributes):
    """Constant -> op -> sink, where the sink is unregistered, has the constant's name, and no two types agree."""
    graph = Graph()
    constant = graph.add_constant(np.zeros((8, 2), np.float32)).producer
    middle = graph.add(Node(op, [constant.output], attributes, name="middle"))
    sink = graph.add(Node(Op("Sink"), [middle.output]))
    constant.name = sink.name = "same"
    middle.output.type, sink.output.type = i64[3, 4, 5], f32[1]
    return graph, constant, middle, sink


@pytest.mark.parametrize("is_driven", [False, True])
@pytest.mark.parametrize(
    ("op", "attributes", "is_removed"),
    [
        (StopGradient, {}, True),
        (Identity, {}, True),
        (Size, {}, False),
        (FrameworkOp, {"original_type": "StopGradient"}, True),
        (FrameworkOp, {"original_type": "Size"}, False),
    ],
)
def test_only_identity_like_nodes_are_removed(op, attributes, is_removed, is_driven):
    graph, constant, middle, sink = sandwich(op, **attributes)
    drive(graph, REMOVAL) if is_driven else REMOVAL(middle)
    assert list(graph) == ([constant, sink] if is_removed else [constant, middle, sink])
    assert sink.inputs[0].producer is (constant if is_removed else middle)


@pytest.mark.parametrize(("op", "types", "left"), [(Size, ["Size"], 2), (Size, "Size", 2), (Identity, ["Size"], 3)])
def test_the_set_of_types_is_configurable(op, types, left):
    graph, *_ = sandwich(op)
    drive(graph, IdentityRemoval(types))
    assert len(graph) == left


def test_a_wrapper_must_say_what_it_wraps():
    graph, *nodes = sandwich(FrameworkOp)
    with pytest.raises(PassError, match='"middle" lacks its attribute "original_type"'):
        drive(graph, REMOVAL)
    assert list(graph) == nodes


@pytest.mark.parametrize("is_placed", [False, True])
def test_a_node_with_two_inputs_is_an_error(is_placed):
    graph = Graph()
    node = Node(StopGradient, [graph.add_input("a", f32[8, 2]), graph.add_input("b", f32[3, 4, 5])], name="odd")
    with pytest.raises(GlassineError, match='"odd"'):
        REMOVAL(graph.add(node) if is_placed else node)


def test_order_is_kept_by_control_edges():
    graph, p, middle, s = sandwich(StopGradient)
    k, j = graph.add(Node(Op("K"))), graph.add(Node(Op("J")))
    middle.add_control_predecessor(k)
    j.add_control_predecessor(middle)
    REMOVAL(middle)
    assert s.inputs == (p.output,) and list(s.control_predecessors) == [k]
    assert set(j.control_predecessors) == {k, p}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: Identity(StopGradient(Abs(x))), ["Abs"]),
        (lambda x: Identity(x), ["Identity"]),
        (lambda x: [y := Abs(x), Identity(y)], ["Abs", "Identity"]),
    ],
)
def test_output_names_never_change(function, expected):
    before = ir.trace(function, x=f32[3])
    after = rewritten(before, REMOVAL)
    assert operators(after) == expected
    assert_same_results(before, after)
