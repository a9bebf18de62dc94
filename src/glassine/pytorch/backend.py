"""What Dynamo calls with each graph that it captures."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from glassine.api.compiler import DEFAULTS, checked_options
from glassine.errors import GlassineError, MemoryLimitError, OptionError, RunError, did_you_mean
from glassine.pytorch.partition import partition
from glassine.torchio.aten import decompositions


class FallbackWarning(UserWarning):
    """Part of a model runs in PyTorch. Make it an error with `warnings.simplefilter` to rule that out."""


class _Backend:
    """Compiles a graph that Dynamo captured. `torch.compile` finds it by the name "glassine"."""

    __name__ = "glassine"

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def __call__(
        self,
        module: torch.fx.GraphModule,
        examples: Sequence[Any],
        *,
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Callable[..., Any]:
        if mode is not None:
            raise OptionError(f'mode="{mode}" is a setting of Inductor; glassine takes options=')
        checked = _checked(options or {})
        if torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in examples):
            self._report(["a call that needs gradients (make it under torch.no_grad() or torch.inference_mode())"])
            return module.forward

        def for_inference(graph: torch.fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
            return make_boxed_func(self._compile(graph, checked))

        def for_training(graph: torch.fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
            self._report(["a call that turns gradients on"])
            return make_boxed_func(graph.forward)

        # AOTAutograd hands over a pure graph of ATen operators, and itself replays mutations and aliases of inputs.
        trace = aot_autograd(
            fw_compiler=for_training, inference_compiler=for_inference, decompositions=decompositions()
        )
        return trace(module, examples)

    def reset(self) -> None:
        """Forget what has been warned of. `torch.compiler.reset` calls this."""
        self._reported.clear()

    def _compile(self, module: torch.fx.GraphModule, options: Mapping[str, Any]) -> Callable[..., Any]:
        state = torch._guards.TracingContext.get().fw_metadata
        weights = {index for index in state.static_input_indices if not state.input_info[index].mutates_data}
        split, causes = partition(module, weights, options)
        self._report(causes)
        forward = split.forward

        def run(*arguments: Any) -> Any:
            nonlocal forward
            try:
                return forward(*arguments)
            except (OptionError, MemoryLimitError):
                raise
            except GlassineError as error:
                failure = error
            results = module.forward(*arguments)  # if the input is at fault, this raises what eager would
            self._report([f"a graph that glassine failed on ({failure})"])
            if not isinstance(failure, RunError):
                forward = module.forward
            return results

        return run

    def _report(self, causes: Iterable[str]) -> None:
        if new := [cause for cause in causes if cause not in self._reported]:
            warnings.warn(f"glassine leaves to PyTorch: {'; '.join(new)}", FallbackWarning, stacklevel=2)
            self._reported.update(new)


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that were given, each in the form that the compiler keeps."""
    known = [name for name in DEFAULTS if name not in ("shapes", "progress")]
    for name in options:
        if name not in known:
            hint = did_you_mean(str(name), known) or f"; there are {', '.join(known)}"
            raise OptionError(f'torch.compile has no option "{name}" for glassine{hint}')
    checked = checked_options(**{name: options.get(name, DEFAULTS[name]) for name in [*known, "shapes"]})
    return {name: getattr(checked, name) for name, given in options.items() if given is not None}


backend = _Backend()
