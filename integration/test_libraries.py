"""Unchanged programs on optimum and sentence-transformers give ONNX Runtime's results on glassine."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

HERE = Path(__file__).parent
ON_OPTIMUM = "features classification causal causal_rotary seq2seq_merged seq2seq_split seq2seq_uncached"
PROGRAMS = [name + suffix for name in ON_OPTIMUM.split() for suffix in ("", "_bound")]
PROGRAMS += ["sentence_embeddings", "sentence_reranking"]
LAUNCHERS = {"real": [], "switched": ["-m", "glassine.ort"], "verified": ["-m", "glassine.ort", "--verify"]}


def python(*words, **environment):
    return subprocess.run([sys.executable, *words], env=os.environ | environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def run(request, tmp_path_factory):
    """Run all programs once for each launcher, and give the folder of their results and the ended process."""
    kind = "pretrained" if request.config.getoption("pretrained") else "tiny"
    models = Path(request.config.getoption("models") or tmp_path_factory.mktemp("models"), kind)
    models.mkdir(parents=True, exist_ok=True)
    exported = python(HERE / "models.py", models, kind)
    assert exported.returncode == 0, exported.stderr
    cache = str(tmp_path_factory.mktemp("cache"))

    @functools.cache
    def run(launcher):
        results = tmp_path_factory.mktemp(launcher)
        return results, python(*LAUNCHERS[launcher], HERE / "programs.py", models, results, GLASSINE_CACHE=cache)

    return run


def results_of(program, folder, ended):
    failure = folder / f"{program}.txt"
    assert (folder / f"{program}.npz").exists(), failure.read_text() if failure.exists() else ended.stderr
    with np.load(folder / f"{program}.npz") as saved:
        return list(saved.values())


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("launcher", ["switched", "verified"])
def test_a_program_gives_the_results_of_onnx_runtime(run, launcher, program):
    for found, expected in zip(results_of(program, *run(launcher)), results_of(program, *run("real")), strict=True):
        tolerance = 1e-4 * np.abs(expected).max() if expected.dtype.kind == "f" else 0
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, strict=True)


def test_verify_finds_every_model_the_same(run):
    folder, ended = run("verified")
    print(ended.stderr)
    assert ended.returncode == 0
    assert sorted(path.stem for path in folder.iterdir()) == sorted(PROGRAMS)
    rows = ended.stderr.rpartition("Worst error  Results\n")[2].partition("\n\n")[0].splitlines()
    assert [row.split()[-1] for row in rows] == ["same"] * 8  # four files are the translator's
