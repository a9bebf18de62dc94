"""Read the experimental operators that ONNX dropped at opset 10, and that ONNX Runtime still runs, as standard ones."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from glassine.dtypes import TensorType
from glassine.errors import SchemaError, ShapeError
from glassine.ir import Value
from glassine.onnxio.upgrade import Call, ints

_LARGEST_CROP = 1 << 24


def _input(call: Call) -> Value:
    if len(call.inputs) != 1 or call.outputs > 1:
        raise SchemaError(f"it takes one input and gives one output, not {len(call.inputs)} and {call.outputs}")
    return call.inputs[0]


def _image(call: Call) -> Value:
    x = _input(call)
    if x.has_shape and x.rank != 4:
        raise ShapeError(f"its input must have 4 axes, not {x.rank}")
    return x


def _number(call: Call, name: str, default: float | None = None) -> Value | np.ndarray:
    """Return an attribute as a scalar of the input's dtype."""
    number = call.attributes.get(name, default)
    if not isinstance(number, int | float):
        raise SchemaError(f'its attribute "{name}" must be a number, not {number!r}')
    return call.like_input(number)


def _scale(call: Call) -> Value:
    """scale * x."""
    return call.emit("Mul", _input(call), _number(call, "scale", 1.0))


def _affine(call: Call) -> Value:
    """alpha * x + beta."""
    return call.emit("Add", call.emit("Mul", _input(call), _number(call, "alpha", 1.0)), _number(call, "beta", 0.0))


def _scaled(activation: str) -> Callable[[Call], Value]:
    """Return the reader of alpha * activation(beta * x)."""

    def read(call: Call) -> Value:
        inner = call.emit("Mul", _input(call), _number(call, "beta"))
        return call.emit("Mul", call.emit(activation, inner), _number(call, "alpha"))

    return read


def _image_scaler(call: Call) -> Value:
    """scale * x + bias, with one bias for each channel."""
    x, bias = _image(call), np.array(call.attributes.get("bias", ()), np.float32).reshape(-1, 1, 1)
    if not bias.size:
        return _scale(call)
    if x.has_shape and isinstance(x.shape[1], int) and x.shape[1] != len(bias):
        raise ShapeError(f"its bias has {len(bias)} entries, but its input has {x.shape[1]} channels")
    typed = bias.astype(x.dtype.numpy) if isinstance(x.type, TensorType) else call.emit("CastLike", bias, x)
    return call.emit("Add", _scale(call), typed)


def _crop(call: Call) -> Value:
    """Cut off `border` (left, top, right, bottom), or keep `scale` (height, width) from its top left corner."""
    x, border, kept = _image(call), call.attributes.get("border", ()), call.attributes.get("scale", ())
    if len(border) != 4 or len(kept) not in (0, 2) or not all(0 <= n <= _LARGEST_CROP for n in (*border, *kept)):
        raise SchemaError(f"it needs a border of 4 sizes and a scale of 2 or none, not {list(border)} and {list(kept)}")
    left, top, right, bottom = border
    # Unlike Slice, these two refuse to reach beyond the image.
    if not kept:
        return call.emit("Pad", x, -ints(0, 0, top, left, 0, 0, bottom, right))
    rows = call.emit("Gather", x, np.arange(top, top + kept[0], dtype=np.int64), axis=2)
    return call.emit("Gather", rows, np.arange(left, left + kept[1], dtype=np.int64), axis=3)


def _dynamic_slice(call: Call) -> Value:
    """Slice without steps, from before its bounds were inputs."""
    if len(call.inputs) not in (3, 4):
        raise SchemaError(f"it has {len(call.inputs)} inputs, but takes 3 to 4")
    return call.emit("Slice", *call.inputs)


EXPERIMENTAL: dict[str, Callable[[Call], Value]] = {
    "Affine": _affine,
    "Crop": _crop,
    "DynamicSlice": _dynamic_slice,
    "ImageScaler": _image_scaler,
    "ParametricSoftplus": _scaled("Softplus"),
    "Scale": _scale,
    "ScaledTanh": _scaled("Tanh"),
}
"""For each operator, the function that adds the standard nodes for a call of it and returns their result."""
