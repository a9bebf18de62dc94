import functools

import pytest
from native import weights

import glassine
from glassine.dtypes import f32
from glassine.ir import trace


def towers(count, height):
    def climb(x, tower):
        return functools.reduce(lambda y, level: y @ weights(8, 8, seed=tower * 100 + level), range(height), x)

    return trace(lambda x: [climb(x, tower) for tower in range(count)], x=f32["n", 8])


@pytest.mark.parametrize(
    ("count", "height", "threads", "kind"),
    [(4, 5, 2, "dag"), (4, 5, 1, "serial"), (1, 20, 2, "serial"), (3, 2, 2, "serial")],
)
def test_auto_runs_only_wide_plans_as_a_dag(count, height, threads, kind):
    assert glassine.compile(towers(count, height), threads=threads).plan.executor == kind
