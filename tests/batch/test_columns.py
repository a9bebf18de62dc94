"""Which columns feed an input, and what becomes of their values."""

import functools
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from glassine import ir, ops
from glassine.batch import Predictor, run
from glassine.dtypes import f16, f32, i32, i64, string, u8
from glassine.errors import InputError, OptionError

NAN = float("nan")


@functools.cache
def identity(kind):
    return ir.trace(lambda x: {"y": ops.Identity(x)}, x=kind)


def fed(kind, table, **options):
    """Return what the model received for each row, or the row's error."""
    found = Predictor(identity(kind), backend="reference", **options)(pa.table(table)).to_pydict()
    return [error or y for y, error in zip(found["y"], found["_error"])]


@pytest.mark.parametrize(
    ("given", "row"),
    [
        ("f*", [2, 10, 1]),
        ("f1, f2,f10", [1, 2, 10]),
        (["a,b", "f1*"], [7, 10, 1]),
        ("pair,f1", [8, 9, 1]),
        ("PAIR,F2*", [8, 9, 2]),
    ],
)
def test_columns_are_gathered_in_order(given, row):
    table = {"f2": [2.0], "f10": [10], "a,b": ["7"], "f1": [True], "pair": [[8, 9]]}
    assert fed(f32["n", 3], table, columns={"x": given}) == [row]


def test_letter_case_counts_only_where_it_tells_columns_apart():
    assert fed(f32["n"], {"X": [1]}) == fed(f32["n"], {"X": [2], "x": [1]}) == [1]
    with pytest.raises(InputError, match='no column "age"'):
        fed(f32["n", "k"], {"Age": [1], "AGE": [2]}, columns={"x": "age"})


def test_gathered_columns_fill_a_fixed_shape():
    assert fed(f32["n", 2, 2], {name: [i] for i, name in enumerate("abcd")}, columns={"x": "*"}) == [[[0, 1], [2, 3]]]


def test_an_input_for_each_column_is_found_by_name():
    graph = ir.trace(lambda age, city: {"y": -age, "z": ops.Identity(city)}, age=f32["n", 1], city=string["n", 1])
    found = Predictor(graph)(pa.table({"city": pa.array(["Oslo"]).dictionary_encode(), "id": [1], "age": [30]}))
    assert found.to_pydict() == {"id": [1], "y": [[-30]], "z": [["Oslo"]], "_error": [None]}


@pytest.mark.parametrize(
    ("columns", "error", "words"),
    [
        (None, InputError, "--map x=age,income "),
        ({"x": "age,incme"}, InputError, 'did you mean "income"'),
        ({"x": "*"}, InputError, "takes 2 values a row, not the 3"),
        ({"input": "*"}, OptionError, 'no input "input"; it has x'),
        ("age", OptionError, "must map inputs"),
        ({"x": []}, OptionError, "must map inputs"),
    ],
)
def test_a_mistake_in_the_columns_is_named(columns, error, words):
    with pytest.raises(error, match=words):
        fed(f32["n", 2], {"id": ["a"], "age": [30], "income": [1.5]}, columns=columns)


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        (f32, [0.1, None, -np.inf, 1e-60, 1e39], [np.float32(0.1), NAN, -np.inf, 0, "does not fit f32"]),
        (f32, [2**24 + 1, None], [2**24, NAN]),
        (f32, [Decimal("0.10"), None], [np.float32(0.1), NAN]),
        (f32, [None, None], [NAN, NAN]),
        (
            f32,
            ["\N{MINUS SIGN}1.5", "", "#N/A", "inf", "1e999", "1_0"],
            [-1.5, NAN, NAN, np.inf, "not fit", "not a number"],
        ),
        (f32, np.array(["2024-01-01"], "datetime64[D]"), ["holds date32"]),
        (f16, [1, 70000], [1, "does not fit f16"]),
        (i64, [3.0, 0.5, NAN, None, 2.0**63], [3, "not fit", "not fit", "null", "not fit"]),
        (i64, [2**62 + 1, None], [2**62 + 1, "null"]),
        (i64, [str(2**62 + 1), "3.0", "3.5", str(2**63), "inf"], [2**62 + 1, 3, "not fit", "not fit", "not fit"]),
        (i32, [Decimal("4.00"), Decimal("4.50")], [4, "not fit"]),
        (u8, [255, 256, -1], [255, "not fit", "not fit"]),
    ],
)
def test_values_are_rounded_and_those_that_do_not_fit_are_named(dtype, values, expected):
    column = pa.array(values)
    for kind, cells in (dtype["n"], column), (dtype["n"], pa.ListArray.from_arrays(range(len(column) + 1), column)):
        for found, wanted in zip(fed(kind, {"x": cells}), expected, strict=True):
            assert wanted in found if isinstance(wanted, str) else found == wanted or (found != found and wanted is NAN)


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, pa.list_view, pa.large_list_view, lambda x: pa.list_(x, 2)])
def test_every_kind_of_list_feeds_an_input(kind):
    column = pa.array([[9, 9], [1, 2], None, [3, 4]], kind(pa.float64())).slice(1)
    assert fed(f32["n", 2], {"x": column}) == [[1, 2], 'column "x" is null or holds a null', [3, 4]]


@pytest.mark.parametrize("encode", [lambda x: x, lambda x: pa.DictionaryArray.from_arrays([0, 1], x)])
def test_string_views_feed_an_input(encode):
    assert fed(string["n"], {"x": encode(pa.array(["a", "b"], pa.string_view()))}) == ["a", "b"]


def test_arrows_tensors_keep_their_shape_and_order():
    x = np.arange(12.0).reshape(2, 2, 3)
    storage = pa.array([x[0].ravel(), None], pa.list_(pa.float64(), 6))
    for order, wanted in (None, x[0]), ([1, 0], x[0].T):
        column = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float64(), [2, 3], permutation=order), storage)
        assert fed(f32["n", "h", "w"], {"x": column}) == [wanted.tolist(), 'column "x" is null or holds a null']


def test_rays_tensors_keep_their_shape_without_ray():
    metadata = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": "[2, 1]"}
    schema = pa.schema([pa.field("x", pa.large_list(pa.float64()), metadata=metadata)])
    assert fed(f32["n", "h", "w"], pa.table({"x": [[1, 2]]}, schema)) == [[[1], [2]]]
    ragged = [{"data": [1, 2], "shape": [1, 2]}, {"data": [3], "shape": [1, 1]}, {"data": [3], "shape": [2, 2]}]
    assert fed(f32["n", "h", "w"], {"x": ragged}) == [[[1, 2]], [[3]], 'column "x" holds 1 values for the shape [2, 2]']


def test_columns_of_any_type_are_carried_beside_a_bad_row(tmp_path):
    texts = ["a", "a text that is too long to be inlined", "c", "another text that is too long for that"]
    carried = {
        "view": pa.array(texts, pa.string_view()),
        "views": pa.array([[text] for text in texts], pa.list_(pa.string_view())),
        "list": pa.array([[1], [2, 3], [], None], pa.list_view(pa.int64())),
        "category": pa.array(texts).dictionary_encode(),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(16).reshape(4, 2, 2)),
    }
    table = pa.table({"x": [1, None, 3, 4], **carried})
    with pa.ipc.new_file(str(tmp_path / "data.arrow"), table.schema) as writer:
        writer.write_table(table)
    run(Predictor(identity(i64["n"])), tmp_path / "data.arrow", out := tmp_path / "out")
    rows = table.drop_columns("x").to_pylist()
    assert pq.read_table(out, columns=list(carried)).to_pylist() == [rows[0], *rows[2:]]
    assert pq.read_table(out / "_rejected", columns=list(carried)).to_pylist() == [rows[1]]
