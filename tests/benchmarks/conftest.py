"""The benchmarks are not part of the installed package, so their tests import them from the checkout."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2]))


@pytest.fixture(autouse=True)
def model_cache(tmp_path, monkeypatch):
    folder = tmp_path / "models"
    monkeypatch.setattr("benchmarks.sources.cache_directory", lambda: folder)
    return folder
