"""Random layers, wide enough for every choice of algorithm: dots, pairs, Winograd, bf16 and parts written in place."""

import numpy as np
import pytest
from native import assert_close, feed_for

import glassine
from glassine.dtypes import f32
from glassine.ir import interpret, trace
from glassine.jit import target
from glassine.ops import Concat, Conv, ConvTranspose, MaxPool, Relu, Transpose

WIDTHS = [1, 2, 3, 8, 17, 24, 48, 70, 96, 130, 200]


def random_network(random):
    rank = int(random.integers(1, 3))

    def drawn(*shape):
        return (random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype("f4")

    def layer(x):
        inputs, outputs, taps = x.shape[1], int(random.choice(WIDTHS)), int(random.choice([1, 1, 3, 5]))
        window, same = [taps] * rank, {"pads": [taps // 2] * 2 * rank}
        match random.integers(7):
            case 0:
                return Conv(x, drawn(inputs, 1, *window), group=inputs, **same)
            case 1:
                return Relu(Conv(x, drawn(outputs, inputs, *window), strides=[2] * rank, **same))
            case 2:
                return ConvTranspose(x, drawn(inputs, outputs, *[2] * rank), strides=[2] * rank)
            case 3:
                pooled = MaxPool(x, kernel_shape=[3] * rank, pads=[1] * 2 * rank)
                return Concat(Conv(x, drawn(outputs, inputs, *window), **same), x, pooled, axis=1)
            case 4:
                rows = Transpose(x, perm=(0, *range(2, rank + 2), 1))
                return Transpose(rows @ drawn(outputs, inputs).T, perm=(0, rank + 1, *range(1, rank + 1)))
        return Relu(Conv(x, drawn(outputs, inputs, *window), drawn(outputs), **same))

    space = [name if random.random() < 0.5 else int(random.integers(1, 15)) for name in "hw"[:rank]]
    return trace(lambda x: layer(layer(layer(x))), x=f32[("n", int(random.choice(WIDTHS)), *space)])


@pytest.mark.parametrize("seed", range(16))
def test_random_layers_match_the_reference(seed):
    random = np.random.default_rng(seed)
    graph, halved = random_network(random), seed % 4 == 3 and target().has_bf16
    options = {"precision": "bf16" if halved else "f32", "executor": "dag" if seed % 3 == 0 else "serial"}
    model = glassine.compile(graph, backend="jit", threads=2, **options)
    for sizes in ({"n": 2, "h": 9, "w": 13}, {"n": 0, "h": 2, "w": 2}, {"n": 1, "h": 1, "w": 1}):
        feed = feed_for(graph, sizes)
        assert_close(model.run(feed)["y"], interpret(graph, feed)["y"], 2e-2 if halved else 5e-5)
