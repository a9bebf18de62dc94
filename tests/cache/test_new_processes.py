"""Starts from the cache, of a copy of the package that the tests may edit."""

import os
import shutil
from pathlib import Path

import onnx
import pytest
from small_models import WIDTH, dense, python, weights

import glassine
from glassine import cache

START = f"""
import sys, numpy, glassine
print(glassine.compile(sys.argv[1], backend=sys.argv[2]).run({{"x": numpy.ones((1, {WIDTH}), "f")}})["y"].sum())
print(*sys.modules)
"""
COMPILER = {"glassine.ops", "glassine.onnxio", "glassine.passes", "glassine.lower", "glassine.kernels", "onnx"}


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return shutil.copytree(Path(glassine.__file__).parent, tmp_path_factory.mktemp("site") / "glassine")


@pytest.fixture
def start(package, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    onnx.save(dense(), tmp_path / "model.onnx")

    def run(backend="jit", before="", check=True):
        printed = python(before + START, tmp_path / "model.onnx", backend, check=check).split()
        assert not check or float(printed[0]) == weights().sum(0).clip(0).sum()
        return set(printed)

    return run


def test_a_warm_start_imports_no_compiler_until_our_code_changes(start, package):
    assert "glassine.lower" in start()
    modules = start()
    assert not modules & COMPILER
    assert not modules & {"llvmlite.binding", "glassine.onednn.primitives"}
    (package / "dims.py").touch()
    assert "glassine.lower" not in start()
    with open(package / "kernels" / "gemm.py", "a") as file:
        file.write("# edited\n")
    assert "glassine.lower" in start()


def test_numpy_steps_find_their_operators_in_a_warm_start(start):
    start("reference")
    assert "glassine.lower" not in start("reference")


def test_nothing_is_kept_if_our_code_changed_after_its_import(start):
    start(before="import glassine, os, time; time.sleep(0.03); os.utime(glassine.__file__)")
    assert cache.entries() == []


def test_a_killed_writer_leaves_no_entry_and_its_remains_are_swept_up(start, folder):
    die = "lambda *_: os.kill(os.getpid(), 9)"
    start(before=f"import os, sys, glassine.cache; sys.modules['glassine.cache.entries']._seal = {die}", check=False)
    (remains,) = folder.glob("*.part")
    assert cache.entries() == []
    os.utime(remains, (0, 0))
    start()
    assert len(cache.entries()) == 1 and not remains.exists()
