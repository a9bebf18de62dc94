"""The back end: a graph goes in, and a plan comes out. Each stage gives a plain record to the next.

| Stage | Decides | Result |
|---|---|---|
| `rewrites` | What the graph looks like on a CPU | `Rewritten` |
| `choice` | An algorithm and a number format for each node | a `Choice` for each node |
| `fusion` | Which nodes share a step | the `Group`s of each graph |
| `layout` | Where each value lies, and with which strides | `Layout` |
| `emit` | Nothing: it packs weights and traces kernels | `Plan` |
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from glassine.jit.codegen import MOST_THREADS
from glassine.jit.compiler import Code
from glassine.jit.launch import compiling_for
from glassine.jit.sharing import planning_for
from glassine.lower.choice import choose
from glassine.lower.emit import emit
from glassine.lower.fusion import fuse
from glassine.lower.layout import lay_out
from glassine.lower.rewrites import Rewritten, rewrite
from glassine.lower.settings import Settings
from glassine.runtime.plan import Plan

__all__ = ["Rewritten", "Settings", "lower", "rewrite"]


def lower(rewritten: Rewritten, progress: Callable[[str, int, int], None] = lambda stage, done, total: None) -> Plan:
    """Return the plan for what `rewrite` gave. That is used up: its weights are released as they are packed."""
    graph, settings = rewritten.graph, rewritten.settings
    # LLVM releases the GIL, so it compiles on other threads while this one traces kernels and packs weights.
    with compiling_for(settings.target), ThreadPoolExecutor(min(settings.threads, MOST_THREADS - 1)) as compilers:
        compiling: dict[Code, Future[bytes]] = {}

        def compile_soon(code: Code) -> None:
            if code not in compiling:
                compiling[code] = compilers.submit(getattr, code, "image")
                for callee in code.callees:
                    compile_soon(callee)

        choices = choose(graph, settings, rewritten.rounding)
        groups = fuse(graph, choices, rewritten.rounding)
        layout = lay_out(graph, rewritten.declared, groups)
        progress("packing weights", 0, 1)
        with planning_for(settings.threads):
            plan = emit(graph, groups, layout, compile_soon)
        for done, future in enumerate(compiling.values()):
            progress("compiling kernels", done, len(compiling))
            future.result()
    return plan
