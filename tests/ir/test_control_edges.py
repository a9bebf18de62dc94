import numpy as np
import pytest

from glassine import ir
from glassine.dtypes import f32
from glassine.errors import GraphError
from glassine.ir import After, Graph, Node, Op, Schema
from glassine.ops import Abs, Neg, Softmax, Split, Sub
from glassine.rewrite import match, replace


def waiting(inputs, awaited, outer=False):
    """Return a graph in which d = After(A) waits for the Abs of each awaited input; then d, and those nodes."""
    graph = Graph()
    values = {name: graph.add_input(name, f32[()]) for name in inputs}
    d = After(values["A"]).producer
    before = [Abs(values[name]).producer for name in awaited]
    for node in before:
        d.add_control_predecessor(node)
    graph.set_output("y", Abs(d.output) if outer else d.output)
    return graph, d, before


def test_control_predecessors_are_an_ordered_set_seen_from_both_ends():
    _, d, (first, second) = waiting("AB", "BA")
    d.add_control_predecessor(first)
    assert list(d.control_predecessors) == [first, second]
    assert list(first.control_successors) == [d]
    d.remove_control_predecessor(first)
    assert list(d.control_predecessors) == [second] and not first.control_successors
    with pytest.raises(GraphError, match="does not wait"):
        d.remove_control_predecessor(first)
    with pytest.raises(GraphError, match="itself"):
        d.add_control_predecessor(d)


@pytest.mark.parametrize(("inputs", "awaited", "outer"), [("AB", "A", False), ("ABC", "AC", False), ("AB", "AB", True)])
def test_the_order_holds_every_input_and_what_is_awaited(inputs, awaited, outer):
    graph, d, before = waiting(inputs, awaited, outer)
    dead = Neg(d.output).producer
    last = [graph.outputs["y"].producer] * outer
    assert ir.order(graph) == [*(value.producer for value in graph.inputs), *before, d, *last]
    assert dead.graph is graph


def test_awaited_nodes_and_side_effects_are_executed():
    calls = []
    quiet, loud = Op("Quiet", Schema()), Op("Loud", Schema(side_effects=True))
    for op in (quiet, loud):
        op.kernel(lambda op=op: calls.append(op.name))
    graph, d, _ = waiting("A", "")
    graph.add(Node(loud)).add_control_predecessor(d)
    d.add_control_predecessor(graph.add(Node(quiet)))
    graph.add(Node(quiet))
    ir.interpret(graph, {"A": np.array(1, np.float32)})
    assert calls == ["Quiet", "Loud"]


def loop(is_back_edge):
    graph = Graph()
    merge = graph.add(Node(Op("Merge"), [graph.add_input("x", f32[()]), None], name="merge"))
    step = graph.add(Node(Op("Next", Schema(back_edge=is_back_edge)), [merge.output], name="next"))
    merge.set_input(1, step.output)
    merge.add_control_predecessor(step)
    graph.set_output("y", merge.output)
    return graph


def test_only_a_back_edge_may_close_a_cycle():
    for graph in (loop(True), ir.clone(loop(True))[0]):
        ir.verify(graph)
        assert [node.name for node in ir.order(graph)] == ["x", "merge", "next"]
    with pytest.raises(GraphError, match=r'cycle: .*"next".*"merge"'):
        ir.order(loop(False))


def test_a_long_chain_in_reverse_order_needs_no_recursion():
    graph, link = Graph(), Op("Link")
    nodes = [graph.add(Node(link, [None])) for _ in range(3000)]
    for node, before in zip(nodes, nodes[1:]):  # noqa: RUF007
        node.set_input(0, before.output)
    graph.set_output("y", nodes[0].output)
    copy, copies = ir.clone(graph)
    assert ir.order(graph) == nodes[::-1]
    assert ir.order(copy) == [copies[node] for node in reversed(nodes)]


@pytest.mark.parametrize(("awaited", "outer"), [("A", False), ("AB", True)])
def test_a_clone_has_its_own_control_edges(awaited, outer):
    graph, d, before = waiting("AB", awaited, outer)
    copy, copies = ir.clone(graph)
    twin = copy.outputs["y"].producer
    twin = twin.inputs[0].producer if outer else twin
    assert match(d, twin) is not None and match(d, twin, match_control=True) is not None
    assert list(twin.control_predecessors) == [copies[node] for node in before]
    assert all(node.op is Abs and node.graph is copy for node in twin.control_predecessors)
    assert str(copy) == str(graph)


def test_editing_a_clone_leaves_the_original():
    graph = ir.trace(lambda x: Softmax(x, axis=0), x=f32[2, 2])
    text, (copy, _) = str(graph), ir.clone(graph)
    copy.outputs["y"].producer.attributes["axis"] = 1
    copy.set_output("y", Neg(copy.outputs["y"]))
    assert str(graph) == text != str(copy)


def result(function):
    return ir.trace(function, a=f32[4], b=f32[4]).outputs["y"]


@pytest.mark.parametrize(
    ("pattern", "subject", "expected"),
    [
        (lambda a, b: Abs(a) + b, lambda a, b: Neg(b) + Abs(a * b), True),
        (lambda a, b: Sub(Abs(a), b), lambda a, b: Sub(b, Abs(a)), False),
        (lambda a, b: Abs(a), lambda a, b: Neg(a), False),
        (lambda a, b: a * a, lambda a, b: b * b, True),
        (lambda a, b: a * a, lambda a, b: a * b, False),
        (lambda a, b: (a + b) * a, lambda a, b: (a + b) * b, True),
        (lambda a, b: Softmax(a, axis=0), lambda a, b: Softmax(b, axis=0), True),
        (lambda a, b: Softmax(a, axis=0), lambda a, b: Softmax(b, axis=-1), False),
        (lambda a, b: Abs(Split(a, outputs=2)[1]), lambda a, b: Abs(Split(b, outputs=2)[1]), True),
        (lambda a, b: Abs(Split(a, outputs=2)[1]), lambda a, b: Abs(Split(b, outputs=2)[0]), False),
        (lambda a, b: After(a), lambda a, b: After(a, b), False),
        (lambda a, b: After(a, b), lambda a, b: After(a), False),
    ],
)
def test_any_graph_is_a_pattern(pattern, subject, expected):
    assert (match(result(pattern), result(subject)) is not None) == expected


def test_control_edges_are_matched_only_on_request():
    one, two = waiting("AB", "A")[1], waiting("AB", "AB")[1]
    assert match(one, two) is not None
    assert match(one, two, match_control=True) is None
    assert match(one, waiting("AB", "B")[1], match_control=True) is None


@pytest.fixture(params=["in a graph", "in none"])
def square(request):
    """m = A*B, n = B*A, s = A+B and t = m+s, where s waits for m."""
    graph = Graph()
    a, b = graph.add_input("A", f32[2, 2]), graph.add_input("B", f32[2, 2])
    place = graph.add if request.param == "in a graph" else lambda node: node
    m, n, s = (place(Node(ir.lookup(op), inputs)) for op, inputs in [("Mul", [a, b]), ("Mul", [b, a]), ("Add", [a, b])])
    t = place(Node(ir.lookup("Add"), [m.output, s.output]))
    s.add_control_predecessor(m)
    return m, n, s, t, place(Node(Abs, [a]))


def test_replacement_moves_both_kinds_of_edge(square):
    m, n, s, t, k = square
    m.add_control_predecessor(k)
    assert list(s.control_predecessors) == [m]
    replace(m, n)
    assert list(s.control_predecessors) == [n] and not m.control_successors
    assert t.inputs == (n.output, s.output)
    assert list(n.control_predecessors) == [k]


def test_replacement_drops_duplicate_and_self_edges(square):
    m, n, s, _, _ = square
    s.add_control_predecessor(n)
    n.add_control_predecessor(m)
    replace(m, n)
    assert list(s.control_predecessors) == [n] and not n.control_predecessors


def test_a_rejected_replacement_changes_nothing(square):
    m, _, s, t, _ = square
    with pytest.raises(GraphError, match="1 outputs"):
        replace(m, Node(Split, outputs=2))
    with pytest.raises(GraphError, match="cycle"):
        replace(m, Node(Abs, [s.output]))
    assert t.inputs[0] is m.output and list(s.control_predecessors) == [m]


def test_replacement_moves_outputs_and_places_the_new_node():
    graph = ir.trace(lambda x: Abs(x), x=f32[2])
    new = Node(Neg, graph.inputs)
    replace(graph.outputs["y"].producer, new)
    ir.validate(graph)
    assert graph.outputs == {"y": new.output}


def test_a_drawing_dashes_the_control_edge():
    graph, d, _ = waiting("AB", "A")
    d.name = 'say "hi"\\\n'
    text = ir.to_dot(graph)
    assert [line.strip() for line in text.splitlines() if "dashed" in line] == ["n3 -> n2 [style=dashed];"]
    assert 'n3 [label="Abs"]' in text and r'n2 [label="After\nsay \"hi\"\\\n"]' in text
    assert text == ir.to_dot(ir.clone(graph)[0])
