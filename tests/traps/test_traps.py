"""Small models on which an optimiser or a fast kernel easily goes wrong. README.md describes the files."""

from pathlib import Path

import numpy as np
import pytest

import glassine

TRAPS = sorted(path.parent for path in Path(__file__).parent.glob("*/model.onnxtxt"))


def arrays(run, prefix):
    with np.load(run) as stored:
        return {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("trap", TRAPS, ids=lambda trap: trap.name)
def test_trap_gives_the_expected_results(trap, backend):
    model = glassine.compile(trap / "model.onnxtxt", backend=backend)
    runs = sorted(trap.glob("run*.npz"), key=lambda run: int(run.stem.removeprefix("run")))
    assert runs
    for run in runs:
        outputs, expected = model.run(arrays(run, "in:")), arrays(run, "out:")
        assert outputs.keys() == expected.keys()
        for name, wanted in expected.items():
            why = f"{run.name}, output {name}: {(trap / 'why.txt').read_text(encoding='utf-8')}"
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(outputs[name], wanted, rtol=1e-3, atol=1e-4, err_msg=why, strict=True)
            else:
                np.testing.assert_array_equal(outputs[name], wanted, err_msg=why, strict=True)
