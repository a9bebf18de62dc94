"""Branches and loops. Their regions are closed: what one reads from outside follows the operator's own inputs.

Two entries of a region's `info` are set here. "error" says why a branch has no types: it is a fault only to run it.
"carried" maps (input index, axis) to the symbol of each size that changes between iterations; every iteration reads
that symbol off the body's input.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np

from glassine import dims
from glassine.dims import Dim, Symbol
from glassine.dtypes import OptionalType, SequenceType, TensorType, Type, boolean, i64
from glassine.errors import GraphError, RunError, ShapeError
from glassine.ir import Graph, Value, agree, fresh, infer_region, op, run_region
from glassine.ir.sizes import assume_equal, normalize_axis
from glassine.ops.common import BOOLEAN, INDICES, Axes, expect_at_most, replaced, scalar

Types = list[Type | None]

_MAX_REFINED_DEPTH = 4
"""Loops nested deeper carry no shapes: each level of fixpoint multiplies the work of those inside it."""

_depth: ContextVar[int] = ContextVar("depth", default=0)
_serial = itertools.count()


def _setting(t: Type | None, what: str) -> Dim | None:
    """Demand that a condition or a trip count be one value, and return it if it is known."""
    if t is not None and not isinstance(t, TensorType):
        raise ShapeError(f"{what} must be a tensor, not {t}")
    return None if t is None or t.known_shape is None else scalar(t, what)


def _join(a: Type | None, b: Type | None, differing: Callable[[int], Dim] | None) -> Type | None:
    """Return a type that covers `a` and `b`. Where sizes differ it takes `differing(axis)`, or else has no shape."""
    if a is None or b is None:
        return None
    if isinstance(a, OptionalType) or isinstance(b, OptionalType):
        a, b = (t.element if isinstance(t, OptionalType) else t for t in (a, b))
        element = _join(a, b, None)
        return element and OptionalType(element)
    if isinstance(a, TensorType) and isinstance(b, TensorType) and a.dtype is b.dtype:
        if a.known_shape == b.known_shape:
            return a.with_shape(a.known_shape)
        if differing is None or a.known_shape is None or b.known_shape is None or a.rank != b.rank:
            return a.with_shape(None)
        return a.with_shape(tuple(x if x == y else differing(i) for i, (x, y) in enumerate(zip(a.shape, b.shape))))
    if isinstance(a, TensorType) or isinstance(b, TensorType) or replace(a, element=b.element) != b:
        raise ShapeError(f"one value cannot be both {a} and {b}")
    element = _join(a.element, b.element, None)
    return element and replace(a, element=element)


def _shapeless(t: Any) -> Any:
    return t and (t.with_shape(None) if isinstance(t, TensorType) else replace(t, element=_shapeless(t.element)))


def _inner_symbols(*regions: Graph) -> set[Symbol]:
    """Return the symbols that have a value only while one of `regions` runs."""
    born = {symbol for region in regions for node in region for symbol in node.symbols}
    return born.union(*(region.info.get("carried", {}).values() for region in regions))


def _exported(t: Type | None, inner: set[Symbol]) -> Type | None:
    """Return `t` as seen from outside its region, with a fresh size for each that mentions an `inner` symbol."""

    def is_hidden(size: Dim) -> bool:
        return not inner.isdisjoint(dims.symbols_of(size))

    if not isinstance(t, TensorType):
        element: Type | None = t
        while element is not None and not isinstance(element, TensorType):
            element = element.element
        return _shapeless(t) if element is not None and any(map(is_hidden, element.known_shape or ())) else t
    if t.known_shape is None or t.constant is not None or (t.sizes is not None and not any(map(is_hidden, t.sizes))):
        return replace(t)
    return t.with_shape(tuple(fresh() if is_hidden(size) else size for size in t.shape))


def _ranks(types: Types) -> list[int | None]:
    return [t.rank if isinstance(t, TensorType) and t.known_shape is not None else None for t in types]


@op(dtypes={"condition": BOOLEAN})
def If(
    condition: TensorType, *captured: Type, then_branch: Graph, else_branch: Graph, outputs: int = 1
) -> tuple[Type | None, ...]:
    """The outputs of one of two branches, each of which takes all the `captured` values."""
    if len(then_branch.outputs) != len(else_branch.outputs):
        raise GraphError(f"its branches have {len(then_branch.outputs)} and {len(else_branch.outputs)} outputs")
    test = _setting(condition, "the condition")
    results: list[Types] = []
    problems = []
    for branch, wanted in ((then_branch, 1), (else_branch, 0)):
        branch.info.pop("error", None)
        if test == 1 - wanted:
            branch.info["error"] = "this branch is never taken"
            continue
        try:
            results.append(infer_region(branch, captured))
        except ShapeError as error:
            branch.info["error"] = str(error)
            problems.append(str(error))
    if not results:
        raise ShapeError(problems[0])
    # PyTorch exports `squeeze(axis)` as "if that size is 1, squeeze". Betting that it is keeps the rank known.
    ranks_differ = any(None not in pair and pair[0] != pair[-1] for pair in zip(*map(_ranks, results)))
    if ranks_differ and test is not None and assume_equal(test, 1):
        else_branch.info["error"] = "this branch is assumed not to be taken"
        results.pop()
    unsure = Symbol("?", "either")
    joined = results[0] if len(results) == 1 else [_join(a, b, lambda _: unsure.dim) for a, b in zip(*results)]
    inner = _inner_symbols(then_branch, else_branch) | {unsure}
    return tuple(_exported(t, inner) for t in joined)


@If.reference
def _(condition: np.ndarray, *captured: Any, then_branch: Graph, else_branch: Graph, outputs: int) -> tuple[Any, ...]:
    return tuple(run_region(then_branch if _item(condition, "the condition") else else_branch, captured))


def _item(x: np.ndarray, what: str) -> Any:
    if x.size != 1:
        raise RunError(f"{what} must be one value, but has the shape {list(x.shape)}")
    return x.item()


def _settle(body: Graph, inputs: Types, carried: range, first_result: int) -> tuple[Types, Types]:
    """Widen the `carried` inputs of `body` until they cover its results for them, which begin at `first_result`.

    Return the carried types and the types of all results.
    """
    if len(body.outputs) < first_result + len(carried):
        raise GraphError(f"its body has {len(body.outputs)} outputs, too few for {len(carried)} carried values")
    symbols = body.info["carried"] = dict(body.info.get("carried", {}))

    def widened(index: int, result: Type | None) -> Type | None:
        def changing(axis: int) -> Dim:
            if (index, axis) not in symbols:
                symbols[index, axis] = Symbol("?", f"carried{next(_serial):09}")
            return symbols[index, axis].dim

        return _join(inputs[index], result, changing)

    for index in carried:
        inputs[index] = widened(
            index, inputs[index] if _depth.get() < _MAX_REFINED_DEPTH else _shapeless(inputs[index])
        )
    token = _depth.set(_depth.get() + 1)
    try:
        while True:
            results = infer_region(body, inputs)
            wider = [widened(index, result) for index, result in zip(carried, results[first_result:])]
            if wider == inputs[carried.start : carried.stop]:
                return wider, results
            inputs[carried.start : carried.stop] = wider
    finally:
        _depth.reset(token)


def _stacked_type(t: Type | None, count: Callable[[], Dim], axis: int, inner: set[Symbol]) -> Type | None:
    """Return the type of `count()` values of type `t`, stacked along a new `axis`."""
    if t is not None and not isinstance(t, TensorType):
        raise ShapeError(f"only tensors can be stacked over the iterations, not {t}")
    if t is None or t.known_shape is None:
        return t
    axis = normalize_axis(axis, t.rank + 1)
    return _exported(t.with_shape((*t.shape[:axis], count(), *t.shape[axis:])), inner)


def _stack(rows: list[np.ndarray], axis: int, result: Value, inputs: Sequence[Any]) -> np.ndarray:
    """Stack what a body's `result` was in each iteration. If there was none, its shape follows from the `inputs`."""
    if len(shapes := list(dict.fromkeys(row.shape for row in rows))) > 1:
        raise RunError(f'"{result.name}" is stacked, but its shape changes from {list(shapes[0])} to {list(shapes[1])}')
    if rows:
        return np.stack(rows, axis)
    if not result.has_shape:
        return np.zeros(0, result.dtype.numpy)
    assert result.graph is not None
    known: dict[Any, int] = {}
    for value, array in zip(result.graph.inputs, inputs):
        if value.has_shape and array is not None:
            known |= zip(value.shape, array.shape)
            known |= zip(value.tensor.sizes or (), map(int, array.flat)) if value.constant is None else ()
    atoms = {size.atom: actual for size, actual in known.items() if isinstance(size, dims.Expr) and size.atom}
    sizes = [known.get(size, dims.substitute(size, atoms)) for size in result.shape]
    shape = [max(size, 0) if isinstance(size, int) else 0 for size in sizes]
    shape.insert(axis % (len(shape) + 1), 0)
    return np.zeros(shape, result.dtype.numpy)


def _counter_shape(body: Graph, index: int) -> Axes:
    """The iteration number and the condition are scalars, unless the body declares them with one axis."""
    return (1,) if body.inputs[index].has_shape and body.inputs[index].rank == 1 else ()


@op(dtypes={"trips": INDICES, "condition": BOOLEAN})
def Loop(
    trips: TensorType | None = None, condition: TensorType | None = None, *values: Type, body: Graph, outputs: int = 1
) -> tuple[Type | None, ...]:
    """Run `body` at most `trips` times, while the condition holds. `values` are those carried, then those captured.

    The body takes the iteration number, the condition and `values`. It gives the next condition, the next carried
    values and any further tensors. The results are the last carried values, then those tensors stacked.
    """
    count = len(values) - body.captures
    if count < 0 or len(body.inputs) < 2:
        raise GraphError("its body must take the iteration number, the condition, and each carried or captured value")
    limit = _setting(trips, "the trip count")
    starts = 1 if condition is None else _setting(condition, "the condition")
    # A body that declares no rank for its condition gets that of the loop's.
    inherits = not body.inputs[1].has_shape and _ranks([condition]) == [1]
    going = TensorType.of(np.ones((1,) if inherits else _counter_shape(body, 1), bool))
    counters = [i64[_counter_shape(body, 0)], going]
    carried, (again, *results) = _settle(body, [*counters, *values], range(2, 2 + count), 1)
    if again is not None and (not isinstance(again, TensorType) or again.dtype is not boolean):
        raise ShapeError(f"the first output of its body must be a condition, not {again}")
    runs_out = _setting(again, "the body's condition") == 1 and starts == 1

    @functools.cache
    def iterations() -> Dim:
        if limit is None or not runs_out:
            return fresh()
        return limit if expect_at_most(0, limit) else dims.maximum(limit, 0)

    # A sequence may start out as an empty optional, which the first iteration fills.
    carried = [
        t.element if isinstance(t, OptionalType) and isinstance(result, SequenceType) else t
        for t, result in zip(carried, results)
    ]
    inner = _inner_symbols(body)
    return (*(_exported(t, inner) for t in carried), *(_stacked_type(t, iterations, 0, inner) for t in results[count:]))


@Loop.reference
def _(
    trips: np.ndarray | None = None, condition: np.ndarray | None = None, *values: Any, body: Graph, outputs: int
) -> tuple[Any, ...]:
    count = len(values) - body.captures
    carried, captured = values[:count], values[count:]
    stacked = list(body.outputs.values())[1 + count :]
    rows: list[list[np.ndarray]] = [[] for _ in stacked]
    true = np.ones(_counter_shape(body, 1), bool)
    for number in itertools.count() if trips is None else range(_item(trips, "the trip count")):
        if condition is not None and not _item(condition, "the condition"):
            break
        counter = np.full(_counter_shape(body, 0), number, np.int64)
        condition, *results = run_region(body, [counter, true, *carried, *captured])
        carried = tuple(results[:count])
        for column, result in zip(rows, results[count:]):
            column.append(result)
    return (*carried, *(_stack(column, 0, value, (None, None, *values)) for column, value in zip(rows, stacked)))


def _per_scan(given: Axes | None, count: int, name: str) -> Axes:
    if given and len(given) != count:
        raise ShapeError(f'its attribute "{name}" has {len(given)} entries, but needs {count}')
    return given or (0,) * count


@op(inputs=(1, None))
def Scan(
    *values: Any,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Axes | None = None,
    scan_input_directions: Axes | None = None,
    scan_output_axes: Axes | None = None,
    scan_output_directions: Axes | None = None,
    outputs: int = 1,
) -> tuple[Type | None, ...]:
    """Run `body` once for each slice of the scanned inputs. `values` are the states, those inputs and the captured.

    The body gives the next states and any further tensors. The results are the last states, then those tensors stacked.
    """
    count = len(values) - body.captures - num_scan_inputs
    if count < 0 or num_scan_inputs < 1:
        raise GraphError(f"it cannot scan {num_scan_inputs} of its {len(values) - body.captures} inputs")
    _per_scan(scan_input_directions, num_scan_inputs, "scan_input_directions")
    inputs, lengths = list(values), []
    for index, axis in enumerate(_per_scan(scan_input_axes, num_scan_inputs, "scan_input_axes"), count):
        if (t := inputs[index]).known_shape is not None:
            axis = normalize_axis(axis, t.rank)
            lengths.append(t.shape[axis])
            inputs[index] = t.with_shape(replaced(t.shape, axis))
    length = functools.cache(lambda: agree(lengths, "the scanned lengths") if lengths else fresh())
    if lengths:
        length()
    states, results = _settle(body, inputs, range(count), 0)
    _per_scan(scan_output_directions, len(results) - count, "scan_output_directions")
    stacked = zip(results[count:], _per_scan(scan_output_axes, len(results) - count, "scan_output_axes"))
    inner = _inner_symbols(body)
    return (*(_exported(t, inner) for t in states), *(_stacked_type(t, length, axis, inner) for t, axis in stacked))


@Scan.reference
def _(*values: Any, body: Graph, num_scan_inputs: int, **layout: Any) -> tuple[Any, ...]:
    def directed(side: str) -> Iterator[tuple[int, int]]:
        """Yield the axis and the step of each scanned input or output."""
        axes, directions = (layout[f"scan_{side}_{part}"] or itertools.repeat(0) for part in ("axes", "directions"))
        return ((axis, -1 if backward else 1) for axis, backward in zip(axes, directions))

    end = len(values) - body.captures
    count = end - num_scan_inputs
    states, captured = values[:count], values[end:]
    scanned = [np.moveaxis(x, axis, 0)[::step] for x, (axis, step) in zip(values[count:end], directed("input"))]
    if len(lengths := list(dict.fromkeys(map(len, scanned)))) > 1:
        raise RunError(f"the scanned lengths differ ({lengths[0]} and {lengths[1]})")
    stacked = list(body.outputs.values())[count:]
    rows: list[list[np.ndarray]] = [[] for _ in stacked]
    for number in range(lengths[0]):
        results = run_region(body, [*states, *(x[number, ...] for x in scanned), *captured])
        states = tuple(results[:count])
        for column, result in zip(rows, results[count:]):
            column.append(result)
    stand_ins = [*states, *(np.broadcast_to(0, x.shape[1:]) for x in scanned), *captured]
    columns = zip(rows, stacked, directed("output"))
    return (*states, *(_stack(column[::step], axis, value, stand_ins) for column, value, (axis, step) in columns))
