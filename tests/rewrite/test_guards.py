"""A rewrite keeps the conditions on sizes of what it replaces."""

import numpy as np
import pytest

import glassine
from glassine import ir, ops, rewrite
from glassine.dtypes import boolean, f32
from glassine.errors import GlassineError
from glassine.rewrite import rule

Checked = ir.Op("Checked", ir.Schema(infer=lambda x, y: x.with_shape((ir.agree((x.shape[0], y.shape[0]), "lengths"),))))
"""Its first input, which must be as long as its second."""


@rule(Checked)
def by_rule(node):
    return node.input(0)


def by_removing(node, visit):
    if node.op is Checked:
        visit.remove(node, [0])


def by_deleting(node, visit):
    if node.op is Checked:
        visit.graph.replace_uses(node.output, node.input(0))
        visit.mark_deleted(node)


def by_rewiring(node, visit):
    if node.op is Checked:
        visit.graph.replace_uses(node.output, node.input(0))


def by_replacing(node, visit):
    if node.op is Checked and node.output.is_used:
        rewrite.replace(node, ops.Identity(node.input(0)).producer)


PASSES = [by_rule, by_removing, by_deleting, by_rewiring, by_replacing]


def assert_checks_lengths(model, **more):
    x = np.float32([1, 2, 3])
    assert model.run({"x": x, "y": x, **more})["y0"].tolist() == [-1, -2, -3]
    with pytest.raises(GlassineError, match="lengths differ"):
        model.run({"x": x, "y": x[:2], **more})


@pytest.mark.parametrize("single", PASSES, ids=lambda single: single.__name__)
def test_a_replaced_node_is_still_checked(single):
    graph = ir.trace(lambda x, y: [-Checked(x, y)], x=f32["n"], y=f32["m"])
    for backend in ("auto", "reference"):
        assert_checks_lengths(glassine.compile(graph, passes=[single], backend=backend))
    assert_checks_lengths(glassine.compile(glassine.optimize(graph, [single])))


def test_a_node_removed_outside_a_pass_is_still_checked():
    graph = ir.trace(lambda x, y: [-Checked(x, y)], x=f32["n"], y=f32["m"])
    rewrite.remove(next(node for node in graph if node.op is Checked), [0])
    assert_checks_lengths(glassine.compile(graph))


def test_dead_code_leaves_no_guard():
    graph = ir.trace(lambda x, y: [Checked(x, y), -x][1:], x=f32["n"], y=f32["m"])
    assert glassine.optimize(graph).guards == []


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_guards_follow_a_size_that_a_new_node_measures(backend):
    @rule(ops.Compress)
    def gather_instead(node):
        x, mask = node.inputs
        return ops.Gather(x, ops.Squeeze(ops.NonZero(mask), [0]))

    inputs = {"x": f32[3], "y": f32["m"], "mask": boolean[3]}
    graph = ir.trace(lambda x, y, mask: [-Checked(ops.Compress(x, mask, axis=0), y)], **inputs)
    model = glassine.compile(glassine.optimize(graph, [by_rule]), passes=[gather_instead], backend=backend)
    assert_checks_lengths(model, mask=np.ones(3, bool))
