"""From what a user names to a model that runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from glassine.api.inputs import Port
from glassine.api.model import Compiled, Model
from glassine.api.options import Options
from glassine.api.source import Source
from glassine.ir import Graph, pin
from glassine.lower import lower
from glassine.lower.prepare import prepare
from glassine.lower.schedule import plain
from glassine.runtime import assemble
from glassine.runtime.resources import default_threads

Progress: TypeAlias = Callable[[str, int, int], None]


def compile(
    source: Any,
    *,
    threads: int | None = None,
    precision: str = "f32",
    backend: str = "auto",
    executor: str = "auto",
    passes: Any = (),
    shapes: Mapping[str, Any] | None = None,
    memory_limit: int | None = None,
    progress: Progress | None = None,
) -> Model:
    """Compile a model for this CPU: a path, bytes, "hf://owner/repo/file.onnx", a `ModelProto` or a `Graph`.

    Args:
        threads: The most threads that a run uses. By default, the cores that this process may really use.
        precision: "f32", or "bf16" or "int8" for faster, coarser arithmetic.
        backend: "auto", "jit" for our kernels alone, "onednn" wherever it can, or "reference" for NumPy alone.
        executor: "auto", "serial", or "dag" to run independent steps at once.
        passes: Rules and node passes of your own, tried before the built-in ones.
        shapes: Sizes to pin, by the name of a size, as in `{"batch": 1}`, or as the whole shape of an input.
        memory_limit: The bytes that a run may take. By default, the machine's or the container's memory.
        progress: Called with a stage's name, the units of it that are done, and their total.
    """
    options = Options(
        threads=default_threads() if threads is None else threads,
        precision=precision,
        backend=backend,
        executor=executor,
        passes=() if passes is None else passes,
        shapes=shapes,
        memory_limit=memory_limit,
    )
    if progress is not None:
        progress("reading", 0, 1)
    recipe = Recipe(Source(source), options)
    return Model(recipe, recipe.build(general=False, progress=progress))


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
        return prepare(graph, self.options.backend, self.options.passes, general)

    def build(self, *, general: bool, progress: Progress | None = None) -> Compiled:
        """Return the plan that bets on the common case, or the `general` one that makes no bets."""
        graph, options = self.graph(), self.options
        plan = lower(
            graph,
            backend=options.backend,
            precision=options.precision,
            passes=options.passes,
            general=general,
            threads=options.threads,
            progress=progress,
        )
        inputs = tuple(Port(x.name, plain(x.type), x.producer.attributes["default"]) for x in graph.inputs)
        outputs = tuple(Port(name, plain(value.type)) for name, value in graph.outputs.items())
        executor = "serial" if options.executor == "auto" else options.executor
        return Compiled(assemble(replace(plan, executor=executor)), inputs, outputs)
