"""A call of an operator's NumPy reference, as plain data that holds no node and no graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from glassine.dtypes import TensorType, Type
from glassine.ir import Graph, Input, Node, Op, Origin, Value, evaluate, lookup


@dataclass(frozen=True)
class OperatorName:
    """An operator, identified by its domain and name."""

    domain: str
    name: str

    @staticmethod
    def of(op: Op) -> OperatorName:
        """Name `op`. In this process the name keeps meaning `op`, even if that is unregistered or later replaced."""
        named = OperatorName(op.domain, op.name)
        vars(named)["op"] = op
        return named

    @cached_property
    def op(self) -> Op:
        """The operator."""
        return lookup(self.name, self.domain)


class ValueInfo(NamedTuple):
    """The name and the type of a value, without its contents."""

    name: str
    type: Type | None

    @staticmethod
    def of(value: Value) -> ValueInfo:
        """Describe `value`."""
        given = value.type
        return ValueInfo(value.name, given.with_shape(given.known_shape) if isinstance(given, TensorType) else given)


@dataclass(frozen=True, eq=False)
class OperatorCall:
    """A function from a node's inputs to its outputs. It keeps alive neither the node's graph nor the weights in it."""

    operator: OperatorName
    attributes: Mapping[str, Any]
    """A graph among them is held as a `Region`."""
    inputs: tuple[ValueInfo | None, ...]
    outputs: tuple[ValueInfo, ...]
    name: str
    origins: tuple[Origin, ...]

    @staticmethod
    def of(node: Node) -> OperatorCall:
        """Record the call that `node` makes."""
        defaults = node.op.schema.defaults if node.op.schema else {}
        attributes = {
            name: Region.of(value) if isinstance(value, Graph) else value
            for name, value in node.attributes.items()
            if not (callable(value) and value is defaults.get(name))  # code is not data, and the schema supplies it
        }
        inputs = tuple(None if value is None else ValueInfo.of(value) for value in node.inputs)
        outputs = tuple(map(ValueInfo.of, node.outputs))
        return OperatorCall(OperatorName.of(node.op), attributes, inputs, outputs, node.name, tuple(node.origins))

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """Return the outputs for these inputs. The first call rebuilds the node."""
        return evaluate(self._node, inputs)

    @cached_property
    def direct(self) -> Callable[[Any], Any] | None:
        """The operator as a function of its one input, if that needs no checks and its result shares no memory."""
        specialise = self.operator.op.kernels.get("direct")
        given = self.inputs[0].type if specialise and self.inputs[0] else None
        is_checked = isinstance(given, TensorType) and given.known_shape is not None  # by the plan's guards
        return specialise(**self.attributes) if specialise and is_checked else None

    @cached_property
    def _node(self) -> Node:
        node = self.unconnected_node()
        node.set_inputs(None if info is None else _described(Node(Input).output, info) for info in self.inputs)
        return node

    def unconnected_node(self) -> Node:
        """Return a new node that makes this call, and has no inputs yet."""
        attributes = {name: x.graph() if isinstance(x, Region) else x for name, x in self.attributes.items()}
        node = Node(self.operator.op, (), attributes, outputs=len(self.outputs), name=self.name)
        node.origins = dict.fromkeys(self.origins)
        for value, info in zip(node.outputs, self.outputs):
            _described(value, info)
        return node


class RegionNode(NamedTuple):
    """A node of a region: its call, the values that it reads, and the nodes that it waits for."""

    call: OperatorCall
    inputs: tuple[int | None, ...]
    after: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Region:
    """A graph held in an attribute. Nodes are numbered in order, and so are the values that they produce."""

    name: str
    nodes: tuple[RegionNode, ...]
    inputs: tuple[int, ...]
    outputs: Mapping[str, int]
    captures: int

    @staticmethod
    def of(graph: Graph) -> Region:
        """Record what it takes to run `graph`."""
        positions = {node: index for index, node in enumerate(graph)}
        numbers = {value: index for index, value in enumerate(value for node in graph for value in node.outputs)}
        nodes = tuple(
            RegionNode(
                OperatorCall.of(node),
                tuple(None if value is None else numbers[value] for value in node.inputs),
                tuple(positions[other] for other in node.control_predecessors),
            )
            for node in graph
        )
        outputs = {name: numbers[value] for name, value in graph.outputs.items()}
        return Region(graph.name, nodes, tuple(numbers[value] for value in graph.inputs), outputs, graph.captures)

    def graph(self) -> Graph:
        """Build the graph again."""
        graph = Graph(self.name)
        nodes = [graph.add(record.call.unconnected_node()) for record in self.nodes]
        values = [value for node in nodes for value in node.outputs]
        for node, record in zip(nodes, self.nodes):
            node.set_inputs(None if number is None else values[number] for number in record.inputs)
            for position in record.after:
                node.add_control_predecessor(nodes[position])
        graph.inputs, graph.captures = [values[number] for number in self.inputs], self.captures
        for name, number in self.outputs.items():
            graph.set_output(name, values[number])
        return graph


def _described(value: Value, info: ValueInfo) -> Value:
    value.name, value.type = info
    return value
