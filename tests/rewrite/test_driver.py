import pytest

from glassine import ir
from glassine.errors import GraphError, OptionError, PassError
from glassine.ir import Graph, Node, Op, Schema
from glassine.rewrite import ConvergenceError, drive, isolate, remove

Plain = Op("Plain")
Back = Op("Back", Schema(back_edge=True))
PLAIN_ORDER = "x c1 c2 shape acc add view total"


def build(names, edges, kinds=None, outputs=None):
    """Return a graph and its nodes by name. `a>b` is a data edge and `a~b` a control edge."""
    graph, edges = Graph(), edges.split()
    nodes = {}
    for name in names.split():
        ports = [None] * sum(edge.endswith(f">{name}") for edge in edges)
        kind, count = (kinds or {}).get(name, Plain), (outputs or {}).get(name, 1)
        nodes[name] = graph.add(Node(kind, ports, name=name, outputs=count))
    for edge in edges:
        first, second = (nodes[name] for name in edge.replace("~", ">").split(">"))
        if "~" in edge:
            second.add_control_predecessor(first)
        else:
            second.set_input(second.inputs.index(None), first.output)
    return graph, nodes


def edges_of(graph):
    data = {f"{value.producer.name}>{node.name}" for node in graph for value in node.inputs if value}
    return data | {f"{other.name}~{node.name}" for node in graph for other in node.control_predecessors}


def small():
    return build("x add c view", "x>add c>add add>view")


def wide():
    edges = "x>add c1>add c2>shape shape~add add>view shape>acc view>total acc>total"
    return build("x c1 c2 add shape view acc total", edges)


def loop(kind):
    return build("x merge next", "x>merge merge>next next>merge merge~next next~merge", {"next": kind})


def recorder(nodes, asks=None, cuts=None, removes=None, every=False):
    seen = []

    def record(node, visit):
        seen.append(node.name)
        if every or seen.count(node.name) == 1:
            for name in (cuts or {}).get(node.name, "").split():
                isolate(nodes[name], [0])
                visit.mark_deleted(nodes[name])
            for name in (removes or {}).get(node.name, "").split():
                visit.remove(nodes[name], [0])
            for name in (asks or {}).get(node.name, "").split():
                visit.revisit(nodes[name])

    return record, seen


CUT = {"shape": "add acc"}


@pytest.mark.parametrize(
    ("make", "script", "sweep", "expected"),
    [
        (small, {}, True, "x c add view"),
        (wide, {}, True, PLAIN_ORDER),
        (wide, {"asks": {"x": "add", "shape": "add total", "add": "total"}}, True, PLAIN_ORDER),
        (small, {"asks": {"add": "x"}}, True, "x c add view x"),
        (small, {"asks": {"add": "x c", "view": "x"}}, True, "x c add view x c"),
        (wide, {"cuts": {"add": "total"}}, True, "x c1 c2 shape acc add view"),
        (wide, {"cuts": {"add": "total view"}}, True, "x c1 c2 shape acc add"),
        (wide, {"cuts": CUT, "asks": {"shape": "shape view total"}}, True, "x c1 c2 shape view total shape"),
        (wide, {"cuts": CUT, "asks": {"shape": "shape view total"}}, False, "x c1 c2 shape shape view total"),
        (wide, {"cuts": CUT}, True, "x c1 c2 shape view total"),
        (wide, {"removes": CUT}, True, "x c1 c2 shape view total x c1 shape"),
        (wide, {"cuts": {"view": "add", "total": "acc"}}, True, PLAIN_ORDER),
        (wide, {"asks": {"add": "total"}, "cuts": {"view": "total"}}, True, "x c1 c2 shape acc add view"),
        (lambda: loop(Back), {}, True, "x merge next"),
    ],
)
def test_nodes_are_visited_in_the_specified_order(make, script, sweep, expected):
    graph, nodes = make()
    record, seen = recorder(nodes, **script)
    report = drive(graph, [record], sweep=sweep, verify=True)
    assert seen == expected.split()
    assert (report.visits, report.converged, report.unvisited) == (len(seen), True, [])


def test_without_the_sweep_nodes_that_were_cut_off_stay_unvisited():
    graph, nodes = wide()
    record, seen = recorder(nodes, cuts=CUT)
    report = drive(graph, [record], sweep=False)
    assert seen == ["x", "c1", "c2", "shape"]
    assert report.unvisited == [nodes["view"], nodes["total"]]


def test_endless_revisits_are_an_error_that_carries_the_report():
    graph, nodes = wide()
    record, _ = recorder(nodes, asks={"add": "total", "total": "add"}, every=True)
    with pytest.raises(ConvergenceError, match="1000 rounds") as caught:
        drive(graph, [record])
    assert (caught.value.report.visits, caught.value.report.rounds) == (1007, 1000)
    assert caught.value.pending == [nodes["total"]]


def test_a_limit_can_be_a_warning_instead():
    graph, nodes = wide()
    record, _ = recorder(nodes, asks={"add": "total", "total": "add"}, every=True)
    with pytest.warns(RuntimeWarning) as warned:
        report = drive(graph, [record], on_limit="warn")
    assert (report.visits, report.converged, len(warned)) == (1007, False, 1)


def test_endless_growth_stops_at_the_limit_on_visits():
    graph, _ = small()
    with pytest.raises(ConvergenceError, match="50 visits") as caught:
        drive(graph, [lambda node, visit: graph.add(Node(Plain, [node.output]))], max_visits=50)
    assert caught.value.report.visits == 50


def test_a_cycle_without_a_back_edge_is_an_error_that_names_its_nodes():
    graph, nodes = loop(Plain)
    record, seen = recorder(nodes)
    with pytest.raises(GraphError, match=r'"merge".*"next"'):
        drive(graph, [record])
    assert seen == ["x"]


def test_a_failing_pass_is_named_with_its_node():
    def fragile(node, visit):
        if node.name == "add":
            raise ValueError("no good")

    graph, _ = small()
    with pytest.raises(PassError, match='"fragile" failed on Plain "add": ValueError: no good'):
        drive(graph, [fragile])
    assert not graph.listeners


@pytest.mark.parametrize("passes", [[], ["fold"], [3]])
def test_there_must_be_passes(passes):
    with pytest.raises(OptionError):
        drive(small()[0], passes)


def test_a_visit_ends_when_its_node_is_deleted_and_marking_twice_does_nothing():
    def delete_view(node, visit):
        if node.name == "view":
            visit.mark_deleted(node)
            visit.mark_deleted(node)

    graph, nodes = small()
    record, seen = recorder(nodes)
    assert drive(graph, [delete_view, record]).visits == 4
    assert seen == ["x", "c", "add"]
    assert nodes["view"].graph is None


def test_a_node_may_be_marked_before_its_readers():
    def delete_tail(node, visit):
        for name in ("add", "view"):
            visit.mark_deleted(nodes[name])

    graph, nodes = small()
    drive(graph, [delete_tail], verify=True)
    assert [node.name for node in graph] == ["x", "c"]


def test_the_verify_switch_names_the_pass_that_broke_the_graph():
    def tie_a_knot(node, visit):
        nodes["x"].add_control_predecessor(nodes["view"])

    graph, nodes = small()
    with pytest.raises(PassError, match=r'"tie_a_knot".*cycle'):
        drive(graph, [tie_a_knot], verify=True)


def nested(depth):
    graph = Graph()
    graph.add(Node(Plain, name="leaf"))
    for level in range(depth):
        graph, inner = Graph(), graph
        graph.add(Node(Plain, (), {"body": inner}, name=f"owner{level}"))
    return graph


def test_an_owner_is_visited_before_and_after_its_regions():
    seen = []
    drive(nested(2), [lambda node, visit: seen.append(node.name + "'" * visit.after_subgraphs)])
    assert seen == ["owner1", "owner0", "leaf", "owner0'", "owner1'"]


def test_nesting_has_a_limit():
    assert drive(nested(64), [lambda node, visit: None]).visits == 129
    with pytest.raises(PassError, match="nested more than 64 deep"):
        drive(nested(65), [lambda node, visit: None])


@pytest.mark.parametrize(
    ("io_map", "problem"),
    [
        ([0, -1], "longer"),
        ([1], "no connected input 1"),
        ([-2], "no connected input"),
        ([-1], "in use"),
        ([], "in use"),
    ],
)
def test_a_rejected_removal_changes_nothing(io_map, problem):
    graph, nodes = build("p m a b", "p>m m>a m>b")
    with pytest.raises(GraphError, match=problem):
        remove(nodes["m"], io_map)
    assert edges_of(graph) == {"p>m", "m>a", "m>b"}


def test_a_node_in_no_graph_cannot_be_removed():
    with pytest.raises(GraphError, match="in no graph"):
        remove(Node(Plain, [Node(Plain).output], outputs=2), [0, -1])


def test_removal_may_drop_an_unused_output():
    graph, nodes = build("p m a b", "p>m m>a m>b", outputs={"m": 2})
    remove(nodes["m"], [0, -1])
    assert nodes["m"].graph is None
    assert edges_of(graph) == {"p>a", "p>b"}


def test_readers_may_be_left_dangling_and_keep_their_order():
    graph, nodes = build("p m a", "p>m m>a")
    remove(nodes["m"], [], allow_dangling=True)
    assert nodes["a"].inputs == (None,)
    assert edges_of(graph) == {"p~a"}


def test_isolation_keeps_order_with_control_edges():
    graph, nodes = wide()
    isolate(nodes["add"], [0])
    ir.verify(graph)
    assert {edge for edge in edges_of(graph) if edge.endswith("view")} == {"x>view", "c1~view", "shape~view"}
    assert not nodes["add"].predecessors and not nodes["add"].successors
