"""A quick slice of the random models. `make fuzz` tries more."""

import pytest
from generator.cases import generate
from generator.report import report
from generator.shrink import shrink
from generator.trial import check


@pytest.mark.parametrize("seed", range(300))
def test_a_random_model_keeps_the_promise_about_numbers(seed):
    if failure := check(case := generate(seed)):
        pytest.fail(report(seed, *shrink(case, failure, check)), pytrace=False)
