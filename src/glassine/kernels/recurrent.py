"""The loop over time of a recurrent layer. The inputs' share of every gate is one matrix product, taken beforehand."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from glassine import dims
from glassine.dtypes import f32, i64
from glassine.jit import (  # fmt: skip
    In,
    Lanes,
    Number,
    Out,
    Tensor,
    at_most,
    clamp,
    fail_if,
    kernel,
    lanes,
    loop,
    number,
    parallel,
    scratch,
    select,
    target,
    when,
)
from glassine.jit.lockstep import lockstep
from glassine.jit.numbers import Index
from glassine.jit.sharing import planned_threads
from glassine.kernels.elementwise.functions import FUNCTIONS
from glassine.kernels.matmul.formats import Float32
from glassine.kernels.matmul.rows import split
from glassine.kernels.matmul.tile import ROWS

_LEAST_BYTES = 128 << 10
"""A thread's part of the weights must be this large to pay for meeting the others in every tick."""

_BAD_LENGTH = "sequence_lens must lie from 0 to {}, not {}"

ACTIVATIONS: dict[str, Callable[..., Number]] = {
    "relu": FUNCTIONS["Relu"],
    "tanh": FUNCTIONS["Tanh"],
    "sigmoid": FUNCTIONS["Sigmoid"],
    "softplus": FUNCTIONS["Softplus"],
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "leakyrelu": lambda x, alpha: FUNCTIONS["LeakyRelu"](x, alpha=alpha),
    "hardsigmoid": lambda x, alpha, beta: FUNCTIONS["HardSigmoid"](x, alpha=alpha, beta=beta),
    "scaledtanh": lambda x, alpha, beta: FUNCTIONS["Tanh"](x * beta) * alpha,
    "softsign": lambda x: x / (1.0 + abs(x)),
}


@dataclass(frozen=True)
class Cell:
    """Which recurrence it is, with ONNX's order of gates."""

    kind: str  # "RNN", "GRU" or "LSTM"
    functions: tuple[tuple[str, tuple[float, ...]], ...]
    clip: float | None
    reverse: bool
    """Whether the first direction runs backward; a second always does."""
    linear_before_reset: bool = False
    input_forget: bool = False

    @property
    def resets_first(self) -> bool:
        """Whether a tick takes two products, the second of which needs all of the first."""
        return self.kind == "GRU" and not self.linear_before_reset

    def apply(self, which: int, x: Number, clipped: bool = True) -> Number:
        """Apply one of the cell's functions."""
        name, parameters = self.functions[which]
        function = ACTIVATIONS[name]
        return function(clamp(x, -self.clip, self.clip) if clipped and self.clip is not None else x, *parameters)


@kernel
def recur(
    cell: Cell, projected: In, r: In, bias: In, peepholes: In | None, lengths: In | None,
    initial: tuple[In | None, ...], y: Out, final: tuple[Out, ...], states: Out, boards: Out | None,
) -> None:  # fmt: skip
    """Run over `projected[time, row, way, gate, unit]`, with `r[way, gate, panel, unit, column]`, `bias[way, gate,
    unit]` and states as `[way, row, unit]`, into `y[time, way, row, unit]`. Past its length a row rests.

    Ticks take turns between the halves of `states[half, state, way, row, unit]`. With `boards[way, block]`, threads
    share out the units of each tick, so that each keeps a part of the weights in its own cache.
    """
    steps, batch, ways, gates, units = projected.shape
    panels, width, parts = r.shape[2], r.shape[-1], boards.shape[2] - 1 if boards else 1
    carried, gated = scratch(f32, ROWS, gates, panels * width), scratch(f32, ROWS, units)
    blocks, cost = dims.ceildiv(batch, ROWS), steps * gates * units * units // (target().lanes * parts)

    def advance(way: Any, first: Any, height: Any, phase: Any, part: Any) -> None:
        """Do one part of a phase: the first sets the states up, and each other is a tick."""
        start, span = split(panels, parts, part)
        low, count = start * width, at_most(span * width, units - start * width)
        old, new = ([states[half & 1, s, way] for s in range(len(final))] for half in (phase + 1, phase))
        t = select((number(way) > 0) | cell.reverse, steps - phase, phase - 1)

        def multiply(a: Tensor, gate: int, together: int) -> None:
            for g, n in [(gate, together)] if parts == 1 else [(gate + i, 1) for i in range(together)]:
                b = r[way].sliced(0, g, n).viewed_as(n * panels, units, width)
                c = carried.sliced(1, g, n).viewed_as(ROWS, n * panels, width).transposed(1, 0, 2)
                Float32().multiply(a, height, b.sliced(0, start, n * span), c.sliced(0, start, n * span))

        def shares(i: Index, gate: int, j: Lanes) -> tuple[Number, Number]:
            return projected[t, first + i, way, gate, j], carried[i, gate, j] + bias[way, gate, j]

        def own_units() -> Iterator[Lanes]:
            return (j + low for j in lanes(count))

        for row in loop(first, first + select(phase == 0, height, 0)):
            if lengths is not None:
                length = lengths[row].to(i64)
                fail_if((length < 0) | (length > steps), _BAD_LENGTH, steps, length)
            for state, given in zip(new, initial):
                for j in own_units():
                    state[row, j] = 0.0 if given is None else given[way, row, j]

        with when(phase > 0):
            multiply(old[0].sliced(0, first, height), 0, 2 if cell.resets_first else gates)
            if cell.resets_first:
                for i in loop(height):
                    for j in lanes(units):
                        gated[i, j] = cell.apply(0, Number.__add__(*shares(i, 1, j))) * old[0][first + i, j]
                multiply(gated, 2, 1)
            for i in loop(height):
                running = True if lengths is None else t < lengths[first + i].to(i64)
                for j in own_units():
                    peeps = peepholes and [peepholes[way, gate, j] for gate in range(3)]
                    before = [state[first + i, j] for state in old]
                    after = _step(cell, [shares(i, gate, j) for gate in range(gates)], peeps, *before)
                    y[t, way, first + i, j] = select(running, after[0], 0.0)
                    for state, value, resting in zip(new, after, before):
                        state[first + i, j] = select(running, value, resting)

        for row in loop(first, first + select(phase == steps, height, 0)):
            ran = True if lengths is None else lengths[row] > 0
            for state, out in zip(new, final):
                for j in own_units():
                    out[way, row, j] = select(ran, state[row, j], 0.0)

    for way, block, own in parallel(ways, blocks, parts, cost=cost):
        first, height = split(batch, blocks, block)
        for phase, part in lockstep(steps + 1, parts, own, boards and boards[way, block]):
            advance(way, first, height, phase, part)


def parts_of_units(cell: Cell, r: Tensor) -> int:
    """Return among how many threads the units are best shared out."""
    ways, _, panels, *_ = dims.fixed(r.shape)
    worth = dims.estimate(r.size) * f32.itemsize // (ways * _LEAST_BYTES)
    return 1 if cell.resets_first else max(min(planned_threads() // ways, panels, worth), 1)


def _step(cell: Cell, gates: list[tuple[Number, Number]], peeps: Any, *states: Number) -> tuple[Number, ...]:
    """Return the next states, from the input's and the state's share of each gate."""
    sums, h, c = [of_input + of_state for of_input, of_state in gates], states[0], states[-1]
    if cell.kind == "RNN":
        return (cell.apply(0, sums[0]),)
    if cell.kind == "GRU":
        update, (of_input, of_state) = cell.apply(0, sums[0]), gates[2]
        candidate = of_input + cell.apply(0, sums[1]) * of_state if cell.linear_before_reset else sums[2]
        return ((1.0 - update) * cell.apply(1, candidate) + update * h,)

    def gate(index: int, memory: Number) -> Number:
        return cell.apply(0, sums[index] + peeps[index] * memory if peeps else sums[index])

    admit = gate(0, c)
    c = (1.0 - admit if cell.input_forget else gate(2, c)) * c + admit * cell.apply(1, sums[3])
    return gate(1, c) * cell.apply(2, c, clipped=False), c
