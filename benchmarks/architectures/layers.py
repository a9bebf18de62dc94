"""Pieces that several architectures share."""

from collections.abc import Callable

import transformers
from torch import Tensor, nn


class Library(nn.Module):
    """A model of `transformers`, built from its configuration, with tensors in and out."""

    def __init__(self, architecture: str, *outputs: str, **settings: object) -> None:
        super().__init__()
        kind = getattr(transformers, architecture)
        self.model, self.outputs = kind(kind.config_class(**settings)), outputs or ("last_hidden_state",)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run it on its main input, and on an attention mask if there is one."""
        results = self.model(**dict(zip((self.model.main_input_name, "attention_mask"), inputs)))
        return tuple(getattr(results, name) for name in self.outputs)


class Residual(nn.Sequential):
    """Layers whose result is added to their input."""

    def forward(self, x: Tensor) -> Tensor:
        """x + layers(x)."""
        return x + super().forward(x)


class Apply(nn.Module):
    """A function as a layer."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        """function(x)."""
        return self.function(x)


def swap() -> nn.Module:
    """Exchange axes 1 and 2."""
    return Apply(lambda x: x.transpose(1, 2))


def conv_norm(inputs: int, outputs: int, window: int = 1, stride: int = 1, groups: int = 1) -> nn.Sequential:
    """A padded convolution and its batch normalisation."""
    conv = nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class SelfAttention(nn.Module):
    """Attention with one projection for queries, keys and values."""

    def __init__(self, width: int, heads: int, *, causal: bool = False) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.heads, self.causal = heads, causal

    def forward(self, x: Tensor) -> Tensor:
        """Attend along axis 1."""
        batch, length, width = x.shape
        q, k, v = self.qkv(x).reshape(batch, length, 3, self.heads, width // self.heads).permute(2, 0, 3, 1, 4).unbind()
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).reshape(batch, length, width))
