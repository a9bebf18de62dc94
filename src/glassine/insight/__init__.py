"""Tools that look into a model: where its time goes, where its numbers go wrong, and what the compiler did."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from glassine.insight.budgeting import Budget, budget
    from glassine.insight.calibration import quantize
    from glassine.insight.checker import Check, check
    from glassine.insight.explainer import Explanation, explain
    from glassine.insight.profiler import Profile, profile
    from glassine.insight.reporter import report

__all__ = ["Budget", "Check", "Explanation", "Profile", "budget", "check", "explain", "profile", "quantize", "report"]

# Each is imported when first used: they need the whole compiler, and commands that only make inputs do not.
_HOMES = {
    "Budget": "budgeting",
    "Check": "checker",
    "Explanation": "explainer",
    "Profile": "profiler",
    "budget": "budgeting",
    "check": "checker",
    "explain": "explainer",
    "profile": "profiler",
    "quantize": "calibration",
    "report": "reporter",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
