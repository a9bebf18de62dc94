"""Choose the executor that is expected to be faster for a plan."""

from __future__ import annotations

from glassine.runtime.liveness import Liveness
from glassine.runtime.plan import NativeStep, Plan

# From `python -m benchmarks executors`: at an average parallelism (steps over the longest path) of 2, the DAG executor
# gains a tenth on small steps and loses nothing on large ones. At 1.5, as in ocr-det, it loses a sixth.
_LEAST_PARALLELISM = 1.8
_LEAST_STEPS = 16


def best_executor(plan: Plan, threads: int) -> str:
    """Return "dag" for a native plan with many independent steps, and "serial" for any other."""
    if threads < 2 or len(plan.steps) < _LEAST_STEPS or not all(isinstance(step, NativeStep) for step in plan.steps):
        return "serial"
    depths: list[int] = []
    for waits in Liveness(plan, plan.slots).hazards():
        depths.append(1 + max((depths[earlier] for earlier in waits), default=0))
    return "dag" if len(depths) >= _LEAST_PARALLELISM * max(depths) else "serial"
