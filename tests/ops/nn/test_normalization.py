"""The normalisations."""

import numpy as np
import pytest
from ops.nn.harness import check, random, run

from glassine.errors import GlassineError


@pytest.mark.parametrize("shape", [(3, 4), (2, 4, 5), (2, 4, 3, 1)])
def test_batch_normalization(shape):
    vectors = [random(4, seed=seed) for seed in range(3)] + [np.abs(random(4))]
    check("BatchNormalization", random(*shape), *vectors, epsilon=0.01)
    check("BatchNormalization", random(*shape), *vectors, training_mode=1, momentum=0.7, outputs=3)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 4e-3)])
def test_layer_and_rms_normalization(axis, dtype, tolerance):
    x = random(2, 3, 5, dtype=dtype)
    scale, bias = (random(*x.shape[axis:], dtype=dtype, seed=seed) for seed in (1, 2))
    check("LayerNormalization", x, scale, bias, axis=axis, outputs=3, atol=tolerance)
    check("LayerNormalization", x, random(5, dtype=dtype), axis=axis, atol=tolerance)
    check("RMSNormalization", x, scale, axis=axis, atol=tolerance)


def test_a_large_mean_does_not_cancel_a_small_spread():
    x = np.float32([[-1, 1, -1, 1]])
    check("LayerNormalization", x + 2**20, np.ones(4, np.float32), epsilon=0.0, expected=[x])


def test_instance_and_group_normalization():
    x, scale, bias = random(2, 6, 3, 5), random(6), random(6, seed=1)
    check("InstanceNormalization", x, scale, bias)
    check("GroupNormalization", x, scale, bias, num_groups=3)
    check("GroupNormalization", x[:0], scale, bias, num_groups=3, expected=[x[:0]])


def test_the_rarer_normalizations():
    x = random(2, 6, 3, 5)
    check("LRN", x, size=3, alpha=0.5, beta=0.6, bias=2.0)
    check("MeanVarianceNormalization", x, axes=[1, 3])
    x[0, 0] = 0
    check("LpNormalization", x, p=1, axis=2)
    check("LpNormalization", x)


@pytest.mark.parametrize(
    ("name", "shapes", "attributes", "message"),
    [
        ("LayerNormalization", [(2, 3), (4,)], {}, "scale"),
        ("LayerNormalization", [(2, 3), (3,), (2, 2, 3)], {}, "bias"),
        ("RMSNormalization", [(2, 3), (3,)], {"axis": 2}, "axis"),
        ("BatchNormalization", [(2, 3), (3,), (3,), (3,), (2,)], {}, "variance"),
        ("GroupNormalization", [(2, 3, 2), (3,), (3,)], {"num_groups": 2}, "equal parts"),
    ],
)
def test_operands_that_do_not_fit_are_refused(name, shapes, attributes, message):
    with pytest.raises(GlassineError, match=message):
        run(name, *(random(*shape) for shape in shapes), **attributes)
