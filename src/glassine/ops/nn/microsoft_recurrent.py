"""ONNX Runtime's LSTM over 8-bit weights, defined by a Scan of standard operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from glassine.dtypes import TensorType, f32, i32, i64
from glassine.errors import SchemaError
from glassine.ir import Graph, Value, building, op
from glassine.ops.activations import (
    Clip,
    Elu,
    HardSigmoid,
    LeakyRelu,
    Relu,
    Sigmoid,
    Softplus,
    Softsign,
    ThresholdedRelu,
)
from glassine.ops.arithmetic import Less, Where
from glassine.ops.common import require_choice, require_rank
from glassine.ops.control import Scan
from glassine.ops.gather import Gather
from glassine.ops.movement import Concat
from glassine.ops.nn.checks import BYTES, first, require_count, require_dtype, require_numbers, require_shape
from glassine.ops.nn.microsoft import MICROSOFT
from glassine.ops.nn.microsoft_quantized import DynamicQuantizeMatMul
from glassine.ops.nn.recurrent import Activation, Floats, Names, cell_activations
from glassine.ops.nn.spelling import cast, constant, defines, expand, section, size
from glassine.ops.rearrange import ReverseSequence
from glassine.ops.reduce import ReduceMax
from glassine.ops.shapes import Unsqueeze
from glassine.ops.spelling import positions
from glassine.ops.unary import Tanh

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "relu": Relu,
    "tanh": Tanh,
    "sigmoid": Sigmoid,
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "leakyrelu": lambda x, alpha: LeakyRelu(x, alpha=alpha),
    "thresholdedrelu": lambda x, alpha: ThresholdedRelu(x, alpha=alpha),
    "scaledtanh": lambda x, alpha, beta: Tanh(x * beta) * alpha,
    "hardsigmoid": lambda x, alpha, beta: HardSigmoid(x, alpha=alpha, beta=beta),
    "elu": lambda x, alpha: Elu(x, alpha=alpha),
    "softsign": Softsign,
    "softplus": Softplus,
}


@op(domain=MICROSOFT, dtypes={"x": (f32,), "w": BYTES, "r": BYTES, "lengths": (i32,)})
def DynamicQuantizeLSTM(
    x: TensorType,
    w: TensorType,
    r: TensorType,
    bias: TensorType | None = None,
    lengths: TensorType | None = None,
    initial_h: TensorType | None = None,
    initial_c: TensorType | None = None,
    peepholes: TensorType | None = None,
    w_scale: TensorType | None = None,
    w_zero: TensorType | None = None,
    r_scale: TensorType | None = None,
    r_zero: TensorType | None = None,
    *,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: Names = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    outputs: int = 1,
) -> tuple[TensorType, ...]:
    """LSTM with byte weights, which are transposed and have a scale for each direction or for each of its columns.

    The input is quantised once, and the hidden state at every step, each over the whole batch.
    """
    require_choice("direction", direction, ("forward", "reverse", "bidirectional"))
    require_numbers(clip=0 if clip is None else clip)
    require_rank(x, "its input", 3)
    require_rank(r, "R", 3)
    functions = cell_activations(
        "LSTM", direction=direction, activations=activations, activation_alpha=activation_alpha,
        activation_beta=activation_beta,
    )  # fmt: skip
    ways = len(functions)
    steps, batch, features = x.shape
    hidden = r.shape[1] if hidden_size is None else require_count(hidden_size, "hidden_size")
    for name, weights, depth, scale, zero in (("W", w, features, w_scale, w_zero), ("R", r, hidden, r_scale, r_zero)):
        if scale is None or zero is None:
            raise SchemaError(f"it needs a scale and a zero point for {name}")
        require_shape(weights, name, ways, depth, 4 * hidden)
        require_dtype(scale, f"the scale of {name}", f32)
        require_dtype(zero, f"the zero point of {name}", weights.dtype)
        for what, given in ((f"the scale of {name}", scale), (f"the zero point of {name}", zero)):
            require_shape(given, what, *((ways, 4 * hidden) if given.rank > 1 else (ways,)))
    require_shape(lengths, "sequence_lens", batch)
    state = (ways, batch, hidden)
    for what, optional, shape in (
        ("B", bias, (ways, 8 * hidden)),
        ("initial_h", initial_h, state),
        ("initial_c", initial_c, state),
        ("P", peepholes, (ways, 3 * hidden)),
    ):
        require_dtype(optional, what, f32)
        require_shape(optional, what, *shape)
    return first((f32[steps, *state], f32[state], f32[state]), outputs)


@dataclass(frozen=True)
class _Cell:
    """One direction's functions, and the values that each of its steps reads."""

    functions: Sequence[Activation]
    clip: float | None
    couples_gates: bool
    r: Sequence[Value]
    """The recurrent weights, their scale and their zero point."""
    peepholes: Value | None
    lengths: Value | None
    """Of shape [batch, 1]."""

    def step(self, h: Value, c: Value, projected: Value, time: Value) -> tuple[Value, Value, Value]:
        """Return the next hidden and cell states, and the output. Past its length, a sequence's states rest."""
        gate, squash_input, squash_output = self.functions
        units = size(c, 1)

        def part(x: Value, index: int) -> Value:
            return section(x, -1, units * index, units * (index + 1))

        def peeping(index: int, c: Value) -> Value:
            total = part(gates, index)
            return _apply(gate, total if self.peepholes is None else total + part(self.peepholes, index) * c, self.clip)

        def while_running(new: Value, old: Value | float) -> Value:
            return new if self.lengths is None else Where(Less(time, self.lengths), new, old)

        # A sequence that has ended must not widen the range over which the others are quantised.
        visible = h if self.lengths is None else Where(Less(time - 1, self.lengths), h, 0.0)
        gates = projected + DynamicQuantizeMatMul(visible, *self.r)
        i = peeping(0, c)
        f = 1.0 - i if self.couples_gates else peeping(2, c)
        next_c = f * c + i * _apply(squash_input, part(gates, 3), self.clip)
        next_h = peeping(1, next_c) * _apply(squash_output, next_c, None)
        return while_running(next_h, h), while_running(next_c, c), while_running(next_h, 0.0)

    def scan(self, h: Value, c: Value, projected: Value, times: Value) -> tuple[Value, Value, Value]:
        """Return the last hidden and cell states, and the output of every step."""
        body, captured = Graph("step"), []
        states = [body.add_input("", f32[x.shape]) for x in (h, c)]
        slices = [body.add_input("", TensorType(x.dtype, x.shape[1:])) for x in (projected, times)]

        def capture(x: Value) -> Value:
            if x.constant is not None:
                return body.add_constant(x.constant)
            captured.append(x)
            return body.add_input("", x.type)

        inner = replace(
            self,
            r=[capture(x) for x in self.r],
            peepholes=self.peepholes and capture(self.peepholes),
            lengths=self.lengths and capture(self.lengths),
        )
        body.captures = len(captured)
        with building(body):
            for name, value in zip(("next_h", "next_c", "y"), inner.step(*states, *slices)):
                body.set_output(name, value)
        return Scan(h, c, projected, times, *captured, body=body, num_scan_inputs=2, outputs=3)


def _apply(function: Activation, x: Value, clip: float | None) -> Value:
    clipped = x if clip is None else Clip(x, -float(clip), float(clip))
    return _FUNCTIONS[function.name](clipped, *function.parameters)


def _of_direction(x: Value, way: int) -> Value:
    """Return `x[way]`, as a constant if `x` is one, so that weights are packed before the run."""
    return Gather(x, way, axis=0) if x.constant is None else constant(x.constant[way], x)


def _checked(lengths: Value, x: Value) -> Value:
    """Return `lengths` as int64, by way of a look-up that fails unless each lies from 0 to the length of `x`."""
    lengths, count = cast(lengths, i64), size(x, 0) + 1
    return Gather(positions(x, count), Where(Less(lengths, 0), count, lengths))


@defines(DynamicQuantizeLSTM)
def _(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    *quantization: Value,
    **attributes: Any,
) -> tuple[Value, ...]:
    w_scale, w_zero, r_scale, r_zero = quantization
    units, times = size(r, 1), positions(x, size(x, 0))
    ends = lengths and Unsqueeze(_checked(lengths, x), [1])
    if ends is not None:  # steps that no sequence reaches do not count towards the input's range
        x = Where(Less(Unsqueeze(times, [1, 2]), ReduceMax(ends)), x, 0.0)

    def backwards(sequence: Value) -> Value:
        if lengths is None:
            return section(sequence, 0, -1, -(2**63), -1)
        return ReverseSequence(sequence, cast(lengths, i64))

    results = []
    for way, functions in enumerate(cell_activations("LSTM", **attributes)):
        projected = DynamicQuantizeMatMul(x, *(_of_direction(part, way) for part in (w, w_scale, w_zero)))
        if bias is not None:
            both = _of_direction(bias, way)
            projected += section(both, 0, 0, units * 4) + section(both, 0, units * 4, units * 8)
        h, c = (
            expand(constant(0, x), size(x, 1), units) if state is None else _of_direction(state, way)
            for state in (initial_h, initial_c)
        )
        recurrence = [_of_direction(part, way) for part in (r, r_scale, r_zero)]
        peeps = peepholes and _of_direction(peepholes, way)
        cell = _Cell(functions, attributes["clip"], bool(attributes["input_forget"]), recurrence, peeps, ends)
        is_reversed = way == 1 or attributes["direction"] == "reverse"
        h, c, y = cell.scan(h, c, backwards(projected) if is_reversed else projected, times)
        if ends is not None:  # an empty sequence leaves states of zeros
            h, c = (Where(Less(0, ends), state, 0.0) for state in (h, c))
        results.append((Unsqueeze(backwards(y) if is_reversed else y, [1]), Unsqueeze(h, [0]), Unsqueeze(c, [0])))
    joined = zip(zip(*results), (1, 0, 0)[: attributes["outputs"]])
    return tuple(Concat(*ways, axis=axis) for ways, axis in joined)
