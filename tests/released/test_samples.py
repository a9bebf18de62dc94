"""What version 0.1.0 wrote opens with today's code, and gives the right results."""

import gzip
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from released import models
from released.models import BAD_ROWS, ROWS, WEIGHTS

import glassine
from glassine import batch
from glassine.api.source import Source
from glassine.errors import InputError, ModelError, OptionError

SAMPLES = Path(__file__).parent / "samples"
FROM_PATHS = ("path", "path-from-cache", "external-data")
MODELS = (*FROM_PATHS, "bytes", "graph", "function", "optimized", "traced", "options", "reference-with-pass")
X, Z = ROWS[:3], np.arange(24, dtype=np.float32).reshape(3, 8) - 12


def unpickled(name):
    if os.name != "posix" and name in FROM_PATHS:
        pytest.skip("it holds a POSIX path")
    return pickle.loads(gzip.decompress((SAMPLES / "pickles" / f"{name}.pickle.gz").read_bytes()))


def assert_shifted(model, z=Z):
    np.testing.assert_array_equal(model.run({"x": X, "z": z})["y"], np.maximum(X @ WEIGHTS + z, 0))


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model_runs_and_can_be_pickled_again(name):
    model = unpickled(name)
    for opened in (pickle.loads(pickle.dumps(model)), model):
        assert_shifted(opened)
        if name != "traced":
            assert_shifted(opened, Z[:1])  # which needs the general plan
            np.testing.assert_array_equal(opened.run({"x": X, "z": Z}, capture="h")["h"], X @ WEIGHTS)


def test_a_pickled_model_keeps_its_options():
    model = unpickled("options")
    options = model._recipe.options
    assert (options.precision, options.keep_f32, options.threads) == ("int8", ("prod*",), 3)
    assert (options.memory_limit, options.strict, model.plan.executor) == (10**8, False, "dag")
    with pytest.raises(InputError):
        model.run({"x": ROWS[:2], "z": Z[:2]})


def test_a_model_pickled_without_its_passes_says_so():
    with pytest.raises(OptionError, match="passes could not be pickled"):
        unpickled("unpicklable-pass")


def test_the_pickled_source_of_a_large_model_is_read_from_its_file_unless_that_has_changed(tmp_path):
    """A sample would have to be over 16 MiB and at a fixed path, so this spells out the state that was pickled."""
    onnx.save(models.shifted(), path := tmp_path / "model.onnx")
    stamp = path.stat().st_size, path.stat().st_mtime_ns

    def restored():
        source = Source.__new__(Source)
        source.__setstate__({"_graph": None, "_copy": None, "serialized": path, "_stamps": {path: stamp}})
        return source

    assert_shifted(glassine.compile(restored().graph()))
    onnx.save(models.dense(), path)
    with pytest.raises(ModelError, match="has changed"):
        restored().graph()


def test_a_pickled_predictor_runs():
    result = unpickled("predictor")(pa.table({"id": [7, 8, 9], "other": [0, 0, 0], "x": X.tolist()}))
    assert result.to_pydict() == {"id": [7, 8, 9], "y": (X @ WEIGHTS).tolist(), "_error": [None] * 3}


def test_a_pickled_stream_goes_on_where_it_was():
    stream = unpickled("stream")
    for count in (2, 3):
        np.testing.assert_array_equal(stream.run({"x": ROWS[count - 1]})["y"], -ROWS[:count].sum(axis=0))
    stream.reset()
    np.testing.assert_array_equal(stream.run({"x": ROWS[5]})["y"], -ROWS[5])


def test_a_pickled_stream_keeps_its_key_value_cache():
    stream = unpickled("decoder-stream")
    for index in (2, 3):
        seen = models.TOKENS[: index + 1].astype(np.float64)
        attention = np.exp(seen @ seen[-1] / np.sqrt(8))
        found = stream.run(models.token_feed(index))["y"]
        np.testing.assert_allclose(found[0, 0], attention @ seen / attention.sum(), atol=1e-5)


@pytest.fixture
def job(tmp_path):
    folder = shutil.copytree(SAMPLES / "batch", tmp_path / "batch")
    os.utime(folder / "data.parquet", models.DATA_TIME)
    return folder


def resume(job, name, **options):
    return batch.run(batch.Predictor(job / "model.onnx", **options), job / "data.parquet", job / name, part_rows=3)


@pytest.mark.parametrize(("name", "done"), [("finished", 12), ("half-done", 6)])
def test_a_job_resumes_with_each_row_exactly_once(job, name, done):
    written = {path: path.stat().st_ino for path in (job / name).rglob("*.parquet")}
    summary = resume(job, name)
    assert (summary.rows, summary.resumed, summary.rejected) == (len(ROWS), done, len(BAD_ROWS))
    assert {path: path.stat().st_ino for path in written} == written
    good = [index for index in range(len(ROWS)) if index not in BAD_ROWS]
    expected = {"_row": good, "id": [f"row {index}" for index in good], "y": (ROWS[good] @ WEIGHTS).tolist()}
    assert pq.read_table(job / name).sort_by("_row").to_pydict() == expected
    assert len({pq.read_schema(path) for path in (job / name).glob("*.parquet")}) == 1
    rejected = [pq.read_table(path)["_row"].to_pylist() for path in sorted((job / name / "_rejected").iterdir())]
    assert rejected == [[index] for index in BAD_ROWS]


def test_a_job_is_not_finished_with_other_arithmetic(job):
    with pytest.raises(OptionError, match="differs in its strictness"):
        resume(job, "half-done", strict=True)


def test_saved_control_edges_are_read_and_the_model_runs():
    graph = glassine.load(SAMPLES / "control-edges.onnx")
    edges = {node.name: [other.name for other in node.control_predecessors] for node in graph}
    assert edges == {"x": [], "a": ["b"], "b": ["c"], "c": []}
    results = glassine.compile(SAMPLES / "control-edges.onnx").run({"x": ROWS[0]})
    np.testing.assert_array_equal([results["y"], results["z"]], [np.maximum(ROWS[0], 0), np.abs(ROWS[0])])
