import math

import numpy as np
import pytest
from ops.every_way import check, check_refused
from support import random_array

from glassine import ir, ops
from glassine.dtypes import bf16, boolean, f8e4m3fn, f8e5m2, f8e8m0, f16, f32, f64, i4, i8, i32, i64, string, u8, u32
from glassine.errors import RunError, SchemaError, ShapeError
from glassine.ops.cast import convert
from glassine.ops.unary import erf

nan, inf = math.nan, math.inf
ERF = np.vectorize(math.erf)


def softplus(x):
    return np.logaddexp(x, 0)


FUNCTIONS = [
    (ops.Tan, {}, np.tan),
    (ops.Sinh, {}, np.sinh),
    (ops.Cosh, {}, np.cosh),
    (ops.Asinh, {}, np.arcsinh),
    (ops.Acosh, {}, np.arccosh),
    (ops.Atanh, {}, np.arctanh),
    (ops.Expm1, {}, np.expm1),
    (ops.Log1p, {}, np.log1p),
    (ops.Erf, {}, ERF),
    (ops.Relu, {}, lambda x: np.maximum(x, 0)),
    (ops.Sigmoid, {}, lambda x: np.exp(-softplus(-x))),
    (ops.Softsign, {}, lambda x: x / (1 + abs(x))),
    (ops.Mish, {}, lambda x: x * np.tanh(softplus(x))),
    (ops.HardSwish, {}, lambda x: x * np.clip(x + 3, 0, 6) / 6),
    (ops.Swish, {"alpha": 2.0}, lambda x: x * np.exp(-softplus(-2 * x))),
    (ops.Elu, {"alpha": 2.0}, lambda x: np.maximum(x, 0) + 2 * np.expm1(np.minimum(x, 0))),
    (ops.Selu, {"alpha": 2.0, "gamma": 3.0}, lambda x: 3 * np.maximum(x, 0) + 6 * np.expm1(np.minimum(x, 0))),
    (ops.Celu, {"alpha": 2.0}, lambda x: np.maximum(x, 0) + np.minimum(2 * np.expm1(x / 2), 0)),
    (ops.Gelu, {}, lambda x: x * (1 + ERF(x / 2**0.5)) / 2),
    (ops.ThresholdedRelu, {"alpha": 0.5}, lambda x: np.where(x > 0.5, x, 0)),
    (ops.Shrink, {"bias": 0.25, "lambd": 1.0}, lambda x: np.where(abs(x) > 1, x - 0.25 * np.sign(x), 0)),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(("op", "attributes", "formula"), FUNCTIONS, ids=[row[0].name for row in FUNCTIONS])
def test_functions_hold_from_tiny_to_infinite(op, attributes, formula, dtype):
    magnitudes = np.array([0, 1e-20, 1e-4, 0.3, 1, 1.5, 9, 89, 1e30, inf])
    x = np.array([*magnitudes, *-magnitudes, nan]).astype(dtype)
    check(op, [x], formula(x.astype(np.float64)).astype(dtype), **attributes)


def test_erf_is_accurate_to_the_last_bits():
    x = np.concatenate([np.linspace(-7, 7, 20001), 10.0 ** np.arange(-300, 0, 7)])
    np.testing.assert_allclose(erf(x), ERF(x), rtol=1e-15)
    np.testing.assert_allclose(erf(x[:20001].astype(np.float32)), ERF(x[:20001].astype(np.float32)), rtol=3e-8)


@pytest.mark.parametrize("big", [7, 2**62 + 1])
def test_integer_division_is_exact_and_rounds_toward_zero(big):
    a, b = [big, -big, big, -big], [2, 2, -2, -2]
    check(ops.Div, [a, b], [big // 2, -(big // 2), -(big // 2), big // 2])
    check(ops.Mod, [a, b], [1, 1, -1, -1])
    check(ops.Mod, [a, b], [1, -1, 1, -1], fmod=1)


def test_integer_division_never_traps():
    check(ops.Div, [[5, -(2**63)], [0, -1]], [0, -(2**63)])
    check(ops.Mod, [[5, -(2**63)], [0, -1]], [0, 0])


def test_integer_powers_are_exact():
    check(ops.Pow, [[3, 2, -1, -1, 1], [39, -1, -3, -2, -5]], [3**39, 0, -1, 1, 1])
    check(ops.Pow, [np.float32([2, 4]), [3, -1]], np.float32([8, 0.25]))


@pytest.mark.parametrize(
    ("op", "formula"),
    [
        (ops.Add, np.add), (ops.Sub, np.subtract), (ops.Mul, np.multiply), (ops.Min, np.minimum),
        (ops.Max, np.maximum), (ops.Equal, np.equal), (ops.Less, np.less), (ops.LessOrEqual, np.less_equal),
        (ops.Greater, np.greater), (ops.GreaterOrEqual, np.greater_equal), (ops.Sum, np.add),
    ],
)  # fmt: skip
def test_binary_operators_broadcast_and_keep_nan(op, formula):
    for a, b in [
        (np.array([-5, -1, 0, 2, 9]), np.array(2)),
        (np.float32([[nan], [1], [-inf]]), np.float32([2, nan])),
        (np.zeros((0, 1), np.uint8), np.ones(3, np.uint8)),
    ]:
        check(op, [a, b], formula(a, b))
    check_refused(op, [np.zeros(2), np.zeros(3)])
    check_refused(op, [np.zeros(2), np.zeros(2, np.float32)])


def test_shifts_past_the_width_leave_only_the_sign():
    x, amounts = np.int8([-64, -64, 64, 64, 3]), np.int8([1, 8, -1, 100, 7])
    check(ops.BitShift, [x, amounts], np.int8([-32, -1, 0, 0, 0]), direction="RIGHT")
    check(ops.BitShift, [x, amounts], np.int8([-128, 0, 0, 0, -128]), direction="LEFT")
    check(ops.BitwiseNot, [np.uint8([0, 5])], np.uint8([255, 250]))


def test_clip_keeps_nan_and_lets_the_upper_bound_win():
    check(ops.Clip, [[nan, -1, 5], 3.0, 2.0], [nan, 2, 2])
    check(ops.Clip, [[-1, 5], None, [2]], [-1, 2])
    check_refused(ops.Clip, [[1, 2], [1, 2]])


def test_prelu_does_not_grow_its_input():
    check(ops.PRelu, [[[-1.0, 2], [3, -4]], [[0.5], [2]]], [[-0.5, 2], [3, -8]])
    check_refused(ops.PRelu, [[1.0], [1.0, 2.0]])


def test_narrow_floats_round_only_once():
    check(ops.Mean, [np.float16([60000]), np.float16([60000])], np.float16([60000]))


@pytest.mark.parametrize(
    ("x", "to", "attributes", "expected"),
    [
        (np.int16([200, -129]), i8, {}, [-56, 127]),
        ([-1.9, 1.9], i32, {}, [-1, 1]),
        ([0.0, -0.0, nan, 0.1], boolean, {}, [0, 0, 1, 1]),
        ([0, 3, -7], boolean, {}, [0, 1, 1]),
        ([9, -8], i4, {}, [-7, -8]),
        ([1e6, -inf, nan], f8e4m3fn, {}, [448, -448, nan]),
        ([1e6], f8e5m2, {"saturate": 0}, [inf]),
        ([0, 1.25, inf], f8e8m0, {}, [2.0**-127, 2, 2.0**127]),
        ([0, 1.25, 1.5], f8e8m0, {"saturate": 0, "round_mode": "nearest"}, [nan, 1, 2]),
        (np.float32([0.1, -inf, nan, 3]), string, {}, ["0.1", "-INF", "NaN", "3"]),
        (np.array(["1e-5", "+INF", "nan"], object), f64, {}, [1e-5, inf, nan]),
        (np.array(["9007199254740993", "-2", "100.5"], object), i64, {}, [2**53 + 1, -2, 100]),
    ],
)
def test_cast(x, to, attributes, expected):
    expected = np.array(expected).astype(to.numpy)
    check(ops.Cast, [x], expected, to=to, **attributes)
    check(ops.CastLike, [x, expected[:1]], expected, **attributes)


def test_text_that_is_no_number_is_named():
    with pytest.raises(RunError, match="'five'"):
        convert(np.array(["five"], object), f32)


def test_bit_cast_needs_equal_widths():
    check(ops.BitCast, [np.float32([1])], np.uint32([0x3F800000]), to=u32)
    check_refused(ops.BitCast, [np.float32([1])], to=f16)


def test_dropout_outside_training_copies_and_keeps_all():
    x = random_array((2, 3))
    check(ops.Dropout, [x, np.float32(0.5), False], (x, np.ones((2, 3), bool)), outputs=2)


def test_dropout_in_training_scales_what_it_keeps():
    graph = ir.trace(lambda x: ops.Dropout(x, 0.75, np.True_, outputs=2, seed=1), x=f32[1000])
    y, kept = ir.interpret(graph, {"x": np.ones(1000, np.float32)}).values()
    np.testing.assert_array_equal(y, 4 * kept)
    assert 200 < kept.sum() < 300


@pytest.mark.parametrize("dtype", [f16, bf16, f32, f64, i8, u8, i64, boolean])
def test_stop_gradient_keeps_the_type(dtype):
    assert ir.trace(lambda x: ops.StopGradient(x), x=dtype[2, 1, 5, 3]).outputs["y"].type == dtype[2, 1, 5, 3]


def test_wrong_element_types_are_refused():
    with pytest.raises(SchemaError, match="Sqrt"):
        ir.trace(lambda x: ops.Sqrt(x), x=i64[2])
    with pytest.raises(ShapeError, match="f32 and f64"):
        ir.trace(lambda c, a, b: ops.Where(c, a, b), c=boolean[2], a=f32[2], b=f64[2])
