import math
import threading

import numpy as np
import pytest

from glassine import dims, jit
from glassine.dtypes import boolean, f32, i64, u8
from glassine.errors import OptionError, RunError, SchemaError
from glassine.jit import In, Out, Tensor, accumulator, fail_if, kernel, lanes, parallel, rsqrt, targets
from glassine.jit.direct import run
from glassine.jit.launch import compiling_for
from glassine.jit.math import cos, exp_of_negative, normal_cdf, sin

ROWS, WIDTH = dims.symbol("rows"), dims.symbol("width")


@kernel
def rms_norm(x: In, gain: In, y: Out, *, epsilon: float):
    rows, width = x.shape
    for i in parallel(rows, cost=5000):
        squares = accumulator(0.0)
        for j in lanes(width):
            squares += x[i, j] * x[i, j]
        scale = rsqrt(squares.sum() / width + epsilon)
        for j in lanes(width):
            y[i, j] = gain[j] * x[i, j] * scale


@kernel
def apply(x: In, y: Out, function):
    for j in lanes(x.shape[0]):
        y[j] = function(x[j])


def rms_launch(rows, width, prefix=""):
    x, y = (Tensor.dense(prefix + name, f32, (rows, width)) for name in "xy")
    return rms_norm.launch(x, Tensor.dense(prefix + "gain", f32, (width,)), y, epsilon=1e-5)


def applied(function, x, given=f32, result=f32):
    y = np.zeros(len(x), result.numpy)
    launch = apply.launch(Tensor.dense("x", given, (WIDTH,)), Tensor.dense("y", result, (WIDTH,)), function)
    run(launch, {"x": x, "y": y}, {"width": len(x)})
    return y


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(0, 3), (1, 1), (3, 8), (301, 37)])
def test_tails_are_computed_and_nothing_past_them_is_written(each_target, symbolic, rows, width):
    random = np.random.default_rng(0)
    x, gain = random.standard_normal((rows, width), "f"), random.standard_normal(width, "f")
    y = np.full(rows * width + 16, 7, "f")
    launch = rms_launch(ROWS, WIDTH) if symbolic else rms_launch(rows, width)
    run(launch, {"x": x, "gain": gain, "y": y}, {"rows": rows, "width": width}, threads=3)
    expected = gain * x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(y[:-16], expected.ravel(), rtol=1e-5)
    assert (y[-16:] == 7).all()


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (jit.exp, np.exp),
        (jit.log, np.log),
        (sin, np.sin),
        (cos, np.cos),
        (jit.tanh, np.tanh),
        (jit.erf, np.vectorize(math.erf)),
        (jit.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
        (lambda x: exp_of_negative(-abs(x)), lambda x: np.exp(-abs(x))),
    ],
)
def test_elementary_functions_are_accurate_and_keep_special_values(each_target, function, exact):
    magnitudes = np.concatenate([np.geomspace(1e-42, 1e38, 3000), np.linspace(0, 110, 5000), [np.inf, np.nan]])
    x = np.concatenate([magnitudes, -magnitudes]).astype("f")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(applied(function, x), exact(x.astype("d")).astype("f"), rtol=6e-7, atol=2e-38)


def test_the_normal_distribution_is_accurate_and_ends_exactly(each_target):
    x = np.concatenate([np.linspace(-14, 14, 20001), [-1e30, 1e30, -np.inf, np.inf, -0.0, np.nan]]).astype("f")
    found = applied(normal_cdf, x)
    np.testing.assert_allclose(found, [math.erfc(-each / math.sqrt(2)) / 2 for each in x.tolist()], 0, 2.5e-7)
    assert found[-6:-1].tolist() == [0, 1, 0, 1, 0.5]


def test_booleans_and_narrow_integers_convert(each_target):
    x = np.linspace(-3, 250, 21, dtype="f")
    assert (applied(lambda v: v > 7.0, x, result=boolean) == (x > 7)).all()
    assert (applied(lambda v: abs(v).to(u8), x, result=u8) == abs(x).astype("u1")).all()
    assert (applied(lambda v: (~v).to(f32), x > 7, given=boolean) == (x <= 7)).all()


def test_strided_and_indexed_vectors_gather(each_target):
    @kernel
    def pick(x: In, index: In, y: Out):
        for j in lanes(y.shape[0]):
            y[j] = x[index[j]] + x[j * 2 + 1]

    x, index, y = np.arange(40, dtype="f"), np.arange(19)[::-1].copy(), np.zeros(19, "f")
    for count in (19, WIDTH):
        operands = Tensor.dense("x", f32, (40,)), Tensor.dense("i", i64, (count,)), Tensor.dense("y", f32, (count,))
        run(pick.launch(*operands), {"x": x, "i": index, "y": y}, {"width": 19})
        assert (y == x[index] + x[1:39:2]).all()


def test_equal_kernels_share_their_code():
    assert rms_launch(ROWS, 5).code is rms_launch(dims.symbol("other"), 5, prefix="other ").code
    assert rms_launch(ROWS, 5).code is not rms_launch(ROWS, 6).code


@pytest.mark.parametrize("name", targets.TARGETS)
def test_every_target_compiles_on_any_machine(name):
    with compiling_for(targets.TARGETS[name]):
        assert rms_launch(ROWS, WIDTH).code.image.startswith(b"\x7fELF")


def test_a_target_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv(targets.SETTING, "vax")
    with pytest.raises(OptionError, match="runs only"):
        targets.current()


def test_a_failure_reaches_the_caller_with_its_numbers():
    @kernel
    def picky(x: In):
        for i in parallel(x.shape[0]):
            fail_if(x[i] > 5, "{} is too large", x[i])

    with pytest.raises(RunError, match="9 is too large"):
        run(picky.launch(Tensor.dense("x", i64, (3,))), {"x": np.array([1, 9, 2])})


def test_python_control_flow_on_a_traced_number_is_explained():
    with pytest.raises(SchemaError, match="select"):
        applied(lambda x: x if x > 0.0 else -x, np.zeros(1, "f"))


def test_callers_that_share_the_pool_each_get_every_iteration_once():
    @kernel
    def count(y: Out):
        for i in parallel(y.shape[0], cost=3000):
            y[i] = y[i] + 1

    launch, arrays = count.launch(Tensor.dense("y", i64, (ROWS,))), [np.zeros(n, "i8") for n in (7, 100, 5003)]

    def caller(y, threads):
        for _ in range(200):
            run(launch, {"y": y}, {"rows": len(y)}, threads)

    callers = [threading.Thread(target=caller, args=pair) for pair in zip(arrays, (2, 4, 3))]
    for thread in callers:
        thread.start()
    for thread in callers:
        thread.join()
    assert all((y == 200).all() for y in arrays)


@pytest.mark.parametrize("seed", range(5))
def test_a_view_reshapes_exactly_when_numpy_needs_no_copy(seed):
    random = np.random.default_rng(seed)
    for _ in range(200):
        base = np.arange(96).reshape(2, 4, 1, 2, 6)
        axes = random.permutation(5).tolist() if random.random() < 0.7 else list(range(5))
        array, view = base.transpose(axes), Tensor.dense("x", i64, base.shape).transposed(*axes)
        shape = [1] * random.integers(1, 6)
        for factor in (2, 2, 2, 2, 2, 3):
            shape[random.integers(len(shape))] *= factor
        reshaped = view.reshaped(*shape)
        assert (reshaped is not None) == np.shares_memory(array.reshape(shape), base)
        if reshaped is not None:
            found = np.lib.stride_tricks.as_strided(base, shape, [8 * stride for stride in reshaped.strides])
            assert (found == array.reshape(shape)).all()


def test_idle_lanes_load_zero_from_a_repeated_element(each_target):
    @kernel
    def last_vector(x: In, y: Out):
        for j in lanes(x.shape[0]):
            y[0] = x[j].sum()

    y = np.zeros(1, np.float32)
    launch = last_vector.launch(Tensor("x", f32, (WIDTH,), (0,)), Tensor.dense("y", f32, (1,)))
    run(launch, {"x": np.ones(1, np.float32), "y": y}, {"width": 3})
    assert y == 3
