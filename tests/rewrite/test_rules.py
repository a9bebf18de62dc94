import numpy as np
import pytest
from support import assert_same_results, operators, rewritten

from glassine import ir, passes
from glassine.dtypes import f32, i64
from glassine.errors import OptionError, PassError
from glassine.ir import Node, Op, Origin, Schema, Value
from glassine.ops import Abs, Cast, Clip, Exp, Neg, Relu, Shape, Sigmoid, Softmax, Split, Sub, Tanh, Transpose
from glassine.rewrite import ConvergenceError, RuleSet, drive, rule, substitute

Print = Op("Print", Schema(side_effects=True, infer=lambda x: x))


@rule(lambda a, b: a + Neg(b))
def subtract(a: Value, b: Value) -> Value:
    return a - b


@rule(lambda x: Neg(Neg(x)))
def cancel(x: Value) -> Value:
    return x


def traced(function):
    return ir.trace(function, x=f32["n", 4], z=f32["n", 4])


def only(graph, op):
    (node,) = (node for node in graph if node.op is op)
    return node


@pytest.mark.parametrize("function", [lambda x, z: {"r": x + -z}, lambda x, z: {"r": -z + x}])
def test_a_rule_matches_either_order_and_keeps_output_names(function):
    before = traced(function)
    after = passes.optimize(before, passes=[subtract])
    assert [node.op.name for node in after] == ["Input", "Input", "Sub"]
    assert operators(before) == ["Neg", "Add"]
    assert_same_results(before, after, n=[0, 5])


def test_a_rule_that_declines_one_order_is_offered_the_other():
    @rule(lambda a, b: a * b)
    def keep_the_sigmoid(a: Value):
        return a if a.producer.op is Sigmoid else None

    assert operators(rewritten(traced(lambda x, z: Tanh(x) * Sigmoid(z)), keep_the_sigmoid)) == ["Sigmoid"]


def test_annotations_ask_for_constants_and_allow_absent_inputs():
    seen = []

    @rule(lambda x, low, high, w, axis: Softmax(Clip(x, low, high) * w, axis=axis))
    def look(low: float, high: float | None, w: np.ndarray, axis: int, root: Node):
        seen.append((low, high, w.tolist(), axis, root.op))

    w = np.float32([1, 2, 3, 4])
    rewritten(traced(lambda x, z: [Softmax(Clip(x, 0.5) * w, axis=0), Softmax(Clip(x, 0.5, 1.0) * z)]), look)
    assert seen == [(0.5, None, [1, 2, 3, 4], 0, Softmax)]


@pytest.mark.parametrize(("two", "fires"), [(2.0, True), (2.00001, False), (np.full((1, 1, 1), 2, np.float32), False)])
def test_a_number_in_a_pattern_matches_only_that_scalar(two, fires):
    double = rule(lambda x: x * 2)(lambda x: x + x)
    assert operators(rewritten(traced(lambda x, z: x * two), double)) == ["Add" if fires else "Mul"]


@pytest.mark.parametrize(
    ("other_use", "reason"), [(Abs, "also read by Abs"), (lambda inner: inner, 'also the graph\'s output "y1"')]
)
def test_a_match_whose_inner_value_escapes_is_refused_unless_it_may_survive(other_use, reason):
    graph = traced(lambda x, z: [x + (inner := -z), other_use(inner)])
    (miss,) = drive(graph, subtract, explain=True).near_misses
    assert reason in miss.reason and graph.count(Sub) == 0
    after = rewritten(graph, rule(lambda a, b: a + Neg(b), shared=True)(subtract.function))
    assert (after.count(Sub), after.count(Neg)) == (1, 1)
    assert_same_results(graph, after)


def test_a_declining_rule_leaves_nothing_behind_and_may_say_why():
    @rule(Relu)
    def hesitate(node):
        Abs(node.inputs[0] + 1.0)
        return "not today"

    graph = traced(lambda x, z: Relu(x))
    assert list(map(str, drive(graph, hesitate, explain=True).near_misses)) == ["hesitate at Relu: not today"]
    assert len(graph) == 3


def test_control_edges_and_origins_pass_to_the_replacement():
    graph = traced(lambda x, z: [x + -z, Exp(x), Tanh(z)])
    add, neg, first, last = graph.outputs["y0"].producer, only(graph, Neg), only(graph, Exp), only(graph, Tanh)
    neg.add_control_predecessor(first)
    last.add_control_predecessor(add)
    origins = [Origin(0, "neg", "Neg"), Origin(1, "add", "Add")]
    neg.origins, add.origins, add.output.origins = {origins[0]: None}, {origins[1]: None}, {"sum": None}
    report = drive(graph, subtract, verify=True)
    new = only(graph, Sub)
    assert (list(new.control_predecessors), list(new.control_successors)) == ([first], [last])
    assert set(new.origins) == set(origins) and new.output.origins == {"sum": None}
    assert report.counts == {"subtract": 1}


def test_readers_wait_when_no_new_node_can():
    graph = traced(lambda x, z: [Abs(Neg(Neg(x))), Exp(z)])
    only(graph, Abs).inputs[0].producer.add_control_predecessor(only(graph, Exp))
    drive(graph, cancel, verify=True)
    assert graph.count(Neg) == 0 and list(only(graph, Abs).control_predecessors) == [only(graph, Exp)]


def test_dead_producers_go_within_the_visit_and_no_control_edge_is_added():
    graph = ir.trace(lambda x: Shape(Exp(Abs(x))) + 1, x=f32[2])
    report = drive(graph, rule(Shape)(lambda node: np.int64([2])))
    assert report.journal[0].erased == 3
    assert not any(node.control_predecessors for node in graph)


def test_a_node_with_side_effects_outlives_its_readers():
    graph = ir.trace(lambda x: [Shape(Print(x)), Print(Exp(np.float32(1))), Print(x)][0], x=f32[2])
    assert operators(passes.optimize(graph)) == ["Print"] * 3


def test_a_rule_may_wrap_the_node_that_it_matched():
    @rule(Exp)
    def watch(node):
        return None if any(user.op is Print for user in node.output.consumers) else Print(node.output)

    assert operators(rewritten(traced(lambda x, z: Abs(Exp(x))), watch)) == ["Exp", "Print", "Abs"]


def test_each_used_output_needs_a_replacement():
    graph = ir.trace(lambda x: Split(x, outputs=2), x=f32[2])
    zero = np.zeros(1, np.float32)
    assert rewritten(graph, rule(Split)(lambda node: zero)).count(Split) == 1
    assert rewritten(graph, rule(Split)(lambda node: (zero, zero))).count(Split) == 0


def test_a_rewrite_brings_up_the_matches_that_it_enables():
    graph = traced(lambda x, z: x + Neg(Abs(z)) * 1.0)
    assert operators(rewritten(graph, subtract, rule(lambda x: x * 1)(lambda x: x))) == ["Abs", "Sub"]


def test_rules_that_undo_each_other_are_named():
    @rule(lambda a, b: a - b)
    def add_the_negation(a, b):
        return a + -b

    with pytest.raises(ConvergenceError, match='"add_the_negation" and "subtract" undo each other'):
        passes.optimize(traced(lambda x, z: x - z), [subtract, add_the_negation])


def test_a_rule_that_matches_its_own_result_is_named():
    @rule(lambda a, b: a * b)
    def swap(a, b):
        return b * a

    with pytest.raises(ConvergenceError, match='"swap" keeps matching'):
        drive(traced(lambda x, z: x * z), swap)


@pytest.mark.parametrize(
    ("replacement", "problem"),
    [
        (lambda x: Cast(x, to=i64), r"replace f32\[2, 4\] with i64"),
        (lambda x: Transpose(x), r"with f32\[4, 2\]"),
        (lambda x: 3, "not 3"),
        (lambda x: Abs(x).nonsense, "AttributeError"),
        (lambda x: Abs(x.consumers[0].output.consumers[0].output), "cycle"),
        (lambda x: x.consumers[0].output.consumers[0].output, "cycle"),
    ],
)
def test_a_faulty_rule_is_named_and_changes_nothing(replacement, problem):
    @rule(lambda x: Relu(x))
    def faulty(x):
        return replacement(x)

    graph = ir.trace(lambda x: Exp(Relu(x)), x=f32[2, 4])
    text = str(graph)
    with pytest.raises(PassError, match=f'"faulty" failed on Relu.*{problem}'):
        drive(graph, faulty, verify=True)
    assert problem == "cycle" or str(graph) == text


def test_a_rule_is_checked_when_it_is_defined():
    with pytest.raises(PassError, match='takes "y", which its pattern does not capture'):
        rule(lambda x: Neg(x))(lambda y: y)
    with pytest.raises(PassError, match="must return the result of an operator"):
        rule(lambda x: x)(lambda x: x)
    with pytest.raises(PassError, match="operators or one pattern"):
        rule("Neg")


def test_a_node_pass_goes_in_with_the_rules_and_its_deletions_are_journaled():
    def strip(node, visit):
        if node.op is Abs:
            visit.remove(node, [0])
        elif node.op is Exp:
            substitute(node, Tanh(*node.inputs), visit)

    graph = traced(lambda x, z: Exp(Neg(Abs(Neg(x)))))
    only(graph, Abs).origins[origin := Origin(0, "abs", "Abs")] = None
    report = passes.optimize_in_place(graph, [strip], verify=True)
    assert operators(graph) == ["Tanh"]
    assert [(entry.rule, entry.removed) for entry in report.journal if entry.removed] == [("strip", (origin,))]


def test_the_allow_hook_picks_single_rewrites():
    graph = traced(lambda x, z: [x + -z, z + -x])
    assert operators(rewritten(graph, subtract, allow=lambda index, name, node: index == 1)) == ["Neg", "Add", "Sub"]


def test_rule_sets_join_and_shrink():
    assert list(subtract + cancel + subtract) == [subtract, cancel]
    assert list(RuleSet(subtract, [cancel]) - "subtract") == list(subtract + cancel - subtract) == [cancel]
    with pytest.raises(OptionError, match='did you mean "fold_constants"'):
        passes.DEFAULT - "fold_constant"


def test_optimize_refuses_what_it_does_not_understand():
    with pytest.raises(OptionError, match=r"glassine\.load"):
        passes.optimize("model.onnx")
    with pytest.raises(OptionError, match=r'"verfy".*"verify"'):
        passes.optimize(traced(lambda x, z: x), verfy=True)
    with pytest.raises(OptionError, match="not a pass"):
        passes.optimize(traced(lambda x, z: x), [Relu])
