"""Pooling over sliding windows."""

from __future__ import annotations

from typing import Any

from glassine import dims, ops
from glassine.ir import Node
from glassine.kernels.pooling import Slide, pool
from glassine.lower.builder import Builder, channels_last
from glassine.lower.table import extra_outputs, lowering, not_computable
from glassine.ops.nn.window import sliding_window


@lowering(ops.MaxPool, ops.AveragePool, unless=(not_computable, extra_outputs), fuses=True, gaps=True)
def _pool(node: Node, builder: Builder) -> None:
    image = node.inputs[0]
    x = builder.peek(image)
    order = channels_last(x.rank)
    x = builder.read(image) if x.strides[1] == 1 else builder.ordered(image, order)
    window: Any = sliding_window(x.shape[2:], **node.attributes)
    slides = tuple(map(Slide, window.kernel, window.strides, window.dilations, window.begins, window.ends))
    y = builder.destination(order).transposed(*order)
    how = "max" if node.op is ops.MaxPool else "mean"
    launch = pool.launch(x.transposed(*order), y, slides, how, bool(node.attributes.get("count_include_pad")))
    builder.launch(launch, f"{how} pooling", y.y.size * dims.prod(window.kernel))
