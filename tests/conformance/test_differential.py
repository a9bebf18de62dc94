"""A quick slice of the random models. `python tests/conformance/random_models.py FIRST COUNT` tries more."""

import numpy as np
import onnx.parser
import pytest
from conformance.random_models import check, differences, generate


@pytest.mark.parametrize("seed", range(150))
def test_compiled_model_agrees_with_the_reference(seed):
    if report := check(seed):
        pytest.fail(report, pytrace=False)


def test_a_seed_always_gives_the_same_model():
    assert generate(7)[0] == generate(7)[0] != generate(8)[0]


def test_only_a_value_on_a_step_may_fall_either_way():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]> step (float[2] x) => (float[2] y) { y = Floor(x) }
    """)
    feed, expected = {"x": np.array([2, 2.5], "f")}, {"y": np.array([2, 2], "f")}
    assert not list(differences(model, feed, {"y": np.array([1, 2], "f")}, expected))
    assert list(differences(model, feed, {"y": np.array([2, 1], "f")}, expected))
