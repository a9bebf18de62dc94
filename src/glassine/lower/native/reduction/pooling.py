"""Pooling over sliding windows."""

from __future__ import annotations

from glassine import dims, ops
from glassine.ir import Node
from glassine.kernels.reduction.pooling import Slide, pool
from glassine.lower.builder import Builder
from glassine.lower.candidate import candidate, channels_last, contiguous_channels
from glassine.lower.obstacles import extra_outputs, not_computable
from glassine.ops.nn.window import sliding_window


@candidate(
    "pooling", ops.MaxPool, ops.AveragePool, unless=(not_computable, extra_outputs), takes_epilogue=True,
    reads=contiguous_channels, writes=channels_last, writes_gaps=True,
)  # fmt: skip
def pooling(node: Node, builder: Builder) -> None:
    """Pool a vector of channels at a time."""
    x, order = builder.input(0), channels_last(node)
    window = sliding_window(x.shape[2:], **node.attributes)
    slides = tuple(map(Slide, dims.fixed(window.kernel), window.strides, window.dilations, window.begins, window.ends))
    y, how = builder.destination().transposed(*order), "max" if node.op is ops.MaxPool else "mean"
    launch = pool.launch(x.transposed(*order), y, slides, how, bool(node.attributes.get("count_include_pad")))
    builder.launch(launch, y.y.size * dims.prod(window.kernel))
    builder.describe(f"{how} pooling")
