import itertools

import pytest
from random_graphs import may_fail, random_graph
from support import assert_same_outputs, assert_same_results, random_feed

from glassine import ir, onnxio, passes
from glassine.ir.origins import adopt, origins_of

SEEDS = range(40)


def optimized(graph, verify=False):
    after, _ = ir.clone(graph)
    report = passes.optimize_in_place(after, verify=verify)
    ir.validate(after)
    return after, report


def values_by_origin(graph, feed):
    """Run `graph`, and return each value of the user's model that it holds."""
    graph, _ = ir.clone(graph)
    holders = {name: (x, perm) for node in ir.order(graph) for x in node.outputs for name, perm in x.origins.items()}
    for name, (value, _) in holders.items():
        graph.set_output(name, value)
    results = ir.interpret(graph, feed)
    return {name: results[name].transpose(perm) if perm else results[name] for name, (_, perm) in holders.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_the_passes_keep_results_and_origins_and_leave_nothing_to_do(seed):
    before = random_graph(seed)
    adopt(before)
    after, report = optimized(before, verify=seed < 10)
    assert_same_results(before, after, atol=1e-4, n=[1, 2, 5])

    removed = {origin for rewrite in report.journal for origin in rewrite.removed}
    assert set(origins_of(before)) == removed | set(origins_of(after))
    feed = random_feed(before)
    held, original = values_by_origin(after, feed), values_by_origin(before, feed)
    shared = [name for name in held if name in original]
    assert_same_outputs(*({name: values[name] for name in shared} for values in (held, original)), atol=1e-4)
    assert {name for value in before.outputs.values() for name in value.origins} <= set(held)

    assert str(optimized(before)[0]) == str(after)
    assert len(ir.order(optimized(after)[0])) == len(ir.order(after))


@pytest.mark.parametrize("seed", [*SEEDS[:20], 144])
def test_side_effects_all_happen_and_keep_their_order(seed):
    log, tags = [], iter(range(1000))
    Log = ir.Op("Log", ir.Schema(side_effects=True, infer=lambda x, tag: x))
    Log.kernel(lambda x, tag: log.append(tag) or x)
    before = random_graph(seed, effect=lambda x: Log(x, tag=next(tags)))
    # The order passes through an ordinary node where there is one, which the passes may well remove.
    chain = []
    for node in before:
        if node.op is Log or (chain and chain[-1].op is Log and node.inputs and not may_fail(node)):
            chain.append(node)
    for first, second in itertools.pairwise(chain):
        second.add_control_predecessor(first)
    effects = [node for node in chain if node.op is Log]
    outer = [node.attributes["tag"] for node in effects]

    def run(graph):
        log.clear()
        ir.interpret(graph, random_feed(before))
        return sorted(log), [tag for tag in log if tag in outer]

    assert run(optimized(before)[0]) == run(before)


def control_edges(graph):
    live = [graph, *(region for node in graph.walk() for region in node.regions)]
    edges = ((node, other) for each in live for node in ir.order(each) for other in node.control_predecessors)
    return sorted((other.op.name, node.op.name) for node, other in edges)


@pytest.mark.parametrize("seed", SEEDS[:20])
def test_saving_and_loading_changes_nothing(seed, tmp_path):
    graph = passes.optimize(random_graph(seed))
    onnxio.save(graph, tmp_path / "first.onnx")
    loaded = onnxio.read(tmp_path / "first.onnx")
    ir.validate(loaded)
    assert_same_results(graph, loaded, rtol=0, atol=0, n=[1, 5])
    assert control_edges(loaded) == control_edges(graph)
    onnxio.save(loaded, tmp_path / "second.onnx")
    assert str(onnxio.read(tmp_path / "second.onnx")) == str(loaded)
