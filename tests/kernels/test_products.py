import numpy as np
import pytest
from forcing import forced
from native import assert_close, check, weights

import glassine
from glassine.dtypes import bf16, f32
from glassine.ir import trace
from glassine.jit import Tensor, target
from glassine.jit.direct import run
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.matmul.format import Packed
from glassine.kernels.matmul.formats.paired import Paired, staging
from glassine.kernels.matmul.formats.paired.pattern import Pattern
from glassine.kernels.matmul.gemm import launch_product
from glassine.kernels.matmul.rows import Matrix
from glassine.lower.auction import preferring
from glassine.ops import Gather, Gelu, Gemm, MatMul, Relu, Transpose

ROWS = [{"m": m} for m in (0, 1, 2, 5, 6, 7, 13, 77, 197)]


@pytest.mark.parametrize(
    ("depth", "columns"),
    [(1, 1), (3, 17), (64, 48), (130, 300), (2000, 35), (100, 1), (24, 2), (257, 3), (0, 4), (4, 0)],
)
def test_products_are_right_at_every_row_count(each_target, depth, columns):
    check(lambda x: x @ weights(depth, columns), ROWS, x=f32["m", depth])


@pytest.mark.parametrize("precision", ["f32", "int8"])
@pytest.mark.parametrize(("depth", "columns"), [(800, 512), (900, 581), (3000, 336)])
def test_few_rows_against_streamed_weights_give_the_bits_of_many(each_target, precision, depth, columns):
    w, bias, x, z = weights(depth, columns), weights(columns), weights(7, depth, seed=2), weights(7, columns, seed=3)
    graph = trace(lambda x, z: Relu(x @ w + bias) + z, x=f32["m", depth], z=f32["m", columns])
    model = glassine.compile(graph, precision=precision, threads=2)
    many = model.run({"x": x, "z": z})["y"]
    assert_close(many, np.maximum(x @ w + bias, 0) + z, 2e-5 if precision == "f32" else 2e-2)
    for rows in range(4):
        assert np.array_equal(model.run({"x": x[:rows], "z": z[:rows]})["y"], many[:rows])


@pytest.fixture
def pairing():
    if not target().has("fma"):
        pytest.skip("this CPU cannot pair products")
    with forced("paired"):
        yield


PAIRS = pytest.mark.usefixtures("pairing")


def product(x, w, **options):
    model = glassine.compile(trace(lambda x: x @ w, x=f32["m", len(w)]), **options)
    return model.run({"x": x.astype("f4")})["y"], model.plan.steps[0].detail


@PAIRS
@pytest.mark.parametrize(("depth", "columns"), [(96, 512), (97, 506), (98, 586), (385, 208), (1000, 130)])
def test_paired_products_are_right_at_every_size(depth, columns):
    steps = check(lambda x: Relu(x) @ weights(depth, columns) + weights(columns), ROWS, x=f32["m", depth])
    assert "paired" in steps[-1].detail


@PAIRS
@pytest.mark.parametrize("spread", [1, 6])
def test_pairing_keeps_its_accuracy_whatever_the_scales_of_rows_and_columns(spread):
    random = np.random.default_rng(0)
    of_rows, of_columns = (10 ** random.uniform(-4, 4, size) for size in ((50, 1), 200))
    of_depth = 10 ** random.uniform(-spread, spread, 300)
    x = (abs(weights(50, 300, seed=2)) * of_rows * of_depth).astype("f4")
    w = (weights(300, 200) / of_depth[:, None] * of_columns).astype("f4")
    found, detail = product(x, w)
    assert "paired" in detail or spread > 1
    assert (abs(found - x.astype("f8") @ w) / (abs(x) @ abs(w))).max() < 2e-6


def test_the_pattern_of_avx512_is_right_on_every_cpu_that_pairs(pairing, monkeypatch):
    class Thirds(Paired):
        """A format of its own, whose code no other test shares."""

    monkeypatch.setattr(Pattern, "of_target", lambda: Pattern(3, (0,), 4, 3))
    monkeypatch.setattr(staging, "_stage_rows", staging._staging(False))
    x, w = weights(23, 401, seed=2), weights(401, 64)
    x[5, 1:] = 0
    form, y = Thirds(), np.zeros((23, 64), np.float32)
    arrays = {"x": x, "y": y} | dict(zip(("panels", "factors", "columns"), form.pack(w[np.newaxis])))
    a, out, panels, *extras = (Tensor.dense(name, f32, array.shape) for name, array in arrays.items())
    run(launch_product(Matrix(a), Packed(form, panels, form.width(64), tuple(extras)), Destination(out)), arrays)
    assert_close(y, x @ w)


@PAIRS
def test_plain_rows_may_lie_anywhere_among_paired_ones():
    x, w, random = weights(203, 400, seed=2), weights(400, 96), np.random.default_rng(0)
    x[random.random(203) < 0.3, 1:] = 0
    found, detail = product(x, w)
    assert "paired" in detail
    assert_close(found, x @ w)
    order = random.permutation(203)
    np.testing.assert_array_equal(product(x[order], w)[0], found[order])


@pytest.mark.parametrize("columns", [17, 24, 37, 40, 72, 200])
def test_panels_of_every_width(each_target, columns):
    with preferring("f32"):
        check(lambda x: x @ weights(33, columns) + weights(columns), ROWS, x=f32["m", 33])


@PAIRS
@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan, 1e30, 1e-30, 0.0])
def test_extreme_rows_come_out_as_a_plain_sum_gives_them(odd):
    x, w = weights(20, 200, seed=2), weights(200, 200)
    x[3], x[3, 7], x[5, 0], w[:, 9] = 0, odd, odd, 0
    with np.errstate(invalid="ignore"):
        for found, expected in zip(product(x, w)[0], (x.astype("f8") @ w).astype("f4")):
            assert_close(found, expected)


@PAIRS
@pytest.mark.parametrize(
    "w", [np.eye(200), np.triu(weights(200, 200)), np.full((200, 200), np.inf), np.zeros((200, 200))]
)
def test_sparse_or_infinite_weights_are_not_paired(w):
    assert "paired" not in product(weights(7, 200), w.astype("f4"))[1]


@pytest.mark.skipif(not target().has("avx512bf16"), reason="this CPU has no bf16 dot product")
@pytest.mark.parametrize(("depth", "columns"), [(32, 5), (33, 50), (1001, 130)])
def test_bf16_products_are_the_f32_sums_of_rounded_factors(depth, columns):
    x, w = weights(77, depth, seed=2), weights(depth, columns)
    with preferring("bf16"):
        found, detail = product(x, w, precision="bf16", backend="jit")
    assert "bf16" in detail
    assert_close(found, x.astype(bf16.numpy).astype("f4") @ w.astype(bf16.numpy).astype("f4"))


@pytest.mark.parametrize("depth", [32, 77])
def test_each_of_many_matrices_meets_its_own_vector_by_dot_products(each_target, depth):
    steps = check(lambda a, b: a @ b, ROWS, a=f32[3, "m", depth], b=f32[3, depth, 1])
    assert "dot products" in steps[-1].detail


def test_bias_activation_and_residual_join_the_product():
    steps = check(lambda x: Gelu(x @ weights(40, 40) + weights(40)) + x, ROWS, x=f32[2, "m", 40])
    assert len(steps) == 1


def test_an_operand_that_broadcasts_over_the_middle_axis_joins_too():
    steps = check(lambda x, s: Relu(x @ weights(8, 20) * s), ROWS, x=f32[3, "m", 8], s=f32[3, 1, 20])
    assert len(steps) == 1


def test_a_product_that_is_also_an_output_is_stored():
    check(lambda x: [y := x @ weights(8, 8), Relu(y)], ROWS, x=f32["m", 8])


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (("m", "k"), ("k", "n")),
        ((2, 1, "m", "k"), (3, "k", "n")),
        (("k",), (2, "k", "n")),
        ((2, "m", "k"), ("k",)),
        (("k",), ("k",)),
        ((3, 1, 9), (3, 9, 5)),
    ],
)
def test_computed_operands_broadcast_as_in_numpy(each_target, a, b):
    sizes = [dict(zip("mkn", run)) for run in [(1, 1, 1), (7, 9, 33), (50, 70, 300), (0, 3, 2), (3, 0, 2), (3, 2, 0)]]
    check(lambda a, b: MatMul(a, b), sizes, a=f32[a], b=f32[b])


def test_transposed_operands_are_read_where_they_lie():
    steps = check(lambda a, b: Transpose(a) @ Transpose(b), ROWS, a=f32[19, "m"], b=f32[21, 19])
    assert len(steps) == 1


@pytest.mark.parametrize("bias", [(), (5,), (1, 1), (3, 1), (3, 5)])
def test_gemm_scales_and_broadcasts_its_bias(bias):
    c = np.asarray(weights(*bias))
    check(lambda x: Gemm(x, weights(5, 4), c, alpha=0.5, beta=2.0, transB=1), x=f32[3, 4])


def test_tied_weights_are_packed_once_and_not_at_every_run():
    table = weights(600, 200)

    def embed_and_project(x):
        shared = x.graph.add_constant(table)
        return Gather(shared, [3, 1]), x @ Transpose(shared)

    assert not any("packing" in step.detail for step in check(embed_and_project, ROWS, x=f32["m", 200]))


def test_rows_run_along_whichever_axis_is_long(each_target):
    def time_first(x):
        return Transpose(x, perm=(1, 0, 2)) @ weights(20, 70) + weights(70)

    runs = [{"n": n, "t": t} for n, t in [(1, 50), (50, 1), (3, 3), (60, 49), (0, 4), (4, 0)]]
    assert [len(step.launches) for step in check(time_first, runs, x=f32["n", "t", 20])] == [2]
    assert [len(step.launches) for step in check(time_first, x=f32[2, 50, 20])] == [1]
