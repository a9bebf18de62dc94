"""Plans, and what runs them. It knows no passes and no kernels."""

# ruff: noqa: F401 (names that are not in __all__ are for the other layers)
from typing import TYPE_CHECKING, Any

from glassine.runtime.executor import Executor, Operator
from glassine.runtime.lanes import Span
from glassine.runtime.observers import Observer
from glassine.runtime.plan import IfStep, LoopStep, NativeStep, OperatorStep, Plan, PythonStep, Slot, Step
from glassine.runtime.program import Program
from glassine.runtime.workspace import Workspace

if TYPE_CHECKING:
    from glassine.runtime.operators import apply

__all__ = ["Executor", "Observer", "Operator", "Plan", "Step", "Workspace", "apply"]


def __getattr__(name: str) -> Any:
    if name != "apply":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from glassine.runtime.operators import apply  # it imports the graph, which a built file does without

    return apply


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
