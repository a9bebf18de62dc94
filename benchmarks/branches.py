"""An Inception-like network with seeded weights: many small independent branches, for comparing executors."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTH = 192
BRANCH_WIDTH = 32
BLOCKS = 6
# The kernel sizes along each branch of a block.
BRANCHES = ((1,), (1, 3), (1, 5), (1, 3, 3), (1, 3, 1))


class _Network:
    """Nodes and weights, collected in order."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.random = np.random.default_rng(0)

    def apply(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def weight(self, deviation: float, *shape: int) -> str:
        name = f"weight_{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(self.random.normal(0, deviation, shape).astype(np.float32), name))
        return name

    def convolve(self, x: str, channels: int, filters: int, size: int, stride: int = 1) -> str:
        kernel = self.weight((2 / (channels * size * size)) ** 0.5, filters, channels, size, size)
        y = self.apply("Conv", x, kernel, self.weight(0.1, filters), pads=[size // 2] * 4, strides=[stride] * 2)
        return self.apply("Relu", y)

    def branch(self, x: str, sizes: tuple[int, ...]) -> str:
        for size, channels in zip(sizes, itertools.chain([WIDTH], itertools.repeat(BRANCH_WIDTH))):
            x = self.convolve(x, channels, BRANCH_WIDTH, size)
        return x

    def block(self, x: str) -> str:
        pooled = self.apply("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
        return self.apply("Concat", *(self.branch(x, sizes) for sizes in BRANCHES), self.branch(pooled, (1,)), axis=1)


def write(target: Path) -> None:
    """Save the network, which maps 112x112 images to 100 logits."""
    network = _Network()
    x = "pixel_values"
    for channels, filters in itertools.pairwise((3, 32, 64, WIDTH)):
        x = network.convolve(x, channels, filters, size=3, stride=2)
    for _ in range(BLOCKS):
        x = network.block(x)
    features = network.apply("Flatten", network.apply("GlobalAveragePool", x))
    network.apply("MatMul", features, network.weight(WIDTH**-0.5, WIDTH, 100))
    network.nodes[-1].output[0] = "logits"
    inputs = [helper.make_tensor_value_info("pixel_values", onnx.TensorProto.FLOAT, ["batch", 3, 112, 112])]
    outputs = [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 100])]
    graph = helper.make_graph(network.nodes, "branches", inputs, outputs, network.weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), target)
