import os
import subprocess
import sys

import numpy as np
import pytest

import glassine

AFFINE = """affine (float[batch, 3] x, float[3] b) => (float[batch, 3] y, int64[2] file) <float s = {2}> {
    t = Mul(x, s)
    y = Add(t, b)
    file = Shape(y)
}"""
X, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones(3, np.float32)


@pytest.fixture
def model(write_model, tmp_path):
    np.savez(tmp_path / "feed.npz", x=X, b=B)
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "b.npy", B)
    return write_model(AFFINE)


@pytest.mark.parametrize("inputs", [["--input", "feed.npz"], ["-i", "x=x.npy", "-i", "b=b.npy"]])
def test_given_inputs_are_run_and_outputs_saved(cli, model, inputs):
    outcome = cli("run", model, *inputs, "-o", "out.npz")
    assert (outcome.status, outcome.err) == (0, "")
    assert outcome.out.splitlines()[1].split() == ["y", "f32[2,", "3]", "1", "6", "11", "1", "3", "5", "7", "..."]
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved["y"], 2 * X + B)
        assert saved["file"].tolist() == [2, 3]


def test_missing_inputs_are_seeded_and_the_user_is_told(cli, model):
    outcome = cli("run", model, "-i", "b=b.npy", "--shape", "batch=5", "--json")
    assert "seeded inputs for x f32[5, 3]." in outcome.err
    assert outcome.json["outputs"]["y"]["shape"] == [5, 3]
    assert cli("run", model, "-i", "b=b.npy", "--shape", "x=5,3", "--json").json["outputs"] == outcome.json["outputs"]
    other = cli("run", model, "-i", "b=b.npy", "--shape", "x=5,3", "--seed", 1, "--json")
    assert other.json["outputs"] != outcome.json["outputs"]


def test_values_that_are_not_finite_are_counted_and_leave_the_json_strict(cli, write_model):
    np.save("x.npy", np.array([-1, 0, 1], np.float32))
    outcome = cli("run", write_model("g (float[3] x) => (float[3] y) { y = Log(x) }"), "-i", "x.npy", "--json")
    summary = outcome.json["outputs"]["y"]
    assert (summary["first"], summary["not_finite"], summary["max"]) == ([None, None, 0], 2, 0)


def test_strings_sequences_and_narrow_floats_are_saved_without_pickles(cli, write_model):
    model = write_model("""g (string[2] s, float[2] x) => (string[2] t, seq(float[2]) q, bfloat16[2] h) {
        t = Identity(s)
        q = SequenceConstruct(x, x)
        h = Cast<to = 16>(x)
    }""")
    assert cli("run", model, "-o", "out.npz").status == 0
    with np.load("out.npz") as saved:
        assert {name: saved[name].dtype.kind for name in saved} == {"t": "U", "q/0": "f", "q/1": "f", "h": "f"}
        np.testing.assert_allclose(saved["h"], saved["q/0"], rtol=1e-2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("modle.onnx", 'did you mean "model.onnx"'),
        ("x.npy", "cannot read x.npy"),
        ("hf://nothing", "names no file"),
        ("model.onnx -i absent.npz", "cannot read absent.npz"),
        ("model.onnx -i model.onnx", "not a NumPy file"),
        ("model.onnx -i cut.npz", "cannot read cut.npz"),
        ("model.onnx -i x=pickled.npy", "cannot read pickled.npy"),
        ("model.onnx -i x.npy", "say which input"),
        ("model.onnx -i x=feed.npz", "holds named arrays"),
        ("model.onnx -i xx=x.npy", 'no input "xx"'),
        ("model.onnx -i x=b.npy", "its rank is 1, not 2"),
        ("model.onnx -i feed.npz -i x=x.npy", "given twice"),
        ("model.onnx -i feed.npz --shape x=4,3", "is given with shape"),
        ("model.onnx --shape x", "--shape takes"),
        ("model.onnx --shape x=-1,3", "--shape takes"),
        ("model.onnx --shape x=2,4", "cannot have the shape"),
        ("model.onnx --shape bach=2", 'did you mean "batch"'),
        ("model.onnx --shape batch=99999999999999", "GB to make"),
        ("model.onnx --precision f13", "precision must be one of"),
        ("model.onnx --threads 0", "--threads"),
        ("model.onnx -o no/out.npz", "there is no folder"),
        ("model.onnx -o .", "it is a folder"),
        ("model.onnx -o model.onnx", "this command reads it"),
        ("model.onnx -i feed.npz -o feed.npz", "this command reads it"),
    ],
)
def test_a_mistake_is_a_message_and_status_2(cli, model, tmp_path, words, message):
    (tmp_path / "cut.npz").write_bytes((tmp_path / "feed.npz").read_bytes()[:100])
    np.save("pickled.npy", np.array([{}], object))
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    outcome = cli("run", *words.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before


def test_a_hub_source_is_fetched(cli, model, monkeypatch):
    asked = set()
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *file, **_: asked.add(file) or str(model))
    assert cli("run", "hf://owner/repo/onnx/model.onnx", "-i", "feed.npz", "--json").json["outputs"]["y"]["max"] == 11
    assert asked == {("owner/repo", "onnx/model.onnx")}


def test_the_module_is_the_command():
    def call(*words):
        return subprocess.run([sys.executable, "-m", "glassine", *words], capture_output=True, text=True, check=False)

    assert call("--version").stdout == f"glassine {glassine.__version__}\n"
    ended = call("run", os.path.join("no", "such.onnx"))
    assert (ended.returncode, ended.stderr.count("\n")) == (2, 1)
