import numpy as np
import pytest
from native import weights

import glassine
from glassine.dtypes import f32
from glassine.ir import trace
from glassine.jit.sharing import pieces, planning_for
from glassine.ops import Conv, GlobalAveragePool, Softmax, Transpose


@pytest.mark.parametrize(
    ("threads", "extent", "beside", "expected"),
    [(1, 128, [6], 1), (2, 128, [6], 1), (2, 128, [3], 2), (16, 128, [6], 8), (16, 16, [6], 2), (16, 0, [6], 0)],
)
def test_work_is_cut_so_that_every_thread_gets_as_many_tasks(threads, extent, beside, expected):
    with planning_for(threads):
        assert pieces(extent, 192, 8, beside) == expected


@pytest.mark.parametrize("rows", [1, 37, 200])
def test_a_plan_for_many_threads_has_more_tasks_and_the_same_bits(rows):
    def model(x, image):
        h = x @ weights(96, 192)
        features = Conv(Conv(image, weights(32, 3, 1, 1)), weights(96, 32, 3, 3), pads=[1] * 4)
        return Softmax(h @ Transpose(h) / 900.0) @ h, GlobalAveragePool(features)

    graph = trace(model, x=f32["n", 96], image=f32[1, 3, 20, 20])
    few, many = (glassine.compile(graph, threads=threads, backend="jit") for threads in (1, 16))
    feed = {"x": weights(rows, 96), "image": weights(1, 3, 20, 20)}
    for found, expected in zip(many.run(feed).values(), few.run(feed).values()):
        np.testing.assert_array_equal(found, expected)

    def fixed_tasks(model):
        return sum(x.iterations for step in model.plan.steps for x in step.launches if isinstance(x.iterations, int))

    assert fixed_tasks(many) > fixed_tasks(few)
