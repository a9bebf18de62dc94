import numpy as np
import pytest

from glassine import dims, ir, ops
from glassine.dtypes import boolean, f32, i64
from glassine.errors import RunError, ShapeError

n = dims.symbol("n")


class Untyped:
    """A builder that leaves a region's types to the operator that owns it, as the reader does."""

    def __init__(self, graph):
        self.graph = graph

    def call(self, op, inputs, attributes):
        values = [x if x is None or isinstance(x, ir.Value) else self.graph.add_constant(x) for x in inputs]
        return self.graph.add(ir.Node(op, values, attributes)).output


def region(function, captures=0):
    graph = ir.Graph()
    graph.captures = captures
    with ir.building(Untyped(graph)):
        results = function(*(graph.add_input(f"x{i}", None) for i in range(function.__code__.co_argcount)))
    for index, value in enumerate(results if isinstance(results, tuple) else (results,)):
        graph.set_output(f"y{index}", value)
    return graph


def choose(condition, x, then, otherwise):
    return ops.If(condition, x, then_branch=region(then, 1), else_branch=region(otherwise, 1))


def run(graph, **feed):
    return list(ir.interpret(graph, {name: np.asarray(x) for name, x in feed.items()}).values())


def test_if_keeps_only_the_sizes_that_both_branches_give():
    graph = ir.trace(
        lambda c, x: choose(c, x, lambda x: -x, lambda x: ops.Concat(x, x, axis=1)), c=boolean[()], x=f32["n", 2]
    )
    y = graph.outputs["y"]
    assert y.shape == (n, y.producer.symbols[0].dim)
    assert [run(graph, c=c, x=np.ones((3, 2), np.float32))[0].sum() for c in (True, False)] == [-6, 12]


def test_sizes_born_in_a_branch_stay_there():
    graph = ir.trace(lambda x: choose(np.True_, x, lambda x: ops.NonZero(x), lambda x: x), x=f32[4])
    y = graph.outputs["y"]
    assert y.type == i64[1, y.producer.symbols[0].dim]


def test_a_branch_that_does_not_fit_fails_only_when_it_runs():
    graph = ir.trace(lambda c, x: choose(c, x, lambda x: ops.Squeeze(x, [0]), lambda x: x), c=boolean[1], x=f32[2, 3])
    y, x = graph.outputs["y"], np.ones((2, 3), np.float32)
    assert y.type == f32[2, 3]
    assert "size 2" in y.producer.attributes["then_branch"].info["error"]
    assert run(graph, c=[False], x=x)[0].shape == (2, 3)
    with pytest.raises(ShapeError, match="Squeeze"):
        run(graph, c=[True], x=x)
    with pytest.raises(ShapeError, match="Squeeze"):
        ir.trace(lambda x: choose(np.True_, x, lambda x: ops.Squeeze(x, [0]), lambda x: x), x=f32[2, 3])


def test_a_conditional_squeeze_has_a_rank_only_by_an_assumption():
    def squeeze(x):
        return choose(ops.Equal(ops.Gather(ops.Shape(x), 1), 1), x, lambda x: ops.Squeeze(x, [1]), lambda x: x)

    graph = ir.trace(squeeze, x=f32[3, "n"])
    y = graph.outputs["y"]
    assert not y.has_shape
    graph.facts.optimistic = True
    ir.infer(graph)
    assert y.type == f32[3] and [guard.assumed for guard in y.producer.guards] == [True]


@pytest.mark.parametrize("trips", [0, 1, 3])
def test_loop_widens_what_changes_and_keeps_what_does_not(trips):
    body = region(lambda i, go, total, grown, x: (go, total + x, ops.Concat(grown, x, axis=0), i, x), captures=1)
    graph = ir.trace(
        lambda x, steps: ops.Loop(ops.Size(steps), None, x, x, x, body=body), x=f32["n", 2], steps=f32["t"]
    )
    types, t = [value.type for value in graph.outputs.values()], dims.symbol("t")
    assert types == [f32[n, 2], f32[graph.outputs["y0"].producer.symbols[0].dim, 2], i64[t], f32[t, n, 2]]
    inside = [value.type for value in body.inputs]
    ir.infer(graph)
    assert [value.type for value in (*graph.outputs.values(), *body.inputs)] == types + inside

    x = np.ones((3, 2), np.float32)
    total, grown, numbers, copies = run(graph, x=x, steps=np.zeros(trips, np.float32))
    assert (total == trips + 1).all() and (x == 1).all()
    assert (grown.shape, numbers.tolist(), copies.shape) == ((3 * trips + 3, 2), list(range(trips)), (trips, 3, 2))


def test_a_carried_constant_is_not_taken_for_its_first_value():
    body = region(lambda i, go, k: (ops.Less(k, 3), k + 1, k))
    graph = ir.trace(lambda go: ops.Loop(10, go, 0, body=body), go=boolean[()])
    assert graph.outputs["y0"].constant is None and not graph.outputs["y1"].tensor.is_static
    assert [y.tolist() for y in run(graph, go=True)] == [4, [0, 1, 2, 3]]
    assert [y.tolist() for y in run(graph, go=False)] == [0, []]


def test_stacked_values_must_keep_their_shape():
    body = region(lambda i, go: (go, ops.Range(0, i, 1)))
    with pytest.raises(RunError, match=r"changes from \[0\] to \[1\]"):
        run(ir.trace(lambda trips: ops.Loop(trips, body=body), trips=i64[()]), trips=2)


def test_deeply_nested_loops_are_inferred_in_few_passes():
    def nest(depth):
        def step(i, go, x):
            start = ops.ConstantOfShape([1])
            return go, ops.Concat(x, ops.Loop(1, None, start, body=nest(depth - 1)) if depth else start, axis=0)

        return region(step)

    graph = ir.trace(lambda x: ops.Loop(1, None, x, body=nest(40)), x=f32[1])
    assert run(graph, x=np.float32([1]))[0].shape == (42,)


@pytest.mark.parametrize("length", [0, 3])
def test_scan_follows_its_axes_and_directions(length):
    body = region(lambda total, x, gain: (total + x, (total + x) * gain), captures=1)
    layout = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1]}
    graph = ir.trace(
        lambda start, x: ops.Scan(start, x, 2.0, body=body, num_scan_inputs=1, **layout), start=f32[2], x=f32[2, "n"]
    )
    assert [value.type for value in graph.outputs.values()] == [f32[2], f32[2, n]]
    x = np.arange(2 * length, dtype=np.float32).reshape(2, length)
    total, running = run(graph, start=np.zeros(2, np.float32), x=x)
    np.testing.assert_array_equal(total, x.sum(1))
    np.testing.assert_array_equal(running, 2 * x[:, ::-1].cumsum(1), strict=True)


def test_scanned_lengths_must_agree():
    with pytest.raises(ShapeError, match="lengths differ"):
        ir.trace(lambda a, b: ops.Scan(a, b, body=region(lambda a, b: a + b), num_scan_inputs=2), a=f32[2], b=f32[3])
