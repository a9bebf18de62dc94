import json
import os
from dataclasses import dataclass

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["GLASSINE_CACHE"] = "off"  # the tests of the cache give it a folder of their own

from poison import poisoned

from glassine.cli import main
from glassine.jit.targets import SETTING, runnable

collect_ignore = ["pytorch"]  # `make test-torch` names it


@pytest.fixture(scope="session", autouse=True)
def poisoned_arenas():
    """Let no test pass on what an earlier run, or the allocator, left in memory."""
    with poisoned():
        yield


@pytest.fixture(params=runnable())
def each_target(request, monkeypatch):
    """Run the test on every instruction set that this CPU has."""
    monkeypatch.setenv(SETTING, request.param)
    return request.param


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def call(*words):
        with pytest.raises(SystemExit) as ending:
            main([str(word) for word in words])
        return Outcome(ending.value.code or 0, *capsys.readouterr())

    return call
