"""A compiled model does not repeat work on constants that is too large to fold into a file."""

import numpy as np
from native import check, weights

from glassine import ops, optimize
from glassine.dtypes import f32
from glassine.ir import trace


def scores(x):
    table = ops.Tile(x.graph.add_constant(weights(8, 300)), np.array([1, 100]))
    return x @ ops.Tanh(table)


def test_a_table_made_of_constants_is_computed_while_compiling():
    assert [step.operator for step in check(scores, x=f32[3, 8])] == ["MatMul"]


def test_a_saved_model_stays_small():
    assert optimize(trace(scores, x=f32[3, 8])).count(ops.Tile) == 1
