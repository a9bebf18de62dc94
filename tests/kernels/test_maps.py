import itertools

import numpy as np
import pytest
from native import assert_close, check, weights

import glassine
from glassine import ops
from glassine.dtypes import boolean, f32, f64, i8, i32, i64, u8, u64
from glassine.ir import interpret, trace
from glassine.ops import Cast, Exp, Expand, Relu, Reshape, Slice, Split, Tanh, Transpose

SIZES = [{"n": n} for n in (0, 1, 7, 33, 5000)]
FLOATS = [0.0, -0.0, 0.5, -1.5, 2.5, 3.0, -7.25, 1e-3, 30.0, -90.0, np.inf, -np.inf, np.nan]
UNARY = "Neg Abs Sign Reciprocal Sqrt Exp Log Tanh Erf Sin Cos Floor Ceil Round"
UNARY += " Relu LeakyRelu Sigmoid HardSigmoid Softplus IsNaN IsInf"
BINARY = "Add Sub Mul Div Min Max Equal Less LessOrEqual Greater GreaterOrEqual"


def assert_native_and_right(function, **feed):
    graph = trace(function, **{name: glassine.dtypes.DType.of(x.dtype)[x.shape] for name, x in feed.items()})
    model = glassine.compile(graph)
    assert {step.kind for step in model.plan.steps} == {"jit"}
    for found, expected in zip(model.run(feed).values(), interpret(graph, feed).values(), strict=True):
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(found, expected, rtol=2e-6, atol=1e-30)
        else:
            np.testing.assert_array_equal(found, expected, strict=True)


def pairs(values, dtype):
    a, b = np.array(list(itertools.product(values, repeat=2)), dtype.numpy).T
    return {"a": a.copy(), "b": b.copy()}


@pytest.mark.parametrize("dtype", [f32, f64])
def test_float_functions_agree_on_special_values(dtype):
    assert_native_and_right(
        lambda x: [getattr(ops, name)(x) for name in UNARY.split()], x=np.array(FLOATS, dtype.numpy)
    )
    binary = [*BINARY.split(), "Pow"]
    assert_native_and_right(
        lambda a, b: [*(getattr(ops, name)(a, b) for name in binary), ops.Mod(a, b, fmod=1)], **pairs(FLOATS, dtype)
    )


@pytest.mark.parametrize("dtype", [i8, u8, i32, i64, u64])
def test_integer_functions_are_exact_and_never_trap(dtype):
    limits = np.iinfo(dtype.numpy)
    values = [0, 1, 2, 7, limits.max, limits.min, *([-1, -7] if limits.min else [])]

    def everything(a, b):
        special = [ops.Mod(a, b), ops.Mod(a, b, fmod=1), ops.Abs(a), ops.Sign(a), ops.BitwiseXor(a, ops.BitwiseNot(b))]
        shifts = [ops.BitShift(a, b, direction=direction) for direction in ("LEFT", "RIGHT")]
        return [*(getattr(ops, name)(a, b) for name in BINARY.split()), *special, *shifts]

    assert_native_and_right(everything, **pairs(values, dtype))


def test_casts_between_all_native_types():
    kinds = [f32, f64, i8, u8, i32, i64, u64, boolean]
    x = np.array([0, 1, 0.5, 2.9, 100, 127], "f")
    assert_native_and_right(lambda x: [Cast(Cast(x, to=a), to=b) for a, b in zip(kinds, kinds[::-1])], x=x)


def test_a_chain_with_broadcasts_is_one_step(each_target):
    steps = check(lambda x, r: Tanh(x * weights(3, 1, 1) + r) * x, SIZES, x=f32[3, 2, "n"], r=f32["n"])
    assert len(steps) == 1


def test_a_smaller_operand_is_computed_once_not_at_every_position():
    assert len(check(lambda x, r: x + Exp(r), SIZES, x=f32[4, "n"], r=f32["n"])) == 2


def test_two_symbolic_sizes_may_broadcast_or_be_equal():
    check(
        lambda a, b: a - b,
        [{"n": 9, "m": 9}, {"n": 1, "m": 9}, {"n": 9, "m": 1}, {"n": 0, "m": 1}],
        a=f32["n"],
        b=f32["m"],
    )


def test_views_need_no_step():
    def viewed(x):
        part = Split(Transpose(x, perm=(2, 0, 1)), axis=1, outputs=2)[1]
        return Relu(Expand(Slice(part, [-1], [-(2**62)], [0], [-2]), [2, 1, 1, 1]))

    assert len(check(viewed, SIZES[:4], x=f32[4, 3, "n"])) == 1


@pytest.mark.parametrize("perm", list(itertools.permutations(range(3)))[1:])
def test_a_reshape_after_a_transpose_copies(each_target, perm):
    check(lambda x: Relu(Reshape(Transpose(x, perm=perm), [-1])), SIZES[1:4], x=f32[9, 43, "n"])


def test_an_input_is_never_overwritten_in_place():
    x = weights(100)
    kept = x.copy()
    assert_close(glassine.compile(trace(lambda x: Relu(x), x=f32[100])).run({"x": x})["y"], np.maximum(kept, 0))
    assert (x == kept).all()


def test_mish_is_recognised_and_right_at_the_extremes(each_target):
    graph = trace(lambda x: x * ops.Tanh(ops.Softplus(x)), x=f32["n"])
    x = np.concatenate([np.linspace(-80, 80, 1001), [0, -1e30, 1e30, np.inf, -np.inf, np.nan]]).astype("f")
    model = glassine.compile(graph)
    assert [step.operator for step in model.plan.steps] == ["Mish"]
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(model.run({"x": x})["y"], interpret(graph, {"x": x})["y"], rtol=1e-6)
