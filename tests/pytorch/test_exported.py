"""An `ExportedProgram`, and its file wherever a model is named."""

import pickle
import shutil
import subprocess
import sys

import numpy as np
import pyarrow.parquet
import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch_support import assert_same

import glassine
from glassine.errors import ModelError, ShapeError, UnsupportedError


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(40, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 3))

    def forward(self, x):
        return {"scores": self.body(x)}


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


X = torch.linspace(-2, 2, 200).view(5, 40)


def scores(model):
    return torch.tensor(model.run({"x": X.numpy()})["scores"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    module, file = Scorer(), tmp_path_factory.mktemp("exported") / "scorer.pt2"
    torch.export.save(export(module, (torch.randn(2, 40),), dynamic_shapes=({0: Dim("batch")},)), file)
    return file, module(X)["scores"].detach()


def test_a_program_is_compiled_with_its_names_and_the_weights_that_it_has_then(monkeypatch, tmp_path):
    monkeypatch.setenv("GLASSINE_CACHE", str(tmp_path))
    module = Scorer()
    program = export(module, (X[:2],), dynamic_shapes=({0: Dim.DYNAMIC},))
    first, expected, inner = glassine.compile(program), module(X), module.body[:2](X)
    module.body[0].weight.mul_(-1)
    assert_same(scores(first), expected)
    assert_same(torch.tensor(first.run({"x": X.numpy()}, capture="body.1")["body.1"]), inner)
    assert_same(scores(glassine.compile(program)), module(X))


def test_a_file_is_compiled_loaded_and_pickled(saved):
    file, expected = saved
    model = glassine.compile(file)
    for each in (model, pickle.loads(pickle.dumps(model)), glassine.compile(glassine.load(file))):
        assert_same(scores(each), expected)


def test_a_start_from_the_cache_does_not_import_pytorch(saved, monkeypatch, tmp_path):
    monkeypatch.setenv("GLASSINE_CACHE", str(tmp_path))
    glassine.compile(saved[0])
    script = "import sys, glassine; glassine.compile(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, saved[0]], check=True)
    assert glassine.compile(saved[0]).run({"x": X.numpy()}, capture="body.1")["body.1"].shape == (5, 64)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("run", "scores"),
        ("inspect", "addmm"),
        ("inspect --plan", "gelu"),
        ("bench --seconds 0 --against onnxruntime", "same"),
        ("profile", "body.0"),
        ("check", "Nothing found"),
        ("check --against onnxruntime", "Nothing found"),
        ("explain body.2", "body.2/gelu"),
        ("report -o page.html", "page.html"),
        ("quantize -o small.onnx", "small.onnx"),
    ],
)
def test_a_command_takes_the_file(cli, saved, words, said):
    command, *others = words.split()
    outcome = cli(command, saved[0], *others)
    assert outcome.status == 0, outcome.err
    assert said in outcome.out + outcome.err


@pytest.mark.parametrize(("command", "made"), [("optimize", "scorer.onnx"), ("build", "scorer.glassine")])
def test_what_a_command_makes_of_the_file_gives_eager_results(cli, saved, command, made):
    outcome = cli(command, saved[0], "-o", made)
    assert outcome.status == 0, outcome.err
    assert_same(scores(glassine.compile(made)), saved[1])


def test_batch_takes_the_file(cli, saved):
    np.savez("rows.npz", x=X.numpy())
    outcome = cli("batch", saved[0], "rows.npz", "-o", "out")
    assert outcome.status == 0, outcome.err
    assert_same(torch.tensor(pyarrow.parquet.read_table("out")["scores"].to_pylist()), saved[1])


def test_sizes_that_the_export_excluded_are_refused():
    half = Dim("half", min=3, max=6)
    module = Applying(lambda x, y: x.view(-1, 2).sum(1) * y.sum())
    model = glassine.compile(export(module, (torch.ones(8), torch.ones(5)), dynamic_shapes=([2 * half], [half + 1])))

    def run(first, second):
        return model.run({"x": np.ones(first, np.float32), "y": np.ones(second, np.float32)})["output"]

    assert run(12, 7).tolist() == [14] * 6
    for sizes, message in [((14, 8), "at most 12"), ((4, 3), "at least 6"), ((8, 6), "size 6, where .* for 5")]:
        with pytest.raises(ShapeError, match=message):
            run(*sizes)


def test_what_a_program_mutates_is_a_further_output():
    model = glassine.compile(export(Applying(lambda x, y: x.add_(y) * 2), (torch.ones(2), torch.ones(2))))
    results = model.run({"x": np.float32([1, 2]), "y": np.float32([3, 4])})
    assert {name: array.tolist() for name, array in results.items()} == {"x.updated": [4, 6], "output": [8, 12]}


def test_an_unknown_operator_is_named():
    with pytest.raises(UnsupportedError, match=r"aten\.digamma"):
        glassine.compile(export(Applying(lambda x, y: x.digamma() + y), (X, X)))


def test_only_the_suffix_lets_pytorch_unpickle_a_file(saved, tmp_path):
    for disguised in (shutil.copy(saved[0], tmp_path / "model.onnx"), saved[0].read_bytes()):
        with pytest.raises(ModelError, match=r"\*\.pt2"):
            glassine.compile(disguised)


def test_a_damaged_file_and_a_missing_pytorch_are_explained(saved, tmp_path):
    (cut := tmp_path / "cut.pt2").write_bytes(saved[0].read_bytes()[:3000])
    with pytest.raises(ModelError, match=r"cannot load .*cut\.pt2"):
        glassine.compile(cut)
    script = "import sys; sys.modules['torch'] = None; from glassine.cli import main; main(sys.argv[1:])"
    ended = subprocess.run([sys.executable, "-c", script, "run", saved[0]], capture_output=True, text=True)
    assert ended.returncode == 2 and "glassine[torch]" in ended.stderr
