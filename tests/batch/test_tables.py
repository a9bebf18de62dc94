"""Tables as people save them, through a model of trees."""

import gzip
import json
import shlex
from decimal import Decimal

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from glassine import ir
from glassine.batch import Predictor, run
from glassine.batch.data import Reader, open_data
from glassine.cli import main
from glassine.dtypes import f32
from glassine.errors import InputError, OptionError

pd = pytest.importorskip("pandas")

ROWS, FEATURES = 90, [f"f{index}" for index in range(30)]
X = np.random.default_rng(0).normal(size=(ROWS, 30)).round(3)
X[::7, 2] = np.nan
KEYS = [f"{index:03}" for index in range(ROWS)]


def as_decimals(frame):
    return frame.assign(**{name: [Decimal(str(x)) if x == x else None for x in frame[name]] for name in FEATURES})


def as_stream(frame, path):
    table = pa.Table.from_pandas(frame)
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=25)


SAVERS = {
    "lists.parquet": lambda frame, path: frame[["key"]].assign(features=list(X)).to_parquet(path),
    "wide.parquet": lambda frame, path: frame.to_parquet(path, row_group_size=25),
    "decimal.parquet": lambda frame, path: as_decimals(frame).to_parquet(path),
    "indexed.parquet": lambda frame, path: frame.set_index("key").to_parquet(path),
    "partitioned": lambda frame, path: frame.assign(day=frame.index // 40).to_parquet(path, partition_cols=["day"]),
    "plain.csv": lambda frame, path: frame.to_csv(path),
    "EXCEL.CSV": lambda frame, path: frame.to_csv(path, index=False, encoding="utf-8-sig", lineterminator="\r\n"),
    "semicolons.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", na_rep="NA"),
    "tabs.tsv.gz": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "lines.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "lines.jsonl.bz2": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "table.feather": lambda frame, path: frame.to_feather(path, chunksize=25),
    "stream.arrow": as_stream,
}


def saved(name, folder):
    frame = pd.DataFrame(X, columns=FEATURES)
    frame.insert(0, "key", KEYS)
    SAVERS[name](frame, folder / name)
    return folder / name


def forest(zipmap=False):
    """A stump on each feature, with a weight of its own, so that the order of the columns matters."""
    trees = np.arange(30)
    nodes = [
        onnx.helper.make_node(
            "TreeEnsembleClassifier", ["x"], ["label", "scores"], domain="ai.onnx.ml", classlabels_int64s=[0, 1],
            nodes_treeids=trees.repeat(3), nodes_nodeids=[0, 1, 2] * 30, nodes_featureids=trees.repeat(3),
            nodes_modes=["BRANCH_LT", "LEAF", "LEAF"] * 30, nodes_values=[-0.1] * 90, nodes_truenodeids=[1, 0, 0] * 30,
            nodes_falsenodeids=[2, 0, 0] * 30, nodes_missing_value_tracks_true=[1, 0, 0] * 30,
            class_treeids=trees.repeat(2), class_nodeids=[1, 2] * 30, class_ids=[0] * 60, post_transform="LOGISTIC",
            class_weights=np.random.default_rng(1).normal(0, 0.3, 60).tolist(),
        ),
        onnx.helper.make_node("ZipMap", ["scores"], ["probabilities"], domain="ai.onnx.ml", classlabels_int64s=[0, 1])
        if zipmap else onnx.helper.make_node("Identity", ["scores"], ["probabilities"]),
    ]  # fmt: skip
    result = "seq(map(int64, float))" if zipmap else "float[n,2]"
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17, "ai.onnx.ml": 3]>'
        f"g (float[n,30] x) => (int64[n] label, {result} probabilities) {{}}"
    )
    model.graph.node.extend(nodes)
    return model.SerializeToString()


@pytest.fixture(scope="module")
def expected():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        session = pytest.importorskip("onnxruntime").InferenceSession(forest())
    return session.run(["probabilities"], {"x": X.astype(np.float32)})[0]


@pytest.fixture(scope="module")
def trees():
    return Predictor(forest(), columns={"x": "f*"})


@pytest.fixture(scope="module")
def negate():
    return Predictor(ir.trace(lambda x: {"y": -x}, x=f32["n", 2]), columns={"x": "a,b"})


@pytest.fixture
def score(negate, tmp_path):
    """Write files, run them through `negate`, and return the summary and the result."""

    def score(files):
        for name, content in files.items():
            (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, dict):
                pq.write_table(pa.table(content), path)
            else:
                path.write_bytes(content.encode() if isinstance(content, str) else content)
        summary = run(negate, path if len(files) == 1 else tmp_path / "data", tmp_path / "out")
        return summary, pq.read_table(tmp_path / "out").drop_columns("_row").to_pydict()

    return score


@pytest.mark.parametrize("name", SAVERS)
def test_a_stopped_job_resumes_and_gives_every_row_its_key_and_probabilities(name, trees, expected, tmp_path):
    def stop(stage, done, total):
        if done >= 32:
            raise KeyboardInterrupt

    data, out = saved(name, tmp_path), tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        run(trees, data, out, part_rows=16, progress=stop)
    summary = run(trees, data, out)
    assert (summary.rows, summary.rejected, summary.resumed) == (ROWS, 0, 32)
    found = pq.read_table(out).to_pydict()
    assert (found["_row"], found["key"]) == (list(range(ROWS)), KEYS)
    np.testing.assert_allclose(found["probabilities"], expected, atol=1e-6)


@pytest.mark.parametrize("name", ["wide.parquet", "partitioned", "tabs.tsv.gz", "lines.jsonl", "table.feather"])
def test_rows_can_be_read_in_any_order(name, tmp_path):
    reader = Reader(open_data(saved(name, tmp_path)), ["key"])
    for start, stop in [(0, 10), (60, 80), (24, 51), (51, 52), (89, 200), (0, 90)]:
        assert reader.read(start, stop)["key"].to_pylist() == KEYS[start:stop]


@pytest.mark.parametrize("name", ["wide.parquet", "lists.parquet", "plain.csv"])
def test_the_flag_in_the_error_works(name, tmp_path, capsys):
    def command(*words):
        with pytest.raises(SystemExit) as ending:
            main(["batch", str(tmp_path / "m.onnx"), str(data), "-o", str(tmp_path / "out"), *words])
        return ending.value.code or 0, *capsys.readouterr()

    data = saved(name, tmp_path)
    (tmp_path / "m.onnx").write_bytes(forest())
    flag = shlex.split(" ".join(command()[2].split()).split(" add ")[1])[:2]
    assert flag == ["--map", "x=features" if name == "lists.parquet" else "x=f*"]
    assert command(*flag)[1].startswith("Read 90 rows: scored 90, set aside 0.")
    assert "INPUT=COLUMNS" in command("--map", "x")[2]


def test_a_zipmap_becomes_a_map_and_a_column_with_an_outputs_name_is_kept(expected):
    found = Predictor(forest(zipmap=True))({"x": X, "label": np.array(KEYS)}).to_pydict()
    assert found["input_label"] == KEYS
    np.testing.assert_allclose([[dict(row)[0], dict(row)[1]] for row in found["probabilities"]], expected, atol=1e-6)


def test_the_results_of_a_job_can_be_its_next_data(score):
    found = score({"d.parquet": {"_row": [7], "_error": ["e"], "y": [0], "a": [1], "b": [2]}})[1]
    assert found == {"input__row": [7], "input__error": ["e"], "input_y": [0], "y": [[-1, -2]]}


@pytest.mark.parametrize("save", [pd.DataFrame.to_parquet, pd.DataFrame.to_feather])
@pytest.mark.parametrize(
    ("index", "name"), [(pd.RangeIndex(50, 40, -2, name="user"), "user"), (pd.RangeIndex(3, 8), "__index_level_0__")]
)
def test_an_index_that_pandas_stores_as_a_range_is_a_column(save, index, name, negate, tmp_path):
    save(pd.DataFrame({"a": 1.0, "b": 2.0}, index), tmp_path / "data")
    run(negate, tmp_path / "data", tmp_path / "out", part_rows=2)
    assert pq.read_table(tmp_path / "out")[name].to_pylist() == list(index)


def test_a_folder_gives_every_file_and_its_partitions(score):
    summary, found = score({
        "year=2024/shop=007/000000_0": {"a": [1], "b": [2]},
        "year=2025/shop=a%20b/part.PARQUET": {"b": [4.5], "a": [3.0], "note": ["new"]},
        "year=__HIVE_DEFAULT_PARTITION__/shop=1/x.parq": {"a": [5], "b": [6]},
        "README.md": "notes", "info.csv": "a,b", "_SUCCESS": "", ".hidden/x.parquet": {"a": [0], "b": [0]},
    })  # fmt: skip
    assert summary.skipped == ("README.md", "info.csv")
    assert found == {
        "year": [2024, 2025, None], "shop": ["007", "a b", "1"], "note": [None, "new", None],
        "y": [[-1, -2], [-3, -4.5], [-5, -6]],
    }  # fmt: skip


def test_a_job_of_the_first_release_is_finished_with_the_columns_that_it_began_with(tmp_path):
    (data := tmp_path / "data" / "day=1").mkdir(parents=True)
    pd.DataFrame({"x": [1.0, 2.0, 3.0]}, pd.RangeIndex(5, 8, name="user")).to_parquet(data / "a.parquet")
    predictor, out = Predictor(ir.trace(lambda x: {"y": -x}, x=f32["n"])), tmp_path / "out"
    run(Predictor(predictor._order.source, keep=[]), data.parent, out, part_rows=2)
    record = json.loads((out / "_job.json").read_text())
    released = ("model", "data", "columns", "outputs", "pooling", "precision", "rows per part")
    (out / "_job.json").write_text(json.dumps({key: record[key] for key in released}))
    (out / "part-00000001.parquet").unlink()
    (data / "copy").write_bytes((data / "a.parquet").read_bytes())
    assert len(run(predictor, data.parent, out).skipped) == 1
    assert pq.read_table(out).to_pydict() == {"_row": [0, 1, 2], "y": [-1, -2, -3]}


def test_a_job_is_not_finished_with_other_columns_or_partitions(score, negate, tmp_path):
    score({"k=1/d.csv": "a,b\n1,2\n", "k=2/d.csv": "a,b\n1,2\n"})
    with pytest.raises(OptionError, match="differs in its inputs"):
        run(Predictor(negate._order.source, columns={"x": "b,a"}), tmp_path / "data", tmp_path / "out")
    (tmp_path / "data" / "k=2").rename(tmp_path / "data" / "k=3")
    with pytest.raises(OptionError, match="differs in its partitions"):
        run(negate, tmp_path / "data", tmp_path / "out")


@pytest.mark.parametrize(
    "text",
    [
        "id,a,b\n007,1,2\nNA,3.5,4",
        "\n\nid, a , b\r007, 1 , 2\r\rNA,+3.5,4e0\r",
        '"id";"a";"b"\n"007";"1";"2"\n"NA";"3.5";"4"\n',
        "id,A,B\n007,1,2\n   \nNA,3.5,4\n",
        "id|a|b\n007|TRUE|2\nNA|3.5|4\n",
    ],
)
def test_csv_dialects_give_one_result(text, score):
    assert score({"d.csv": text})[1] == {"id": ["007", "NA"], "y": [[-1, -2], [-3.5, -4]]}


def test_a_csv_cell_may_be_long_and_hold_lines_and_commas(score):
    note = "1,5\n" * 100_000 + "end"
    assert score({"d.csv": f'a,b,note\n1,2,"{note}"\n3,4,"1,5"\n'})[1]["note"] == [note, "1,5"]


def test_bad_csv_rows_are_set_aside(score, tmp_path):
    summary, found = score({"d.csv": "id,a,b\n1,1,2\n2,12 kg,2\n,,\n4,1e39,2\n"})
    assert (found["id"], summary.first_error) == (["1"], 'column "a" holds "12 kg", which is not a number')
    reasons = pq.read_table(tmp_path / "out" / "_rejected")["_error"].to_pylist()
    assert reasons[1:] == ["the row is empty", 'column "a" holds 1e+39, which does not fit f32']


def test_an_empty_row_is_set_aside_in_a_partition(score):
    summary, found = score({"k=1/d.csv": "id,a,b\n1,1,2\n,,\n", "k=2/d.csv": "a,b\n,\n3,4\n"})
    assert (summary.rejected, found) == (2, {"id": ["1", None], "k": [1, 2], "y": [[-1, -2], [-3, -4]]})


def test_a_first_row_is_not_taken_for_a_header(negate, tmp_path):
    def rows(text, pattern):
        (data := tmp_path / "d.csv").write_text(text)
        return run(Predictor(negate._order.source, columns={"x": pattern}), data, tmp_path / f"{len(pattern)}").rows

    with pytest.raises(InputError, match="a row and not a header"):
        rows("1.5,-2e3\n3,4\n", "*")
    assert rows("0,1\n3,4\n", "*") == rows("400.5,401\n3,4\n", "?*") == 1


@pytest.mark.parametrize("last", [{"f1": 1, "f2": 2}, {"f0": 0, "f1": 1, "f2": 2}])
def test_a_pattern_keeps_the_order_of_json_objects_that_leave_out_nulls(last, tmp_path):
    (data := tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, [{"f2": 2}, {"f0": 0, "f1": 1}, last])))
    run(Predictor(ir.trace(lambda x: {"y": -x}, x=f32["n", 3]), columns={"x": "f*"}), data, tmp_path / "out")
    found = pq.read_table(tmp_path / "out")["y"].to_pylist()
    np.testing.assert_array_equal(found[:2], [[np.nan, np.nan, -2], [0, -1, np.nan]])


def test_the_nan_that_python_writes_in_json_is_a_missing_number(score):
    found = score({"d.jsonl": json.dumps({"id": 'a "NaN" \\', "a": np.nan, "b": 2})})[1]
    assert found["id"] == ['a "NaN" \\']
    np.testing.assert_array_equal(found["y"], [[np.nan, -2]])


def test_json_types_fit_the_whole_file_and_keys_stay_as_written(score, monkeypatch):
    monkeypatch.setattr("glassine.batch.formats.text.BLOCK_BYTES", 1)
    rows = [
        {"a": 1, "b": None, "day": "2024-01-02", "hash": 5, "never": None, "tags": []},
        {"b": 2, "a": 0.5, "day": "2024-01-03", "hash": 2**64 - 3, "late": "x", "tags": []},
    ]
    found = score({"d.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows))})[1]
    np.testing.assert_array_equal(found.pop("y"), [[-1, np.nan], [-0.5, -2]])
    assert found == {name: [row.get(name) for row in rows] for name in ("day", "hash", "never", "tags", "late")}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"d.csv": "a;b\n1.234;2\n1,5;2\n"}, '"1,5" in row 2 of column "a": a decimal comma'),
        ({"d.csv": "Sales\na,b\n1,2\n"}, "no title above it"),
        ({"d.csv": "Sales,,\nid,a,b\n0,1,2\n"}, "no title above it"),
        ({"d.csv": "a,b\n1,2\n3\n"}, "Expected 2 columns, got 1"),
        ({"d.csv": 'a,b,c\n1,2,"x\n3,4,y\n5,6,z\n'}, "line 2 is not closed"),
        ({"d.csv": 'a,b,c\n1,2,x\n3,4,"y\n5,6,z'}, "line 3 is not closed"),
        ({"d.tsv": 'a\tc\tb\n1\t"Hi\t2\n3\ty\t4\n5\ta 5" nail\t6\n'}, "line 2 is not closed"),
        ({"d.csv": b"a,b\n" + b"1,2\n" * 30_000 + b"\xe9,2\n"}, "not UTF-8"),
        ({"d.csv": "a,b,a\n1,2,3\n"}, 'two columns named "a"'),
        ({"d.csv": "a,b,c\n1,2,é\n".encode("cp1252")}, "not UTF-8"),
        ({"d.csv": "a,b\n1,2\n".encode("utf-16")}, "not UTF-8"),
        ({"d.csv": ""}, "empty"),
        ({"d.csv": "a,b\n"}, "no rows"),
        ({"d.csv.gz": gzip.compress(b"a,b\n" + b"1,2\n" * 99)[:-12]}, "cannot read"),
        ({"d.json": '[{"a": 1, "b": 2}]'}, "one JSON object"),
        ({"d.jsonl": '{"a": 1, "b": 2}\n{"a": "x", "b": 2}'}, "changed from number to string"),
        ({"1.csv": "a,b\n1,2\n", "2.jsonl": '{"a": 1, "b": 2}'}, "one format"),
        ({"1.csv": "a,b\n1,2\n", "2.csv": "a,B\n1,2\n"}, '2.csv has no column "b"'),
        ({"1.parquet": {"a": [1], "b": [2]}, "2.parquet": ""}, "cannot read .*2.parquet"),
        ({"1.parquet": {"a": [1], "b": [2]}, "2.parquet": {"a": ["x"], "b": [2]}}, "differ in their types"),
    ],
)
def test_data_that_is_damaged_or_ambiguous_is_refused_with_the_cause(files, cause, score, tmp_path):
    with pytest.raises(InputError, match=cause):
        score(files)
    assert not (tmp_path / "out").exists()
