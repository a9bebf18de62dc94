"""ONNX's node test cases, family by family, and how their results are judged."""

import functools
import importlib
import pkgutil
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node as suite

# Importing a module of the suite generates its cases. That takes many seconds for all, so a test imports only its own.
FAMILIES = sorted(
    module.name.removeprefix(f"{suite.__name__}.")
    for module in pkgutil.walk_packages(suite.__path__, f"{suite.__name__}.")
    if not module.ispkg and "._" not in module.name
)


@functools.cache
def cases_of(family):
    """Return the cases that one module of the suite defines."""
    start = len(suite._NodeTestCases)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        importlib.import_module(f"{suite.__name__}.{family}")
    return suite._NodeTestCases[start:]


def as_value(stored):
    """Return a case's input or output as glassine takes or gives it."""
    if isinstance(stored, list):
        return [as_value(element) for element in stored]
    if stored is None:
        return None
    array = numpy_helper.to_array(stored) if isinstance(stored, onnx.TensorProto) else np.asarray(stored)
    if array.dtype.kind in "OUS":
        texts = [text.decode() if isinstance(text, bytes) else text for text in array.ravel().tolist()]
        return np.array(texts, object).reshape(array.shape)
    return array


def assert_matches(actual, expected, rtol, atol):
    """Compare as ONNX's runner does, except that integers must be exact and sequences equally long."""
    if expected is None:
        assert actual is None
    elif isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), "the sequences differ in length"
        for pair in zip(actual, expected):
            assert_matches(*pair, rtol, atol)
    else:
        found, wanted = (f"{x.dtype}{list(x.shape)}" for x in (actual, expected))
        assert found == wanted, f"the result is {found}, not {wanted}"
        if "float" in expected.dtype.name or expected.dtype.kind == "c":
            rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol
            if expected.dtype.type.__module__ != "numpy":
                actual, expected = actual.astype(np.float32), expected.astype(np.float32)
            np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)
        else:
            np.testing.assert_array_equal(actual, expected)


def check(case, prepare):
    """Run each data set of `case` through `prepare(case.model)`, and raise if a result is wrong."""
    model = prepare(case.model)
    for inputs, expected in case.data_sets:
        assert_matches(list(model.run(as_value(list(inputs)))), as_value(list(expected)), case.rtol, case.atol)
