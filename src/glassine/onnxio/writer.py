"""Build the messages of a model from a graph."""

from __future__ import annotations

import json
from collections import ChainMap
from collections.abc import Hashable, Iterator
from numbers import Integral
from typing import Any

import numpy as np

from glassine.errors import GlassineError, GraphError, OptionError, UnsupportedError
from glassine.ir import Constant, Graph, Input, Node, Value, order
from glassine.ir.foreign import FrameworkOp, effective_type, own_attributes
from glassine.onnxio import history, wire
from glassine.onnxio.attributes import kind_of, write_attribute
from glassine.onnxio.declarations import declare, declare_interface
from glassine.onnxio.express import express
from glassine.onnxio.proto import (
    CONTROL_EDGES,
    DOC_STRING,
    ML,
    NEWEST,
    GraphProto,
    ModelProto,
    NodeProto,
    Opset,
    TensorProto,
    to_entries,
)
from glassine.onnxio.tensors import store

DEFAULT_OPSET = 21
"""For a graph that came from no file: new enough for most operators, old enough for most runtimes."""

_SMALL = 1024  # bytes up to which a constant stays in its region, where shape inference can see it
_SKIPPABLE_OUTPUTS = frozenset({"Attention", "FrameworkOp", "GRU", "LSTM", "LayerNormalization", "RNN", "Unique"})


def write(graph: Graph, opset: int | None = None) -> ModelProto:
    """Return the model for `graph`. Its tensors share the graph's memory."""
    if not isinstance(graph, Graph):
        raise OptionError(f"only a graph can be saved, not {type(graph).__name__}; read a model with glassine.load")
    imported = graph.info.get("opsets", {})
    version, expressed = _express(graph, opset)
    writer = _Writer(imported, version)
    model = ModelProto(**({"producer_name": "glassine"} | graph.info.get("model", {})), graph=writer.main(expressed))
    model.metadata_props = to_entries(graph.info.get("metadata", {}))
    is_own = version == imported.get("")
    model.ir_version = max(history.ir_version(version), model.ir_version if is_own else 0)
    if is_own and (functions := graph.info.get("functions")):  # their bodies are written in the model's own opset
        model.functions = functions
        writer.versions = imported | writer.versions
    model.opset_import = [Opset(domain=domain, version=number) for domain, number in writer.versions.items()]
    for message in wire.walk(model):
        if isinstance(message, TensorProto):
            store(message)
    return model


def _express(graph: Graph, opset: int | None) -> tuple[int, Graph]:
    if opset is None and "" in graph.info.get("opsets", {}):
        opset = min(max(graph.info["opsets"][""], history.OLDEST), NEWEST[""])
    if opset is None:
        for version in range(DEFAULT_OPSET, NEWEST[""]):
            try:
                return version, express(graph, version)
            except UnsupportedError:
                continue
        opset = NEWEST[""]
    if not isinstance(opset, Integral) or not history.OLDEST <= opset <= NEWEST[""]:
        raise OptionError(f"opset must be a number from {history.OLDEST} to {NEWEST['']}, not {opset!r}")
    return int(opset), express(graph, int(opset))


class _Names:
    """Hands out names that are unique in a graph and in those around it."""

    def __init__(self, outer: _Names | None = None) -> None:
        self.taken: ChainMap[str, int] = outer.taken.new_child() if outer else ChainMap()

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self.taken[wanted] += 1
            name = f"{wanted}_{self.taken[wanted]}"
        self.taken[name] = 0
        return name


class _Writer:
    def __init__(self, imported: dict[str, int], version: int) -> None:
        self.imported, self.versions = imported, {"": version}
        self.names: dict[Value, str] = {}
        self.hoisted: dict[int, str] = {}
        """The name in the main graph of each large array, by identity: regions share weights and must not copy them."""

    def main(self, graph: Graph) -> GraphProto:
        names = _Names()
        for value in graph.inputs:
            if not value.name or value.name in names.taken:
                raise GraphError(f'every input needs a name of its own, but one is called "{value.name}"')
            self.names[value] = names.claim(value.name)
        for name, value in graph.outputs.items():
            if not name or (name in names.taken and self.names.get(value) != name):
                raise GraphError(f'the output "{name}" needs a name that no input has')
            self.names.setdefault(value, name)
            names.taken[name] = 0
        result = self.graph(graph, names, list(graph.outputs), is_main=True)
        result.input, result.output = declare_interface(graph)
        return result

    def region(self, region: Graph, owner: Node, outer: _Names) -> GraphProto:
        names, own = _Names(outer), region.inputs[: len(region.inputs) - region.captures]
        for value in own:
            self.names[value] = names.claim(value.name or "input")
        for value, source in zip(region.inputs[len(own) :], owner.inputs[len(owner.inputs) - region.captures :]):
            self.names[value] = self.names[source]  # type: ignore[index]
        outputs: list[str] = []
        passable = own[1:] if owner.op.name == "Loop" else own
        for name, value in region.outputs.items():
            # A value from outside, and one that is output twice, takes a copy.
            # So does a Loop's counter, which ONNX Runtime would go on counting in after it was stacked or carried.
            passes_through = value in passable and self.names[value] not in outputs
            outputs.append(self.names[value] if passes_through else names.claim(name))
            self.names.setdefault(value, outputs[-1])
        result = self.graph(region, names, outputs, is_main=False)
        is_typed = "error" not in region.info
        result.input = [declare(self.names[value], value.type, is_typed) for value in own]
        result.output = [declare(name, value.type, is_typed) for name, value in zip(outputs, region.outputs.values())]
        return result

    def graph(self, graph: Graph, names: _Names, outputs: list[str], is_main: bool) -> GraphProto:
        live, node_names = order(graph), _Names()
        nodes = [node for node in live if node.op is not Input and node.op is not Constant]
        weights = [
            TensorProto(name=self.names[value], array=default)
            for value in graph.inputs
            if is_main and (default := value.producer.attributes["default"]) is not None
        ]
        values = [value for node in nodes for value in node.outputs if value not in self.names]
        for value in values:
            if value.name:
                self.names[value] = names.claim(value.name)
        weights += self.constants([node for node in live if node.op is Constant], names, is_main)
        if is_main:
            weights += self.hoist(nodes, names)
        labels = {node: node_names.claim(node.name) for node in nodes if node.name}
        for node in nodes:
            if not node.name:
                origin = next(iter(node.origins), None)
                labels[node] = node_names.claim(origin.name if origin else effective_type(node))
        for value in values:
            if not value.name:
                is_skipped = value.producer.op.name in _SKIPPABLE_OUTPUTS and not value.is_used
                is_skipped = is_skipped and value is not value.producer.outputs[-1]
                self.names[value] = "" if is_skipped else names.claim(f"{labels[value.producer]}_output_{value.index}")
        written = [self.node(node, labels[node], names) for node in nodes]
        written += [
            NodeProto(op_type="Identity", name=node_names.claim(name), input=[self.names[value]], output=[name])
            for name, value in zip(outputs, graph.outputs.values())
            if self.names[value] != name
        ]
        result = GraphProto(node=written, name=graph.name or "graph", initializer=weights)
        # Nothing else says what an unknown operator gives.
        opaque = (value for value in values if value.producer.op is FrameworkOp and value.type and self.names[value])
        result.value_info = [wire.to_bytes(declare(self.names[value], value.type)) for value in opaque]
        result.doc_string = graph.info.get("doc_string", "")
        result.metadata_props = to_entries(graph.info.get("graph_metadata", {}) | self.control_edges(live, labels))
        return result

    def constants(self, nodes: list[Node], names: _Names, is_main: bool) -> Iterator[TensorProto]:
        """Name the constants of one graph, and yield those that it must hold. Equal nameless ones become one."""
        equal: dict[Hashable, str] = {}
        for node in sorted(nodes, key=lambda node: not node.output.name):
            value, array = node.output, node.attributes["value"]
            key = (array.dtype, array.shape, array.tobytes()) if array.nbytes <= _SMALL else None
            if _is_shareable(node) and (name := self.hoisted.get(id(array)) or (not value.name and equal.get(key))):
                self.names[value] = name
                continue
            if value not in self.names:
                self.names[value] = names.claim(value.name or "constant")
            if key is None and is_main:
                self.hoisted[id(array)] = self.names[value]
            elif key is not None and not value.name:
                equal[key] = self.names[value]
            yield TensorProto(name=self.names[value], array=array)

    def hoist(self, nodes: list[Node], names: _Names) -> Iterator[TensorProto]:
        """Yield, for the main graph, the large constants in the regions of `nodes`."""
        for region in (region for node in nodes for region in node.regions):
            live = order(region)
            for node in live:
                if node.op is Constant and _is_shareable(node):
                    array: np.ndarray = node.attributes["value"]
                    if array.nbytes > _SMALL and id(array) not in self.hoisted:
                        self.hoisted[id(array)] = names.claim(node.output.name or "constant")
                        yield TensorProto(name=self.hoisted[id(array)], array=array)
            yield from self.hoist(live, names)

    def node(self, node: Node, name: str, names: _Names) -> NodeProto:
        is_unknown = node.op is FrameworkOp
        domain = node.attributes["domain"] if is_unknown else node.op.domain
        attributes = own_attributes(node) if is_unknown else node.attributes
        captures = max((region.captures for region in node.regions), default=0)
        result = NodeProto(
            input=[self.names[value] if value else "" for value in node.inputs[: len(node.inputs) - captures]],
            output=[self.names[value] for value in node.outputs],
            name=name,
            op_type=effective_type(node),
            attribute=[self.attribute(node, key, held, names) for key, held in attributes.items() if held is not None],
        )
        if domain:
            result.domain = domain
            needed = _ml_version(node) if domain == ML else 1
            self.versions[domain] = max(self.versions.get(domain, 0), self.imported.get(domain, 0), needed)
        if node.metadata:
            metadata = dict(node.metadata)
            result.doc_string = metadata.pop(DOC_STRING, "")
            result.metadata_props = to_entries(metadata)
        return result

    def attribute(self, node: Node, name: str, held: Any, names: _Names) -> Any:
        if isinstance(held, Graph):
            held = self.region(held, node, names)
        try:
            return write_attribute(name, held, kind_of(node.op, name))
        except GlassineError as error:
            raise UnsupportedError(f"{node} cannot be written: {error}") from None

    def control_edges(self, live: list[Node], labels: dict[Node, str]) -> dict[str, str]:
        def end(node: Node) -> str:
            return f"node:{labels[node]}" if node in labels else f"value:{self.names[node.output]}"

        edges = [[end(before), end(node)] for node in live for before in node.control_predecessors]
        return {CONTROL_EDGES: json.dumps(edges)} if edges else {}


def _is_shareable(constant: Node) -> bool:
    return not (constant.output.exports or constant.control_predecessors or constant.control_successors)


def _ml_version(node: Node) -> int:
    """Return the first version of `ai.onnx.ml` that has `node`."""
    has_tensors = any(name.endswith("_tensor") for name in node.attributes)
    if node.op.name == "LabelEncoder":
        return 4 if has_tensors else 2
    return 5 if node.op.name == "TreeEnsemble" else 3 if has_tensors else 1
