"""Small models on which an optimiser or a fast kernel easily goes wrong. README.md describes the files."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
from forcing import KERNELS, forced
from plan_check import PlanCheck

import glassine

TRAPS = sorted(path.parent for path in Path(__file__).parent.glob("*/model.onnxtxt"))


def arrays(run, prefix):
    with np.load(run) as stored:
        return {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}


WAYS = {
    "default": {},
    "reference": {"backend": "reference"},
    "strict": {"strict": True},
    **{kernel: {} for kernel in KERNELS},
    **({"onednn backend": {"backend": "onednn"}} if "onednn" in KERNELS else {}),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("trap", TRAPS, ids=lambda trap: trap.name)
def test_trap_gives_the_expected_results(trap, way):
    with forced(way) if way in KERNELS else contextlib.nullcontext():
        check(trap, glassine.compile(trap / "model.onnxtxt", **WAYS[way]))


def check(trap, model):
    runs = sorted(trap.glob("run*.npz"), key=lambda run: int(run.stem.removeprefix("run")))
    assert runs
    for run in runs:
        outputs, expected = model.run(arrays(run, "in:"), observers=[PlanCheck()]), arrays(run, "out:")
        assert outputs.keys() == expected.keys()
        for name, wanted in expected.items():
            why = f"{run.name}, output {name}: {(trap / 'why.txt').read_text(encoding='utf-8')}"
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(outputs[name], wanted, rtol=1e-3, atol=1e-4, err_msg=why, strict=True)
            else:
                np.testing.assert_array_equal(outputs[name], wanted, err_msg=why, strict=True)
