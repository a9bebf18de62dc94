"""Operators: schemas, the kernels attached to them, and the registry."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, overload

from glassine.dtypes import DType
from glassine.errors import GraphError, SchemaError, did_you_mean
from glassine.providers import OPERATOR_PROVIDERS

F = TypeVar("F", bound=Callable[..., Any])

INTERNAL = "glassine"
"""The domain of operators that exist only inside the compiler."""


@dataclass(frozen=True)
class Schema:
    """What the nodes of one operator must look like. A count range ends in `None` if it has no limit."""

    inputs: tuple[int, int | None] = (0, None)
    outputs: tuple[int, int | None] = (0, None)
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()
    dtypes: Mapping[str, Collection[DType]] = field(default_factory=dict)
    """The element types allowed at each named port; a port not listed takes any."""
    required: tuple[str, ...] = ()
    """The attributes that a node must have."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    in_place: Collection[tuple[int, int]] = ()
    """The (input, output) index pairs that may share storage."""
    infer: Callable[..., Any] | None = None
    """The type rule: input types and attributes in, output types out. `current_node()` gives it the node."""
    validator: Callable[[Any], None] | None = None
    """Called with the node; raises a `GlassineError` to reject it."""
    commutative: bool = False
    back_edge: bool = False
    """Edges that leave such a node impose no order, so they may close a cycle."""
    side_effects: bool = False
    """The node is never folded, merged or dropped."""
    random: bool = False
    """Equal inputs may give different results: never folded or merged, but dropped if unused."""
    elementwise: bool = False
    """Each output element depends only on the same element of the inputs, broadcast together."""


class Builder(Protocol):
    """Whatever gives meaning to a call of an operator: a graph adds a node, a pattern records the call."""

    def call(self, op: Op, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any: ...


_builder: ContextVar[Builder | None] = ContextVar("builder", default=None)


@contextmanager
def building(builder: Builder) -> Iterator[None]:
    """Send the operator calls made in this block to `builder`."""
    token = _builder.set(builder)
    try:
        yield
    finally:
        _builder.reset(token)


class Op:
    """An operator. Called on values, it adds a node to their graph and returns the node's output, or a tuple of them.

    An `Op` without a schema is an unregistered type: graphs and passes accept it, inference and executors do not.
    """

    def __init__(self, name: str, schema: Schema | None = None, domain: str = "") -> None:
        self.name, self.schema, self.domain = name, schema, domain
        self.kernels: dict[str, Callable[..., Any]] = {}
        self.decompose: Callable[..., Any] | None = None
        self.evaluate_sizes: Callable[..., Any] | None = None

    def __call__(self, *inputs: Any, **attributes: Any) -> Any:
        builder = _builder.get()
        if builder is None:
            builder = next((value.graph for value in inputs if hasattr(value, "producer")), None)
        if builder is None:
            raise GraphError(f"{self} was called on no value of any graph; call it inside `with building(graph):`")
        return builder.call(self, inputs, attributes)

    def has(self, flag: str) -> bool:
        """Say whether the schema sets `flag`, such as "commutative"."""
        return self.schema is not None and getattr(self.schema, flag)

    @property
    def is_pure(self) -> bool:
        """Whether equal inputs give equal results and nothing else happens. Unknown operators are not trusted to."""
        return self.schema is not None and not (self.schema.side_effects or self.schema.random)

    def kernel(self, function: F, *, device: str = "cpu", replace: bool = False) -> F:
        """Register `function` as the way to compute this operator on `device`."""
        if device in self.kernels and not replace:
            raise SchemaError(f'{self} already has a kernel for "{device}"; pass replace=True to replace it')
        self.kernels[device] = function
        return function

    def reference(self, function: F) -> F:
        """Register the NumPy definition: arrays and attributes in, arrays out. It must not write to its inputs."""
        return self.kernel(function)

    def decomposition(self, function: F) -> F:
        """Register a spelling in simpler operators: values and attributes in, values out, or `None` to decline."""
        self.decompose = function
        return function

    def symbolic(self, function: F) -> F:
        """Register how to compute small integer results from sizes, so that shape arithmetic folds away.

        It is called like the reference, but an input whose contents are not constant arrives as an object array of
        `Dim` (booleans as 0 and 1, unknown elements as `None`). It returns the same kind of array, or `None`.
        """
        self.evaluate_sizes = function
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        registered = _registry.get((self.domain, self.name)) is self
        return (lookup, (self.name, self.domain)) if registered else (Op, (self.name, self.schema, self.domain))

    def __repr__(self) -> str:
        return self.name if self.domain in ("", INTERNAL) else f"{self.domain}.{self.name}"


_registry: dict[tuple[str, str], Op] = {}


def register(name: str, schema: Schema, *, domain: str = "", replace: bool = False) -> Op:
    """Make and register the operator `name`."""
    if (domain, name) in _registry and not replace:
        raise SchemaError(f"{_registry[domain, name]} is already registered; pass replace=True to replace it")
    _registry[domain, name] = Op(name, schema, domain)
    return _registry[domain, name]


def find(name: str, domain: str = "") -> Op | None:
    """Return the registered operator `name`, if there is one."""
    return _registry.get((domain, name))


def lookup(name: str, domain: str = "") -> Op:
    """Return the registered operator `name`."""
    for provide in OPERATOR_PROVIDERS:
        if find(name, domain) is None:
            provide()
    if found := find(name, domain):
        return found
    raise SchemaError(f'no operator "{name}" is registered' + did_you_mean(name, (known for _, known in _registry)))


def registered() -> list[Op]:
    """Return every registered operator."""
    return list(_registry.values())


def schema_of(signature: Callable[..., Any], **fields: Any) -> Schema:
    """Read a schema off a type rule: positional parameters are inputs, keyword-only ones are attributes."""
    parameters = inspect.signature(signature).parameters.values()
    ports = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD, p.VAR_POSITIONAL)]
    attributes = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
    variadic = any(p.kind is p.VAR_POSITIONAL for p in ports)
    least = sum(p.default is p.empty and p.kind is not p.VAR_POSITIONAL for p in ports)
    read: dict[str, Any] = {
        "inputs": (least, None if variadic else len(ports)),
        "input_names": tuple(p.name for p in ports),
        "required": tuple(p.name for p in attributes if p.default is p.empty),
        "defaults": {p.name: p.default for p in attributes if p.default is not p.empty},
        "infer": signature,
    }
    return Schema(**(read | fields))


@overload
def op(rule: Callable[..., Any], /, **fields: Any) -> Op: ...
@overload
def op(**fields: Any) -> Callable[[Callable[..., Any]], Op]: ...
def op(
    rule: Callable[..., Any] | None = None, /, *, name: str = "", domain: str = "", replace: bool = False, **fields: Any
) -> Op | Callable[[Callable[..., Any]], Op]:
    """Register an operator whose signature is its schema and whose body is its type rule.

    An input with the default `None` is optional. An operator whose number of results varies declares the attribute
    `outputs`, which holds that number. Other keywords set fields of the `Schema`.
    """

    def define(rule: Callable[..., Any]) -> Op:
        defined = register(name or rule.__name__, schema_of(rule, **fields), domain=domain, replace=replace)
        defined.__doc__ = rule.__doc__
        return defined

    return define if rule is None else define(rule)
