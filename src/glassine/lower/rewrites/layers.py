"""Layers that exporters spell out, and that have a kernel as a whole."""

from __future__ import annotations

import numpy as np

from glassine import dims, ops
from glassine.dtypes import f32
from glassine.ir import Node, Value
from glassine.lower.obstacles import ports
from glassine.lower.operators import StandardizeGroups
from glassine.lower.promise import Rounding
from glassine.ops.nn.spelling import along, constant
from glassine.passes.algebra import is_all
from glassine.rewrite import RuleSet, rule


@rule(ops.Mul, reach=2)
def fuse_mish(node: Node) -> Value | None:
    """x · tanh(softplus(x)) takes one exponential, and no logarithm."""
    for port in (0, 1):
        x, gate = node.input(port), node.input(1 - port).producer
        if gate.op is ops.Tanh and (inner := gate.input(0).producer).op is ops.Softplus and inner.input(0) is x:
            return ops.Mish(x) if x.has_shape and x.dtype is f32 else None
    return None


@rule(ops.InstanceNormalization, ops.GroupNormalization, reach=1)
def standardize_groups(node: Node) -> Value | None:
    """Normalise an image as it lies. PyTorch makes each group of channels an instance, which would take two copies."""
    x, scale, bias = map(node.input, range(3))
    if not all(value.has_shape and value.dtype is f32 for value in ports(node)) or not isinstance(x.shape[1], int):
        return None
    groups, epsilon = node.attributes.get("num_groups", x.shape[1]), float(node.attributes["epsilon"])
    if x.rank < 3 or not x.shape[1]:
        return None
    if node.op is ops.GroupNormalization or (image := _before_grouping(x)) is None:
        return _affine(StandardizeGroups(x, groups=groups, epsilon=epsilon), scale, bias)
    y = StandardizeGroups(image, groups=groups, epsilon=epsilon)
    if scale.constant is None or bias.constant is None:
        return _affine(ops.Reshape(y, x.producer.input(1), **x.producer.attributes), scale, bias)
    (each,) = dims.fixed([image.shape[1] // groups])
    y = _affine(y, *(constant(np.repeat(value.array, each), y) for value in (scale, bias)))
    return ops.Reshape(y, x.producer.input(1), **x.producer.attributes)


def _before_grouping(x: Value) -> Value | None:
    """Return the image that was reshaped so that each channel of `x` holds some whole channels of it."""
    if x.producer.op is not ops.Reshape or x.producer.symbols or not (image := x.producer.input(0)).has_shape:
        return None
    is_image = image.rank >= 3 and image.shape[0] == x.shape[0] and isinstance(image.shape[1], int)
    return image if is_image and image.shape[1] != 0 and image.shape[1] % x.shape[1] == 0 else None


def _affine(x: Value, scale: Value, bias: Value) -> Value:
    x = x if is_all(scale, 1) else x * along(scale, 1, x.rank)
    return x if is_all(bias, 0) else x + along(bias, 1, x.rank)


def layers(rounding: Rounding) -> RuleSet:
    """Return the rules for such layers."""
    return RuleSet(rounding.guard(fuse_mish), standardize_groups)
