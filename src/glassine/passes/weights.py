"""Let convolutions and matrix products take in the constant scales, shifts and padding around them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from glassine.dtypes import f16, f32, f64
from glassine.ir import Constant, Node, Value
from glassine.ops import Add, BatchNormalization, Conv, ConvTranspose, Div, Gemm, MatMul, Mul, Pad, Sub, Transpose
from glassine.ops.movement import pad_amounts
from glassine.ops.shapes import permutation
from glassine.passes.algebra import is_all
from glassine.passes.exactness import are_whole, sensitive_reader
from glassine.passes.folding import MAX_GROWTH
from glassine.passes.movement import same_shape
from glassine.rewrite import rule

_AFFINE = (BatchNormalization, Mul, Div, Add, Sub)
_MAX_SHIFT = 16
"""Moving a shift past a convolution costs the input about as many bits as the shift has before the point."""


@dataclass(frozen=True)
class _Affine:
    """`x * scale + shift`, with one entry of each for every channel. `None` is a scale of 1, or a shift of 0."""

    scale: np.ndarray | None
    shift: np.ndarray | None

    @property
    def is_exact_scale(self) -> bool:
        """Whether scaling rounds nothing, as by powers of two."""
        return self.scale is None or bool((np.abs(np.frexp(self.scale)[0]) % 0.5 == 0).all())

    def bias(self, before: np.ndarray | None, dtype: np.dtype) -> np.ndarray | None:
        """Return the bias that has this done to it."""
        if before is None:
            return None if self.shift is None else self.shift.astype(dtype)
        scaled = before.astype(np.float64) * (1 if self.scale is None else self.scale)
        return (scaled + (0 if self.shift is None else self.shift)).astype(dtype)


@rule(*_AFFINE, reach=3)
def fold_into_weights(node: Node) -> Value | str | None:
    """A constant scale and shift for each channel, after a layer with constant weights, is another such layer."""
    if (x := _variable(node)) is None:
        return None
    layer, bias = _layer_and_bias(x)
    if layer is None or x.dtype not in (f32, f64):  # narrower weights would round, or underflow, where no node does
        return None
    if layer is x.producer and layer.op is MatMul and node.op in (Add, Sub):
        return None  # this is the layer's bias
    weights = layer.inputs[1]
    if not x.has_one_use or not layer.output.has_one_use:
        return f"the result of {layer} is needed elsewhere too"
    if weights is None or weights.producer.op is not Constant or (bias is not None and bias.constant is None):
        return f"the weights of {layer} are not constants"
    with np.errstate(all="ignore"):
        affine = _as_affine(node, x, 1 if layer.op in (Conv, ConvTranspose) else x.rank - 1)
        if affine is None or weights.rank < 2:
            return f"it does not scale and shift each channel of {layer} by a constant"
        if reason := _rounding_matters(node, _filters(layer), affine.is_exact_scale):
            return reason
        scaled: Value | np.ndarray = weights
        if affine.scale is not None:
            if not weights.has_one_use and weights.producer.attributes["value"].nbytes > MAX_GROWTH:
                return f"the weights of {layer} are shared"
            scaled = _scale_weights(layer, weights.producer.attributes["value"], affine.scale)
        before = bias and bias.constant
        if before is not None and layer.op is Gemm:
            before = before * layer.attributes["beta"]
        shifted = affine.bias(before, x.dtype.numpy)
    if not _are_finite(scaled, shifted):
        return "the new weights would not be finite"
    if layer.op is MatMul:
        product = MatMul(layer.inputs[0], scaled)
        return product if shifted is None else product + shifted
    return layer.op(layer.inputs[0], scaled, shifted, **layer.attributes | ({"beta": 1.0} if layer.op is Gemm else {}))


@rule(Conv, reach=2)
def fold_input_into_weights(node: Node) -> Value | str | None:
    """A convolution can do the scaling of its input's channels itself, and the shifting too unless it pads."""
    image, weights, bias = (*node.inputs, None)[:3]
    if image is None or weights is None or (step := image.producer).op not in _AFFINE:
        return None
    if (x := _variable(step)) is None or x.dtype not in (f32, f64):
        return None
    if not image.has_one_use:
        return f"the result of {step} is needed elsewhere too"
    if weights.producer.op is not Constant or (bias is not None and bias.constant is None):
        return "its weights are not constants"
    w = weights.producer.attributes["value"]
    with np.errstate(all="ignore"):
        if (affine := _as_affine(step, x, 1)) is None or not w.size:
            return f"{step} does not scale and shift each channel by a constant"
        if affine.scale is not None and not weights.has_one_use and w.nbytes > MAX_GROWTH:
            return "its weights are shared"
        if reason := _rounding_matters(node, w, affine.is_exact_scale and affine.shift is None):
            return reason
        shifted = bias and bias.constant
        if affine.shift is not None:
            if node.attributes["auto_pad"].startswith("SAME") or any(node.attributes["pads"] or ()):
                return "its padding would be shifted too"
            if np.abs(affine.shift).max() > _MAX_SHIFT:
                return "so large a shift may centre the input, and without it the sums would lose precision"
            shift = (_by_tap(node, w, affine.shift) * w).reshape(len(w), -1).sum(1)
            shifted = _Affine(None, shift).bias(shifted, w.dtype)
        scaled = weights if affine.scale is None else _by_tap(node, w, affine.scale).astype(w.dtype) * w
    if not _are_finite(scaled, shifted):
        return "the new weights would not be finite"
    return Conv(x, scaled, shifted, **node.attributes)


@rule(Conv, reach=2)
def fold_pad_into_conv(node: Node) -> Value | str | None:
    """Zeros around the image are what a convolution's own padding adds."""
    padded = node.inputs[0]
    if padded is None or (pad := padded.producer).op is not Pad:
        return None
    x, pads, value, axes = (*pad.inputs, None, None)[:4]
    if x is None or pads is None or not x.has_shape or node.attributes["auto_pad"] not in ("NOTSET", "VALID"):
        return None
    if pad.attributes["mode"] != "constant" or (value is not None and not is_all(value, 0)):
        return f"{pad} adds something other than zeros"
    amounts = pad_amounts(x.tensor, pads.tensor, axes and axes.tensor)
    if amounts is None or amounts[:2] != ((0, 0), (0, 0)):
        return f"{pad} may pad the batch or the channels"
    added = [pair[side] for side in (0, 1) for pair in amounts[2:]]
    if not all(isinstance(amount, int) and amount >= 0 for amount in added):
        return f"{pad} may crop"
    own = (node.attributes["auto_pad"] == "NOTSET" and node.attributes["pads"]) or [0] * len(added)
    total = tuple(a + b for a, b in zip(added, own))
    return Conv(x, *node.inputs[1:], **node.attributes | {"auto_pad": "NOTSET", "pads": total})


@rule(lambda a, b, bias: MatMul(a, b) + bias)
def make_gemm(a: Value, b: Value, bias: Value, root: Node) -> Value | str | None:
    """A product of two matrices plus a bias that does not enlarge it is a Gemm."""
    if not all(x.has_shape for x in (a, b, bias)) or (a.rank, b.rank) != (2, 2) or a.dtype not in (f32, f64, f16):
        return "its operands are not two floating-point matrices"
    return (
        Gemm(a, b, bias) if root.output.shape == (a.shape[0], b.shape[1]) and bias.rank <= 2 else "the bias enlarges it"
    )


@rule(Gemm, reach=1)
def fold_transpose_into_gemm(node: Node) -> Value | None:
    """Gemm can read either matrix transposed."""
    inputs, attributes = list(node.inputs), dict(node.attributes)
    for index, flag in enumerate(("transA", "transB")):
        inner = node.inputs[index].producer  # type: ignore[union-attr]
        if inner.op is Transpose and permutation(inner.attributes["perm"], 2) == (1, 0):
            inputs[index], attributes[flag] = inner.inputs[0], int(not attributes[flag])
    return Gemm(*inputs, **attributes) if tuple(inputs) != node.inputs else None


def _rounding_matters(result: Node, filters: np.ndarray, keeps_sums_exact: bool) -> str | None:
    """Say why the model could tell that a fold moves a rounding, if it could."""
    if not keeps_sums_exact and are_whole(filters):
        return "the weights are whole numbers, whose sums must stay exact"
    reader = sensitive_reader(result.output)
    return f"the fold would move a rounding on the way to {reader}" if reader else None


def _filters(layer: Node) -> np.ndarray:
    """Return the weights with the outputs along the first axis."""
    weights = layer.input(1).array
    if layer.op is Conv or layer.attributes.get("transB"):
        return weights
    return np.moveaxis(weights, 1 if layer.op is ConvTranspose else -1, 0)


def _variable(node: Node) -> Value | None:
    """Return the one input of `node` that is not a constant, if there is just one and its rank is known."""
    found = [value for value in node.inputs if value is not None and value.constant is None]
    return found[0] if len(found) == 1 and found[0].has_shape else None


def _are_finite(*operands: Value | np.ndarray | None) -> bool:
    return all(np.isfinite(array).all() for array in operands if isinstance(array, np.ndarray))


def _by_tap(conv: Node, weights: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Arrange `vector`, which has an entry for each input channel, so that it broadcasts against `weights`."""
    groups = conv.attributes["group"]
    by_filter = np.repeat(vector.reshape(groups, -1), len(weights) // groups, axis=0)
    return by_filter.reshape(by_filter.shape + (1,) * (weights.ndim - 2))


def _layer_and_bias(x: Value) -> tuple[Node | None, Value | None]:
    """Find the layer that computes `x`. A MatMul's bias is the constant in an Add after it."""
    node = x.producer
    if node.op in (Conv, ConvTranspose, Gemm, MatMul):
        return node, (*node.inputs, None)[2]
    for product, bias in (node.inputs, node.inputs[::-1]) if node.op is Add else ():
        if product and bias and product.producer.op is MatMul and bias.constant is not None and same_shape(product, x):
            return product.producer, bias
    return None, None


def _as_affine(node: Node, x: Value, axis: int) -> _Affine | None:
    channels = x.shape[axis] if x.rank else None
    constants = [value.constant.astype(np.float64) for value in node.inputs if value and value.constant is not None]
    if not isinstance(channels, int) or not same_shape(x, node.output):
        return None
    if node.op is BatchNormalization:
        if node.inputs[0] is not x or axis != 1 or node.attributes["training_mode"] or len(node.outputs) > 1:
            return None
        gain, shift, mean, variance = constants
        scale = gain / np.sqrt(variance + node.attributes["epsilon"])
        return _Affine(scale, shift - mean * scale) if scale.shape == (channels,) else None
    (constant,) = constants
    aligned = (1,) * (x.rank - constant.ndim) + constant.shape
    if constant.size != aligned[axis]:
        return None
    vector, is_first = np.broadcast_to(constant.ravel(), channels), node.inputs[0] is x
    if node.op is Div:
        return _Affine(1 / vector, None) if is_first else None
    if node.op is Sub:
        return _Affine(None, -vector) if is_first else _Affine(-np.ones(channels), vector)
    return _Affine(vector, None) if node.op is Mul else _Affine(None, vector)


def _scale_weights(layer: Node, weights: np.ndarray, scale: np.ndarray) -> np.ndarray:
    scale = scale.astype(np.promote_types(weights.dtype, np.float32))
    if layer.op is ConvTranspose:  # its weights are [inputs, outputs of one group, ...]
        groups = layer.attributes["group"]
        scale = np.repeat(scale.reshape(groups, weights.shape[1]), len(weights) // groups, axis=0)
    if layer.op in (Conv, ConvTranspose) or layer.attributes.get("transB"):
        scale = scale.reshape(scale.shape + (1,) * (weights.ndim - scale.ndim))
    return (weights * scale).astype(weights.dtype, copy=False)
