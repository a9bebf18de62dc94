import math

import numpy as np
import pytest
from ops.every_way import check, check_refused
from support import random_array

from glassine import ops

nan, inf = math.nan, math.inf

REDUCTIONS = {
    ops.ReduceSum: np.sum,
    ops.ReduceProd: np.prod,
    ops.ReduceMean: lambda x, **how: np.sum(x, **how) / np.sum(np.ones_like(x), **how),
    ops.ReduceMax: lambda x, **how: np.max(x, initial=-inf, **how),
    ops.ReduceMin: lambda x, **how: np.min(x, initial=inf, **how),
    ops.ReduceL1: lambda x, **how: np.sum(abs(x), **how),
    ops.ReduceL2: lambda x, **how: np.sum(x**2, **how) ** 0.5,
    ops.ReduceSumSquare: lambda x, **how: np.sum(x**2, **how),
    ops.ReduceLogSum: lambda x, **how: np.log(np.sum(x, **how)),
    ops.ReduceLogSumExp: lambda x, **how: np.log(np.sum(np.exp(x), **how)),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("shape", [(2, 1, 3), (2, 3, 0)])
@pytest.mark.parametrize("op", REDUCTIONS, ids=str)
def test_reductions(op, shape):
    x, formula = random_array(shape), REDUCTIONS[op]
    check(op, [x], formula(x), keepdims=0)
    check(op, [x, [-1, 0]], formula(x, axis=(0, 2), keepdims=True))
    check(op, [x, [2]], formula(x, axis=2), keepdims=0)
    check(op, [x, np.int64([])], formula(x, axis=()), noop_with_empty_axes=1)
    check_refused(op, [x, [3]])


def test_reductions_neither_overflow_nor_lose_nan():
    check(ops.ReduceL2, [np.float16([300, 400])], np.float16([500]))
    check(ops.ReduceLogSumExp, [[[1000, 1000], [-inf, -inf], [inf, 0]], [1]], [[1000 + math.log(2)], [-inf], [inf]])
    check(ops.ReduceMax, [[1, nan, 2]], [nan])
    check(ops.ReduceMean, [np.int32([-(2**31), -(2**31) + 1])], np.int32([-(2**31) + 1]))
    check(ops.ReduceSum, [[2**60, 1]], [2**60 + 1])
    check(ops.ReduceMin, [np.zeros(0, bool)], [True])


def test_arg_max_breaks_ties_as_told():
    check(ops.ArgMax, [[[3, 1, 3]]], [0], axis=1, keepdims=0)
    check(ops.ArgMin, [[[1, 1, 3]]], [[1]], axis=-1, select_last_index=1)
    check_refused(ops.ArgMax, [np.zeros(0)])


def test_softmaxes_survive_large_and_masked_logits():
    x = np.float32([[1000, -inf, 1000], [0, 0, -1000]]).T
    half = math.log(0.5)
    check(ops.Softmax, [x], np.float32([[0.5, 0, 0.5], [0.5, 0.5, 0]]).T, axis=0)
    check(ops.LogSoftmax, [x], np.float32([[half, -inf, half], [half, half, half - 1000]]).T, axis=0)
    check(ops.Hardmax, [x], np.float32([[1, 0, 0], [1, 0, 0]]).T, axis=0)
    for op in (ops.Softmax, ops.LogSoftmax, ops.Hardmax):
        check(op, [x[:, :0]], x[:, :0])


def test_running_totals():
    check(ops.CumSum, [[1, inf, 3], 0], [0, 1, inf], exclusive=1)
    check(ops.CumProd, [[[2, 3, 4]], -1], [[12, 4, 1]], exclusive=1, reverse=1)
    check(ops.CumSum, [np.zeros(0), 0], np.zeros(0), exclusive=1)
    check(ops.LogCumSumExp, [[-inf, 1000, 1000, inf, nan]], [-inf, 1000, 1000 + math.log(2), inf, nan])


@pytest.mark.parametrize(
    ("left", "right"), [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 1, 5, 3), (4, 3, 1)), ((2, 0), (0, 3))]
)
def test_matmul(left, right):
    a, b = random_array(left), random_array(right, seed=1)
    check(ops.MatMul, [a, b], a @ b)
    check_refused(ops.MatMul, [a, np.zeros((7, 2), np.float32)])


def test_gemm():
    a, b, c = random_array((2, 3, 4)), random_array((5, 3), seed=1), random_array((4, 1), seed=2)
    check(ops.Gemm, [a, b, c], 2 * a.mT @ b.T - c, alpha=2.0, beta=-1.0, transA=1, transB=1)
    check(ops.Gemm, [b[0], b, np.float32(nan)], b @ b[0], beta=0.0, transB=1)
    check(ops.Gemm, [[[2**40 + 1]], [[2**20 + 1]]], [[(2**40 + 1) * (2**20 + 1)]])
    check_refused(ops.Gemm, [b[:1], b.T, random_array((2, 5))])


def test_det():
    check(ops.Det, [[[[1.0, 2], [3, 4]]]], [-2.0])
    check_refused(ops.Det, [np.zeros((2, 3))])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij", [(2, 3)]),
        ("bA", [(2, 3)]),
        ("iji->j", [(2, 3, 2)]),
        ("iii", [(2, 2, 2)]),
        ("i,i", [(3,), (3,)]),
        ("i,j->ji", [(2,), (3,)]),
        (",i->i", [(), (3,)]),
        ("ij,jk", [(2, 0), (0, 3)]),
        ("ij,jk->k", [(2, 3), (3, 4)]),
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 1, 5)]),
        ("abcd, dcx -> xab", [(2, 3, 4, 5), (5, 4, 2)]),
        ("...ij,...jk->...ik", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...,i...", [(2, 1), (2, 3)]),
        ("ij,jk,kl,j->il", [(2, 3), (3, 4), (4, 2), (3,)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [random_array(shape, np.float64, seed) for seed, shape in enumerate(shapes)]
    check(ops.Einsum, operands, np.einsum(equation, *operands), equation=equation)


@pytest.mark.parametrize("equation", ["ij,ij", "ij", "ij,jk->z", "ij,jk->ii", "ijk,jk", "i.j,jk", "ii,jk"])
def test_einsum_refuses_an_equation_that_does_not_fit(equation):
    check_refused(ops.Einsum, [np.zeros((2, 3)), np.zeros((3, 4))], equation=equation)
