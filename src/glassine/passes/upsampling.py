"""Mix channels before an image is enlarged, where it has fewer pixels. Feature pyramids and decoders do so after."""

from __future__ import annotations

import functools
import operator

import numpy as np

from glassine import dims
from glassine.dtypes import f32
from glassine.ir import Node, Value
from glassine.ops import Concat, Conv, Resize, Slice
from glassine.passes.exactness import PRODUCTS, are_whole, sensitive_reader
from glassine.rewrite import rule

_FEWEST_CHANNELS = 32
"""With fewer, the products that are saved cost less than enlarging and adding the results."""

_TYPICAL_SIZE = 512
_LONGEST_CHAIN = 16


@rule(Conv, reach=2)
def convolve_before_upsampling(node: Node) -> Value | str | None:
    """A pointwise convolution commutes with Resize, and of a Concat it is the sum of those of the parts."""
    image, weights, bias = node.input(0), node.input(1).constant, node.optional_input(2)
    if weights is None or not image.has_shape or not image.has_one_use or not _is_pointwise(node, weights):
        return None
    join = image.producer
    is_joined = join.op is Concat and join.attributes["axis"] % image.rank == 1
    parts = list(filter(None, join.inputs)) if is_joined else [image]
    if not any(map(_is_upsampled, parts)) or not all(isinstance(part.shape[1], int) for part in parts):
        return None
    if reader := sensitive_reader(node.output):
        return f"it would move a rounding on the way to {reader}"
    if are_whole(weights):
        return "the weights are whole numbers, whose sums must stay exact"

    blocks = np.split(weights, np.cumsum(dims.fixed([part.shape[1] for part in parts[:-1]]), dtype=int), axis=1)
    early = [(part.producer, block) for part, block in zip(parts, blocks) if _is_upsampled(part)]
    late = [(part, block) for part, block in zip(parts, blocks) if not _is_upsampled(part)]
    terms: list[Value] = []
    for resize, block in early:
        terms.append(_resized_like(resize, Conv(resize.input(0), block.copy(), None if late or terms else bias)))
    if late:
        rest = late[0][0] if len(late) == 1 else Concat(*(part for part, _ in late), axis=1)
        terms.append(Conv(rest, np.concatenate([block for _, block in late], 1), bias))
    return functools.reduce(operator.add, terms)


def _is_pointwise(conv: Node, weights: np.ndarray) -> bool:
    attributes = conv.attributes
    is_plain = (
        attributes["group"] == 1 and set(attributes["strides"] or ()) <= {1} and not any(attributes["pads"] or ())
    )
    return is_plain and conv.output.dtype is f32 and set(weights.shape[2:]) == {1}


def _is_upsampled(part: Value) -> bool:
    """Say whether `part` is an image with at least twice the pixels, each a weighted mean of the old ones."""
    node = part.producer
    if node.op is not Resize or not part.has_one_use or not part.has_shape or node.symbols:
        return False
    x, attributes, scales = node.input(0), node.attributes, node.optional_input(2)
    if attributes["coordinate_transformation_mode"] == "tf_crop_and_resize" or attributes["axes"] is not None:
        return False
    if attributes["keep_aspect_ratio_policy"] != "stretch" or x.shape[:2] != part.shape[:2]:
        return False
    if scales is not None and (scales.constant is None or (scales.constant[:2] != 1).any()):
        return False
    if attributes["mode"] != "nearest" and not _follows_product(x):
        return False  # a no-data marker could overflow in the product, and then spoil pixels that give it no weight
    before, after = (dims.estimate(value.tensor.size, _TYPICAL_SIZE) for value in (x, part))
    return isinstance(x.shape[1], int) and x.shape[1] >= _FEWEST_CHANNELS and after >= 2 * before > 0


def _follows_product(x: Value) -> bool:
    for _ in range(_LONGEST_CHAIN):
        if x.producer.op.name in PRODUCTS:
            return True
        variables = [value for value in x.producer.inputs if value and value.has_shape and value.constant is None]
        if not variables:
            break
        x = variables[0]
    return False


def _resized_like(resize: Node, x: Value) -> Value:
    """Do to `x`, which has other channels, what `resize` does to its input."""
    sizes = resize.optional_input(3)
    if sizes is None or sizes.tensor.size == 0:
        return Resize(x, *resize.inputs[1:], **resize.attributes)
    spatial = Slice(sizes, np.array([2]), np.array([x.rank]))
    return Resize(x, None, None, spatial, **resize.attributes | {"axes": tuple(range(2, x.rank))})
