"""Recurrent layers: one loop over time, and a cell for each operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from glassine.dims import Dim
from glassine.dtypes import TensorType, i32
from glassine.errors import RunError, SchemaError
from glassine.ir import op
from glassine.ir.sizes import common_dtype
from glassine.ops.common import FLOATS, require_choice, require_rank
from glassine.ops.nn.arrays import sigmoid, wide
from glassine.ops.nn.checks import first, require_count, require_numbers, require_shape

Names: TypeAlias = Sequence[str] | None
Floats: TypeAlias = Sequence[float] | None

_FUNCTIONS: dict[str, tuple[Callable[..., np.ndarray], tuple[float, ...]]] = {  # with the defaults of alpha and beta
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (sigmoid, ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (lambda x, alpha: np.where(x < 0, alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: np.where(x > alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "elu": (lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x), (1.0,)),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
}

USUAL_ACTIVATIONS = {"RNN": ("tanh",), "GRU": ("sigmoid", "tanh"), "LSTM": ("sigmoid", "tanh", "tanh")}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


@dataclass(frozen=True)
class Activation:
    """One of a cell's functions: its name in lower case, and its alpha and beta if it takes them."""

    name: str
    parameters: tuple[float, ...]

    def __call__(self, x: np.ndarray, clip: float | None = None) -> np.ndarray:
        return _FUNCTIONS[self.name][0](x if clip is None else np.clip(x, -clip, clip), *self.parameters)


def cell_activations(
    cell: str,
    *,
    direction: str,
    activations: Names,
    activation_alpha: Floats,
    activation_beta: Floats,
    **_: Any,
) -> list[list[Activation]]:
    """Return the functions of an "RNN", "GRU" or "LSTM" for each direction. Takes the operator's attributes."""
    count, directions = len(USUAL_ACTIVATIONS[cell]), 2 if direction == "bidirectional" else 1
    names = [name.lower() for name in activations or USUAL_ACTIVATIONS[cell] * directions]
    if len(names) not in (count * directions, count * 2):
        raise SchemaError(f"activations has {len(names)} entries, where {count * directions} are needed")
    supplies = iter(activation_alpha or ()), iter(activation_beta or ())
    found = []
    for name in names:
        require_choice("an activation", name, _FUNCTIONS)
        parameters = (float(next(supply, default)) for supply, default in zip(supplies, _FUNCTIONS[name][1]))
        found.append(Activation(name, tuple(parameters)))
    return [found[count * way : count * (way + 1)] for way in range(directions)]


def _types(
    cell: str,
    operands: tuple[Any, ...],
    states: tuple[TensorType | None, ...],
    peepholes: TensorType | None = None,
    *,
    hidden_size: int | None,
    clip: float | None,
    layout: int,
    outputs: int,
    **attributes: Any,
) -> tuple[TensorType, ...]:
    x, w, r, bias, lengths = operands
    dtype = common_dtype((x, w, r, bias, *states, peepholes))
    require_choice("direction", attributes["direction"], ("forward", "reverse", "bidirectional"))
    require_choice("layout", layout, (0, 1))
    require_numbers(clip=0 if clip is None else clip)
    require_rank(x, "its input", 3)
    require_rank(r, "R", 3)
    directions = len(cell_activations(cell, **attributes))
    steps, batch = x.shape[layout], x.shape[1 - layout]
    hidden: Dim = r.shape[2] if hidden_size is None else require_count(hidden_size, "hidden_size")
    require_shape(w, "W", directions, _GATES[cell] * hidden, x.shape[2])
    require_shape(r, "R", directions, _GATES[cell] * hidden, hidden)
    require_shape(bias, "B", directions, 2 * _GATES[cell] * hidden)
    require_shape(lengths, "sequence_lens", batch)
    require_shape(peepholes, "P", directions, 3 * hidden)
    state = (batch, directions, hidden) if layout else (directions, batch, hidden)
    for given, name in zip(states, ("initial_h", "initial_c")):
        require_shape(given, name, *state)
    y = (batch, steps, directions, hidden) if layout else (steps, *state)
    return first((TensorType(dtype, y), *[TensorType(dtype, state)] * len(states)), outputs)


def _unroll(
    cell: str,
    step: Callable[..., tuple[np.ndarray, ...]],
    operands: tuple[Any, ...],
    initial: tuple[np.ndarray | None, ...],
    *,
    layout: int,
    outputs: int,
    **attributes: Any,
) -> tuple[np.ndarray, ...]:
    """Run `step(way, functions, projected input, R transposed, R's bias, *states)` over time, in each direction.

    Past the end of a sequence the output is zero and the state rests. An empty sequence leaves a state of zeros.
    """
    x, w, r, bias, lengths = operands
    x, (directions, width, hidden) = wide(x).swapaxes(0, layout), r.shape
    steps, batch = x.shape[:2]
    if lengths is not None and ((lengths < 0) | (lengths > steps)).any():
        raise RunError(f"sequence_lens must lie from 0 to {steps}")
    ends = np.full((batch, 1), steps) if lengths is None else lengths[:, None]
    bias = np.zeros((directions, 2 * width), x.dtype) if bias is None else wide(bias)
    y, zeros = np.zeros((steps, directions, batch, hidden), x.dtype), np.zeros((directions, batch, hidden), x.dtype)
    starts = [zeros if state is None else wide(state).swapaxes(0, layout) for state in initial]
    finals = []
    for way, functions in enumerate(cell_activations(cell, **attributes)):
        projected, recurrence = x @ wide(w[way]).T + bias[way, :width], wide(r[way]).T
        states = [start[way] for start in starts]
        for t in reversed(range(steps)) if way or attributes["direction"] == "reverse" else range(steps):
            updated = step(way, functions, projected[t], recurrence, bias[way, width:], *states)
            y[t, way] = np.where(t < ends, updated[0], 0)
            states = [np.where(t < ends, new, old) for new, old in zip(updated, states)]
        finals.append(states if lengths is None else [np.where(ends > 0, state, 0) for state in states])
    return (y.transpose(2, 0, 1, 3) if layout else y, *(np.stack(ways, layout) for ways in zip(*finals)))[:outputs]


@op(dtypes={"x": FLOATS, "lengths": (i32,)})
def RNN(
    x: TensorType,
    w: TensorType,
    r: TensorType,
    bias: TensorType | None = None,
    lengths: TensorType | None = None,
    initial_h: TensorType | None = None,
    *,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: Names = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    outputs: int = 1,
) -> tuple[TensorType, ...]:
    """The plain recurrent layer. Gives every hidden state, and optionally the last."""
    return _types(
        "RNN", (x, w, r, bias, lengths), (initial_h,), hidden_size=hidden_size, clip=clip,
        layout=layout, outputs=outputs, direction=direction, activations=activations,
        activation_alpha=activation_alpha, activation_beta=activation_beta,
    )  # fmt: skip


@RNN.reference
def _(*inputs: Any, clip: float | None, **attributes: Any) -> tuple[np.ndarray, ...]:
    def step(way: int, functions: Any, projected: Any, r: Any, bias: Any, h: Any) -> tuple[np.ndarray, ...]:
        return (functions[0](projected + h @ r + bias, clip),)

    inputs += (None,) * (6 - len(inputs))
    return _unroll("RNN", step, inputs[:5], inputs[5:], **attributes)


@op(dtypes={"x": FLOATS, "lengths": (i32,)})
def GRU(
    x: TensorType,
    w: TensorType,
    r: TensorType,
    bias: TensorType | None = None,
    lengths: TensorType | None = None,
    initial_h: TensorType | None = None,
    *,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: Names = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
    outputs: int = 1,
) -> tuple[TensorType, ...]:
    """The gated recurrent unit, with gates in the order update, reset, hidden. Outputs are as for RNN."""
    return _types(
        "GRU", (x, w, r, bias, lengths), (initial_h,), hidden_size=hidden_size, clip=clip,
        layout=layout, outputs=outputs, direction=direction, activations=activations,
        activation_alpha=activation_alpha, activation_beta=activation_beta,
    )  # fmt: skip


@GRU.reference
def _(*inputs: Any, clip: float | None, linear_before_reset: int, **attributes: Any) -> tuple[np.ndarray, ...]:
    def step(way: int, functions: Any, projected: Any, r: Any, bias: Any, h: Any) -> tuple[np.ndarray, ...]:
        (f, g), n = functions, 2 * h.shape[1]
        update, reset = np.split(f(projected[:, :n] + h @ r[:, :n] + bias[:n], clip), 2, axis=1)
        carried = reset * (h @ r[:, n:] + bias[n:]) if linear_before_reset else (reset * h) @ r[:, n:] + bias[n:]
        return ((1 - update) * g(projected[:, n:] + carried, clip) + update * h,)

    inputs += (None,) * (6 - len(inputs))
    return _unroll("GRU", step, inputs[:5], inputs[5:], **attributes)


@op(dtypes={"x": FLOATS, "lengths": (i32,)})
def LSTM(
    x: TensorType,
    w: TensorType,
    r: TensorType,
    bias: TensorType | None = None,
    lengths: TensorType | None = None,
    initial_h: TensorType | None = None,
    initial_c: TensorType | None = None,
    peepholes: TensorType | None = None,
    *,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: Names = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    input_forget: int = 0,
    outputs: int = 1,
) -> tuple[TensorType, ...]:
    """Long short-term memory, with gates in the order input, output, forget, cell. The last cell state is output 2."""
    return _types(
        "LSTM", (x, w, r, bias, lengths), (initial_h, initial_c), peepholes, hidden_size=hidden_size, clip=clip,
        layout=layout, outputs=outputs, direction=direction, activations=activations,
        activation_alpha=activation_alpha, activation_beta=activation_beta,
    )  # fmt: skip


@LSTM.reference
def _(*inputs: Any, clip: float | None, input_forget: int, **attributes: Any) -> tuple[np.ndarray, ...]:
    def peep(way: int, gate: int, c: np.ndarray) -> Any:
        return 0 if inputs[7] is None else np.split(wide(inputs[7][way]), 3)[gate] * c

    def step(way: int, functions: Any, projected: Any, r: Any, bias: Any, h: Any, c: Any) -> tuple[np.ndarray, ...]:
        gate, squash_input, squash_output = functions
        i, o, f, candidate = np.split(projected + h @ r + bias, 4, axis=1)
        i = gate(i + peep(way, 0, c), clip)
        f = 1 - i if input_forget else gate(f + peep(way, 2, c), clip)
        c = f * c + i * squash_input(candidate, clip)
        return gate(o + peep(way, 1, c), clip) * squash_output(c), c

    inputs += (None,) * (8 - len(inputs))
    return _unroll("LSTM", step, inputs[:5], inputs[5:7], **attributes)
