import numpy as np
import pytest
from native import check, weights

from glassine.dtypes import f32
from glassine.ops import Gelu, Gemm, MatMul, Relu, Transpose

ROWS = [{"m": m} for m in (0, 1, 2, 5, 6, 7, 13, 77, 197)]


@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (3, 17), (64, 48), (130, 300), (2000, 35), (0, 4), (4, 0)])
def test_products_are_right_at_every_row_count(each_target, depth, columns):
    check(lambda x: x @ weights(depth, columns), ROWS, x=f32["m", depth])


def test_bias_activation_and_residual_join_the_product():
    steps = check(lambda x: Gelu(x @ weights(40, 40) + weights(40)) + x, ROWS, x=f32[2, "m", 40])
    assert len(steps) == 1


def test_an_operand_that_broadcasts_over_the_middle_axis_joins_too():
    steps = check(lambda x, s: Relu(x @ weights(8, 20) * s), ROWS, x=f32[3, "m", 8], s=f32[3, 1, 20])
    assert len(steps) == 1


def test_a_product_that_is_also_an_output_is_stored():
    check(lambda x: [y := x @ weights(8, 8), Relu(y)], ROWS, x=f32["m", 8])


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (("m", "k"), ("k", "n")),
        ((2, 1, "m", "k"), (3, "k", "n")),
        (("k",), (2, "k", "n")),
        ((2, "m", "k"), ("k",)),
        (("k",), ("k",)),
        ((3, 1, 9), (3, 9, 5)),
    ],
)
def test_computed_operands_broadcast_as_in_numpy(each_target, a, b):
    sizes = [dict(zip("mkn", run)) for run in [(1, 1, 1), (7, 9, 33), (50, 70, 300), (0, 3, 2), (3, 0, 2), (3, 2, 0)]]
    check(lambda a, b: MatMul(a, b), sizes, a=f32[a], b=f32[b])


def test_transposed_operands_are_read_where_they_lie():
    steps = check(lambda a, b: Transpose(a) @ Transpose(b), ROWS, a=f32[19, "m"], b=f32[21, 19])
    assert len(steps) == 1


@pytest.mark.parametrize("bias", [(), (5,), (1, 1), (3, 1), (3, 5)])
def test_gemm_scales_and_broadcasts_its_bias(bias):
    c = np.asarray(weights(*bias))
    check(lambda x: Gemm(x, weights(5, 4), c, alpha=0.5, beta=2.0, transB=1), x=f32[3, 4])
