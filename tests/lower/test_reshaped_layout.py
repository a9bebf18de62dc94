"""A reshape that needs a copy keeps the innermost axes innermost."""

import itertools

import numpy as np
import pytest
from native import check, weights

from glassine import ops
from glassine.dtypes import f32


def test_shuffling_channels_between_convolutions_takes_one_copy():
    def shuffled(x):
        groups = ops.Reshape(ops.Conv(x, weights(32, 3, 1, 1)), np.array([2, 2, 16, 5, 7]))
        mixed = ops.Reshape(ops.Transpose(groups, perm=(0, 2, 1, 3, 4)), np.array([2, 32, 5, 7]))
        return ops.ReduceSum(ops.Conv(mixed, weights(16, 32, 1, 1)))

    steps = check(shuffled, x=f32[2, 3, 5, 7])
    first, last = (i for i, step in enumerate(steps) if step.operator == "Conv")
    assert [step.operator for step in steps[first + 1 : last]] == ["Copy"]


@pytest.mark.parametrize("perm", list(itertools.permutations(range(1, 4))))
@pytest.mark.parametrize("target", [(0, -1, 2), (-1, 4, 6), (0, 6, 1, 4)])
def test_any_reshape_of_a_transpose_stays_right(perm, target):
    def moved(x):
        return ops.Relu(ops.Reshape(ops.Transpose(x, perm=(0, *perm)), np.array(target)))

    check(moved, [{"n": 1}, {"n": 3}], x=f32["n", 2, 3, 4])
