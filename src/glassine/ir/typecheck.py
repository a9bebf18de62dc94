"""Check one node against its schema and work out the types of its outputs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from glassine import dims
from glassine.dtypes import DType, TensorType, Type, UnknownRank, boolean
from glassine.errors import GlassineError, SchemaError, ShapeError
from glassine.guards import describe_problem
from glassine.ir.op import Op, Schema
from glassine.ir.sizes import Facts, Scope, scope

if TYPE_CHECKING:
    from glassine.ir.graph import Node

MAX_TRACKED = 64
"""The contents of a computed tensor are tracked up to this many elements: enough for shapes, axes and pads."""

_PLAIN = frozenset([int, float, bool, str, tuple, DType, type(None)])

# What a type rule raises when a file gives it an attribute or an input of the wrong kind.
_MISUSE = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)


def check_signature(op: Op, where: object, inputs: Sequence[Any], outputs: int | None, attributes: Any) -> Schema:
    """Check the counts and attribute names of one use of `op`, and return its schema."""
    schema = op.schema
    if schema is None:
        raise SchemaError(f"{where}: no operator {op} is registered")
    for what, count, (least, most) in (("inputs", len(inputs), schema.inputs), ("outputs", outputs, schema.outputs)):
        if count is not None and (count < least or (most is not None and count > most)):
            wanted = f"at least {least}" if most is None else least if least == most else f"{least} to {most}"
            raise SchemaError(f"{where} has {count} {what}, but takes {wanted}")
    for index in range(schema.inputs[0]):
        if inputs[index] is None:
            raise SchemaError(f"{where} lacks its input {_port(schema.input_names, index)}")
    for name in schema.required:
        if name not in attributes:
            raise SchemaError(f'{where} lacks its attribute "{name}"')
    return schema


def check_dtypes(schema: Schema, where: object, names: Sequence[str], types: Sequence[Type | None]) -> None:
    """Check `types` against what the schema allows at the ports `names`."""
    for index, found in enumerate(types if schema.dtypes else ()):
        allowed = schema.dtypes.get(_port(names, index))
        if allowed is not None and isinstance(found, TensorType) and found.dtype not in allowed:
            listed = ", ".join(map(str, allowed))
            raise SchemaError(f'{where}: "{_port(names, index)}" is {found.dtype}, but must be one of {listed}')


def check_node(node: Node) -> Schema:
    """Check `node` against its schema and validator, without inferring anything."""
    schema = check_signature(node.op, node, node.inputs, len(node.outputs) or None, node.attributes)
    if schema.dtypes:
        check_dtypes(schema, node, schema.input_names, [value and value.type for value in node.inputs])
        check_dtypes(schema, node, schema.output_names, [value.type for value in node.outputs])
    if schema.validator is not None:
        try:
            schema.validator(node)
        except (GlassineError, ValueError) as error:
            raise SchemaError(f"{node}: {error}") from error
    return schema


def infer_node(node: Node, facts: Facts) -> None:
    """Check `node` and set the types of its outputs."""
    types = infer_outputs(node, facts)
    if len(types) < len(node.outputs) or (not node.outputs and node.op.schema and node.op.schema.outputs[0]):
        raise SchemaError(f"{node} has {len(node.outputs)} outputs, but gives {len(types)}")
    for value, inferred in zip(node.outputs, types):
        value.type = inferred


def infer_outputs(node: Node, facts: Facts) -> list[Type | None]:
    """Return the types of the outputs of `node`, and record its guards and its data-dependent sizes on it.

    An input of unknown type makes the outputs unknown. An input of unknown rank makes only their shapes unknown.
    """
    schema = check_node(node)
    inputs = [value and value.type for value in node.inputs]
    if schema.infer is None or any(value is not None and value.type is None for value in node.inputs):
        return [value.type for value in node.outputs] or [None] * node.attributes.get("outputs", 1)
    active, question = Scope(node, facts), _question(node, inputs, facts)
    if question in facts.answers:
        types, active.guards = facts.answers[question]
    else:
        types = apply_rule(active, inputs)
        if node.inputs and node.op.is_pure and all(map(_is_worth_tracking, types)) and not node.regions:
            types = _with_contents(node, inputs, types)
        if question is not None and not active.symbols and not active.saw_node:
            facts.answers[question] = types, active.guards
    node.symbols = tuple(active.symbols)
    node.guards = ()
    if active.guards:
        where, operands = str(node), tuple(_operands(node, inputs))
        node.guards = tuple(replace(guard, where=where, operands=operands) for guard in active.guards)
    if facts.equal:
        return [t.substitute(facts.equal) if isinstance(t, TensorType) and _is_symbolic(t) else t for t in types]
    return list(types)


def _question(node: Node, inputs: Sequence[Type | None], facts: Facts) -> Hashable | None:
    """Return all that the types of `node` depend on, or `None` if that is unknown or too large to keep."""
    if not inputs or not node.op.is_pure or node.op.domain:
        return None
    question: list[Hashable] = [node.op, facts.optimistic, len(node.outputs)]
    for t in inputs:
        if not isinstance(t, TensorType) or t.contents is None:
            question.append(t)
        elif t.contents.size > MAX_TRACKED:
            return None
        else:
            contents = tuple(t.contents.flat) if t.contents.dtype.hasobject else t.contents.tobytes()
            question.append((t.dtype, t.known_shape, contents))
    if not _PLAIN.issuperset(map(type, node.attributes.values())):
        return None
    return *question, repr(node.attributes)


def apply_rule(active: Scope, inputs: Sequence[Type | None]) -> list[Any]:
    """Run the type rule of the scope's node on `inputs`, and say in any error which node it was."""
    node = active.node
    assert node.op.schema is not None and node.op.schema.infer is not None
    rule = node.op.schema.infer
    token = scope.set(active)
    try:
        try:
            results = _as_list(rule(*inputs, **node.attributes))
        except UnknownRank:
            active.guards, active.symbols = [], []
            return _dtypes_only(rule, inputs, node)
    except (GlassineError, *_MISUSE) as error:
        kind = type(error) if isinstance(error, GlassineError) else SchemaError
        if node.regions and isinstance(error, GlassineError):
            raise kind(f"{error}\nin a region of {node}") from error
        raise kind(describe_problem(str(node), str(error), _operands(node, inputs))) from error
    finally:
        scope.reset(token)
    # A rule that hands back an input's type means its dtype and shape; the contents are another matter.
    return [
        t.with_shape(t.known_shape) if isinstance(t, TensorType) and any(t is given for given in inputs) else t
        for t in results
    ]


def _dtypes_only(rule: Any, inputs: Sequence[Type | None], node: Node) -> list[Type]:
    """Find the output dtypes when a rank is unknown, by trying the rule on stand-ins of each likely rank."""
    for rank in (4, 3, 2, 1, 0, 5):
        trial = Scope(node, Facts())
        stand_ins = [
            t.with_shape(tuple(dims.symbol("?", f"{index}.{axis}") for axis in range(rank)))
            if isinstance(t, TensorType) and t.known_shape is None
            else t
            for index, t in enumerate(inputs)
        ]
        token = scope.set(trial)
        try:
            results = _as_list(rule(*stand_ins, **node.attributes))
        except (GlassineError, *_MISUSE):
            continue
        finally:
            scope.reset(token)
        return [t.with_shape(None) if isinstance(t, TensorType) else t for t in results]
    first = next(t for t in inputs if isinstance(t, TensorType))
    return [first.with_shape(None)] * (len(node.outputs) or node.attributes.get("outputs", 1))


def _with_contents(node: Node, inputs: list[Any], types: list[Any]) -> list[Any]:
    """Compute small results now: by the reference from constants, or symbolically from sizes."""
    given = [t for t in inputs if t is not None]
    if not all(isinstance(t, TensorType) for t in given) or any(t.contents is not None for t in types):
        return types
    reference = node.op.kernels.get("cpu")
    if all(t.constant is not None for t in given):
        if reference is None or hasattr(reference, "launch"):
            return types
        try:
            with np.errstate(all="ignore"):
                arrays = _as_list(reference(*(t and t.constant for t in inputs), **node.attributes))
        except (GlassineError, *_MISUSE):
            return types  # it fails again, with its name, if it ever runs
        return [t.with_contents(np.asarray(array, t.dtype.numpy)) for t, array in zip(types, arrays)]
    integral = all(t.dtype.is_integer or t.dtype is boolean for t in (*given, *types))
    if node.op.evaluate_sizes is None or not integral or all(t.contents is None for t in given):
        return types
    if not all(t.contents is not None or _is_worth_tracking(t) for t in given):
        return types
    arrays = [t and (np.full(t.shape, None, object) if t.contents is None else t.contents) for t in inputs]
    try:
        results = node.op.evaluate_sizes(*arrays, **node.attributes)
    except (ShapeError, *_MISUSE):
        return types  # an element that had to be a number was not
    if results is None:
        return types
    arrays = [np.asarray(result, object) for result in _as_list(results)]
    return [t.with_contents(array) if array.shape == t.shape else t for t, array in zip(types, arrays)]


def _is_worth_tracking(t: Type | None) -> bool:
    return isinstance(t, TensorType) and t.is_static and dims.is_at_most(t.size, MAX_TRACKED)


def _is_symbolic(t: TensorType) -> bool:
    return not t.is_static or (t.contents is not None and t.constant is None)


def _as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple) else [results]


def _port(names: Sequence[str], index: int) -> str:
    return names[min(index, len(names) - 1)] if names else str(index)


def _operands(node: Node, types: Sequence[Type | None]) -> list[tuple[str, Type | None]]:
    """Name the inputs for a message, without keeping their contents alive."""
    return [
        (value.name or str(value.producer), t.with_shape(t.known_shape) if isinstance(t, TensorType) else t)
        for value, t in zip(node.inputs, types)
        if value is not None
    ]
