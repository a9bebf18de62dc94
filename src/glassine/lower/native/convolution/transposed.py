"""Transposed convolutions, as ordinary ones.

The outputs whose position is the same modulo the stride, a *phase*, all use the same taps: they are a stride-1
convolution written to a strided view. Neighbouring phases of the last axis that read the same inputs lie side by side
in a channels-last image, so they become one convolution with more channels.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from glassine import dims, ops
from glassine.dims import Dim, Shape
from glassine.dtypes import f32
from glassine.ir import Graph, Node
from glassine.jit import Tensor
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.movement.copy import copy_through
from glassine.lower.auction import Context
from glassine.lower.builder import Builder
from glassine.lower.candidate import Candidate, Offer, channels_last
from glassine.lower.native.convolution.algorithms import ALGORITHMS
from glassine.lower.native.convolution.problem import Convolution, unusual_weights
from glassine.lower.obstacles import first_obstacle, not_f32
from glassine.lower.weights import array_of, is_constant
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
    image, weights = node.input(0).shape[2:], node.input(1).shape[2:]
    return replace(transposed_window(image, weights, **node.attributes), output=node.output.shape[2:])


def _not_fixed(node: Node) -> str | None:
    if any(value is not None and not is_constant(value) for value in node.inputs[1:]):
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


@dataclass(frozen=True)
class _Part:
    """The outputs of one phase of each leading axis, and of a run of neighbouring phases of the last."""

    outer: tuple[_Phase, ...]
    run: tuple[_Phase, ...]

    @property
    def phases(self) -> tuple[_Phase, ...]:
        return *self.outer, self.run[0]

    def view(self, x: Tensor, strides: Sequence[int]) -> Tensor:
        """Return its place in `x[image, *space, channel]`. A run of phases needs the pixels of `x` to be dense."""
        for axis, (phase, stride) in enumerate(zip(self.phases, strides), 1):
            x = x.sliced(axis, phase.first, phase.count, stride)
        return replace(x, shape=(*x.shape[:-1], len(self.run) * x.shape[-1]))

    def window(self, sizes: Shape) -> Window:
        """Return the window of the ordinary convolution that gives it."""
        phases = self.phases
        return Window(
            kernel=tuple(len(phase.taps) for phase in phases),
            strides=(1,) * len(phases),
            dilations=tuple(phase.offsets[1] - phase.offsets[0] if phase.offsets[1:] else 1 for phase in phases),
            begins=tuple(-phase.offsets[0] for phase in phases),
            ends=tuple(phase.count + phase.offsets[-1] - size for phase, size in zip(phases, sizes)),
            output=tuple(phase.count for phase in phases),
        )


def _offer(node: Node, context: Context) -> Offer | str:
    if reason := first_obstacle(node, not_f32, unusual_weights, _not_fixed):
        return reason
    window, groups, bias = _window(node), node.attributes["group"], node.optional_input(2)
    w = array_of(node.input(1))
    w = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
    w = w.reshape(-1, *w.shape[2:])  # [output, input, *taps], as Conv has them
    taps, begins = dims.fixed(window.kernel), dims.fixed(window.begins)
    *leading, last = map(_phases, taps, window.strides, window.dilations, begins, window.output)
    alike = itertools.groupby(last, lambda phase: (phase.offsets, phase.count) if groups == 1 else phase)
    runs = [tuple(run) for _, run in alike]
    parts = [_Part(outer, run) for outer in itertools.product(*leading) for run in runs]
    merges = len(runs) < len(last)

    @functools.cache
    def whole(builder: Builder) -> Destination:
        """Return what the parts are written into: the output, or a temporary if merged phases would not fit that."""
        y = builder.destination().transposed(*channels_last(node))
        fits = not merges or all(x.strides[-2] == x.strides[-1] * y.shape[-1] for x in y.tensors)
        return y if fits else Destination(builder.temporary(f32, *y.shape))

    def destination(part: _Part, builder: Builder) -> Destination:
        y = whole(builder).viewed(lambda x: part.view(x, window.strides))
        return y if bias is None else y.after("Add", builder.constant(np.tile(array_of(bias), len(part.run))))

    offers: dict[_Part, Offer] = {}
    for part in (part for part in parts if all(phase.taps for phase in part.phases)):
        kernel = np.concatenate([_taken(w, (*part.outer, phase)) for phase in part.run])
        own = part.window(node.input(0).shape[2:])
        problem = Convolution(node, Graph().add_constant(kernel), groups, own, functools.partial(destination, part))
        if isinstance(offer := _best(problem, context), str):
            return offer
        offers[part] = offer

    def emit(node: Node, builder: Builder) -> None:
        for part in parts:
            if part in offers:
                offers[part].emit(node, builder)
            else:  # no tap reaches these outputs
                builder.launch(copy_through(builder.constant(np.zeros((), np.float32)), destination(part, builder)))
        if whole(builder) != (y := builder.destination().transposed(*channels_last(node))):
            builder.launch(copy_through(whole(builder).y, y))

    main = max(offers.values(), key=lambda offer: offer.cycles, default=Offer(kernel="constant"))
    return Offer(
        kernel="transposed convolution by phases", notes=(f"each a {main.kernel}", *main.notes), emit=emit,
        cycles=sum(offer.cycles for offer in offers.values()), precision=main.precision, takes_epilogue=True,
        reads=lambda *given: {port: order for each in offers.values() for port, order in each.reads(*given).items()},
        writes=channels_last, writes_gaps=not merges,
    )  # fmt: skip


def _taken(w: np.ndarray, phases: Sequence[_Phase]) -> np.ndarray:
    """Return the taps of `w[output, input, *taps]` that one phase of each axis uses."""
    for axis, phase in enumerate(phases, 2):
        w = w.take(phase.taps, axis)
    return w


def _best(problem: Convolution, context: Context) -> Offer | str:
    bidders = [each for each in ALGORITHMS if ops.Conv in each.ops]
    choice = context.auction(problem.node, bidders, lambda each: ALGORITHMS[each](problem, context))
    return choice if isinstance(choice, str) else choice.offer


by_phases = Candidate("phases", (ops.ConvTranspose,), _offer)
