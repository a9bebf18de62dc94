import numpy as np
import pytest
from native import assert_close, check, weights

import glassine
from glassine import ops
from glassine.dtypes import boolean, f32, f64, i32, i64, u8
from glassine.ir import interpret, trace

ROWS = [{"n": n, "m": m} for n, m in [(1, 1), (3, 17), (70, 130), (0, 5)]]


def channels_last(x):
    """Return an image that lies in memory as the input does, with its channels last."""
    return ops.Transpose(x, perm=(0, 3, 1, 2))


def agree(function, **feed):
    """Assert that native code gives exactly the reference's results on this feed."""
    graph = trace(function, **{name: glassine.dtypes.DType.of(x.dtype)[x.shape] for name, x in feed.items()})
    model = glassine.compile(graph, backend="jit")
    assert all(step.kind != "numpy" for step in model.plan.walk())
    found = model.run(feed)
    for name, expected in interpret(graph, feed).items():
        np.testing.assert_array_equal(found[name], expected, strict=True)


@pytest.mark.parametrize("axes", [[0], [1], [0, 1]])
def test_reductions_along_and_across_rows(axes, each_target):
    check(lambda x: [ops.ReduceSum(x, axes), ops.ReduceMax(x, axes, keepdims=0) * 2.0], ROWS, x=f32["n", "m"])


@pytest.mark.parametrize("dtype", [f64, i32, u8])
def test_reductions_in_other_types(dtype):
    check(lambda x: [ops.ReduceMean(x, [0, 2]), ops.ReduceMin(x, [1]), ops.ReduceProd(x, [0])], x=dtype[3, 5, 19])


def test_any_and_all():
    check(lambda x: [ops.ReduceMax(x, [0]), ops.ReduceMin(x, [1])], x=boolean[3, 2])


def test_a_long_sum_takes_two_stages_and_stays_accurate():
    (step,) = check(lambda x: ops.ReduceSum(x), [{"n": 0}, {"n": 300_001}], x=f32["n"])
    assert "two stages" in step.detail
    agree(lambda x: ops.ReduceMean(x), x=np.ones(2**24 + 2**20, np.float32))


def test_global_pooling_of_a_channels_last_image_needs_no_copy():
    runs = [{"n": 2, "h": 7}, {"n": 1, "h": 300}]
    assert len(check(lambda x: ops.GlobalAveragePool(channels_last(x)), runs, x=f32["n", "h", 9, 70])) == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax(axis, each_target):
    check(lambda x: [ops.Softmax(x, axis=axis), ops.LogSoftmax(x, axis=axis)], ROWS, x=f32["n", "m"])


def test_softmax_of_infinities_and_nans():
    x = np.array([[0, -np.inf], [-np.inf, -np.inf], [np.inf, 1], [np.nan, 1], [1e30, -1e30]], np.float32)
    agree(lambda x: [ops.Softmax(x), ops.LogSoftmax(x)], x=x)


@pytest.mark.parametrize("backend", ["jit", "reference"])
@pytest.mark.parametrize("dtype", [f32, f64])
def test_log_softmax_keeps_what_a_near_certainty_falls_short_by(dtype, backend):
    model = glassine.compile(trace(lambda x: ops.LogSoftmax(x), x=dtype[2]), backend=backend)
    np.testing.assert_allclose(model.run({"x": np.array([0, -50], dtype.numpy)})["y"], [-np.exp(-50), -50], rtol=1e-6)


@pytest.mark.parametrize("width", [1, 7, 384])
def test_normalisations_fuse_with_what_follows(width, each_target):
    gain, shift = weights(width), weights(width, seed=2)
    runs = [{"n": 0}, {"n": 33}]
    assert len(check(lambda x: ops.Relu(ops.LayerNormalization(x, gain, shift)), runs, x=f32["n", width])) == 1
    assert len(check(lambda x: ops.RMSNormalization(x, gain) + x, runs, x=f32["n", width])) == 1


@pytest.mark.parametrize("layout", [channels_last, ops.Identity])
def test_normalisations_of_images(layout):
    scale, bias = weights(6), weights(6, seed=2)

    def layers(x):
        x = layout(x)
        return [
            ops.InstanceNormalization(x, scale, bias),
            ops.GroupNormalization(x, scale, bias, num_groups=2),
            ops.BatchNormalization(x, scale, bias, bias, abs(scale)),
        ]

    steps = check(layers, [{"n": 2, "h": 5}], x=f32["n", 6, "h", 6])
    assert not any("copy" in step.detail for step in steps)


@pytest.mark.parametrize("layout", [channels_last, ops.Identity])
def test_pooling(layout, each_target):
    window = {"kernel_shape": (3, 2), "strides": (2, 1), "pads": (1, 0, 1, 1), "ceil_mode": 1}

    def pools(x):
        x = layout(x)
        return [
            ops.MaxPool(x, dilations=(1, 2), **window),
            ops.AveragePool(x, **window),
            ops.AveragePool(x, count_include_pad=1, **window),
        ]

    check(pools, [{"h": 2}, {"h": 11}], x=f32[2, 6, "h", 19])


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 1)])
def test_running_totals(axis, exclusive, reverse):
    how = {"exclusive": exclusive, "reverse": reverse}
    check(lambda x, k: [ops.CumSum(x, axis, **how), ops.CumProd(k, axis, **how)], ROWS, x=f32["n", "m"], k=i64[3, "m"])


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("last", [0, 1])
def test_arg_extremes_break_ties_and_let_nan_win(axis, last, each_target):
    x = np.random.default_rng(0).integers(-3, 3, (70, 75)).astype(np.float32)
    x[3, 5] = x[3, 70] = x[66, 5] = np.nan
    x[9] = x[:, 9] = -np.inf
    agree(lambda x: [find(x, axis=axis, select_last_index=last) for find in (ops.ArgMax, ops.ArgMin)], x=x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint8])
@pytest.mark.parametrize(("k", "axis", "largest"), [(0, 1, 1), (5, 1, 1), (9, 0, 0), (83, 1, 0)])
def test_top_k_prefers_lower_indices_and_counts_nan_largest(dtype, k, axis, largest):
    x = np.random.default_rng(0).integers(-9, 9, (9, 83)).astype(dtype)
    if x.dtype.kind == "f":
        x[0, :4], x[1, 40:44] = [np.nan, np.inf, -np.nan, -np.inf], [0.0, -0.0, np.nan, 0.0]
    agree(lambda x: ops.TopK(x, [k], axis=axis, largest=largest), x=x)


def test_einsum_is_native():
    check(lambda a, b: ops.Einsum(a, b, equation="bhid,bjd->hbij"), [{"n": 5}], a=f32[2, 3, "n", 8], b=f32[2, "n", 8])


@pytest.mark.parametrize("dtype", [f32, f64])
def test_inverse_angles_are_native(dtype):
    check(lambda x: [ops.Asin(ops.Sin(x) * 0.9), ops.Acos(ops.Sin(x) * 0.9), ops.Atan(x)], x=dtype[19])


@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (6, 1), (6, 6), (40, 8), (70, 2), (96, 32)])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_group_normalisation_as_pytorch_spells_it_copies_nothing(each_target, channels, groups, is_channels_last):
    def function(x):
        x = (ops.Transpose(x, perm=(0, 3, 1, 2)) if is_channels_last else x) + 30.0
        grouped = ops.Reshape(x, [0, groups, -1])
        y = ops.Reshape(ops.InstanceNormalization(grouped, weights(groups), weights(groups, seed=2)), ops.Shape(x))
        return ops.Relu(y * weights(channels, 1, 1) + weights(channels, 1, 1, seed=2))

    runs = [{"n": 1, "h": 1, "w": 3}, {"n": 2, "h": 16, "w": 8}, {"n": 3, "h": 13, "w": 31}]
    steps = check(function, runs, x=f32["n", "h", "w", channels] if is_channels_last else f32["n", channels, "h", "w"])
    assert [step.operator for step in steps] == ["Add", "StandardizeGroups"]


@pytest.mark.parametrize("odd", [np.nan, np.inf, 1e18])
def test_an_odd_value_stays_in_its_group(odd):
    def function(x):
        return ops.GroupNormalization(ops.Transpose(x, perm=(0, 2, 1)), weights(12), weights(12), num_groups=3)

    graph, x = trace(function, x=f32["n", "t", 12]), weights(2, 300, 12)
    x[1, 200, 5] = odd
    model = glassine.compile(graph)
    with np.errstate(all="ignore"):
        assert_close(model.run({"x": x})["y"], interpret(graph, {"x": x})["y"])
    assert [model.run({"x": x[cut]})["y"].size for cut in (np.s_[:0], np.s_[:, :0])] == [0, 0]
