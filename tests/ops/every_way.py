"""Check an operator's reference, type rule and decomposition together, however much is known of its inputs."""

import itertools

import numpy as np

from glassine import dims, ir
from glassine.dtypes import TensorType
from glassine.errors import GlassineError
from glassine.ops.common import widen

KNOWLEDGE = ["static", "constant", "symbolic", "arguments", "sizes", "rankless"]


def typed(index, x, knowledge, known):
    """Return the type of `x` with some of what is known replaced by symbols, whose values go into `known`."""

    def hidden(name, number):
        # Adding 3 lets the expression take either sign, as a computed size may.
        symbol = dims.Symbol(f"{name}{len(known)}")
        known[symbol] = abs(number + 3) if name == "v" else number
        return symbol.dim if name != "v" else (symbol.dim if number >= -3 else -symbol.dim) - 3

    exact = TensorType.of(x)
    is_argument = x.dtype in (np.int64, np.int32) and x.ndim < 2 and x.size < 10
    if knowledge == "constant" or (knowledge == "arguments" and index and is_argument):
        return exact
    if knowledge == "sizes" and is_argument:
        entries = [hidden("v", n) if abs(n) < 2**30 else n for n in x.ravel().tolist()]
        return exact.with_contents(np.array(entries, object).reshape(x.shape))
    if knowledge == "rankless" and index == 0:
        return exact.with_shape(None)
    return exact.with_shape(x.shape if knowledge in ("static", "rankless") else [hidden("n", n) for n in x.shape])


def built(op, arrays, attributes, knowledge, optimistic, decomposed=False):
    """Return a graph that applies `op` to inputs like `arrays`, and the values of its symbols."""
    graph, known = ir.Graph(), {}
    graph.facts.optimistic = optimistic
    inputs = [x is not None and graph.add_input(str(i), typed(i, x, knowledge, known)) for i, x in enumerate(arrays)]
    with ir.building(Decomposing(graph) if decomposed else graph):
        results = op(*(value or None for value in inputs), **attributes)
    for index, value in enumerate(results if isinstance(results, tuple) else (results,)):
        graph.set_output(str(index), value)
    return graph, known


class Decomposing:
    """A builder that spells out every operator that can be."""

    def __init__(self, graph):
        self.graph = graph

    def call(self, op, inputs, attributes):
        results = self.graph.call(op, inputs, attributes)
        node = (results[0] if isinstance(results, tuple) else results).producer
        return (op.decompose and op.decompose(*node.inputs, **node.attributes)) or results


def guards_hold(graph, known):
    """Say whether the demands of `graph` are met, or `None` if one of its assumptions fails."""
    failed = [g for node in graph for g in node.guards if dims.substitute(g.violation, known) != 0]
    failed = [guard for guard in failed if set(guard.symbols) <= set(known)]
    return None if any(guard.assumed for guard in failed) else not failed


def assert_type_fits(inferred, array, known):
    """Check all that `inferred` claims against the real result. Data-dependent sizes are added to `known`."""
    assert inferred.dtype.numpy == array.dtype
    if inferred.known_shape is None:
        return
    for size, actual in zip(inferred.shape, array.shape):
        if symbol := dims.as_symbol(size):
            known.setdefault(symbol, actual)
    concrete = inferred.substitute(known)
    assert concrete.shape == array.shape
    if concrete.contents is not None and array.dtype.kind in "iub":
        assert all(claimed in (None, actual) for claimed, actual in zip(concrete.contents.flat, array.flat))


def assert_close(actual, expected, rtol=2e-5, atol=1e-6):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if widen(expected).dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
    else:
        np.testing.assert_allclose(widen(actual), widen(expected), rtol if actual.itemsize > 2 else 1e-2, atol)


def check(op, arrays, expected, **attributes):
    """Check that `op` gives `expected`, an array or a tuple of them, in every way that it can be typed and computed."""
    arrays = [None if x is None else np.array(x) for x in arrays]
    feed = {str(i): x for i, x in enumerate(arrays) if x is not None}
    for x in feed.values():
        x.flags.writeable = False
    expected = [np.asarray(y) for y in (expected if isinstance(expected, tuple) else (expected,))]
    for knowledge, optimistic, decomposed in itertools.product(KNOWLEDGE, (False, True), {False, bool(op.decompose)}):
        if optimistic and knowledge in ("static", "constant", "rankless"):
            continue
        graph, known = built(op, arrays, attributes, knowledge, optimistic, decomposed)
        if (held := guards_hold(graph, known)) is None:
            continue
        assert held, f"valid inputs fail a guard when they are {knowledge}"
        results = ir.interpret(graph, feed)
        for value, actual, wanted in zip(graph.outputs.values(), results.values(), expected):
            assert_close(actual, wanted)
            if not decomposed:
                assert_type_fits(value.type, actual, known)


def check_refused(op, arrays, **attributes):
    """Check that inputs which do not fit are stopped, by inference or by a guard, whenever a kernel could trust it."""
    arrays = [None if x is None else np.array(x) for x in arrays]
    for knowledge, optimistic in itertools.product(("constant", "arguments", "sizes"), (False, True)):
        try:
            graph, known = built(op, arrays, attributes, knowledge, optimistic)
        except GlassineError:
            continue
        assert knowledge != "constant", "constant inputs were accepted"
        trusted = all(value.has_shape and not value.producer.symbols for value in graph.outputs.values())
        assert not (trusted and guards_hold(graph, known)), f"accepted when the inputs are {knowledge}"
