"""The loop over time of a recurrent layer. The inputs' share of every gate is one matrix product, taken beforehand."""

from __future__ import annotations

from collections.abc import Callable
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
from glassine.jit.numbers import Index
from glassine.kernels.elementwise.functions import FUNCTIONS
from glassine.kernels.matmul.formats import Float32
from glassine.kernels.matmul.rows import split
from glassine.kernels.matmul.tile import ROWS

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

    def apply(self, which: int, x: Number, clipped: bool = True) -> Number:
        """Apply one of the cell's functions."""
        name, parameters = self.functions[which]
        function = ACTIVATIONS[name]
        return function(clamp(x, -self.clip, self.clip) if clipped and self.clip is not None else x, *parameters)


@kernel
def recur(
    cell: Cell, projected: In, r: In, bias: In, peepholes: In | None, lengths: In | None,
    initial: tuple[In | None, ...], y: Out, final: tuple[Out, ...],
) -> None:  # fmt: skip
    """Run over `projected[time, row, way, gate, unit]`, with `r[way, gate, panel, unit, column]`, `bias[way, gate,
    unit]` and states as `[way, row, unit]`, into `y[time, way, row, unit]`. Past its length a row rests."""
    steps, batch, ways, gates, units = projected.shape
    panels, width = r.shape[2], r.shape[-1]
    states = [scratch(f32, ROWS, units) for _ in final]
    carried, gated = scratch(f32, ROWS, gates, panels * width), scratch(f32, ROWS, units)
    blocks = dims.ceildiv(batch, ROWS)
    resets_first = cell.kind == "GRU" and not cell.linear_before_reset

    for way, block in parallel(ways, blocks, cost=steps * gates * units * units // target().lanes):
        first, height = split(batch, blocks, block)

        def multiply(a: Tensor, gate: int, count: int, way: Index = way, height: Index = height) -> None:
            b = r[way].sliced(0, gate, count).viewed_as(count * panels, units, width)
            c = carried.sliced(1, gate, count).viewed_as(ROWS, count * panels, width)
            Float32().multiply(a, height, b, c.transposed(1, 0, 2))

        for i in loop(height):
            if lengths is not None:
                length = lengths[first + i].to(i64)
                fail_if((length < 0) | (length > steps), "sequence_lens must lie from 0 to {}, not {}", steps, length)
            for state, given in zip(states, initial):
                for j in lanes(units):
                    state[i, j] = 0.0 if given is None else given[way, first + i, j]

        for tick in loop(steps):
            t = select((number(way) > 0) | cell.reverse, steps - 1 - number(tick), tick)

            def parts(
                i: Index, gate: int, j: Lanes, t: Index = t, way: Index = way, first: Index = first
            ) -> tuple[Number, Number]:
                return projected[t, first + i, way, gate, j], carried[i, gate, j] + bias[way, gate, j]

            multiply(states[0], 0, 2 if resets_first else gates)
            if resets_first:
                for i in loop(height):
                    for j in lanes(units):
                        gated[i, j] = cell.apply(0, Number.__add__(*parts(i, 1, j))) * states[0][i, j]
                multiply(gated, 2, 1)
            for i in loop(height):
                running = True if lengths is None else t < lengths[first + i].to(i64)
                for j in lanes(units):
                    peeps = peepholes and [peepholes[way, gate, j] for gate in range(3)]
                    old = [state[i, j] for state in states]
                    new = _step(cell, [parts(i, gate, j) for gate in range(gates)], peeps, *old)
                    y[t, way, first + i, j] = select(running, new[0], 0.0)
                    with when(running):
                        for state, value in zip(states, new):
                            state[i, j] = value

        for i in loop(height):
            ran = True if lengths is None else lengths[first + i] > 0
            for state, out in zip(states, final):
                for j in lanes(units):
                    out[way, first + i, j] = select(ran, state[i, j], 0.0)


def _step(cell: Cell, gates: list[tuple[Number, Number]], peeps: Any, h: Number, c: Any = None) -> tuple[Number, ...]:
    """Return the next states, from the input's and the state's share of each gate."""
    sums = [of_input + of_state for of_input, of_state in gates]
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
