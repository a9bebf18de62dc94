"""Cut an FX graph into segments that we run, and the nodes between them that PyTorch runs.

A view or a size belongs to neither side: each side that reads it works it out for itself. So results that PyTorch sees
alias each other as they do in eager, and a view of a weight is a constant in every segment.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import optimization_hint

from glassine import dims, ops
from glassine.dtypes import i64
from glassine.errors import GlassineError, UnsupportedError
from glassine.ir import Value
from glassine.pytorch.segment import Crossing, Segment
from glassine.torchio.names import module_results
from glassine.torchio.sizes import expression
from glassine.torchio.translator import Translator, example_of, is_check, is_number


def partition(
    module: torch.fx.GraphModule, weights: Collection[int], options: Mapping[str, Any]
) -> tuple[torch.fx.GraphModule, list[str]]:
    """Return a module that calls segments wherever it can, and why it cannot elsewhere.

    `weights` are the positions of the arguments that seldom change.
    """
    placeholders = module.graph.find_nodes(op="placeholder")
    constants = {*(placeholders[index] for index in weights), *module.graph.find_nodes(op="get_attr")}
    cutter = _Cutter(module.graph)
    for node in module.graph.nodes:
        cutter.place(node)
    cutter.close()

    graph = torch.fx.Graph()
    copies: dict[Node, Node] = {}
    for index, step in enumerate(cutter.steps):
        if isinstance(step, Node):
            copies[step] = graph.node_copy(step, copies.__getitem__)
        elif step.outputs:
            arguments, segment = step.finish(constants, options)
            setattr(module, name := f"segment_{index}", segment)
            call = graph.call_method("run", (graph.get_attr(name), *(copies[node] for node in arguments)))
            copies |= {node: graph.call_function(operator.getitem, (call, i)) for i, node in enumerate(step.outputs)}
    graph.eliminate_dead_code(lambda node: node.op != "call_function" or not _is_view(node))
    return torch.fx.GraphModule(module, graph), list(cutter.causes)


class _Draft:
    """A segment that is still being translated."""

    def __init__(self, cutter: _Cutter) -> None:
        self.cutter = cutter
        self.translator = Translator(cutter.results, self._take, self._take_symbol)
        self.inputs: dict[str, tuple[Node, Crossing]] = {}
        self.outputs: dict[Node, None] = {}

    def finish(self, constants: Collection[Node], options: Mapping[str, Any]) -> tuple[list[Node], Segment]:
        """Return the segment, and the nodes that are its arguments."""
        outputs = [Crossing(f"output_{index}", _memory_order(node)) for index, node in enumerate(self.outputs)]
        for node, crossing in zip(self.outputs, outputs):
            self.translator.add_output(node, crossing.name, crossing.order)
        graph = self.translator.finish()
        for unused in [value for value in graph.inputs if not value.is_used]:
            graph.erase(unused.producer)
        used = [self.inputs[value.name] for value in graph.inputs]
        weights = [(node, crossing) for node, crossing in used if node in constants]
        inputs = [(node, crossing) for node, crossing in used if node not in constants]
        segment = Segment(graph, [x for _, x in inputs], [x for _, x in weights], outputs, options)
        return [node for node, _ in inputs + weights], segment

    def _take(self, node: Node) -> Any:
        """Return the value of a node from before this segment."""
        if node in self.cutter.views:
            self.translator.translate(node)
        else:
            crossing = Crossing(node.name, _memory_order(node))
            self.translator.add_input(node, crossing.name, crossing.order)
            self._add_argument(node, crossing)
        return self.translator.values[node]

    def _take_symbol(self, symbol: sympy.Symbol) -> Value:
        """Pass a size as the length of an empty array, which keeps it symbolic, and any other integer as a tensor."""
        if (node := self.cutter.symbols.get(symbol)) is None:
            raise UnsupportedError(f"it needs the size {symbol}")
        is_size = bool(symbol.is_nonnegative)
        declared = i64[dims.symbol(node.name), 0] if is_size else i64[()]
        value = self.translator.graph.add_input(node.name, declared)
        self._add_argument(node, Crossing(node.name, is_size=is_size))
        return ops.Gather(ops.Shape(value), 0) if is_size else value

    def _add_argument(self, node: Node, crossing: Crossing) -> None:
        self.inputs[crossing.name] = node, crossing
        self.cutter.expose(node)


class _Cutter:
    """Places nodes in order. A segment stays open until PyTorch needs one of its results."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        self.results = module_results(graph)
        self.steps: list[Node | _Draft] = []
        self.causes: dict[str, None] = {}
        self.views: set[Node] = set()
        self.symbols: dict[sympy.Expr, Node] = {}
        self._owners: dict[Node, _Draft] = {}
        self._exposed: set[Node] = set()
        self._open = _Draft(self)

    def place(self, node: Node) -> None:
        """Give `node` to the open segment, or else to PyTorch."""
        if node.op == "output":
            self.close()
        if is_number(node) and node.op == "call_function" and not _reads_data(node):
            return
        if node.op == "call_function" and not is_number(node) and not is_check(node) and self._translate(node):
            return
        if node.target is not torch.ops.aten._assert_tensor_metadata.default:
            self.expose(node)
        if isinstance(example_of(node), torch.SymInt):
            self.symbols.setdefault(expression(example_of(node)), node)

    def expose(self, node: Node) -> None:
        """Make the result of `node` available to PyTorch."""
        if node in self._exposed:
            return
        self._exposed.add(node)
        if (owner := self._owners.get(node)) is not None:
            owner.outputs[node] = None
            if owner is self._open:
                self.close()
            return
        for source in node.all_input_nodes:
            self.expose(source)
        self.steps.append(node)

    def close(self) -> None:
        """End the open segment."""
        self.steps.append(self._open)
        self._open = _Draft(self)

    def _translate(self, node: Node) -> bool:
        source = node.args[0] if node.target is operator.getitem else node
        if source is not node and source not in self.views:
            if (owner := self._owners.get(source)) is not None and node.users:
                owner.translator.translate(node)
                self._owners[node] = owner
            return owner is not None
        try:
            self._open.translator.translate(node)
        except GlassineError as error:
            if not _is_view(source):  # which costs PyTorch nothing
                self.causes[f"{node.target} ({str(error).splitlines()[0]})"] = None
            return False
        if _is_view(source):
            self.views.add(node)
        else:
            self._owners[node] = self._open
        return True


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def _reads_data(node: Node) -> bool:
    """Say whether a number comes from the elements of a tensor, and not from sizes and other numbers."""
    takes_tensors = not all(map(is_number, node.all_input_nodes))
    return takes_tensors and not getattr(node.target, "_opname", "").startswith("sym_")


def _memory_order(node: Node) -> tuple[int, ...] | None:
    """Return the axes of a tensor from the outermost in memory to the innermost, or `None` if that is their order."""
    example = example_of(node)
    if not isinstance(example, torch.Tensor) or example.layout is not torch.strided:
        return None
    strides, sizes = ([optimization_hint(x, fallback=2) for x in xs] for xs in (example.stride(), example.shape))
    moving = [axis for axis in range(example.ndim) if sizes[axis] > 1 and strides[axis]]
    ranked = iter(sorted(moving, key=lambda axis: -strides[axis]))
    order = tuple(next(ranked) if axis in moving else axis for axis in range(example.ndim))
    return None if order == tuple(range(example.ndim)) else order
