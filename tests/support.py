"""Helpers that the tests of several packages share."""

import itertools

import numpy as np

from glassine import dims, ir, passes, rewrite
from glassine.dtypes import TensorType


def rewritten(graph, *passes, **options):
    """Return a copy of `graph` after `passes`, verified after every edit."""
    after, _ = ir.clone(graph)
    rewrite.drive(after, passes, verify=True, **options)
    ir.validate(after)
    return after


def operators(graph):
    """Return the names of the live operators in order, inputs and constants aside."""
    return [node.op.name for node in ir.order(graph) if node.op not in (ir.Input, ir.Constant)]


def random_array(shape, dtype=np.float32, seed=0):
    """Return seeded values: normal for floats, from 0 to 3 for integers."""
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind in "iub":
        return np.asarray(rng.integers(0, 2 if np.dtype(dtype).kind == "b" else 4, shape)).astype(dtype)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def random_feed(graph, seed=0, **sizes):
    """Return seeded inputs for `graph`, given its symbolic sizes by name; one that is not given is 3."""
    feed = {}
    for index, value in enumerate(graph.inputs):
        known = {symbol: sizes.get(symbol.name, 3) for symbol in dims.symbols_of(*value.shape)}
        feed[value.name] = random_array(value.type.substitute(known).shape, value.dtype.numpy, (seed, index))
    return feed


def assert_same_outputs(actual, expected, rtol=1e-4, atol=1e-5):
    """Check that two dicts of arrays have the same names in order, shapes and dtypes, and close values."""
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        assert TensorType.of(actual[name]) == TensorType.of(wanted), name
        if wanted.dtype.kind in "iubO":
            np.testing.assert_array_equal(actual[name], wanted, err_msg=name)
        else:
            np.testing.assert_allclose(actual[name], wanted, rtol=rtol, atol=atol, err_msg=name)


def assert_same_results(before, after, *, rtol=1e-4, atol=1e-5, **sizes):
    """Check that two graphs agree on seeded inputs, for every combination of the sizes listed by name."""
    for combination in itertools.product(*sizes.values()):
        feed = random_feed(before, **dict(zip(sizes, combination)))
        assert_same_outputs(ir.interpret(after, feed), ir.interpret(before, feed), rtol, atol)


def assert_rewrites(function, rule, expected, *, sizes=(0, 1, 5), rtol=1e-4, atol=1e-5, **inputs):
    """Check what the default passes make of `function`, and that its results stay as they are at each size "n".

    `expected` lists the operators left by `rule` and the others; `None` says that `rule` must not fire.
    """
    before = ir.trace(function, **inputs)
    after, _ = ir.clone(before)
    fired = passes.optimize_in_place(after, verify=True).counts
    ir.validate(after)
    assert (rule in fired) == (expected is not None), f"{dict(fired)}\n{after}"
    assert expected is None or operators(after) == expected.split(), str(after)
    assert_same_results(before, after, rtol=rtol, atol=atol, n=sizes)
    return after
