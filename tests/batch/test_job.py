import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from small_models import python
from support import random_array

import glassine
from glassine import ir, ops
from glassine.batch import Predictor, run
from glassine.batch.data import Reader, open_data
from glassine.cli import main
from glassine.dtypes import f32, i64
from glassine.errors import InputError, OptionError, UnsupportedError


def test_ragged_rows_come_back_in_order_with_their_ids(corpus, tmp_path):
    seen = []
    summary = run(
        Predictor(corpus.model), corpus.data, tmp_path / "out", part_rows=48, progress=lambda *x: seen.append(x)
    )
    assert (summary.rows, summary.rejected, summary.resumed) == (200, 0, 0)
    assert [done for stage, done, _ in seen if stage == "rows"] == [0, 48, 96, 144, 192, 200]
    found = pq.read_table(tmp_path / "out").to_pydict()
    assert found["id"] == [f"row {index}" for index in range(200)]
    for index, states in enumerate(found["states"]):
        np.testing.assert_allclose(states, corpus.states(index), atol=1e-5)


def test_rows_of_one_length_share_runs(corpus):
    class Counter(glassine.Observer):
        runs = 0

        def start(self, running):
            self.runs += 1

    predictor = Predictor(corpus.model, batch_size=200)
    predictor.model.attach(counter := Counter())
    predictor(pq.read_table(corpus.data))
    assert counter.runs == len(set(map(len, corpus.tokens)))


def test_bad_rows_are_set_aside_with_their_reasons(corpus, tmp_path):
    bad = {3: None, 50: [1, None], 51: [1, 999, 2], 120: [], 198: None, 199: None}
    corpus.write(200, bad)
    assert run(Predictor(corpus.model, pool="mean"), corpus.data, tmp_path / "out", part_rows=66).rejected == 6
    corpus.assert_embedded(tmp_path / "out", without=bad)
    rejected = pq.read_table(tmp_path / "out" / "_rejected").to_pydict()
    assert (rejected["_row"], rejected["id"][0]) == (list(bad), "row 3")
    for reason, word in zip(rejected["_error"], ["null", "null", "Gather", "no position"]):
        assert word in reason


def test_a_job_that_is_killed_while_writing_resumes_with_no_row_lost_or_doubled(corpus, tmp_path):
    corpus.write(200, {70: None})
    script = """
        import os, sys
        from glassine.batch import Predictor, run
        syncs = iter(range(3))  # the manifest, a part, and the rejects of the next
        os.fsync = lambda file: next(syncs, None) is None and os._exit(9)
        run(Predictor(sys.argv[1], pool="mean"), *sys.argv[2:], part_rows=48)
    """
    python(script, corpus.model, corpus.data, out := tmp_path / "out", check=False)
    assert list(out.glob(".*"))
    summary = run(Predictor(corpus.model, pool="mean", threads=1), corpus.data, out, part_rows=48)
    assert (summary.resumed, summary.rejected) == (48, 1)
    corpus.assert_embedded(out, without=[70])
    assert pq.read_table(out / "_rejected")["_row"].to_pylist() == [70]
    assert not list(out.glob(".*"))

    (out / "part-00000002.parquet").write_bytes(b"damaged")
    assert run(Predictor(corpus.model, pool="mean"), corpus.data, out, part_rows=48).resumed == 152
    corpus.assert_embedded(out, without=[70])


def test_a_folder_that_holds_something_else_is_left_alone(corpus, tmp_path):
    run(Predictor(corpus.model), corpus.data, out := tmp_path / "out")
    with pytest.raises(OptionError, match="differs in its pooling"):
        run(Predictor(corpus.model, pool="first"), corpus.data, out)
    corpus.write(100)
    with pytest.raises(OptionError, match="differs in its data"):
        run(Predictor(corpus.model), corpus.data, out)
    assert len(pq.read_table(out)) == 200
    for taken in (tmp_path, corpus.model, corpus.data):
        with pytest.raises(OptionError, match="cannot write"):
            run(Predictor(corpus.model), corpus.data, taken)


@pytest.mark.parametrize("batch", ["n", 1, 4])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_runs_through_a_model_with_any_batch_axis(save, batch, tmp_path):
    x = random_array((11, 2, 3))
    save(tmp_path / "data.npz", x=x, name=np.array(list("abcdefghijk")))
    graph = ir.trace(lambda x: {"y": -x, "top": ops.ReduceMax(x, [1, 2], keepdims=0)}, x=f32[batch, 2, 3])
    run(Predictor(graph), tmp_path / "data.npz", tmp_path / "out", part_rows=7)
    expected = {"_row": list(range(11)), "name": list("abcdefghijk"), "y": (-x).tolist(), "top": x.max((1, 2)).tolist()}
    assert pq.read_table(tmp_path / "out").to_pydict() == expected


def test_any_range_of_a_folder_can_be_read_in_any_order(tmp_path):
    for name, rows in {"a": range(150), "b": range(0), "c": range(150, 400), "_hidden": range(5)}.items():
        pq.write_table(pa.table({"n": pa.array(rows, pa.int64())}), tmp_path / f"{name}.parquet", row_group_size=130)
    data = Reader(open_data(tmp_path), ["n"])
    for start, stop in [(0, 10), (10, 130), (130, 200), (270, 290), (5, 399), (399, 500), (100, 101), (129, 131)]:
        assert data.read(start, stop)["n"].to_pylist() == list(range(start, min(stop, 400)))


def test_reading_holds_a_little_of_a_large_row_group(tmp_path):
    pq.write_table(pa.table({"x": random_array(4_000_000)}), tmp_path / "data.parquet", row_group_size=10**7)
    before, data = pa.total_allocated_bytes(), Reader(open_data(tmp_path / "data.parquet"), ["x"])
    data.read(0, 1000)
    assert pa.total_allocated_bytes() - before < 8e6


def test_a_predictor_takes_numpy_batches_and_compiles_once_in_a_process(corpus):
    original = Predictor(corpus.model, pool="first")
    size = len(pickle.dumps(original))
    assert original.model and len(pickle.dumps(original)) == size
    first, second = (pickle.loads(pickle.dumps(original)) for _ in range(2))
    assert first.model is second.model
    found = first({"tokens": np.array([np.array([1, 2]), np.array([99]), np.array([3])], object), "id": np.arange(3)})
    assert found["_error"].is_null().to_pylist() == found["states"].is_valid().to_pylist() == [True, False, True]
    np.testing.assert_allclose(found["states"].drop_null().to_pylist(), np.tanh(corpus.table[[1, 3]]), atol=1e-5)


def test_pooling_leaves_out_padding():
    graph = ir.trace(lambda x, attention_mask: {"y": -x}, x=f32["n", "t", 1], attention_mask=i64["n", "t"])
    batch = {"x": np.array([[[9], [1], [3]]], np.float32), "attention_mask": np.array([[0, 1, 1]])}
    assert [Predictor(graph, pool=pool)(batch)["y"].to_pylist() for pool in ("mean", "first")] == [[[-2]], [[-1]]]


def test_nested_lists_must_be_rectangular_or_flat():
    predictor = Predictor(ir.trace(lambda x: {"y": -x}, x=f32["n", 2, 2]))
    found = predictor(pa.table({"x": [[[1.0, 2.0], [3.0, 4.0]], [[1.0], [2.0, 3.0, 4.0]]]})).to_pydict()
    assert found == {"y": [[[-1, -2], [-3, -4]], None], "_error": [None, 'column "x" holds lists of unequal lengths']}
    assert predictor(pa.table({"x": [[1, 2, 3, 4]]}))["y"].to_pylist() == found["y"][:1]


def test_mistakes_are_named(corpus, tmp_path):
    np.savez(tmp_path / "other.npz", ids=np.zeros((2, 2)))
    np.savez(tmp_path / "uneven.npz", tokens=np.zeros((2, 2)), id=np.zeros(3))
    np.savez(tmp_path / "pickled.npz", tokens=np.array([[1], [1, 2]], object))
    np.savez(tmp_path / "halves.npz", tokens=np.full((2, 2), 0.5))
    (tmp_path / "cut.parquet").write_bytes(corpus.data.read_bytes()[:100])
    problems = {
        "other.npz": 'no column "tokens"', "uneven.npz": "one number of rows", "pickled.npz": "pickled objects",
        "cut.parquet": "cannot read", "absent": "cannot read", "model.onnx": "neither", "halves.npz": "no row could",
    }  # fmt: skip
    for name, problem in problems.items():
        with pytest.raises(InputError, match=problem):
            run(Predictor(corpus.model), tmp_path / name, tmp_path / "out")
    with pytest.raises(OptionError, match='did you mean "threads"'):
        Predictor(corpus.model, thread=1)
    with pytest.raises(UnsupportedError, match="has 2 rows for 3"):
        Predictor(ir.trace(lambda x: ops.Transpose(x), x=f32["n", 2]))({"x": random_array((3, 2))})


def test_the_command_runs_and_resumes(corpus, tmp_path, capsys):
    def command(*words):
        with pytest.raises(SystemExit) as ending:
            main(["batch", str(corpus.model), str(corpus.data), "-o", str(tmp_path / "out"), "--pool", "mean", *words])
        return ending.value.code or 0, *capsys.readouterr()

    assert "Read 200 rows: scored 200, set aside 0." in command()[1]
    corpus.assert_embedded(tmp_path / "out")
    assert json.loads(command("--json")[1])["resumed"] == 200
    assert [command(*words)[0] for words in (["--select", "state"], ["--workers", "2"], ["extra"])] == [2, 2, 2]
