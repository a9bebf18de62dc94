"""What a primitive computes, as plain data. Equal problems may share one primitive."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """A dense operand, whose axes lie in memory in `order`, the outermost first."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    dtype: str = "f32"

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in elements."""
        sizes = [self.shape[axis] for axis in self.order]
        return tuple(math.prod(sizes[self.order.index(axis) + 1 :]) for axis in range(len(sizes)))


@dataclass(frozen=True)
class Function:
    """One of oneDNN's algorithms, with its parameters. As a post-op, a binary one takes an operand."""

    algorithm: str
    alpha: float = 0.0
    beta: float = 0.0

    @property
    def is_binary(self) -> bool:
        """Whether it combines two tensors."""
        return self.algorithm.startswith("binary")


@dataclass(frozen=True)
class Operation:
    """A problem without its sizes."""

    kind: str
    """"convolution", "deconvolution", "matmul", "softmax" (along axis 1), "eltwise" or "binary"."""
    roles: tuple[str, ...] = ()
    """Which of `header.ARGUMENTS` each operand is; weights come second. The operands of binary post-ops follow."""
    orders: tuple[tuple[int, ...], ...] = ()
    """The memory order of each operand."""
    function: Function | None = None
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    """As ONNX counts them: 1 is dense."""
    post_ops: tuple[Function, ...] = ()
    constant_weights: bool = False
    precision: str = "f32"
    """What the input and the weights are rounded to, where oneDNN can compute in that. Sums are always f32."""
    threads: int = 1
    """How many threads share the work. Each runs the primitive alone, on its own part."""


@dataclass(frozen=True)
class Problem:
    """An operation on operands of fixed sizes."""

    operation: Operation
    layouts: tuple[Layout, ...]
    padding: tuple[int, ...] = ()
    """Before each spatial axis, then after each."""
