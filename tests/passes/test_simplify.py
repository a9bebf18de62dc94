import itertools

import numpy as np
import pytest
from support import assert_rewrites, assert_same_results, operators

from glassine import ir, passes
from glassine import ops as o
from glassine.dtypes import boolean, f16, f32, f64, i8, i32, i64, u8
from glassine.errors import RunError

END = np.iinfo(np.int64).max


def full(shape, number):
    return np.full(shape, number, np.float32)


def size(x, axis):
    return o.Unsqueeze(o.Gather(o.Shape(x), axis), [0])


def join(*parts):
    return o.Concat(*parts, axis=0)


def filled(x, number):
    return o.ConstantOfShape(o.Shape(x), value=full(1, number))


def region(function):
    graph = ir.trace(function, x=f32["n", 3, 4], z=f32["n", 3, 4])
    graph.captures = 2
    return graph


def branch(condition, x):
    then, otherwise = region(lambda x, z: o.Abs(x)), region(lambda x, z: x * 1.0 + x)
    return o.If(condition, x, o.Exp(x), then_branch=then, else_branch=otherwise)


# For each rule: functions of x, f32[n, 3, 4], with the operators left of them, or None if the rule must not fire.
CASES = {
    "remove_dead_code": [(lambda x: [o.Exp(o.Abs(x)), -x][1], "Neg")],
    "remove_dropout": [
        (lambda x: o.Abs(o.Dropout(x, 0.5)), "Abs"),
        (lambda x: o.Dropout(o.Abs(x), outputs=2), "Abs Shape Expand"),
        (lambda x: o.Dropout(x, 0.0, np.array(True)), None),
    ],
    "inline_constant_branch": [
        (lambda x: branch(np.array(True), x), "Abs"),
        (lambda x: branch(o.Equal(size(x, 1), 7), x), "Add"),
        (lambda x: branch(o.Equal(size(x, 0), 1), x), None),
    ],
    "remove_unused_captures": [(lambda x: branch(o.Equal(o.Shape(x, end=1), 1), x), "Shape Equal If")],
    "fold_constants": [
        (lambda x: x * o.Sqrt(full(4, 2)), "Mul"),
        (lambda x: x * o.Cast(size(x, 2) * 2, to=f32), "Mul"),
        (lambda x: o.Expand(full(1, 2), [1000, 1000]), None),
        (lambda x: x * o.DequantizeLinear(np.int8([1, 2, 3, 4]), 0.5), None),
    ],
    "fold_fills": [
        (lambda x: o.Abs(x) + filled(x, 0), "Abs"),
        (lambda x: o.Abs(x) * o.Exp(-filled(x, 0)), "Abs"),
        (lambda x: filled(x, 2) / x, "Div"),
        (lambda x: o.Cast(filled(x, 2) + 1.0, to=i64), "Shape ConstantOfShape"),
        (lambda x: filled(x, 2) + full(4, 1), None),
        (lambda x: o.PRelu(filled(x, -2), x), None),
    ],
    "merge_duplicates": [
        (lambda x: (x * 2.0) - (2.0 * x), "Mul Sub"),
        (lambda x: o.Softmax(x, axis=1) + o.Softmax(x, axis=2), None),
        (lambda x: (x - o.Abs(x.graph.add_input("z", f32[4]))) * (x.graph.inputs[1] - x), None),
        (lambda x: [o.Reciprocal(x * 0.0), o.Reciprocal(x * -0.0)], None),
    ],
    "remove_neutral_operand": [
        (lambda x: o.Abs((1.0 * (x + full(4, 0)) - 0.0) / 1.0) ** 1.0, "Abs"),
        (lambda x: [0.0 - x, 1.0 / x, x * 1.000001], None),
        (lambda x: x + full((2, 1, 1, 1), 0), None),
        (lambda x: o.ReduceSum(x, [2]) * full(4, 1), None),
    ],
    "remove_lone_operand": [(lambda x: o.Abs(o.Sum(o.Max(x))), "Abs"), (lambda x: o.Mean(x, -x), None)],
    "cancel_negations": [(lambda x: o.Abs(o.Neg(-x)), "Abs"), (lambda x: -o.Abs(-x), None)],
    "simplify_where": [
        (lambda x: o.Where(np.array(False), o.Exp(x), o.Abs(x)), "Abs"),
        (lambda x: o.Where(o.Not(o.Less(x, 0.0)), x, 2.0), "Less Where"),
        (lambda x: o.Where(np.array(True), 2.0, x), None),
    ],
    "merge_clips": [
        (lambda x: o.Relu(o.Relu(x)), "Relu"),
        (lambda x: o.Clip(o.Relu(x), -1.0, 0.5), "Clip"),
        (lambda x: o.Clip(o.Clip(x, -1.0, -0.5), 0.25, 1.0), "Clip"),
        (lambda x: o.Relu(o.Clip(x, 1.0, -1.0)), "Clip"),
        (lambda x: [y := o.Relu(x), o.Clip(y, None, 0.5)], None),
    ],
    "remove_idle_movement": [
        (lambda x: o.Abs(o.Tile(o.Expand(o.Pad(x, [0] * 6), [3, 1]), [1, 1, 1])), "Abs"),
        (lambda x: o.Abs(o.Slice(o.Reshape(x, [0, 3, 4]), [0, 0], [END, 9], [0, 1])), "Abs"),
        (lambda x: o.Slice(x, [-1], [-END], [1], [-1]), None),
        (lambda x: o.Pad(x, [0, 0, 1, 0, 0, -1]), None),
        (lambda x: o.Slice(x, [0], [3], [0]), None),
    ],
    "remove_idle_transpose": [(lambda x: -o.Transpose(x, perm=(0, 1, 2)), "Neg"), (lambda x: o.Transpose(x), None)],
    "merge_reshapes": [
        (lambda x: -o.Squeeze(o.Unsqueeze(x, [1]), [1]), "Neg"),
        (lambda x: o.Unsqueeze(o.Unsqueeze(x, [-1, 1]), [0, 3]), "Unsqueeze"),
        (lambda x: o.Reshape(o.Flatten(x), [-1, 6]), "Reshape"),
        (lambda x: o.Reshape(o.Reshape(x, [0, 4, 3]), [0, 0, 3, 1]), "Reshape"),
    ],
    "merge_slices": [
        (lambda x: o.Slice(o.Slice(x, [1], [END]), [-1], [0], [-1], [-2]), "Slice"),
        (lambda x: o.Slice(o.Slice(x, [1], [4], [2]), [1], [3], [-1]), None),
    ],
    "simplify_concat": [
        (lambda x: -o.Concat(x, o.Slice(x, [0], [0], [1]), axis=1), "Neg"),
        (lambda x: o.Concat(o.Concat(x, -x, axis=-1), x, axis=2), "Neg Concat"),
        (lambda x: o.Concat(o.Concat(x, -x, axis=1), o.Concat(-x, x, axis=1), axis=2), None),
    ],
    "pick_from_concat": [
        (lambda x: o.Slice(join(full(2, 1), o.ReduceSum(x, [0, 1], keepdims=0)), [2], [6]), "ReduceSum"),
        (lambda x: o.Slice(join(full(2, 1), o.ReduceSum(x, [0, 1], keepdims=0)), [1], [5]), None),
    ],
    "share_sizes": [
        (lambda x: o.Shape(o.Exp(x)), "Shape"),
        (lambda x: o.Gather(o.Shape(o.Transpose(x)), 2), "Shape Gather"),
        (lambda x: o.Shape(o.NonZero(x)), None),
    ],
    "fold_reshape_target": [
        (lambda x: o.Reshape(x, join(size(x, 0), [12])), "Reshape"),
        (lambda x: o.Reshape(x, join([2], size(x, 0) * 6), allowzero=1), "Reshape"),
        (lambda x: o.Reshape(join(x, x), join(size(x, 0) * 2, [2, 6])), "Concat Reshape"),
    ],
    "fold_expand_target": [
        (lambda x: o.Expand(x, join([2], o.Shape(x))), "Expand"),
        (lambda x: o.Expand(x, join(size(x, 0), [1, 1, 1])), None),
    ],
    "fold_slice_ends": [
        (lambda x: o.Slice(x, [1], size(x, 0)), "Slice"),
        (lambda x: o.Slice(x, [0], size(x, 0), [1]), None),
    ],
}


@pytest.mark.parametrize(
    ("rule", "function", "expected"),
    [pytest.param(rule, *case, id=f"{rule}-{i}") for rule, cases in CASES.items() for i, case in enumerate(cases)],
)
def test_a_simplification_fires_only_where_it_keeps_the_results(rule, function, expected):
    assert_rewrites(function, rule, expected, rtol=0, atol=0, x=f32["n", 3, 4])


@pytest.mark.parametrize("perm", list(itertools.permutations(range(3)))[1:])
def test_two_transposes_become_at_most_one(perm):
    def twice(x):
        return -o.Transpose(o.Transpose(x, perm=perm), perm=(2, 0, 1))

    assert_rewrites(twice, "merge_transposes", "Neg" if perm == (1, 2, 0) else "Transpose Neg", x=f32["n", 3, 5])


def test_two_casts_become_one_only_if_the_first_loses_nothing():
    merged = 0
    numbers = np.array([0, 1, -1, 0.5, -2.75, 100, 127, 255, 300, 2049, 2**24 + 1, 2**31 + 5, 1 + 2**-11 + 2**-30])
    for a, b, c in itertools.product([boolean, u8, i8, i32, i64, f16, f32, f64], repeat=3):
        before = ir.trace(lambda x, b=b, c=c: o.Cast(o.Cast(x, to=b), to=c), x=a["n"])
        after = passes.optimize(before)
        with np.errstate(all="ignore"):
            feed = {"x": numbers.astype(a.numpy)}
        if a.is_float and c.is_integer:  # out of range, the result is undefined
            feed["x"] = feed["x"][:7][feed["x"][:7] >= 0]
        np.testing.assert_array_equal(ir.interpret(after, feed)["y"], ir.interpret(before, feed)["y"], f"{a} {b} {c}")
        merged += a is not b is not c and after.count(o.Cast) < 2
    assert merged > 100


def test_random_draws_are_neither_merged_nor_folded():
    graph = ir.trace(lambda: o.RandomNormalLike(zeros := full(3, 0)) - o.RandomNormalLike(zeros))
    assert operators(passes.optimize(graph)) == ["RandomNormalLike", "RandomNormalLike", "Sub"]


def test_large_constants_that_differ_in_one_element_stay_apart():
    a, b = np.zeros((2, 1000), np.float32) + 2
    b[501] = 3
    before = ir.trace(lambda x: [x * a, x * b, x * a.copy()], x=f32[1000])
    after = passes.optimize(before)
    assert (after.count(ir.Constant), after.count(o.Mul)) == (2, 2)
    assert_same_results(before, after)


def test_an_input_with_a_default_is_no_constant():
    graph = ir.Graph()
    graph.set_output("y", graph.add_input("x", f32[2], full(2, 1)) * 2.0)
    assert ir.interpret(passes.optimize(graph), {"x": full(2, 4)})["y"].tolist() == [8, 8]


def test_a_fold_that_fails_is_left_for_the_run():
    graph = passes.optimize(ir.trace(lambda: o.Gather(full(200, 1), np.arange(100, 201))))
    with pytest.raises(RunError, match="index 200 is out of range"):
        ir.interpret(graph, {})


def test_a_guard_outlives_the_node_that_needed_it():
    graph = passes.optimize(ir.trace(lambda a, b: o.Shape(a @ b), a=f32[2, "k"], b=f32[5, 3]))
    assert operators(graph) == [] and len(graph.guards) == 1
