"""Recurrent layers."""

from __future__ import annotations

from typing import Any

import numpy as np

from glassine import ops
from glassine.dtypes import f32
from glassine.ir import Node, Value
from glassine.jit import Tensor
from glassine.kernels import tiles
from glassine.kernels.formula import Destination
from glassine.kernels.recurrent import ACTIVATIONS, Cell, recur
from glassine.lower.builder import Builder
from glassine.lower.products import Packed, multiply
from glassine.lower.table import lowering, not_f32
from glassine.ops.nn.recurrent import cell_activations


def _unusual(node: Node) -> str | None:
    if not all(value and value.tensor.is_static and 0 not in value.shape for value in node.inputs[1:3]):
        return "its weights are empty or of no fixed shape"
    first, *others = cell_activations(node.op.name, **node.attributes)
    if any(other != first for other in others) or any(function.name not in ACTIVATIONS for function in first):
        return "its activations have no native form"
    return None


def _panels(weights: Value, shape: Any, builder: Builder) -> Tensor:
    """Pack weights that are `[..., output, input]` once reshaped."""
    if weights.constant is not None:
        return builder.prepared(weights, ("recurrent", shape), lambda w: tiles.pack(w.reshape(shape).mT))
    w: Any = builder.ordered(weights).reshaped(*shape)
    *batch, columns, depth = shape
    panels = builder.temporary(f32, *batch, tiles.count(columns, tiles.width()), depth, tiles.width())
    builder.launch(tiles.pack_panels.launch(w.transposed(*range(w.rank - 2), w.rank - 1, w.rank - 2), panels))
    return panels


@lowering(ops.RNN, ops.GRU, ops.LSTM, unless=(not_f32, _unusual))
def _recurrent(node: Node, builder: Builder) -> None:
    operands: Any = (*node.inputs, *[None] * 5)[:8]
    x, w, r, bias, lengths, *initial, peepholes = operands
    attributes, layout = node.attributes, node.attributes["layout"]
    (ways, _, inputs), units = w.shape, r.shape[2]
    gates, count = r.shape[1] // units, 2 if node.op is ops.LSTM else 1
    swap = (layout, 1 - layout, 2)

    rows = builder.read(x).transposed(*swap)
    steps, batch = rows.shape[:2]
    given: Any = builder.ordered(bias) if bias else builder.constant(np.zeros(ways * 2 * gates * units, np.float32))
    of_input, of_state = (given.reshaped(ways, 2, gates, units).transposed(1, 0, 2, 3)[side] for side in (0, 1))
    projected: Any = builder.temporary(f32, steps, batch, ways, gates * units)
    packed = _panels(w, (ways, gates * units, inputs), builder)
    for way in range(ways):
        out = Destination(projected.transposed(2, 0, 1, 3)[way]).after("Add", of_input[way].reshaped(gates * units))
        multiply(rows, Packed(packed[way]), out, builder, "")

    y = builder.write(node.output).transposed(*((1, 2, 0, 3) if layout else range(4)))
    final = [builder.write(value).transposed(*swap) for value in node.outputs[1:]]
    final += [builder.temporary(f32, ways, batch, units) for _ in range(count - len(final))]
    functions = tuple((each.name, each.parameters) for each in cell_activations(node.op.name, **attributes)[0])
    options = (bool(attributes.get(name)) for name in ("linear_before_reset", "input_forget"))
    launch = recur.launch(
        Cell(node.op.name, functions, attributes["clip"], attributes["direction"] == "reverse", *options),
        projected.reshaped(steps, batch, ways, gates, units),
        _panels(r, (ways, gates, units, units), builder),
        of_state,
        peepholes and builder.ordered(peepholes).reshaped(ways, 3, units),
        lengths and builder.read(lengths),
        tuple(state and builder.read(state).transposed(*swap) for state in initial[:count]),
        y,
        tuple(final),
    )
    builder.launch(launch, "recurrent layer", 2 * projected.size * units)
