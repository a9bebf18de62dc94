"""Plans, and what runs them. It knows no passes and no kernels."""

# ruff: noqa: F401 (names that are not in __all__ are for the other layers)
from glassine.runtime.assemble import assemble
from glassine.runtime.executor import Executor, Operator
from glassine.runtime.lanes import Span
from glassine.runtime.observers import Observer
from glassine.runtime.operators import apply
from glassine.runtime.plan import IfStep, LoopStep, NativeStep, OperatorStep, Plan, PythonStep, Slot, Step
from glassine.runtime.program import Program
from glassine.runtime.workspace import Workspace

__all__ = ["Executor", "Observer", "Operator", "Plan", "Step", "Workspace", "apply"]
