"""What a feed may be, what is said when it is wrong, and whose the results are."""

import numpy as np
import pytest
from small_models import WIDTH, assert_dense, dense, parsed, rows, weights

import glassine
from glassine.errors import InputError, OptionError, RunError, ShapeError, UnsupportedError

backends = pytest.mark.parametrize("backend", ["jit", "reference"])


@pytest.fixture(scope="module")
def model():
    return glassine.compile(dense())


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({}, r'lacks input "x", f32\[n, 16\]'),
        ({"x": rows(), "xs": rows()}, 'no input "xs"; did you mean "x"'),
        ({"image": rows()}, 'no input "image"; the model takes "x"'),
        ([rows()], "a feed is a dict .* not list"),
        ({"x": rows()[0]}, r'"x" must be f32\[n, 16\], not f32\[16\]: its rank is 1, not 2'),
        ({"x": rows()[:, :5]}, "axis 1 has size 5, not 16"),
        ({"x": rows().astype(float) + 0.1}, r"not f64\[3, 16\], and a cast would change its values"),
        ({"x": np.full((1, WIDTH), 2**24 + 1)}, "a cast would change"),
        ({"x": rows().astype(complex)}, "not c128"),
        ({"x": rows().astype(str)}, "not string"),
        ({"x": [[1.0], [1.0, 2.0]]}, '"x" .* is no array'),
        ({"x": None}, "NoneType"),
    ],
)
def test_a_bad_feed_is_explained_and_the_model_still_works(model, feed, message):
    assert_dense(model)
    with pytest.raises(InputError, match=message):
        model.run(feed)
    assert_dense(model)


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "disguise",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        unaligned,
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x.astype(np.int8),
        lambda x: x.astype(np.float64),
        lambda x: x.view(np.recarray),
    ],
)
def test_any_faithful_form_of_an_array_works(model, disguise):
    np.testing.assert_array_equal(model.run({"x": disguise(rows())})["y"], np.maximum(rows() @ weights(), 0))


@backends
def test_sizes_that_disagree_mid_graph_name_the_node(backend):
    text = 'g (float[a, b] x, float[c, d] y) => (float[e, f] z) { r = Relu(x) ["join"] z = Concat<axis=0>(r, y) }'
    model = glassine.compile(parsed(text), backend=backend)
    with pytest.raises(ShapeError, match=r'(?s)Concat "join".*\b3\b.*\b4\b'):
        model.run({"x": np.ones((1, 3), "f"), "y": np.ones((1, 4), "f")})
    assert model.run({"x": np.ones((1, 3), "f"), "y": np.ones((2, 3), "f")})["z"].shape == (3, 3)


@backends
def test_sizes_that_broadcast_work_and_those_that_do_not_name_the_node(backend):
    model = glassine.compile(
        parsed('g (float[a] x, float[b] y) => (float[c] z) { ["sum"] z = Add(x, y) }'), backend=backend
    )
    with pytest.raises(ShapeError, match='Add "sum"'):
        model.run({"x": [1, 2], "y": [1, 2, 3]})
    assert [model.run({"x": x, "y": [1, 2]})["z"].tolist() for x in ([1], [1, 2])] == [[2, 3], [2, 4]]


@backends
@pytest.mark.parametrize("index", [3, -4, 1 << 62])
def test_an_index_out_of_range_names_the_node_and_the_index(backend, index):
    text = 'g (int64[n] i) => (float[n] y) <float[3] table = {5, 6, 7}> { ["embed"] y = Gather(table, i) }'
    model = glassine.compile(parsed(text), backend=backend)
    with pytest.raises(RunError, match=f'Gather "embed".*{index}'):
        model.run({"i": [0, index]})
    assert model.run({"i": [-1, 0]})["y"].tolist() == [7, 5]


def test_all_unsupported_operators_are_listed_at_once():
    source = parsed("g (float[2] x) => (float[2] z) { a = lab.Foo(x) b = lab.Foo(a) z = lab.Bar(b) }")
    source.opset_import.add(domain="lab", version=1)
    with pytest.raises(UnsupportedError, match=r"lab\.Foo \(2 nodes\), lab\.Bar \(1 node\)"):
        glassine.compile(source)


@pytest.mark.parametrize(
    "options", [{"threads": 0}, {"threads": 1.5}, {"backend": "gpu"}, {"executor": "dags"}, {"memory_limit": "1GB"}]
)
def test_a_meaningless_option_is_named(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        glassine.compile(dense(), **options)


@backends
@pytest.mark.parametrize("size", [4, 400_000])
def test_results_share_memory_with_nothing(backend, size):
    text = """g (float[n] x) => (float[n] same, float[n] y, float[n] twin, float[1, n] view, float[n] z, float[1] c)
        <int64[1] axes = {0}> {
        same = Identity(x) y = Neg(x) twin = Identity(y) view = Unsqueeze(y, axes) z = Abs(y)
        c = Constant<value = float[1] {9}>()
    }"""
    model, x = glassine.compile(parsed(text), backend=backend), np.ones(size, np.float32)
    runs = [model.run({"x": x}) for _ in range(3)]
    arrays = [x, *(array for results in runs for array in results.values())]
    assert all(array.flags.writeable and array.flags.c_contiguous for array in arrays)
    assert not any(np.may_share_memory(a, b) for index, a in enumerate(arrays) for b in arrays[:index])
    for array in runs[1].values():
        array[...] = 5
    for results in (runs[0], runs[2], model.run({"x": x})):
        assert [set(np.unique(array)) for array in results.values()] == [{1}, {-1}, {-1}, {-1}, {1}, {9}]


def test_a_slice_of_a_large_result_outlives_later_runs_and_the_model():
    model, kept = glassine.compile(parsed("g (float[n] x) => (float[n] y) { y = Neg(x) }")), []
    for turn in range(12):
        y = model.run({"x": np.full(400_000 - 1000 * (turn % 2), turn, np.float32)})["y"]
        assert (y == -turn).all()
        if turn % 3 == 0:
            kept.append(memoryview(y[5:].reshape(1, -1).T))
    del model, y
    assert [set(np.unique(view)) for view in kept] == [{0}, {-3}, {-6}, {-9}]
