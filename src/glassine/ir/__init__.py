"""The graph, operators and their type rules, and what is done to whole graphs."""

# ruff: noqa: F401 (names that are not in __all__ are for the other layers)
from glassine.ir.after import After
from glassine.ir.clone import clone, inline
from glassine.ir.dot import to_dot
from glassine.ir.extract import extract
from glassine.ir.graph import Constant, Graph, Input, Node, Origin, Value
from glassine.ir.infer import infer, infer_region
from glassine.ir.interpret import evaluate, interpret, run_region
from glassine.ir.op import Op, Schema, building, lookup, op, register
from glassine.ir.order import order, sort
from glassine.ir.resize import pin, rename
from glassine.ir.sizes import agree, broadcast, current_node, fresh
from glassine.ir.trace import composite, trace
from glassine.ir.verify import validate, verify

__all__ = [
    "After", "Constant", "Graph", "Input", "Node", "Op", "Origin", "Schema", "Value", "agree", "broadcast", "building",
    "clone", "composite", "current_node", "evaluate", "extract", "fresh", "infer", "inline", "interpret", "lookup",
    "op", "order", "pin", "register", "rename", "to_dot", "trace", "validate", "verify",
]  # fmt: skip
