import pytest

from glassine.cache import toolchain


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A cache of the test's own, which works even if our source is edited while the tests run."""
    monkeypatch.setenv("GLASSINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("GLASSINE_CACHE_SIZE", raising=False)
    monkeypatch.setattr(toolchain, "is_as_imported", lambda: True)
    return tmp_path / "cache"
