"""A model goes on with the weights that it was compiled from, or says that it cannot, whatever happens to its files."""

import contextlib
import os
import pickle
import shutil
import time

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from small_models import WIDTH, parsed, rows, weights

import glassine
import glassine.onnxio
from glassine import cache
from glassine.api import source
from glassine.errors import ModelError, OptionError
from glassine.onnxio.tensors import Loader

TEXT = f"g (float[n, {WIDTH}] x, float[m, 8] z) => (float[n, 8] y) {{ h = MatMul(x, w) y = Add(h, z) }}"

starts = pytest.mark.parametrize("start", ["no cache", "cold", "warm"])
layouts = pytest.mark.parametrize("is_external", [False, True], ids=["one file", "external"])


def export(folder, seed, is_external):
    """Write a model whose files have the same sizes and times whatever the seed."""
    folder.mkdir()
    model = parsed(TEXT)
    model.graph.initializer.append(numpy_helper.from_array(weights(seed), "w"))
    onnx.save(model, folder / "m.onnx", save_as_external_data=is_external, location="m.data", size_threshold=0)
    for path in folder.iterdir():
        os.utime(path, (9, 9))
    return folder / "m.onnx"


def assert_general_plan_works(model, seed=0):
    """One row of `z` beside three of `x` needs the general plan, and so the original weights."""
    found = model.run({"x": rows(), "z": np.zeros((1, 8), np.float32)})["y"]
    np.testing.assert_array_equal(found, rows() @ weights(seed))


@pytest.fixture
def compile_as(monkeypatch):
    def compile_as(start, path):
        if start == "no cache":
            monkeypatch.setenv("GLASSINE_CACHE", "off")
        elif start == "warm":
            glassine.compile(path)
        stages = set()
        model = glassine.compile(path, progress=lambda stage, *_: stages.add(stage))
        assert (stages == {"reading"}) == (start == "warm")
        return model

    return compile_as


@pytest.fixture
def large(monkeypatch):
    """Treat every model as too large to be kept in memory."""
    monkeypatch.setattr(source, "_KEPT_BYTES", 0)


def make_link(link, target):
    with contextlib.suppress(OSError):  # Windows asks for a privilege
        link.symlink_to(target)
    if not link.is_symlink():  # and Wine 8 does nothing
        pytest.skip("this system makes no symbolic links")


def replace(old, new):
    os.replace(new, old)


def overwrite(old, new):
    with old.open("r+b") as file:
        file.write(new.read_bytes())
    shutil.copystat(new, old)


def delete(old, new):
    old.unlink()


@starts
@layouts
@pytest.mark.parametrize("change", [replace, overwrite, delete])
@pytest.mark.parametrize("is_small", [True, False], ids=["small", "large"])
def test_other_weights_never_reach_a_model(tmp_path, request, compile_as, start, is_external, change, is_small):
    if not is_small:
        request.getfixturevalue("large")
    path, other = (export(tmp_path / name, seed, is_external) for seed, name in enumerate("ab"))
    model, name = compile_as(start, path), "m.data" if is_external else "m.onnx"
    assert_general_plan_works(glassine.compile(other), seed=1)  # so the cache has a plan with the other weights too
    change(path.with_name(name), other.with_name(name))
    if is_small:
        copy = pickle.loads(pickle.dumps(model))
        assert_general_plan_works(model)
        cache.clear()
        assert_general_plan_works(copy)
    else:
        with pytest.raises(ModelError, match=f"{name} is needed again, but has changed"):
            assert_general_plan_works(model)
    if change is not delete:
        assert_general_plan_works(glassine.compile(path), seed=1)


@starts
@pytest.mark.parametrize("linked", ["folder", "model"])
def test_a_link_that_moves_to_a_model_with_other_external_data_is_noticed(tmp_path, large, compile_as, start, linked):
    paths = [export(tmp_path / name, seed, True) for seed, name in enumerate("ab")]
    targets, link = [path.parent if linked == "folder" else path for path in paths], tmp_path / "current"
    make_link(link, targets[0])
    model = compile_as(start, link / "m.onnx" if linked == "folder" else link)
    link.unlink()
    make_link(link, targets[1])
    with pytest.raises(ModelError, match=r"m\.data is needed again"):
        assert_general_plan_works(model)


@starts
@layouts
def test_files_with_the_same_contents_still_serve(tmp_path, large, compile_as, monkeypatch, start, is_external):
    model = compile_as(start, export(tmp_path / "a", 0, is_external))
    pickled = pickle.dumps(model)
    for path in export(tmp_path / "b", 0, is_external).parent.iterdir():
        os.utime(path.replace(tmp_path / "a" / path.name))
    assert_general_plan_works(model)
    monkeypatch.setattr("glassine.jit.cpu.identity", lambda: "another")
    assert_general_plan_works(pickle.loads(pickled))


@layouts
def test_a_file_replaced_just_after_it_was_read_is_not_cached_or_read_again(tmp_path, large, monkeypatch, is_external):
    path, other = (export(tmp_path / name, seed, is_external) for seed, name in enumerate("ab"))
    read, name = glassine.onnxio.read, "m.data" if is_external else "m.onnx"

    def read_then_replace(given):
        graph = read(given)
        time.sleep(0.03)  # a tick of the file system's clock
        replace(path.with_name(name), other.with_name(name))
        return graph

    monkeypatch.setattr(glassine.onnxio, "read", read_then_replace)
    assert_general_plan_works(glassine.compile(path))
    assert cache.entries() == []


@layouts
def test_a_file_written_to_while_it_is_read_is_refused(tmp_path, monkeypatch, is_external):
    path, load = export(tmp_path / "a", 0, is_external), Loader.load
    written = path.with_name("m.data") if is_external else path

    def load_then_write(loader, tensor):
        load(loader, tensor)
        written.write_bytes(b"")

    monkeypatch.setattr(Loader, "load", load_then_write)
    with pytest.raises(ModelError, match=f"{written.name} was written to while it was being read"):
        glassine.compile(path)


def test_a_cached_model_may_not_link_outside_its_folder_either(tmp_path):
    glassine.compile(path := export(tmp_path / "a", 0, True))
    make_link(path.with_name("m.data"), path.with_name("m.data").rename(tmp_path / "elsewhere"))
    with pytest.raises(ModelError, match="links outside the model's folder"):
        glassine.compile(path)


@layouts
def test_a_small_model_from_the_cache_captures_values_without_its_files(tmp_path, compile_as, is_external):
    model = compile_as("warm", export(tmp_path / "a", 0, is_external))
    shutil.rmtree(tmp_path / "a")
    found = model.run({"x": rows(), "z": np.zeros((3, 8), np.float32)}, capture="h")["h"]
    np.testing.assert_array_equal(found, rows() @ weights())


def test_a_batch_job_knows_its_model_and_its_data_by_their_contents(tmp_path):
    batch = pytest.importorskip("glassine.batch", exc_type=glassine.GlassineError)
    path, other = (export(tmp_path / name, seed, True) for seed, name in enumerate("ab"))
    data, predictor = tmp_path / "data.npz", batch.Predictor(path)

    def run(predictor, z=0):
        np.savez(data, x=rows(), z=np.full((3, 8), z, np.float32))
        os.utime(data, (9, 9))
        return batch.run(predictor, data, tmp_path / "out")

    assert predictor.model.inputs
    replace(path.with_name("m.data"), other.with_name("m.data"))
    assert [run(predictor).resumed for _ in range(2)] == [0, 3]
    with pytest.raises(OptionError, match="differs in its model"):
        run(batch.Predictor(path))
    with pytest.raises(OptionError, match="differs in its data contents"):
        run(predictor, z=1)
