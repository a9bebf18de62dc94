"""Compare a function of operators, compiled, with the NumPy reference."""

import numpy as np
from plan_check import PlanCheck

import glassine
from glassine import dims
from glassine.ir import interpret, trace


def weights(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def feed_for(graph, sizes, seed=0):
    random, feed = np.random.default_rng(seed), {}
    for value in graph.inputs:
        shape = [dims.substitute(dim, {s: sizes[s.name] for s in dims.symbols_of(dim)}) for dim in value.shape]
        drawn = random.standard_normal(shape)
        feed[value.name] = np.asarray(
            drawn > 0 if value.dtype.kind == "bool" else drawn * (1 if value.dtype.is_float else 9)
        )
        feed[value.name] = feed[value.name].astype(value.dtype.numpy)
    return feed


def assert_close(found, expected, tolerance=2e-5):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    finite = expected[np.isfinite(expected)]
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * np.abs(finite).max(initial=0))


def check(function, runs=({},), **inputs):
    """Assert that the plan is all native, and sound and right at each set of sizes, and return its steps."""
    graph = trace(function, **inputs)
    model = glassine.compile(graph, backend="jit", threads=2)
    assert [step.detail for step in model.plan.walk() if step.kind == "numpy"] == []
    for sizes in runs:
        feed = feed_for(graph, sizes)
        found, checked = model.run(feed), model.run(feed, observers=[PlanCheck()])
        for name, expected in interpret(graph, feed).items():
            assert_close(found[name], expected)
            assert_close(checked[name], expected)
    return model.plan.steps
