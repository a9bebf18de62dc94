"""Views of constants are constants. They share the model's own memory until a kernel packs them."""

from __future__ import annotations

import numpy as np

from glassine import ops
from glassine.dtypes import DType, bf16, f16, f32, i8, i32, u8
from glassine.ir import Node, Value, building
from glassine.lower.operators import Widened
from glassine.lower.weights import array_of, is_constant, stored
from glassine.rewrite import rule

_VIEWS = (ops.Transpose, ops.Reshape, ops.Flatten, ops.Squeeze, ops.Unsqueeze, ops.Slice, ops.Split)
_PACKERS = (ops.MatMul, ops.Gemm, ops.Conv)
_WIDENINGS = {(f16, f32), (bf16, f32), (i8, f32), (u8, f32), (i8, i32), (u8, i32)}

_LEAST_BYTES = 1 << 16
"""A smaller constant is simply folded."""


def _is_large(x: Value) -> bool:
    return is_constant(x) and stored(x).nbytes >= _LEAST_BYTES


def widened(x: Value, to: DType) -> Value:
    """Return a constant in a type that holds all of its values. A large one is not converted yet."""
    assert x.graph is not None
    with building(x.graph):
        return Widened(value=stored(x), to=to) if _is_large(x) else x.graph.add_constant(stored(x).astype(to.numpy))


@rule(*_VIEWS, reach=1)
def view_constants(node: Node) -> tuple[Value | np.ndarray, ...] | None:
    """NumPy gives these as views, so tied weights stay one array and are packed once."""
    x, *others = node.inputs
    if x is None or not _is_large(x) or not all(other is None or other.constant is not None for other in others):
        return None
    if not all(value.has_shape and value.tensor.is_static for value in node.outputs):
        return None
    results = node.op.kernels["cpu"](stored(x), *(other and other.constant for other in others), **node.attributes)
    arrays = results if isinstance(results, tuple) else (results,)
    assert x.graph is not None
    constants = map(x.graph.add_constant, arrays)
    return tuple(widened(each, x.dtype) if x.producer.op is Widened else each for each in constants)


@rule(ops.Cast, reach=1)
def widen_constants(node: Node) -> Value | None:
    """A cast that loses nothing waits until the weights are packed."""
    x = node.input(0)
    return widened(x, node.output.dtype) if _is_large(x) and (x.dtype, node.output.dtype) in _WIDENINGS else None


@rule(Widened, reach=0)
def convert_constants(node: Node) -> np.ndarray | None:
    """A reader that does not pack them needs the converted elements, and may then be folded itself."""
    lazy = (user.op in _VIEWS or (user.op in _PACKERS and port == 1) for user, port in node.output.uses)
    return None if all(lazy) and not node.output.exports else array_of(node.output)
