"""How a model is compiled, or found in the cache.

The compiler is imported only when it is needed. That takes several times as long as a whole start from the cache.
"""

from __future__ import annotations

import contextlib
import contextvars
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from glassine.api.inputs import Port
from glassine.api.options import Options
from glassine.api.source import Source
from glassine.cache.shelf import Shelf, shelf_for
from glassine.ir import Graph, pin
from glassine.ir.origins import select_nodes
from glassine.jit.pool import dispatch, serve
from glassine.runtime import Program, assemble
from glassine.runtime.choice import best_executor
from glassine.runtime.instructions import interpret
from glassine.runtime.resources import note_garbage

Progress: TypeAlias = Callable[[str, int, int], None]

_LARGE_BYTES = 16 << 20
"""With this much in weights, a model just compiled moves to its cache entry, which other processes share."""


@dataclass(frozen=True)
class Compiled:
    """What compiling gives: plain data."""

    program: Program
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


@dataclass(frozen=True)
class Recipe:
    """All that it takes to compile a model again."""

    source: Source
    options: Options

    def graph(self) -> Graph:
        """Return the user's graph with its sizes pinned. It must not be edited."""
        graph = self.source.graph()
        return pin(graph, self.options.shapes) if self.options.shapes else graph

    def prepared(self, graph: Graph, *, general: bool) -> Graph:
        """Return `graph` as `build` rewrites it before it chooses kernels. `info["reports"]` says what was done."""
        from glassine.lower.prepare import prepare

        options, kept = self.options, frozenset(select_nodes(self.options.keep_f32, graph))
        return prepare(graph, options.backend, options.passes, general, options.precision, kept, options.strict)

    def build(self, *, general: bool, progress: Progress | None = None) -> Compiled:
        """Return the plan that bets on the common case, or the `general` one that makes no bets."""
        shelf = self._shelf(general)
        if shelf is not None and (found := shelf.fetch()) is not None:
            self.source.skip_reading(found.external)
            return found.compiled
        with _compiling_the_runtime(), _without_collection():
            graph = self.graph()
            compiled, operators = self._compile(graph, general, progress), {node.op for node in graph.walk()}
        del graph
        if shelf is not None:
            shelf.store(compiled, operators, self.source.files)
        weights = sum(constant.nbytes for constant in compiled.program.constants.values())
        if weights > _LARGE_BYTES and shelf is not None and (found := shelf.fetch()) is not None:
            compiled = found.compiled
        note_garbage(weights)
        return compiled

    def _shelf(self, general: bool) -> Shelf | None:
        if self.source.serialized is None or self.source.changed():
            return None
        options = vars(self.options) | {"memory_limit": None, "passes": None, "general": general}
        return shelf_for(self.source.serialized, options, self.options.passes)

    def _compile(self, graph: Graph, general: bool, progress: Progress | None) -> Compiled:
        from glassine.lower import lower
        from glassine.lower.schedule import plain

        options = self.options
        plan = lower(
            graph,
            backend=options.backend,
            precision=options.precision,
            keep_f32=options.keep_f32,
            strict=options.strict,
            passes=options.passes,
            general=general,
            threads=options.threads,
            progress=progress,
        )
        inputs = tuple(Port(x.name, plain(x.type), x.producer.attributes["default"]) for x in graph.inputs)
        outputs = tuple(Port(name, plain(value.type)) for name, value in graph.outputs.items())
        executor = best_executor(plan, options.threads) if options.executor == "auto" else options.executor
        return Compiled(assemble(replace(plan, executor=executor)), inputs, outputs)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the cyclic collector, which would walk the growing graph again and again, and free nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _compiling_the_runtime() -> Iterator[None]:
    """Have LLVM start up and compile what every program needs, while this block reads and simplifies the model."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread:  # an error here comes up again where the code is needed
        thread.submit(contextvars.copy_context().run, lambda: [code().address for code in (interpret, dispatch, serve)])
        yield
