import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["GLASSINE_CACHE"] = "off"  # the tests of the cache give it a folder of their own

from glassine.jit.targets import SETTING, runnable


@pytest.fixture(params=runnable())
def each_target(request, monkeypatch):
    """Run the test on every instruction set that this CPU has."""
    monkeypatch.setenv(SETTING, request.param)
    return request.param
