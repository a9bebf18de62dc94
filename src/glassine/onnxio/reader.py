"""Build a graph from a parsed model."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from glassine.dtypes import DType
from glassine.errors import GlassineError, GraphError, ModelError, UnsupportedError, did_you_mean
from glassine.ir.foreign import FrameworkOp, wrap_attributes
from glassine.ir.graph import Constant, Graph, Node, Origin, Value
from glassine.ir.infer import infer
from glassine.ir.op import INTERNAL, Op, find, lookup
from glassine.ir.order import order, sort
from glassine.ir.typecheck import check_signature
from glassine.onnxio import calls, functions, wire
from glassine.onnxio.attributes import ELEMENT_TYPES, check_kinds, read_attribute, read_literal
from glassine.onnxio.declarations import input_type, rank_only
from glassine.onnxio.experimental import EXPERIMENTAL
from glassine.onnxio.proto import (
    CONTROL_EDGES,
    NEWEST,
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    ValueInfoProto,
    domain_of,
    metadata_of,
    to_dict,
    versions_of,
)
from glassine.onnxio.schedule import schedule, subgraphs
from glassine.onnxio.source import load, resolve
from glassine.onnxio.tensors import densify
from glassine.onnxio.upgrade import Call, upgrade
from glassine.onnxio.wire import MAX_NESTING

_MISUSE = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)
_HEADER = ("ir_version", "producer_name", "producer_version", "domain", "model_version", "doc_string")


def read(source: Any) -> Graph:
    """Return the sorted, typed graph of a model: a path, bytes, "hf://owner/repo/file.onnx" or a `ModelProto`."""
    local = resolve(source)
    name = source if isinstance(source, str) else local if isinstance(local, Path) else "the model"
    try:
        model, files = load(local)
        graph = _Reader(model).read()
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or name}: {error.strerror}") from error
    except ModelError as error:
        raise ModelError(f"cannot read {name}: {error}") from error.__cause__
    graph.info["files"] = files
    return graph


@dataclass
class _Scope:
    """The names that one graph, or one call of a function, defines."""

    graph: Graph
    versions: dict[str, int]
    declarations: Sequence[Any] = ()
    parent: _Scope | None = None
    depth: int = 0
    caller: Origin | None = None
    """Inside a function: the node of the model that all this stands for."""
    arguments: dict[str, tuple[AttributeProto, _Scope]] = field(default_factory=dict)
    """Inside a function: the attributes of the call, each with the scope that it was written in."""
    values: dict[str, Value | None] = field(default_factory=dict)
    captured: dict[Value, Value] = field(default_factory=dict)
    """In a region: the input that stands for each value of the parent."""

    def find(self, name: str) -> Value | None:
        """Return the value `name`, capturing it if it belongs to an enclosing graph. Raises `KeyError`."""
        if name in self.values or self.parent is None:
            return self.values[name]
        outer = self.parent.find(name)
        if outer is None:
            return None
        if outer.producer.op is Constant:
            inner = self.graph.add_constant(outer.producer.attributes["value"], name)
            inner.producer.origins = dict(outer.producer.origins)
        elif (inner := self.captured.get(outer)) is None:  # type: ignore[assignment]
            inner = self.captured[outer] = self.graph.add_input(name, outer.type)
        self.values[name] = inner
        return inner

    def require(self, name: str, reader: object) -> Value | None:
        """Return the value `name`, or say that `reader` wants what nothing defines."""
        try:
            return self.find(name) if name else None
        except KeyError:
            hint = did_you_mean(name, self.values) if len(self.values) * len(name) < 200_000 else ""
            raise GraphError(f'{reader} reads "{name}", which no node, input or initializer defines{hint}') from None

    def define(self, name: str, value: Value) -> None:
        """Give `value` a name. Only names outside functions are the user's."""
        if name in self.values and self.parent is None:
            raise GraphError(f'"{name}" is defined twice')
        self.values[name] = value
        if self.caller is not None:
            value.name = value.name or f"{self.caller.name}/{name}"
        else:
            value.name = value.name if value.origins else name
            value.origins[name] = None

    @cached_property
    def declared(self) -> dict[str, ValueInfoProto]:
        """What the file says of its values, which is believed only for the outputs of unknown operators."""
        infos = (wire.decode(ValueInfoProto, info) if isinstance(info, bytes) else info for info in self.declarations)
        return {info.name: info for info in infos}


class _Reader:
    """Reads one model. Nodes are typed as they are added, because upgrades and function bodies depend on types."""

    def __init__(self, model: ModelProto) -> None:
        assert model.graph is not None
        self.model, self.main = model, model.graph
        self.functions = {functions.key_of(function): function for function in model.functions}
        self.origins: list[Origin] = []
        self.names = _node_names(model.graph)
        self.built = 0
        self.is_typed = True
        self.misfits: list[Node] = []

    def read(self) -> Graph:
        versions = versions_of(self.model.opset_import) or ({"": 1} if 0 < self.model.ir_version < 3 else {})
        functions.check_expansion(self.main.node, self.functions)
        graph = Graph(self.main.name)
        self.fill(self.main, _Scope(graph, versions))
        if not self.is_typed:
            infer(graph)  # raises what was put off, unless the outputs do not depend on that node
        _erase_dead(self.misfits)
        graph.info |= {
            "model": {name: getattr(self.model, name) for name in _HEADER if self.model.has(name)},
            "metadata": to_dict(self.model.metadata_props),
            "opsets": versions,
            "functions": list(self.model.functions),
            "origins": self.origins,
        }
        return graph

    def fill(self, source: GraphProto, scope: _Scope) -> None:
        """Read a graph or a region into the graph of `scope`."""
        graph, is_main = scope.graph, source is self.main
        scope.declarations = [*source.value_info, *source.output]
        weights = {tensor.name: tensor.array for tensor in source.initializer}
        weights |= {s.values.name if s.values else "": densify(s) for s in source.sparse_initializer}
        for info in source.input:
            if info.name in weights and (self.model.ir_version < 4 or not is_main):
                continue  # these versions had to list every initializer as an input
            default = weights.pop(info.name, None)
            declared = input_type(info, default) if is_main else rank_only(info)
            scope.define(info.name, graph.add_input(info.name, declared, default))
        for name, array in weights.items():
            scope.define(name, graph.add_constant(array))
        origins = [scope.caller or self.new_origin(node) for node in source.node]
        named = {source.node[i].name: self.add(source.node[i], origins[i], scope) for i in schedule(source.node)}
        for info in source.output:
            if (value := scope.require(info.name, "the graph's list of outputs")) is None:
                raise GraphError(f'an output of graph "{source.name}" has no value')
            name = info.name
            while name in graph.outputs and not is_main:  # a region's outputs count by position
                name += f"_{len(graph.outputs)}"
            graph.set_output(name, value)
        metadata = to_dict(source.metadata_props)
        if CONTROL_EDGES in metadata:
            _restore_control_edges(metadata.pop(CONTROL_EDGES), named, scope)
            self.is_typed = False  # a type rule may look at control predecessors
        graph.info |= {
            "inputs": {info.name: info for info in source.input},
            "outputs": {info.name: info for info in source.output},
            "doc_string": source.doc_string,
            "graph_metadata": metadata,
        }

    def new_origin(self, node: NodeProto) -> Origin:
        name = node.name
        if not name:
            name = f"{node.op_type}_{len(self.origins)}"
            while name in self.names:
                name += "_"
            self.names.add(name)
        self.origins.append(Origin(len(self.origins), name, node.op_type))
        return self.origins[-1]

    def add(self, source: NodeProto, origin: Origin, scope: _Scope) -> Node | None:
        """Add the nodes that `source` stands for, and return the last."""
        if scope.caller is not None:
            self.built += 1
            if self.built > functions.MAX_INLINED:
                raise ModelError(f"its functions expand to more than {functions.MAX_INLINED:,} nodes")
        last = next(reversed(scope.graph.nodes), None)
        results = self.call(source, origin, scope)
        for name, value in zip(source.output, results):
            if name and value is not None:
                scope.define(name, value)
        if (node := next(reversed(scope.graph.nodes), None)) is last or node is None:
            return None
        if scope.caller is None:
            node.name = origin.name
            node.metadata = metadata_of(source)
        return node

    def call(self, source: NodeProto, origin: Origin, scope: _Scope) -> Sequence[Value | None]:
        domain, op_type = domain_of(source), source.op_type
        inputs = [scope.require(name, origin) for name in source.input]
        count = max((index + 1 for index, name in enumerate(source.output) if name), default=0)
        given = {
            a.name: scope.arguments[a.ref_attr_name] if a.ref_attr_name else (a, scope)
            for a in source.attribute
            if not a.ref_attr_name or a.ref_attr_name in scope.arguments
        }
        # No file may reach the compiler's private operators, whose kernels trust the passes that place them.
        op = None if domain == INTERNAL or source.overload else find(op_type, domain)
        is_known = op is not None or (domain == "" and op_type in ("Upsample", "Scatter"))
        body = None if is_known else self.functions.get(functions.key_of(source))
        if body is not None:
            return self.call_local(source, body, inputs, given, origin, scope)
        version = _version(domain, origin, scope)
        # The names of the experimental operators are free for the user's own operators and functions, which come first.
        experimental = None if is_known or domain else EXPERIMENTAL.get(op_type)
        is_known = is_known or experimental is not None
        if not is_known and domain in NEWEST:
            renamed = [AttributeProto(**vars(attribute) | {"name": name}) for name, (attribute, _) in given.items()]
            body = functions.standard_body(source, renamed, version, [x.type if x else None for x in inputs])
        if body is not None:
            return self.inline(body, inputs, given, origin, scope)
        try:
            attributes = {name: read_attribute(attribute) for name, (attribute, _) in given.items()}
            if op is Constant:
                return [self.constant(read_literal(attributes), origin, scope)]
        except (GlassineError, *_MISUSE) as error:
            raise _blame(origin, error) from error
        while inputs and inputs[-1] is None:
            inputs.pop()
        if regions := {name: given[name][1] for name, held in attributes.items() if isinstance(held, GraphProto)}:
            inputs += [None] * (2 - len(inputs)) if (domain, op_type) == ("", "Loop") else []
            inputs += self.close_regions(attributes, regions, origin, scope)
        if not is_known:
            node = Node(FrameworkOp, inputs, wrap_attributes(op_type, domain, attributes), outputs=count)
            for name, value in zip(source.output, node.outputs):
                value.type = rank_only(scope.declared[name]) if name in scope.declared else None
            return self.place(node, origin, scope).outputs
        call = Call(op_type, inputs, attributes, count, partial(self.emit, origin, scope))
        try:
            if experimental is not None:
                return [experimental(call)]
            if domain in NEWEST or domain == "com.microsoft":
                _adapt_attributes(call)
            if (results := upgrade(call, domain, version)) is not None:
                return results
            if op is not None and (domain in NEWEST or domain == "com.microsoft"):
                check_kinds(op, call.attributes)
        except (GlassineError, *_MISUSE) as error:
            raise _blame(origin, error) from error
        return self.build(lookup(call.op_type, domain), call.inputs, call.attributes, count, origin, scope).outputs

    def close_regions(
        self, attributes: dict[str, Any], written_in: dict[str, _Scope], origin: Origin, scope: _Scope
    ) -> list[Value]:
        """Turn the graphs among `attributes` into regions, and return the values that they capture between them."""
        _check_depth(scope, origin)
        scopes = []
        for name, home in written_in.items():
            if home.graph is not scope.graph:
                raise UnsupportedError(f'{origin} passes the graph "{name}" into a region of a function')
            source, region = attributes[name], Graph(attributes[name].name)
            scopes.append(_Scope(region, home.versions, (), home, scope.depth + 1, scope.caller, home.arguments))
            self.fill(source, scopes[-1])
            attributes[name] = region
        captured = list(dict.fromkeys(value for inner in scopes for value in inner.captured))
        for inner in scopes:
            own = inner.graph.inputs[: len(inner.graph.inputs) - len(inner.captured)]
            taken = [inner.captured.get(value) or inner.graph.add_input(value.name, value.type) for value in captured]
            inner.graph.inputs, inner.graph.captures = own + taken, len(taken)
        return captured

    def call_local(
        self, source: NodeProto, body: FunctionProto, inputs: list[Any], given: Any, origin: Origin, scope: _Scope
    ) -> list[Value | None]:
        graph, count = scope.graph, len(scope.graph)
        results = self.inline(body, inputs, given, origin, scope)
        if scope.caller is None:
            added = list(itertools.islice(reversed(graph.nodes), len(graph) - count))
            if call := calls.record(source, inputs, added, results):
                graph.info.setdefault("calls", []).append(call)
        return results

    def inline(
        self, body: FunctionProto, inputs: list[Value | None], given: dict[str, Any], origin: Origin, scope: _Scope
    ) -> list[Value | None]:
        _check_depth(scope, origin)
        if len(inputs) > len(body.input):
            raise GraphError(f'{origin} has {len(inputs)} inputs, but function "{body.name}" takes {len(body.input)}')
        versions = scope.versions | versions_of(body.opset_import)
        inner = _Scope(scope.graph, versions, body.value_info, depth=scope.depth + 1, caller=origin)
        inner.values = dict.fromkeys(body.input) | dict(zip(body.input, inputs))
        # A default is read in a scope without arguments, so that it cannot refer to itself.
        inner.arguments = {a.name: (a, replace(inner, arguments={})) for a in body.attribute_proto} | given
        for index in schedule(body.node):
            self.add(body.node[index], origin, inner)
        return [inner.values.get(name) for name in body.output]

    def emit(self, origin: Origin, scope: _Scope, op_type: str, /, *inputs: Any, outputs: int = 1, **given: Any) -> Any:
        node = self.build(lookup(op_type), list(inputs), given, outputs, origin, scope)
        return node.output if outputs == 1 else node.outputs

    def build(
        self, op: Op, inputs: list[Any], attributes: dict[str, Any], outputs: int, origin: Origin, scope: _Scope
    ) -> Node:
        values = [self.constant(x, origin, scope) if isinstance(x, np.ndarray) else x for x in inputs]
        if op.schema and ("outputs" in op.schema.defaults or "outputs" in op.schema.required):
            attributes["outputs"] = outputs
        return self.place(Node(op, values, attributes, outputs=outputs), origin, scope)

    def constant(self, array: np.ndarray, origin: Origin, scope: _Scope) -> Value:
        array.flags.writeable = False
        value = scope.graph.add_constant(array)
        value.producer.origins[origin] = None
        return value

    def place(self, node: Node, origin: Origin, scope: _Scope) -> Node:
        node.origins[origin] = None
        scope.graph.add(node)
        try:
            scope.graph.infer(node)
        except GlassineError:
            check_signature(node.op, str(node), node.inputs, len(node.outputs) or None, node.attributes)
            self.misfits.append(node)
            # The node may be dead; and in a region the types are only provisional until its owner is inferred.
            self.is_typed = self.is_typed and scope.parent is not None
        return node


def _erase_dead(misfits: list[Node]) -> None:
    """Erase the nodes that failed their type rule and that nothing needs, with all that follow: passes trust types."""
    for graph in dict.fromkeys(node.graph for node in misfits if node.graph is not None):
        doomed = set(misfits).intersection(graph).difference(order(graph))
        for node in graph:
            if node in doomed:
                doomed.update(node.successors)
        for node in reversed(list(graph)):
            if node in doomed:
                graph.erase(node)


def _node_names(graph: GraphProto) -> set[str]:
    nested = (_node_names(inner) for node in graph.node for inner in subgraphs(node))
    return {node.name for node in graph.node}.union(*nested)


def _version(domain: str, origin: Origin, scope: _Scope) -> int:
    version = scope.versions.get(domain)
    if domain not in NEWEST:
        return version or 1
    if version is None and domain == "":
        raise ModelError("it does not say which opset it uses, so it is truncated or was built without opset_imports")
    if version is not None and not 1 <= version <= NEWEST[domain]:
        raise UnsupportedError(
            f"{origin} is from opset {version} of {domain or 'ONNX'}, and the newest that glassine knows is "
            f"{NEWEST[domain]}; export the model at that opset or an older one"
        )
    return version or NEWEST[domain]


def _check_depth(scope: _Scope, origin: Origin) -> None:
    if scope.depth >= MAX_NESTING:
        raise ModelError(f"regions and functions nest more than {MAX_NESTING} levels deep at {origin}")


def _blame(origin: Origin, error: Exception) -> GlassineError:
    if isinstance(error, GlassineError):
        return type(error)(f"{origin}: {error}")
    return ModelError(f"{origin} has inputs or attributes that do not fit it ({type(error).__name__}: {error})")


def _adapt_attributes(call: Call) -> None:
    """Give the attributes of a built-in operator the forms that the graph uses."""
    for name in sorted(ELEMENT_TYPES.intersection(call.attributes)):
        if isinstance(code := call.attributes.pop(name), int) and code:
            call.attributes[name] = DType.of(code)
    if call.op_type == "Split" and (parts := call.attributes.pop("num_outputs", call.outputs)) != call.outputs:
        raise ModelError(f"its num_outputs is {parts}, but it has {call.outputs} outputs")


def _restore_control_edges(text: str, named: dict[str, Node | None], scope: _Scope) -> None:
    ends = {f"node:{name}": node for name, node in named.items() if node is not None}
    ends |= {f"value:{name}": value.producer for name, value in scope.values.items() if value is not None}
    try:
        edges = [(ends.get(before), ends.get(after)) for before, after in json.loads(text)]
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelError(f'its metadata "{CONTROL_EDGES}" is not a list of pairs of names') from error
    for before, after in edges:
        if before and after and before is not after:  # another tool may have removed one since
            after.add_control_predecessor(before)
    scope.graph.nodes = dict.fromkeys(sort(scope.graph))
