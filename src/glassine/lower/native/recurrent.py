"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from glassine import dims, ops
from glassine.dtypes import f32, i64
from glassine.ir import Node
from glassine.jit import Tensor
from glassine.jit.lockstep import LINE
from glassine.kernels.elementwise.formula import Destination
from glassine.kernels.matmul import panels
from glassine.kernels.matmul.format import Packed
from glassine.kernels.matmul.formats import Float32
from glassine.kernels.matmul.tile import ROWS
from glassine.kernels.movement.copy import copy
from glassine.kernels.recurrent import ACTIVATIONS, Cell, parts_of_units, recur
from glassine.lower.builder import Builder
from glassine.lower.candidate import candidate, dense
from glassine.lower.native.matmul import multiply
from glassine.lower.obstacles import not_f32
from glassine.lower.weights import is_constant
from glassine.ops.nn.recurrent import cell_activations


def _unusual(node: Node) -> str | None:
    if not all(value and value.tensor.is_static and 0 not in value.shape for value in node.inputs[1:3]):
        return "its weights are empty or of no fixed shape"
    first, *others = cell_activations(node.op.name, **node.attributes)
    if any(other != first for other in others) or any(function.name not in ACTIVATIONS for function in first):
        return "its activations have no native form"
    return None


def _panels(node: Node, port: int, shape: Sequence[int], builder: Builder) -> Tensor:
    """Pack weights that are `[..., output, input]` once reshaped."""
    (*batch, columns, depth), width = shape, panels.width()
    if is_constant(weights := node.input(port)):
        return builder.packed(weights, ("recurrent", shape), lambda w: [panels.pack(w.reshape(shape).mT, width)])[0]
    w = builder.input(port).viewed_as(*shape).transposed(*range(len(batch)), len(batch) + 1, len(batch))
    packed = builder.temporary(f32, *batch, panels.count(columns), depth, width)
    builder.launch(panels.pack_panels.launch(w.unsqueezed(-3), packed.unsqueezed(-3)))
    return packed


@candidate("recurrent layer", ops.RNN, ops.GRU, ops.LSTM, unless=(not_f32, _unusual), reads=dense(1, 2, 3, 7))
def recurrent(node: Node, builder: Builder) -> None:
    """Project all inputs at once, then run the cell over time."""
    attributes, layout = node.attributes, node.attributes["layout"]
    (ways, _, inputs), (_, width, units) = dims.fixed(node.input(1).shape), dims.fixed(node.input(2).shape)
    gates, count, swap = width // units, 2 if node.op is ops.LSTM else 1, (layout, 1 - layout, 2)

    rows = builder.input(0).transposed(*swap)
    steps, batch = rows.shape[:2]
    bias = builder.optional_input(3) or builder.constant(np.zeros(ways * 2 * width, np.float32))
    of_input, of_state = (bias.viewed_as(ways, 2, gates, units).transposed(1, 0, 2, 3)[side] for side in (0, 1))
    projected, packed = (
        builder.temporary(f32, steps, batch, ways, width),
        _panels(node, 1, (ways, width, inputs), builder),
    )
    for way in range(ways):
        out = Destination(projected.transposed(2, 0, 1, 3)[way]).after("Add", of_input[way].viewed_as(width))
        multiply(rows, Packed(Float32(), packed[way], packed.shape[-1]), out, builder)

    y = builder.output().transposed(*((1, 2, 0, 3) if layout else range(4)))
    final = [builder.output(value.index).transposed(*swap) for value in node.outputs[1:]]
    final += [builder.temporary(f32, ways, batch, units) for _ in range(count - len(final))]
    lengths, *initial, peepholes = map(builder.optional_input, range(4, 8))
    functions = tuple((each.name, each.parameters) for each in cell_activations(node.op.name, **attributes)[0])
    options = (bool(attributes.get(name)) for name in ("linear_before_reset", "input_forget"))
    cell = Cell(node.op.name, functions, attributes["clip"], attributes["direction"] == "reverse", *options)
    r, boards = _panels(node, 2, (ways, gates, units, units), builder), None
    if (parts := parts_of_units(cell, r)) > 1:
        boards = builder.temporary(i64, ways, dims.ceildiv(batch, ROWS), 1 + parts, LINE)
        builder.launch(copy(builder.constant(np.zeros(LINE, np.int64)).expanded(boards.shape), boards))
    launch = recur.launch(
        cell,
        projected.viewed_as(steps, batch, ways, gates, units),
        r,
        of_state,
        peepholes and peepholes.viewed_as(ways, 3, units),
        lengths,
        tuple(state and state.transposed(*swap) for state in initial[:count]),
        y,
        tuple(final),
        builder.temporary(f32, 2, count, ways, batch, units),
        boards,
    )
    builder.launch(launch, 2 * projected.size * units)
