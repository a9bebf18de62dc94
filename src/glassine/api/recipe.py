"""How a model is compiled, or found in the cache.

The compiler is imported only when it is needed. That takes several times as long as a whole start from the cache.
"""

from __future__ import annotations

import contextlib
import contextvars
import gc
import importlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

from glassine.api.inputs import Compiled as Compiled
from glassine.api.inputs import Port
from glassine.api.options import Options
from glassine.api.source import Source
from glassine.cache.keys import CacheKey, key_for
from glassine.ir import Graph, Op, pin
from glassine.ir.origins import select_nodes
from glassine.jit import codegen, targets
from glassine.jit.launch import compiling_for
from glassine.jit.pool import dispatch, serve
from glassine.jit.targets import Target
from glassine.runtime import Program
from glassine.runtime.assemble import assemble
from glassine.runtime.choice import best_executor
from glassine.runtime.instructions import interpret
from glassine.runtime.process import delaying_forks, pausing_collection
from glassine.runtime.resources import note_garbage

if TYPE_CHECKING:
    from glassine.lower import Rewritten
    from glassine.runtime.failures import AssumptionFailed

Progress: TypeAlias = Callable[[str, int, int], None]

_LARGE_BYTES = 16 << 20
"""With this much in weights, a model just compiled moves to its cache entry, which other processes share."""


@dataclass(frozen=True)
class Recipe:
    """A model's source and options, from which it can be compiled again."""

    source: Source
    options: Options

    def graph(self) -> Graph:
        """Return the user's graph with its sizes pinned. It must not be edited."""
        graph = self.source.graph()
        return pin(graph, self.options.shapes) if self.options.shapes else graph

    def rewrite(self, graph: Graph, *, general: bool) -> Rewritten:
        """Run the first stage of the back end on `graph`, as `build` does."""
        with delaying_forks():
            from glassine.lower import Settings, rewrite

        options = self.options
        settings = Settings(
            target=options.target or targets.host(),
            threads=options.threads,
            backend=options.backend,
            precision=options.precision,
            keep_f32=frozenset(select_nodes(options.keep_f32, graph)),
            strict=options.strict,
            padding=options.padding,
            passes=options.passes,
            general=general,
        )
        return rewrite(graph, settings)

    def build(self, *, general: bool, progress: Progress | None = None) -> Compiled:
        """Return the plan that assumes the common case, or the `general` one that assumes nothing."""
        key = self._cache_key(general)
        if key is not None and (cached := key.fetch()) is not None:
            compiled, external_copies = cached
            self.source.keep_if_small(external_copies)
            return compiled
        # The collector would walk the growing graph again and again, and free nothing.
        with _starting_the_compiler(self.options.target), pausing_collection():
            compiled, operators = self._compile(general, progress or (lambda stage, done, total: None), key is not None)
        if key is not None:
            key.store((compiled, {} if general else self.source.copy_external_data()), operators)
        weights = sum(constant.nbytes for constant in compiled.program.constants.values())
        if weights > _LARGE_BYTES and key is not None and (cached := key.fetch()) is not None:
            compiled, _ = cached
        note_garbage(weights)
        return compiled

    def compile_for(self, target: Target, *, general: bool, progress: Progress | None = None) -> Compiled:
        """Compile for a target that this CPU need not run. No code is loaded, and the disk cache is not used.

        Each `Code` of the program has its object file as `image`. The `general` program rests on no assumption.
        """
        recipe = replace(self, options=replace(self.options, target=target))
        with _starting_the_compiler(target), pausing_collection():
            return recipe._compile(general, progress or (lambda stage, done, total: None), is_cached=False)[0]

    def fall_back(self, failed: AssumptionFailed) -> Program:
        """Return the general program after a failed assumption, which is a warning unless the cache has the program."""
        import logging

        log = logging.getLogger("glassine")
        key = self._cache_key(general=True)
        if key is not None and (cached := key.fetch()) is not None:
            log.info("%s; the general plan comes from the cache", failed)
            compiled: Compiled = cached[0]
            return compiled.program
        log.warning("%s; compiling a general plan, once", failed)
        return self.build(general=True).program

    def digest(self) -> str | None:
        """Return a text that identifies the source's contents, if they are known."""
        return None if self.source.contents is None else self.source.contents.whole_digest()

    def _cache_key(self, general: bool) -> CacheKey | None:
        if self.source.contents is None:
            return None
        options = vars(self.options) | {"memory_limit": None, "passes": None, "general": general}
        options |= {"target": repr(self.options.target), **(self.source.edits or {})}
        return key_for(self.source.contents, options, self.options.passes)

    @contextlib.contextmanager
    def _hashing(self, *, is_cached: bool) -> Iterator[None]:
        """Hash the source on another thread during this block: for the cache, and to recognise its files later."""
        contents = self.source.contents
        if contents is None or (isinstance(contents.model, bytes) and not is_cached):
            yield
            return
        thread = threading.Thread(target=contents.whole_digest, name="glassine-hash", daemon=True)
        thread.start()
        yield
        thread.join()  # but not after an error or Ctrl-C, since it may take seconds

    def _compile(self, general: bool, progress: Progress, is_cached: bool) -> tuple[Compiled, set[Op]]:
        """Return the program, and the operators of the user's model."""
        from glassine.lower import lower
        from glassine.lower.slots import plain

        graph, options = self.graph(), self.options
        inputs = tuple(Port(x.name, plain(x.type), x.producer.attributes["default"]) for x in graph.inputs)
        outputs = tuple(Port(name, plain(value.type)) for name, value in graph.outputs.items())
        operators = {node.op for node in graph.walk()}
        with self._hashing(is_cached=is_cached):
            progress("simplifying", 0, 1)
            rewritten = self.rewrite(graph, general=general)
            # Only the rewritten graph may hold the weights now, so that each is freed as soon as it is packed.
            del graph
            gc.collect(0)
            plan = lower(rewritten, progress)
            executor = best_executor(plan, options.threads) if options.executor == "auto" else options.executor
            return Compiled(assemble(replace(plan, executor=executor)), inputs, outputs), operators


@contextlib.contextmanager
def _starting_the_compiler(target: Target | None) -> Iterator[None]:
    """Import the compiler, and have LLVM compile what every program needs on another thread during this block."""
    with contextlib.ExitStack() as stack:
        with delaying_forks():
            from concurrent.futures import ThreadPoolExecutor

            codegen.llvm()
            stack.enter_context(compiling_for(target or targets.host()))
            thread = stack.enter_context(ThreadPoolExecutor(1))  # an error comes up again where the code is needed
            routines = interpret, dispatch, serve
            thread.submit(contextvars.copy_context().run, lambda: [routine().image for routine in routines])
            importlib.import_module("glassine.lower")
        yield
