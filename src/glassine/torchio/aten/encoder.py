"""The one operator behind `nn.TransformerEncoderLayer` in inference, for which PyTorch has no decomposition."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

_PADDING_MASK = 1


def encoder_layer(
    x: Tensor, width: int, heads: int, qkv_weight: Tensor, qkv_bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    is_gelu: bool, norm_first: bool, epsilon: float, gain_1: Tensor, bias_1: Tensor, gain_2: Tensor, bias_2: Tensor,
    up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, down_bias: Tensor, mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:  # fmt: skip
    """Spell out `aten._transformer_encoder_layer_fwd`. Any element of `mask` but zero excludes a key."""
    if not x.is_cpu or x.is_nested:
        return NotImplemented
    if mask is not None:
        mask = mask[:, None, None] if mask_type == _PADDING_MASK else mask
        mask = torch.zeros_like(mask, dtype=x.dtype).masked_fill(mask != 0, -torch.inf)

    def attend(x: Tensor) -> Tensor:
        q, k, v = functional.linear(x, qkv_weight, qkv_bias).unflatten(-1, (3 * heads, -1)).transpose(1, 2).chunk(3, 1)
        attended, _ = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)
        return functional.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias)

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if is_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, up_weight, up_bias)), down_weight, down_bias)

    for block, gain, bias in ((attend, gain_1, bias_1), (feed_forward, gain_2, bias_2)):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], gain, bias, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], gain, bias, epsilon)
    return x
