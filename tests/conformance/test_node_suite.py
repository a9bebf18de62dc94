"""ONNX's own node suite, through the `onnx.backend` adapter. `-k conv` runs the families with that name."""

import functools

import pytest
from conformance.known_failures import BY_CHANCE, KNOWN_FAILURES, known_failures
from conformance.node_suite import FAMILIES, cases_of, check

import glassine.backend
from glassine.errors import GlassineError


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_family_passes_but_for_its_known_failures(family, backend):
    cases, known = cases_of(family), known_failures(family, backend)
    assert cases
    assert known <= {case.name for case in cases}
    problems = []
    for case in cases:
        try:
            check(case, functools.partial(glassine.backend.prepare, backend=backend))
        except Exception as error:
            # Being listed excuses a refusal or a different result, never a crash.
            if case.name not in known or not isinstance(error, AssertionError | GlassineError):
                problems.append(f"{case.name}: {type(error).__name__}: {str(error).strip()[:600]}")
        else:
            if case.name in known and case.name not in BY_CHANCE:
                problems.append(f"{case.name} passes, so take it out of known_failures.py")
    if problems:
        pytest.fail(f"{len(problems)} of {len(cases)} cases:\n" + "\n\n".join(problems), pytrace=False)


def test_known_failures_name_real_families():
    assert KNOWN_FAILURES.keys() <= set(FAMILIES)
