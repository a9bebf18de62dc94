"""Transposed convolutions, as ordinary ones.

The outputs whose position is the same modulo the stride, a *phase*, all use the same taps: they are a stride-1
convolution written to a strided view. Neighbouring phases of the last axis that read the same inputs lie side by side
in a channels-last image, so they become one convolution with more channels.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from glassine import dims, ops
from glassine.dims import Dim
from glassine.ir import Graph, Node
from glassine.jit import Tensor
from glassine.kernels.elementwise import evaluate
from glassine.kernels.formula import Literal, Stored
from glassine.lower.builder import Builder, channels_last
from glassine.lower.convolution import convolve, unusual_weights
from glassine.lower.geometry import Convolution
from glassine.lower.products import with_axis
from glassine.lower.table import lowering, not_f32
from glassine.ops.nn.window import Window, transposed_window

_MOST_PHASES = 256


@dataclass(frozen=True)
class _Phase:
    """The `count` outputs `first`, `first + stride`, ...: output q takes `taps[i]` of input `q + offsets[i]`."""

    first: int
    count: Dim
    taps: tuple[int, ...]
    offsets: tuple[int, ...]


def _window(node: Node) -> Window:
    image, weights = (value.shape[2:] for value in node.inputs[:2] if value)
    return replace(transposed_window(image, weights, **node.attributes), output=node.output.shape[2:])


def _not_fixed(node: Node) -> str | None:
    if any(value is not None and value.constant is None for value in node.inputs[1:]):
        return "its weights are not constants"
    window = _window(node)
    if not all(isinstance(begin, int) for begin in window.begins):
        return "its padding depends on the input's size"
    return None if dims.is_at_most(dims.prod(window.strides), _MOST_PHASES) else "its strides are too long"


def _phases(taps: int, stride: int, gap: int, begin: int, size: Dim) -> list[_Phase]:
    phases = []
    for first in range(stride):
        used = [k for k in reversed(range(taps)) if (first + begin - k * gap) % stride == 0]
        offsets = tuple((first + begin - k * gap) // stride for k in used)
        phases.append(_Phase(first, dims.ceildiv(size - first, stride), tuple(used), offsets))
    return phases


@lowering(ops.ConvTranspose, unless=(not_f32, unusual_weights, _not_fixed), fuses=True, gaps=True)
def _transposed_convolution(node: Node, builder: Builder) -> None:
    operands: Any = (*node.inputs, None)[:3]
    image, weights, bias = operands
    window: Any = _window(node)
    groups, order = node.attributes["group"], channels_last(image.rank)
    y = builder.destination(order).transposed(*order)
    w = weights.constant.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
    w = w.reshape(-1, *w.shape[2:])  # [output, input, *taps], as Conv has them

    *leading, last = map(_phases, window.kernel, window.strides, window.dilations, window.begins, window.output)
    merges = groups == 1 and all(t.strides[-2] == t.strides[-1] * len(w) for t in y.tensors)
    alike = itertools.groupby(last, lambda phase: (phase.offsets, phase.count) if merges else phase)
    runs = [list(run) for _, run in alike]
    for outer, run in itertools.product(itertools.product(*leading), runs):
        phases = (*outer, run[0])

        def view(t: Tensor, phases: Any = phases, columns: int = len(run) * len(w)) -> Tensor:
            for axis, (phase, stride) in enumerate(zip(phases, window.strides), 1):
                t = t.sliced(axis, phase.first, phase.count, stride)
            return replace(t, shape=(*t.shape[:-1], columns))

        part = y.viewed(view)
        if bias is not None:
            part = part.after("Add", with_axis(builder.constant(np.tile(bias.constant, len(run))), 0))
        if not all(phase.taps for phase in phases):
            terms = tuple(Literal(0.0, image.dtype) if isinstance(term, Stored) else term for term in part.terms)
            builder.launch(evaluate(replace(part, terms=terms)))
            continue
        kernel = np.concatenate([w[(..., *np.ix_(*(p.taps for p in outer), phase.taps))] for phase in run])
        axes = [
            (
                len(p.taps),
                1,
                p.offsets[1] - p.offsets[0] if p.offsets[1:] else 1,
                -p.offsets[0],
                p.count + p.offsets[-1] - n,
                p.count,
            )
            for p, n in zip(phases, image.shape[2:])
        ]
        convolve(Convolution(builder, image, Graph().add_constant(kernel), groups, Window(*zip(*axes))), part)
    builder.draft.detail = f"transposed convolution by phases, each a {builder.draft.detail}"
