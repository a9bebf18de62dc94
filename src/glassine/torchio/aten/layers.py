"""Products, convolutions, attention, norms and pools: the operators that have fused kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from glassine import ops
from glassine.dtypes import f32
from glassine.ir import Value
from glassine.torchio.aten.elementwise import scaled
from glassine.torchio.aten.table import Call, cast, fixed, require, reshape, size, translates, vector


def _unflattened(x: Value, kept: int) -> Value:
    """Return what `x` was before a reshape merged all but its last `kept` axes."""
    source = x
    while source.producer.op is ops.Reshape:
        source = source.producer.input(0)
        if source.rank > x.rank and source.shape[-kept:] == x.shape[-kept:]:
            return source
    return x


@translates("mm")
def _mm(call: Call, a: Value, b: Value) -> Value:
    # PyTorch flattens the batch around a product. Undoing that lets the neighbouring nodes fuse with it.
    return reshape(_unflattened(a, 1) @ b, call.shape)


@translates("addmm")
def _addmm(call: Call, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    product = scaled((_unflattened(a, 1) if bias.rank < 2 else a) @ b, alpha)
    return reshape(product if beta == 0 else product + scaled(bias, beta), call.shape)


@translates("bmm")
def _bmm(call: Call, a: Value, b: Value) -> Value:
    whole_a, whole_b = _unflattened(a, 2), _unflattened(b, 2)
    return reshape(whole_a @ whole_b, call.shape) if whole_a.shape[:-2] == whole_b.shape[:-2] else a @ b


@translates("convolution")
def _convolution(
    call: Call, x: Value, w: Value, bias: Value | None, strides: Any, pads: Any, dilations: Any, transposed: bool,
    extra: Any, groups: int,
) -> Value:  # fmt: skip
    strides, pads, dilations, extra = (fixed(numbers, w.rank - 2) for numbers in (strides, pads, dilations, extra))
    settings = {"strides": strides, "pads": pads * 2, "dilations": dilations, "group": fixed([groups])[0]}
    if transposed:
        return ops.ConvTranspose(x, w, bias, output_padding=extra, **settings)
    return ops.Conv(x, w, bias, **settings)


@translates("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    call: Call, q: Value, k: Value, v: Value, dropout: float, is_causal: bool, mask: Value | None, scale: float | None
) -> Value:
    require(not dropout, "it drops weights at random")
    if mask is not None and mask.shape[-1] == 1:  # Attention would pad such a mask
        mask = ops.Expand(mask, vector([size(k, 2)]))
    return ops.Attention(q, k, v, mask, is_causal=int(is_causal), scale=scale)


def _or_filled(given: Value | None, x: Value, fill: int, shape: list[Any]) -> Value:
    return ops.Expand(cast(fill, x.dtype), vector(shape)) if given is None else cast(given, x.dtype)


@translates("native_layer_norm")
def _layer_norm(call: Call, x: Value, shape: Any, gain: Value | None, bias: Value | None, epsilon: float) -> Value:
    require(x.dtype is f32, "it normalises in double precision")
    return ops.LayerNormalization(x, _or_filled(gain, x, 1, shape), bias, axis=-len(shape), epsilon=epsilon)


@translates("native_group_norm")
def _group_norm(call: Call, x: Value, gain: Value | None, bias: Value | None, *settings: Any) -> Value:
    require(x.dtype is f32, "it normalises in double precision")
    _, channels, _, groups, epsilon = settings
    gain, bias = _or_filled(gain, x, 1, [channels]), _or_filled(bias, x, 0, [channels])
    return ops.GroupNormalization(x, gain, bias, num_groups=groups, epsilon=epsilon)


@translates("_native_batch_norm_legit_no_training")
def _batch_norm(
    call: Call, x: Value, gain: Value | None, bias: Value | None, mean: Value, variance: Value, _: float, epsilon: float
) -> Value:
    gain, bias = _or_filled(gain, x, 1, [size(x, 1)]), _or_filled(bias, x, 0, [size(x, 1)])
    return ops.BatchNormalization(x, gain, bias, mean, variance, epsilon=epsilon)


@translates("_native_batch_norm_legit.no_stats")
def _instance_norm(
    call: Call, x: Value, gain: Value | None, bias: Value | None, training: bool, _: float, epsilon: float
) -> Value:
    """PyTorch spells an instance norm as the batch norm of one sample."""
    require(training and x.shape[0] == 1 and x.rank > 2, "it normalises over the batch")
    gain, bias = _or_filled(gain, x, 1, [size(x, 1)]), _or_filled(bias, x, 0, [size(x, 1)])
    return ops.InstanceNormalization(x, gain, bias, epsilon=epsilon)


def _batched(x: Value, axes: int, pool: Callable[[Value], Value]) -> Value:
    """Apply `pool` to `x`, which has `axes` spatial axes and may lack a batch axis."""
    return pool(x) if x.rank == axes + 2 else ops.Squeeze(pool(ops.Unsqueeze(x, [0])), [0])


def _window(axes: int, window: Any, strides: Any, pads: Any, ceil: bool) -> dict[str, Any]:
    window, strides, pads = (fixed(numbers, axes) for numbers in (window, strides or window, pads))
    return {"kernel_shape": window, "strides": strides, "pads": pads * 2, "ceil_mode": int(ceil)}


def _max_pool(axes: int) -> Callable[..., Value]:
    def translation(call: Call, x: Value, window: Any, strides: Any, pads: Any, dilations: Any, ceil: bool) -> Value:
        settings = _window(axes, window, strides, pads, ceil)
        return _batched(x, axes, lambda x: ops.MaxPool(x, dilations=fixed(dilations, axes), **settings))

    return translation


def _average_pool(axes: int) -> Callable[..., Value]:
    def translation(
        call: Call, x: Value, window: Any, strides: Any, pads: Any, ceil: bool, counts_pads: bool, divisor: int | None
    ) -> Value:
        require(divisor is None, "it has a divisor of its own")
        settings = _window(axes, window, strides, pads, ceil)
        return _batched(x, axes, lambda x: ops.AveragePool(x, count_include_pad=int(counts_pads), **settings))

    return translation


for _axes in (2, 3):
    translates(f"max_pool{_axes}d_with_indices")(_max_pool(_axes))
    translates(f"avg_pool{_axes}d")(_average_pool(_axes))


@translates("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average_pool(call: Call, x: Value, sizes: list[Any]) -> Value:
    sizes = fixed(sizes)
    require(all(sizes), "its result is empty")
    lengths = x.shape[-len(sizes) :]
    window = [length // new for length, new in zip(lengths, sizes) if isinstance(length, int) and length % new == 0]
    require(len(window) == len(sizes), "its windows may differ in size")
    return _batched(x, len(sizes), lambda x: ops.AveragePool(x, kernel_shape=window, strides=window))
