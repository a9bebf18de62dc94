"""Build a graph from the nodes of an FX graph of functional ATen operators, one node at a time."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import sympy
import torch
from torch.utils import _pytree as pytree

from glassine import ops
from glassine.dtypes import TensorType
from glassine.errors import UnsupportedError
from glassine.ir import Constant, Graph, Input, Origin, Value, building
from glassine.torchio.aten import TRANSLATIONS
from glassine.torchio.aten.table import Call, cast
from glassine.torchio.names import module_paths, node_name
from glassine.torchio.sizes import Sizes, expression
from glassine.torchio.tensors import computed_dtype, stored_dtype

_SCOPES = "pkg.torch.onnx.name_scopes"
_CHECKS = ("_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size")


def example_of(node: torch.fx.Node) -> Any:
    """Return what tracing found for `node`: a tensor without data, a symbolic number, or a sequence of them."""
    return node.meta.get("val")


def is_number(node: torch.fx.Node) -> bool:
    """Say whether `node` gives a Python number."""
    return isinstance(example_of(node), int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


def is_check(node: torch.fx.Node) -> bool:
    """Say whether `node` only asserts something that tracing assumed about types or sizes."""
    return getattr(node.target, "_opname", None) in _CHECKS


class Translator:
    """A graph under construction.

    Args:
        results: The names for the values of nodes, from `module_results`.
        outside: Gives the value of a node that has not been translated here.
        missing: Gives the value of a symbol that is the size of no known axis.
    """

    def __init__(
        self,
        results: Mapping[torch.fx.Node, list[str]],
        outside: Callable[[torch.fx.Node], Any],
        missing: Callable[[sympy.Symbol], Value],
    ) -> None:
        self.graph = Graph("forward")
        self.values: dict[torch.fx.Node, Any] = {}
        self.sizes = Sizes(self.graph, missing)
        self._results, self._outside = results, outside
        self._indices = itertools.count()

    def add_input(self, node: torch.fx.Node, name: str, order: tuple[int, ...] | None = None) -> Value:
        """Declare an input for the tensor of `node`, which arrives with its axes in `order`."""
        example = example_of(node)
        _require_plain(example)
        order = order or tuple(range(example.ndim))
        shape = tuple(self.sizes.declare(example.shape[axis], f"{name}_{axis}") for axis in order)
        declared = self.graph.add_input(name, TensorType(stored_dtype(example.dtype), shape))
        value = transposed(declared, tuple(map(int, np.argsort(order))))
        self.sizes.learn(value, example)
        self.values[node] = cast(value, computed_dtype(example.dtype))
        return declared

    def add_constant(self, node: torch.fx.Node, name: str, array: np.ndarray) -> None:
        """Make the tensor of `node` a constant."""
        constant = self.graph.add_constant(array, name)
        self.values[node] = cast(constant, computed_dtype(example_of(node).dtype))

    def add_output(self, node: torch.fx.Node, name: str, order: tuple[int, ...] | None = None) -> None:
        """Output the tensor or the size of `node`, with its axes in `order`."""
        value = self.value_of(node)
        if not isinstance(value, Value):
            value = self.graph.add_constant(value)
        elif not is_number(node):
            value = cast(value, stored_dtype(example_of(node).dtype))
        self.graph.set_output(name, transposed(value, order) if order else value)

    def value_of(self, node: torch.fx.Node) -> Any:
        """Return what stands for `node` as an operand."""
        example = example_of(node)
        if node in self.values:
            return self.values[node]
        if isinstance(example, torch.SymInt | torch.SymFloat):
            return self.sizes.evaluate(example)
        if isinstance(example, torch.SymBool):
            raise UnsupportedError("it takes a condition that is known only at run time")
        return example if is_number(node) else self._outside(node)

    def translate(self, node: torch.fx.Node) -> None:
        """Add the work of `node`. After a `GlassineError`, the graph has gained at most unused nodes."""
        if node.target is operator.getitem:
            result = self.value_of(node.args[0])[node.args[1]]
            self._name(node, result)
        else:
            result = self._call(node)
        self.values[node] = result

    def finish(self) -> Graph:
        """Return the graph, without the nodes that no output needs."""
        for node in reversed(list(self.graph)):
            if node.op is not Input and not any(value.is_used for value in node.outputs):
                self.graph.erase(node)
        return self.graph

    def _call(self, node: torch.fx.Node) -> Any:
        if (translation := TRANSLATIONS.get(str(node.target))) is None:
            raise UnsupportedError("glassine has no translation of it")
        given = [
            node.args[index] if index < len(node.args) else node.kwargs.get(argument.name, argument.default_value)
            for index, argument in enumerate(node.target._schema.arguments)
        ]
        example = example_of(node)
        examples = list(example) if isinstance(example, list | tuple) else [example]
        _require_plain(examples[0])
        call = Call(examples, torch.fx.node.map_arg(given, example_of), self.sizes.evaluate)
        for declared, argument in zip(node.target._schema.arguments, call.arguments):
            if str(declared.type) != "Tensor" and pytree.tree_any(lambda x: isinstance(x, torch.SymFloat), argument):
                raise UnsupportedError(f'its setting "{declared.name}" is known only at run time')
        operands = torch.fx.node.map_arg(given, self.value_of)
        before = len(self.graph)
        with building(self.graph):
            made = translation(call, *operands)
            results = list(made) if isinstance(made, list | tuple) else [made]
            if any(user.target is operator.getitem and user.args[1] >= len(results) for user in _readers(node)):
                raise UnsupportedError("one of its further results is used")
            results = [self._conform(result, wanted) for result, wanted in zip(results, examples)]

        origin = Origin(next(self._indices), node_name(node), node.target._opname)
        scopes = repr([*module_paths(node).values(), node.name])
        for added in itertools.islice(reversed(self.graph.nodes), len(self.graph) - before):
            if added.op not in (Input, Constant):
                added.name, added.origins[origin], added.metadata[_SCOPES] = origin.name, None, scopes
        for result, wanted in zip(results, examples):
            self.sizes.learn(result, wanted)
        if isinstance(example, list | tuple):
            return results
        self._name(node, results[0])
        return results[0]

    def _conform(self, result: Value, example: torch.Tensor) -> Value:
        """Give a result the type that PyTorch gives it, and refuse it if the shapes are known to differ."""
        wanted = [expression(size) for size in example.shape]
        if (
            not result.has_shape
            or result.rank != len(wanted)
            or any(isinstance(a, int) and b.is_Integer and a != b for a, b in zip(result.shape, wanted))
        ):
            raise UnsupportedError(f"its result has the shape {wanted}, where glassine's would be {result.type}")
        return cast(result, computed_dtype(example.dtype))

    def _name(self, node: torch.fx.Node, value: Value) -> None:
        names = [*self._results.get(node, ()), node_name(node)]
        value.name = value.name or names[0]
        value.origins |= dict.fromkeys([value.name, *names])


def transposed(value: Value, order: tuple[int, ...]) -> Value:
    """Return `value` with its axes in `order`."""
    return value if order == tuple(range(value.rank)) else ops.Transpose(value, perm=order)


def _readers(node: torch.fx.Node) -> list[torch.fx.Node]:
    return [user for user in node.users if user.users]


def _require_plain(example: Any) -> None:
    if not isinstance(example, torch.Tensor):
        raise UnsupportedError(f"it works on a {type(example).__name__}")
    if example.device.type != "cpu":
        raise UnsupportedError(f'its tensors are on the device "{example.device}"')
    if example.layout is not torch.strided:
        raise UnsupportedError(f"its tensors have the layout {example.layout}")
    stored_dtype(example.dtype)
