"""The graph: values, the nodes that produce them, and the few edits that every other edit is made of.

Every value has a producer: inputs and constants are nodes too. A *region* is a graph held in an attribute, as the
branches of `If` are. Regions are closed: what one reads from outside arrives through its last `captures` inputs, which
stand for the last inputs of the owning node. So no algorithm need look inside a region to learn what a node depends on.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, final

import numpy as np

from glassine.dims import Shape, Symbol
from glassine.dtypes import DType, TensorType, Type, boolean, f32, i64
from glassine.errors import GraphError
from glassine.guards import Guard
from glassine.ir.op import INTERNAL, Op, lookup, op
from glassine.ir.sizes import Facts, current_node
from glassine.ir.text import describe
from glassine.ir.typecheck import infer_node, infer_outputs
from glassine.origin import Origin as Origin


@op(domain=INTERNAL)
def Input(*, default: np.ndarray | None = None) -> Type | None:
    """A value that the caller supplies. Its type is declared, and a `default` makes it optional."""
    return current_node().outputs[0].type


@op
def Constant(*, value: np.ndarray) -> TensorType:
    """A tensor that is the same in every run."""
    return TensorType.of(value)


@Constant.reference
def _(*, value: np.ndarray) -> np.ndarray:
    return value


def _operator(name: str, reflected: bool = False) -> Any:
    return lambda self, other: lookup(name)(*((other, self) if reflected else (self, other)))


@final
class Value:
    """One output of a node."""

    __slots__ = ("exports", "index", "name", "origins", "producer", "type", "uses")
    __array_ufunc__ = None  # so that `array * value` builds a node

    def __init__(self, producer: Node, index: int) -> None:
        self.producer, self.index = producer, index
        self.name = ""
        self.type: Type | None = None
        self.uses: dict[tuple[Node, int], None] = {}
        """Each (node, input index) that reads this value, in connection order."""
        self.exports: dict[str, None] = {}
        """The names under which the graph outputs this value."""
        self.origins: dict[str, tuple[int, ...] | None] = {}
        """The values of the user's model that this one holds, each with the transposition that restores it, if any."""

    @property
    def graph(self) -> Graph | None:
        """The graph that the producer is in."""
        return self.producer.graph

    @property
    def tensor(self) -> TensorType:
        """The type, which must be a tensor's."""
        if not isinstance(self.type, TensorType):
            raise GraphError(f'"{self.name}" is {self.type or "of unknown type"}, not a tensor')
        return self.type

    @property
    def has_shape(self) -> bool:
        """Whether this is a tensor of known rank."""
        return isinstance(self.type, TensorType) and self.type.known_shape is not None

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self.tensor.dtype

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self.tensor.shape

    @property
    def rank(self) -> int:
        """The number of axes."""
        return self.tensor.rank

    @property
    def constant(self) -> np.ndarray | None:
        """The tensor, if it is known to be the same in every run."""
        return self.type.constant if isinstance(self.type, TensorType) else None

    @property
    def array(self) -> np.ndarray:
        """The tensor of a value that is known to be a constant."""
        array = self.constant
        assert array is not None, f"{self} is not a constant"
        return array

    @property
    def consumers(self) -> list[Node]:
        """The nodes that read this value, each once."""
        return list(dict.fromkeys(node for node, _ in self.uses))

    @property
    def is_used(self) -> bool:
        """Whether a node reads this value or the graph outputs it."""
        return bool(self.uses or self.exports)

    @property
    def has_one_use(self) -> bool:
        """Whether exactly one input reads this value and the graph does not output it."""
        return len(self.uses) == 1 and not self.exports

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", reflected=True)
    __pow__ = _operator("Pow")

    def __neg__(self) -> Value:
        return lookup("Neg")(self)

    def __repr__(self) -> str:
        return f"%{self.name or self.producer.op}: {self.type}"


class Node:
    """One application of an operator. Nodes are identified by identity; names may repeat.

    An input that is `None` is left out. `attributes` includes the schema's defaults.
    """

    __slots__ = (
        "attributes", "control_predecessors", "control_successors", "graph", "guards", "inputs", "metadata",
        "name", "op", "origins", "outputs", "symbols",
    )  # fmt: skip

    def __init__(
        self,
        op: Op,
        inputs: Iterable[Value | None] = (),
        attributes: dict[str, Any] | None = None,
        *,
        outputs: int = 1,
        name: str = "",
    ) -> None:
        self.op, self.name = op, name
        self.inputs = tuple(inputs)
        self.attributes = {**(op.schema.defaults if op.schema else {}), **(attributes or {})}
        self.outputs = tuple(Value(self, index) for index in range(outputs))
        self.graph: Graph | None = None
        self.control_predecessors: dict[Node, None] = {}
        self.control_successors: dict[Node, None] = {}
        self.origins: dict[Origin, None] = {}
        """The nodes of the user's model whose work this one does."""
        self.metadata: dict[str, str] = {}
        self.guards: tuple[Guard, ...] = ()
        """What the type rule needs of the symbolic sizes."""
        self.symbols: tuple[Symbol, ...] = ()
        """The data-dependent sizes that become known when this node runs."""
        for region in self.regions if attributes else ():
            region.owner = self
        for index, value in enumerate(self.inputs):
            if value is not None:
                value.uses[self, index] = None

    def input(self, index: int) -> Value:
        """Return input `index`, which must be connected."""
        value = self.optional_input(index)
        assert value is not None, f"input {index} of {self} is not connected"
        return value

    def optional_input(self, index: int) -> Value | None:
        """Return input `index`, or `None` if it is left out or past the last."""
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def output(self) -> Value:
        """The first output."""
        return self.outputs[0]

    @property
    def regions(self) -> list[Graph]:
        """The graphs held in attributes."""
        return [attribute for attribute in self.attributes.values() if isinstance(attribute, Graph)]

    @property
    def predecessors(self) -> list[Node]:
        """The producers of the inputs, then the control predecessors, each once."""
        producers = {value.producer: None for value in self.inputs if value is not None}
        return list(producers | self.control_predecessors if self.control_predecessors else producers)

    @property
    def successors(self) -> list[Node]:
        """The consumers by output index and connection order, then the control successors, each once."""
        consumers = {node: None for value in self.outputs for node, _ in value.uses}
        return list(consumers | self.control_successors if self.control_successors else consumers)

    def set_input(self, index: int, value: Value | None) -> None:
        """Connect input `index` to `value`, or disconnect it."""
        old = self.inputs[index]
        if old is not None:
            del old.uses[self, index]
        self.inputs = (*self.inputs[:index], value, *self.inputs[index + 1 :])
        if value is not None:
            value.uses[self, index] = None
        self._announce(*(end.producer for end in (old, value) if end is not None))

    def set_inputs(self, values: Iterable[Value | None]) -> None:
        """Connect all the inputs anew. Their number may change."""
        old, self.inputs = self.inputs, tuple(values)
        for index, value in enumerate(old):
            if value is not None:
                del value.uses[self, index]
        for index, value in enumerate(self.inputs):
            if value is not None:
                value.uses[self, index] = None
        self._announce(*(end.producer for end in (*old, *self.inputs) if end is not None))

    def add_control_predecessor(self, other: Node) -> None:
        """Make this node wait for `other`. Adding an edge twice does nothing."""
        if other is self:
            raise GraphError(f"{self} cannot wait for itself")
        self.control_predecessors[other] = other.control_successors[self] = None
        self._announce(other)

    def remove_control_predecessor(self, other: Node) -> None:
        """Stop waiting for `other`."""
        if other not in self.control_predecessors:
            raise GraphError(f"{self} does not wait for {other}")
        del self.control_predecessors[other], other.control_successors[self]
        self._announce(other)

    def disconnect(self) -> None:
        """Drop this node's inputs and its control edges. Its outputs keep their uses."""
        neighbours = [*self.predecessors, *self.control_successors]
        for index, value in enumerate(self.inputs):
            if value is not None:
                del value.uses[self, index]
        self.inputs = (None,) * len(self.inputs)
        for other in self.control_predecessors:
            del other.control_successors[self]
        for other in self.control_successors:
            del other.control_predecessors[self]
        self.control_predecessors, self.control_successors = {}, {}
        self._announce(*neighbours)

    def _announce(self, *neighbours: Node) -> None:
        if self.graph is not None:
            self.graph.announce(self, *neighbours)

    def __repr__(self) -> str:
        name = self.name or next((origin.name for origin in self.origins), "")
        name = name or next((value.name for value in self.outputs), "")
        return f'{self.op} "{name}"' if name else str(self.op)


class Graph:
    """A set of nodes in insertion order, with declared inputs and named outputs.

    Iteration takes a snapshot, so the graph may be edited meanwhile; a node that was erased has `graph` set to `None`.
    """

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.nodes: dict[Node, None] = {}
        self.inputs: list[Value] = []
        self.outputs: dict[str, Value] = {}
        self.captures = 0
        """In a region: how many of the last inputs stand for the last inputs of the owning node."""
        self.owner: Node | None = None
        """In a region: the node that was last built around it."""
        self.facts = Facts()
        self.guards: list[Guard] = []
        """Conditions that outlive the nodes that needed them, so that a rewrite never hides an error."""
        self.info: dict[str, Any] = {}
        """What the file said beside the computation, such as opsets and metadata, kept for the writer."""
        self.listeners: list[Any] = []
        """Functions called with each node that is added, erased or rewired."""

    def __iter__(self) -> Iterator[Node]:
        return iter(list(self.nodes))

    def __len__(self) -> int:
        return len(self.nodes)

    def __str__(self) -> str:
        return describe(self)

    def __repr__(self) -> str:
        return f"<Graph {self.name!r} with {len(self)} nodes>"

    def _repr_html_(self) -> str:
        from glassine.ir.viewer import embedded  # only a notebook should pay for its imports

        return embedded(self)

    def walk(self) -> Iterator[Node]:
        """Yield every node, those of regions included."""
        for node in self:
            yield node
            for region in node.regions:
                yield from region.walk()

    def count(self, op: Op) -> int:
        """Return how many nodes apply `op`, those of regions included."""
        return sum(node.op is op for node in self.walk())

    def announce(self, *nodes: Node) -> None:
        """Tell the listeners that `nodes` changed."""
        for listener in self.listeners:
            for node in nodes:
                listener(node)

    def add(self, node: Node) -> Node:
        """Place `node` in this graph, without checking it or inferring its types."""
        if node.graph is not None:
            raise GraphError(f"{node} is already in a graph")
        node.graph = self
        self.nodes[node] = None
        self.announce(node)
        return node

    def add_input(self, name: str, type: Type | None, default: np.ndarray | None = None) -> Value:
        """Declare an input."""
        value = self.add(Node(Input, (), {"default": default}, name=name)).output
        value.name, value.type = name, type
        self.inputs.append(value)
        return value

    def add_constant(self, array: Any, name: str = "") -> Value:
        """Add a constant. The array is shared, not copied: never write to it afterwards."""
        array = np.asarray(array)
        value = self.add(Node(Constant, (), {"value": array})).output
        value.name, value.type = name, TensorType.of(array)
        return value

    def set_output(self, name: str, value: Value | None) -> None:
        """Output `value` under `name`, in place of whatever had that name; `None` withdraws the name."""
        if value is not None and (not isinstance(value, Value) or value.graph not in (self, None)):
            raise GraphError(f'output "{name}" must be a value of this graph, not {value!r}')
        if old := self.outputs.get(name):
            del old.exports[name]
            self.announce(old.producer)
        if value is None:
            self.outputs.pop(name, None)
        else:
            self.outputs[name], value.exports[name] = value, None

    def call(self, op: Op, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
        """Add a checked and typed node. Inputs that are not values become constants. A refused call adds nothing."""
        values = list(inputs)
        while values and values[-1] is None:
            values.pop()
        if strangers := [value for value in values if isinstance(value, Value) and value.graph is not self]:
            raise GraphError(f"{op} was called on {strangers[0]}, which is not in the graph being built")
        literals = {i: _literal(op, x, values) for i, x in enumerate(values) if not isinstance(x, Value | None)}
        for index, array in literals.items():
            values[index] = self.add_constant(array)
        node = Node(op, values, {k: tuple(v) if isinstance(v, list) else v for k, v in attributes.items()}, outputs=0)
        try:
            types = infer_outputs(node, self.facts) if op.schema else [None]
        except BaseException:
            node.disconnect()
            for index in literals:
                self.erase(values[index].producer)
            raise
        node.outputs = tuple(Value(node, index) for index in range(len(types)))
        for value, inferred in zip(node.outputs, types):
            value.type = inferred
        self.add(node)
        return node.output if len(types) == 1 else node.outputs

    def infer(self, node: Node) -> None:
        """Check `node` and recompute the types of its outputs."""
        is_typed_constant = node.op is Constant and node.outputs and node.output.constant is not None
        if not is_typed_constant or node.output.constant is not node.attributes.get("value"):
            infer_node(node, self.facts)

    def replace_uses(self, old: Value, new: Value) -> None:
        """Make every reader of `old`, and every graph output that it is, use `new`, which inherits its names.

        The producer of `new` keeps reading `old`, so a node can be inserted after a value in one step.
        """
        if old is new:
            return
        for node, index in list(old.uses):
            if node is not new.producer:
                node.set_input(index, new)
        for name in list(old.exports):
            self.set_output(name, new)
        if not old.uses:
            new.name = new.name or old.name
            new.origins |= old.origins
            old.origins = {}

    def erase(self, node: Node) -> None:
        """Take a node whose outputs are unused out of the graph, with its edges."""
        if node.graph is not self:
            raise GraphError(f"{node} is not in this graph")
        if any(value.is_used for value in node.outputs):
            raise GraphError(f"{node} cannot be erased while its outputs are in use")
        node.disconnect()
        if node.op is Input:
            self.inputs.remove(node.output)
        del self.nodes[node]
        node.graph = None
        self.announce(node)


def _literal(op: Op, literal: Any, siblings: Sequence[Any]) -> np.ndarray:
    """Give a Python number or list a dtype: that of the values beside it in arithmetic, else int64 or float32."""
    array = np.asarray(literal)
    if isinstance(literal, np.ndarray | np.generic) or (array.dtype.kind not in "if" and array.size):
        return array
    beside = [x.dtype for x in siblings if isinstance(x, Value) and isinstance(x.type, TensorType)]
    if array.dtype.kind == "f" and array.size:
        return array.astype(next((dtype for dtype in beside if dtype.is_float), f32).numpy)
    numeric = [dtype for dtype in beside if dtype is not boolean and op.has("elementwise")]
    return array.astype((numeric[0] if numeric else i64).numpy)
