import itertools
import json
import math
import os
import random
from dataclasses import dataclass

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["GLASSINE_CACHE"] = "off"  # the tests of the cache give it a folder of their own

from poison import poisoned

from glassine.cli import main
from glassine.jit.targets import SETTING, runnable

collect_ignore = ["pytorch"]  # `make test-torch` names it


def pytest_addoption(parser):
    parser.addoption("--sample", type=float, default=1, metavar="PART", help="run this part of each file's tests")
    parser.addoption("--sample-seed", type=int, default=0, metavar="N", help="which tests --sample picks")


def pytest_collection_modifyitems(config, items):
    picked, picker = set(), random.Random(config.option.sample_seed)
    for _, group in itertools.groupby(items, lambda item: item.path):
        tests = list(group)
        picker.shuffle(tests)
        picked.update(tests[: math.ceil(config.option.sample * len(tests))])
    config.hook.pytest_deselected(items=[item for item in items if item not in picked])
    items[:] = [item for item in items if item in picked]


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
