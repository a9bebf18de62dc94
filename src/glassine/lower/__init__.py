"""Graph in, plan out: layouts, fusion and the choice of kernels for this CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from glassine.ir import Graph
from glassine.ir.origins import select_nodes
from glassine.jit.codegen import MOST_THREADS
from glassine.jit.compiler import Code
from glassine.lower import (  # noqa: F401 (they register lowerings)
    attention,
    blockwise,
    control,
    convolution,
    custom,
    decoding,
    dequantize,
    generate,
    indexing,
    measure,
    movement,
    narrow,
    onednn,
    pooling,
    products,
    recurrent,
    reduce,
    requantize,
    resize,
    row_bytes,
    search,
    transposed,
    views,
)
from glassine.lower.arithmetic import Rounding, raw_values
from glassine.lower.builder import Shared
from glassine.lower.prepare import prepare
from glassine.lower.schedule import schedule
from glassine.onednn.library import library
from glassine.runtime.plan import Plan

__all__ = ["lower"]


def lower(
    graph: Graph,
    *,
    backend: str = "auto",
    precision: str = "f32",
    keep_f32: Iterable[str] = (),
    strict: bool = False,
    passes: Iterable[Any] = (),
    general: bool = False,
    threads: int = 1,
    progress: Callable[[str, int, int], None] | None = None,
) -> Plan:
    """Return the plan for `graph`, which is left as it is.

    A plan bets on the common case, behind guards: that symbolic sizes which broadcast are equal, and that inputs with
    a default keep it. A `general` one makes no bets.
    """
    if backend == "onednn":
        library()  # or it says what to install
    report = progress or (lambda stage, done, total: None)
    report("simplifying", 0, 1)
    declared = [x.type for x in graph.inputs if general or x.producer.attributes["default"] is None]
    kept = frozenset(select_nodes(keep_f32, graph))
    graph = prepare(graph, backend, passes, general, precision, kept, strict)

    # LLVM releases the GIL, so it compiles on other threads while this one traces kernels and packs weights.
    with ThreadPoolExecutor(min(threads, MOST_THREADS - 1)) as compilers:
        compiling: dict[Code, Future[bytes]] = {}

        def begin(code: Code) -> None:
            if code not in compiling:
                compiling[code] = compilers.submit(getattr, code, "image")
                for callee in code.callees:
                    begin(callee)

        report("packing weights", 0, 1)
        rounding, raw = graph.info.get("rounding", Rounding()), raw_values(graph)
        shared = Shared(backend, threads, lambda launch: begin(launch.code), precision, kept, rounding, raw)
        plan = schedule(graph, shared, declared)
        for done, future in enumerate(compiling.values()):
            report("compiling kernels", done, len(compiling))
            future.result()
    return plan
