"""The promise about numbers in docs/numbers.md, point by point, with each fast kernel forced."""

import numpy as np
import pytest
from forcing import KERNELS, forced
from native import weights
from numpy.lib.stride_tricks import sliding_window_view

import glassine
from glassine import ops
from glassine.dtypes import boolean, f16, f32, i32
from glassine.ir import interpret, trace

OURS = [name for name in KERNELS if name != "onednn"]


def compiled(function, kernel="direct", options={}, **inputs):  # noqa: B006
    with forced(kernel):
        return glassine.compile(trace(function, **inputs), **{"threads": 2, **options})


def result(model, **feed):
    return model.run(feed)["y"]


def uses(model, word):
    return any(word in step.detail for step in model.plan.walk())


def assert_as_spelled(function, feed, kernel="direct", **options):
    """The compiled function gives the very bits of the node-by-node reference."""
    types = {name: glassine.dtypes.DType.of(x.dtype)[x.shape] for name, x in feed.items()}
    expected = interpret(trace(function, **types), feed)["y"]
    np.testing.assert_array_equal(result(compiled(function, kernel, options, **types), **feed), expected, strict=True)


def after_product(x):
    """The same image, but no longer raw data."""
    return ops.Conv(x, np.eye(x.shape[1], dtype=np.float32).reshape(x.shape[1], -1, *[1] * (x.rank - 2)))


def plain_sum(a, b):
    total = np.zeros((len(a), b.shape[1]), np.float32)
    for k in range(len(b)):
        total += a[:, k, None] * b[k]
    return total


def error_over_plain(found, a, b):
    exact = a.astype(float) @ b
    return np.linalg.norm(found - exact) / max(np.linalg.norm(plain_sum(a, b) - exact), 1e-300)


# 1. Samples are independent.


def _transformer(x):
    h = ops.LayerNormalization(ops.Gelu(x @ weights(67, 96) * 0.1 + weights(96)), weights(96), weights(96, seed=2))
    attended = ops.Softmax(h @ ops.Transpose(h, perm=(0, 2, 1)) * 0.1, axis=-1) @ h
    return (attended * h + attended * attended) @ weights(96, 3)


def _convnet(x):
    h = ops.Relu(ops.Conv(x, weights(32, 5, 3, 3), pads=(1, 1, 1, 1)))
    h = ops.Conv(h, weights(64, 32, 3, 3) / 16, pads=(1, 1, 1, 1))
    h = ops.Conv(h, weights(64, 1, 3, 3), group=64) * ops.Sigmoid(ops.GlobalAveragePool(h))
    return ops.Conv(h, weights(64, 64, 1, 1))


@pytest.mark.parametrize("kernel", OURS)
@pytest.mark.parametrize(("function", "shape"), [(_transformer, (5, 67)), (_convnet, (5, 9, 7))])
def test_a_sample_does_not_depend_on_its_batch_or_on_threads(kernel, function, shape):
    model, alone = (compiled(function, kernel, {"threads": threads}, x=f32[("n", *shape)]) for threads in (2, 1))
    random, sample = np.random.default_rng(0), weights(1, *shape, seed=5)
    expected = result(alone, x=sample)[0]
    for count in (1, 2, 7, 50):
        batch = random.standard_normal((count, *shape), np.float32)
        batch *= random.choice(np.float32([0, 1e-25, 1, 1e30, np.nan, np.inf]), (count, *[1] * len(shape)))
        batch[place := random.integers(count)] = sample
        np.testing.assert_array_equal(result(model, x=batch)[place], expected)


@pytest.mark.parametrize("before", [lambda x: x, ops.Relu], ids=["signed", "rectified"])
@pytest.mark.parametrize("odd", [1e4, np.nan])
def test_an_int8_convolution_has_a_range_for_each_image(before, odd):
    def function(x):
        return ops.Conv(before(x), weights(16, 16, 3, 3), pads=(1, 0, 1, 0))

    model, x = compiled(function, options={"precision": "int8"}, x=f32["n", 16, 6, 6]), weights(4, 16, 6, 6, seed=2)
    assert uses(model, "int8")
    clean, exact = result(model, x=x), result(compiled(function, x=f32["n", 16, 6, 6]), x=x)
    assert np.linalg.norm(clean - exact) < 0.02 * np.linalg.norm(exact)
    x[0, 0, 0, 0] = odd
    np.testing.assert_array_equal(result(model, x=x)[1:], clean[1:])


# 2. The error of a product.


def _rows(depth):
    random = np.random.default_rng(depth)
    normal, place = random.standard_normal((7, depth)), np.arange(depth)
    yield from (normal, np.maximum(normal, 0), -np.abs(normal), np.exp(2 * normal), normal + 100)
    yield np.where(random.random(normal.shape) < 0.05, 0, 255)
    yield np.where(place == depth - 1, 1000, normal)
    for share in (0.3, 0.03, 0.003):
        yield normal * (random.random(normal.shape) < share)
        yield from (np.abs(normal) * (place >= depth * (1 - share)), (normal * 0 + 1.4) * (place < depth * share))


@pytest.mark.parametrize("kernel", OURS)
@pytest.mark.parametrize("depth", [50, 385, 3000])
def test_a_product_errs_at_most_four_times_as_much_as_a_plain_sum(kernel, depth):
    w = weights(depth, 64)
    model = compiled(lambda x: x @ w, kernel, x=f32["n", depth])
    assert uses(model, "paired") == (kernel == "paired")
    for x in (x.astype(np.float32) for x in _rows(depth)):
        assert error_over_plain(result(model, x=x), x, w) <= 4


@pytest.mark.parametrize(
    ("channels", "taps", "stride"),
    [
        *[(8, (3, 3), 1), (16, (2, 2), 1), (32, (5, 5), 1), (8, (3,), 1), (32, (2,), 1), (32, (7,), 1)],
        *[(8, (3, 3, 3), 1), (16, (11,), 1), (8, (9, 9), 1), (64, (3,), 2), (32, (5,), 2), (32, (3, 3), 2)],
    ],
)
def test_so_does_a_convolution(channels, taps, stride):
    w, shape = weights(32, channels, *taps), (2, channels, *[(600, 24, 10)[len(taps) - 1]] * len(taps))
    model = compiled(lambda x: ops.Conv(after_product(x), w, strides=[stride] * len(taps)), "winograd", x=f32[shape])
    assert uses(model, "Winograd")
    for x in (weights(*shape, seed=2), np.maximum(weights(*shape, seed=3), 0), weights(*shape, seed=4) + 100):
        windows = sliding_window_view(x, taps, range(2, x.ndim))[:, :, *[slice(None, None, stride)] * len(taps)]
        windows = np.moveaxis(windows, 1, x.ndim - 1).reshape(-1, w[0].size)
        found = np.moveaxis(result(model, x=x), 1, -1).reshape(-1, len(w))
        assert error_over_plain(found, windows, w.reshape(len(w), -1).T) <= 4


# 3. What is excluded stays excluded.


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("ignoring", [4, 64, 128])
@pytest.mark.parametrize("huge", [1.7e9, -3e38])
def test_zero_weights_keep_a_huge_feature_out(kernel, ignoring, huge):
    w, x = weights(128, 128), weights(9, 128, seed=2)
    w[5, :ignoring] = 0
    model = compiled(lambda x: x @ w, kernel, x=f32["n", 128])
    expected = result(model, x=x)[:, :ignoring]
    x[:, 5] = huge
    np.testing.assert_array_equal(result(model, x=x)[:, :ignoring], expected)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("zeros", "huge", "kept"),
    [(np.s_[:, 3], np.s_[:, 3], np.s_[:]), (np.s_[:, :, 2], np.s_[:, :, 8], np.s_[:, :, :7])],
    ids=["a channel", "a row of taps"],
)
def test_zero_taps_keep_huge_pixels_out(kernel, zeros, huge, kept):
    w, x = weights(32, 16, 3, 3), weights(1, 16, 14, 14, seed=2)
    w[zeros] = 0
    model = compiled(lambda x: ops.Conv(after_product(x), w), kernel, x=f32[x.shape])
    expected = result(model, x=x)[kept]
    x[huge] = 3e38
    np.testing.assert_array_equal(result(model, x=x)[kept], expected)


LOWEST = np.finfo(np.float32).min
MASKINGS = {
    "fill": lambda s, keep: ops.Where(keep, s, LOWEST),
    "fill the others": lambda s, keep: ops.Where(ops.Not(keep), np.float32(-np.inf), s),
    "mild fill, then scale": lambda s, keep: ops.Where(keep, s, np.float32(-1e4)) / 3.0,
    "two fills and a bias": lambda s, keep: ops.Where(keep, ops.Where(keep, s + weights(300), LOWEST), LOWEST),
}


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize("odd", [np.nan, np.inf, 3e38])
def test_attention_never_reads_what_a_where_replaces(masking, odd):
    def attend(q, k, v, keep):
        return ops.Softmax(MASKINGS[masking](q @ k, keep), axis=-1) @ v

    feed = {"q": weights(2, 7, 8), "k": weights(2, 8, 300, seed=2), "v": weights(2, 300, 5, seed=3)}
    feed["keep"] = np.stack([np.arange(300) >= 270, np.arange(300) % 3 == 0])[:, None]
    types = {"q": f32[2, 7, 8], "k": f32[2, 8, 300], "v": f32[2, 300, 5], "keep": boolean[2, 1, 300]}
    model = compiled(attend, **types)
    assert uses(model, "attention")
    expected = result(model, **feed)
    np.testing.assert_allclose(expected, interpret(trace(attend, **types), feed)["y"], atol=1e-5)
    feed["k"] = np.where(feed["keep"], feed["k"], np.float32(odd))
    feed["v"] = np.where(feed["keep"].mT, feed["v"], np.float32(3e38))
    np.testing.assert_array_equal(result(model, **feed), expected)


# 4. Exact sums stay exact, and roundings stay in place.


def whole(*shape, seed=1):
    return np.random.default_rng(seed).choice(np.float32([-3, -2, -1, 1, 2, 3]), shape)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("unit", [1, 0.125])
def test_whole_weights_give_exact_sums(kernel, unit):
    assert_as_spelled(lambda x: x @ (whole(200, 64) * unit) / 41.0, {"x": whole(13, 200, seed=2) * 1001}, kernel)
    x = {"x": whole(1, 16, 12, 12, seed=2) * 41}
    assert_as_spelled(lambda x: ops.Conv(after_product(x) / 41.0, whole(32, 16, 3, 3) * unit) / 7.0, x, kernel)


@pytest.mark.parametrize("kernel", KERNELS)
def test_one_counting_filter_among_learned_ones_is_exact(kernel):
    w, x = weights(32, 16, 3, 3), whole(1, 16, 12, 12)
    w[7] = 1
    found = result(compiled(lambda x: ops.Conv(after_product(x), w), kernel, x=f32[x.shape]), x=x)
    np.testing.assert_array_equal(found[0, 7], sliding_window_view(x[0], (16, 3, 3)).sum((0, 3, 4, 5)))


READERS = {
    "Floor": ops.Floor,
    "Round": ops.Round,
    "Sign": ops.Sign,
    "Equal": lambda y: ops.Equal(y, 0.0),
    "Cast": lambda y: ops.Cast(y, to=i32),
    "Sqrt": ops.Sqrt,
    "Log": ops.Log,
    "divisor": lambda y: 1.0 / y,
}


@pytest.mark.parametrize("kernel", [name for name in ("paired", "winograd") if name in KERNELS])
@pytest.mark.parametrize("reader", READERS)
def test_a_sum_that_reaches_a_step_or_a_pole_is_plain(kernel, reader):
    def function(x, then):
        y = ops.Conv(ops.Conv(after_product(x), weights(64, 16, 3, 3)), weights(64, 64, 3, 3, seed=2))
        return then(ops.Transpose(ops.Relu(y), perm=(0, 2, 3, 1)))

    free, read = (
        compiled(lambda x, f=f: function(x, f), kernel, x=f32[1, 16, 14, 14]) for f in (ops.Tanh, READERS[reader])
    )
    fast = [sum(kernel in step.detail.lower() for step in model.plan.steps) for model in (free, read)]
    assert fast == [2, 1]


@pytest.mark.parametrize("reader", ["Sign", "Equal", "Sqrt", "divisor"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_no_multiply_add_on_the_way_to_a_step_or_a_pole(each_target, reader, dtype):
    x = weights(67).astype(dtype)
    with np.errstate(all="ignore"):
        assert_as_spelled(lambda x, square: READERS[reader](square - x * x), {"x": x, "square": x * x})


def test_a_step_is_seen_through_a_branch():
    def function(x, square, go):
        branch = trace(lambda x, square: square - x * x, x=x.type, square=square.type)
        other = trace(lambda x, square: x + square, x=x.type, square=square.type)
        branch.captures = other.captures = 2
        return ops.Sign(ops.If(go, x, square, then_branch=branch, else_branch=other))

    assert_as_spelled(function, {"x": weights(67), "square": weights(67) ** 2, "go": np.array(True)})


@pytest.mark.parametrize("count", [41, 47, 55])
def test_a_mean_of_equal_numbers_is_that_number(count):
    x = {"x": np.ones((1, 3, count), np.float32)}
    assert_as_spelled(lambda x: ops.Floor(ops.AveragePool(x, kernel_shape=(count,))), x)
    assert_as_spelled(lambda x: ops.Floor(ops.ReduceMean(x, [2])), x)


def test_no_scale_is_folded_on_the_way_to_a_step():
    w = np.diag(weights(16))
    x = {"x": np.float32(np.arange(1, 801).reshape(50, 16) * 41 / np.diag(w))}
    assert_as_spelled(lambda x: ops.Floor(x @ w / 41.0), x)


def test_a_spelled_out_normalisation_keeps_the_fast_paths():
    def function(x):
        y = x @ weights(64, 64) * 0.3
        d = y - ops.ReduceMean(y, [-1])
        return d / ops.Sqrt(ops.ReduceMean(d * d, [-1]) + 1e-5)

    assert [node.op.name for node in glassine.optimize(trace(function, x=f32["n", 64])) if node.inputs] == [
        "MatMul",
        "LayerNormalization",
    ]


# 5. Raw data stays inside its windows.


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("marker", [-9999, LOWEST, np.nan])
@pytest.mark.parametrize("before", [lambda x: x, lambda x: ops.Relu(-x) * 0.3, lambda x: x + after_product(x)])
def test_a_marker_in_raw_data_reaches_only_its_windows(kernel, marker, before):
    x = weights(1, 16, 14, 14)
    model = compiled(lambda x: ops.Conv(before(x), weights(32, 16, 3, 3, seed=2)), kernel, x=f32[x.shape])
    expected = result(model, x=x)[..., :5]
    x[..., 7:] = marker
    np.testing.assert_array_equal(result(model, x=x)[..., :5], expected)


# 6. Folding does not narrow.


@pytest.mark.parametrize("saved", [False, True], ids=["compiled", "optimised first"])
@pytest.mark.parametrize("scale", [1e-6, 3e-5])
def test_a_small_scale_is_not_folded_into_half_weights(saved, scale):
    w, x = (weights(32, 32, 1) / 50).astype(np.float16), (weights(4, 32, 3, seed=2) * 4000).astype(np.float16)
    graph = trace(lambda x: ops.Conv(x, w) * np.float16(scale), x=f16[x.shape])
    found = glassine.compile(glassine.optimize(graph) if saved else graph).run({"x": x})["y"]
    exact = np.einsum("oi,nit->not", w[..., 0].astype(float), x) * float(np.float16(scale))
    np.testing.assert_allclose(found, exact, rtol=2e-3, atol=1e-7)


# strict=True


@pytest.mark.parametrize("kernel", [name for name in ("paired", "winograd") if name in KERNELS])
def test_strict_takes_no_transformed_sum(kernel):
    fast, plain = (compiled(_convnet, kernel, {"strict": strict}, x=f32[1, 5, 9, 7]) for strict in (False, True))
    assert [any(kernel in step.detail.lower() for step in x.plan.steps) for x in (fast, plain)] == [True, False]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("seed", range(4))
def test_strict_rounds_every_node_as_spelled(each_target, dtype, seed):
    random = np.random.default_rng(seed)
    picks, numbers = random.integers(4, size=12), (random.random((12, 16)) + 0.5).astype(dtype)

    def function(x):
        y = x @ np.diag(weights(16)).astype(dtype)
        for pick, number in zip(picks, numbers):
            y = (y * number, y / number, y + number, y * x - y)[pick]
        return y

    assert_as_spelled(function, {"x": random.random((9, 16)).astype(dtype)}, strict=True)


def test_strict_is_a_flag_of_the_commands(cli):
    glassine.save(trace(lambda x: x @ weights(4, 4) / 3.0, x=f32[2, 4]), "m.onnx")
    assert "fold_into_weights" in cli("explain", "m.onnx", "Div*").out
    assert "fold_into_weights" not in cli("explain", "m.onnx", "Div*", "--strict").out
    with pytest.raises(glassine.GlassineError, match="strict must be True or False"):
        glassine.compile("m.onnx", strict="yes")
