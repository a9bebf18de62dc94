"""Turn a graph into one that a chosen opset can express.

The result is only for the writer: its nodes have the inputs and attributes of old versions, which no type rule accepts.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from glassine.dtypes import MapType, OptionalType, SequenceType, TensorType, Type
from glassine.errors import GlassineError, GraphError, UnsupportedError
from glassine.ir import Constant, Graph, Input, Node, Op, Value, building, clone, order
from glassine.ir.foreign import FrameworkOp
from glassine.ir.op import INTERNAL
from glassine.onnxio import calls
from glassine.onnxio.attributes import has_default
from glassine.onnxio.downgrade import Call, Inexpressible, downgrade
from glassine.onnxio.history import FIRST_OPSET
from glassine.onnxio.proto import NEWEST
from glassine.onnxio.respell import SPELLINGS

_MAX_DEPTH = 12  # of spellings within spellings, which two operators may define by each other


def express(graph: Graph, version: int) -> Graph:
    """Return a copy of `graph` whose live nodes are all in opset `version`, or name one that cannot be."""
    result, _ = clone(graph)
    result.facts.optimistic = False
    _Expresser(version, graph.info.get("opsets", {})).graph(result)
    return result


class _Expresser:
    def __init__(self, version: int, imported: dict[str, int]) -> None:
        self.version, self.imported = version, imported
        self.replaced: dict[Value, Value] = {}

    def graph(self, graph: Graph) -> None:
        if self.version == self.imported.get(""):  # the opset that the functions are written in
            calls.restore(graph)
        for node in order(graph):
            if node.op.has("back_edge"):
                raise GraphError(f"{node} closes a cycle, and a graph with back edges cannot be saved; use Loop")
            try:
                self.node(node, 0)
            except Inexpressible as error:
                raise UnsupportedError(f"{node} cannot be written in opset {self.version}: {error}") from None

    def node(self, node: Node, depth: int) -> None:
        if node.op is Input or node.op is Constant:
            return
        try:
            self.as_one_node(node)
        except Inexpressible as error:
            reason = self.as_several_nodes(node, depth) if depth < _MAX_DEPTH else ""
            if reason is None:
                return
            if not self.may_stay(node):
                raise Inexpressible(f"{error}{reason if depth == 0 else ''}") from None
            node.attributes = _explicit(node)
        for region in node.regions:
            self.graph(region)

    def may_stay(self, node: Node) -> bool:
        """Say whether `node`, which is not standard, can at least be written as it came."""
        if node.op.domain == "":
            was_experimental = node.op.name == "ThresholdedRelu" and self.version == self.imported.get("")
            is_standard = node.op.name in FIRST_OPSET and not was_experimental
            return not is_standard and any(origin.op == node.op.name for origin in node.origins)
        return node.op.domain != INTERNAL

    def as_one_node(self, node: Node) -> None:
        if node.op is FrameworkOp:
            return
        if node.op.domain:
            if node.op.domain not in NEWEST:
                raise Inexpressible("it is not an operator of ONNX")
            node.attributes = _explicit(node)
            return
        call = Call(node, self.version, node.op.name, list(node.inputs), _explicit(node))
        downgrade(call)
        while call.inputs and call.inputs[-1] is None and not node.regions:
            call.inputs.pop()
        if self.version != self.imported.get("") and call.op_type in FIRST_OPSET:
            _check_signature(call)
        node.attributes = call.attributes
        if call.op_type != node.op.name:
            node.op = Op(call.op_type)
        if len(call.inputs) != len(node.inputs) or any(new is not old for new, old in zip(call.inputs, node.inputs)):
            assert node.graph is not None
            node.set_inputs([node.graph.add_constant(x) if isinstance(x, np.ndarray) else x for x in call.inputs])

    def as_several_nodes(self, node: Node, depth: int) -> str | None:
        """Replace `node` by the first of its spellings that can be expressed, or return what stood in the way."""
        reason = ""
        for results, parts in _spell(node):
            try:
                for part in parts:
                    self.part(part, depth + 1)
            except Inexpressible as error:
                reason = f", and it expands to {part.op}, but {error}"
                continue
            self.replace(node, [result and self.current(result) for result in results])
            return None
        return reason

    def part(self, node: Node, depth: int) -> None:
        arrays = [value.constant for value in node.outputs]
        is_foldable = node.inputs and node.op.is_pure and not node.control_predecessors
        if not is_foldable or any(array is None for array in arrays):
            self.node(node, depth)
        else:
            assert node.graph is not None
            self.replace(node, [node.graph.add_constant(array) for array in arrays])

    def current(self, value: Value) -> Value:
        while value in self.replaced:
            value = self.replaced[value]
        return value

    def replace(self, node: Node, results: Sequence[Value | None]) -> None:
        graph = node.graph
        assert graph is not None
        pairs = [(old, new) for old, new in zip(node.outputs, results) if new is not None]
        for old, new in pairs:
            self.replaced[old] = new
            graph.replace_uses(old, new)
            if new not in node.inputs:
                new.producer.name, new.producer.metadata = new.producer.name or node.name, node.metadata
        ends = [new.producer for _, new in pairs]
        for before, after in itertools.product([*ends, *node.control_predecessors], node.control_successors):
            if before in ends or any(new in node.inputs for _, new in pairs):
                after.add_control_predecessor(before)
        node.disconnect()
        graph.nodes.pop(node)


def _explicit(node: Node) -> dict[str, Any]:
    """Return the attributes that a file must state."""
    given = node.attributes.items()
    return {name: value for name, value in given if name != "outputs" and not has_default(node.op, name, value)}


def _spell(node: Node) -> Iterator[tuple[Sequence[Value | None], list[Node]]]:
    """Build each spelling of `node` beside it. Yield its results, and the new nodes that they need, in order."""
    graph, op = node.graph, node.op
    assert graph is not None
    spellings = [lambda: SPELLINGS[op](node, *node.inputs)] if op in SPELLINGS else []
    if decompose := op.decompose:
        spellings.append(lambda: decompose(*node.inputs, **node.attributes))
    for spelling in spellings:
        count = len(graph)
        try:
            with building(graph):
                results = spelling()
        except GlassineError:  # a type that it depends on is unknown
            continue
        if results is None:
            continue
        results = results if isinstance(results, tuple | list) else (results,)
        needed = {value.producer for value in results[: len(node.outputs)] if value is not None}
        parts = []
        for part in list(itertools.islice(reversed(graph.nodes), len(graph) - count)):
            if part in needed or part.op.has("side_effects"):
                needed.update(part.predecessors)
                parts.append(part)
                part.origins = dict(node.origins)
                for before in node.control_predecessors if part.op is not Constant else ():
                    part.add_control_predecessor(before)
        yield results, parts[::-1]


def _check_signature(call: Call) -> None:
    """Demand that the operator had these inputs and outputs, and their types, in the chosen opset."""
    import onnx.defs

    schema = onnx.defs.get_schema(call.op_type, call.version)
    captures = max((region.captures for region in call.node.regions), default=0)
    inputs = [TensorType.of(x) if isinstance(x, np.ndarray) else x and x.type for x in call.inputs]
    for what, types, ports, most in (
        ("input", inputs[: len(inputs) - captures], schema.inputs, schema.max_input),
        ("output", [value.type for value in call.node.outputs], schema.outputs, schema.max_output),
    ):
        if len(types) > most:
            raise Inexpressible(f"it can have only {most} {what}s there")
        for index, given in enumerate(types):
            port = ports[min(index, len(ports) - 1)]
            if given is not None and (name := _type_name(given)) not in port.types:
                raise Inexpressible(f'its {what} "{port.name}" cannot be a {name} there')


def _type_name(given: Type) -> str:
    import onnx

    match given:
        case TensorType():
            return f"tensor({onnx.TensorProto.DataType.Name(given.dtype.code).lower()})"
        case SequenceType():
            return f"seq({_type_name(given.element)})"
        case OptionalType():
            return f"optional({_type_name(given.element)})"
        case MapType():
            return f"map({given.key}, {_type_name(given.element)})"
