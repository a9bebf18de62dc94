"""Recommenders, and models of tables and time series."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from benchmarks.architectures.layers import Apply, Residual, SelfAttention
from benchmarks.feeds import VOCABULARY


def _mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))


class _Embeddings(nn.ModuleList):
    """A table for each column."""

    def __init__(self, columns: int, width: int) -> None:
        super().__init__(nn.Embedding(VOCABULARY, width) for _ in range(columns))

    def forward(self, categories: Tensor) -> list[Tensor]:
        return [table(categories[:, column]) for column, table in enumerate(self)]


class _Dlrm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embeddings, self.bottom = _Embeddings(26, 64), _mlp(13, 512, 256, 64)
        self.top = nn.Sequential(_mlp(64 + 351, 512, 512, 256), nn.Linear(256, 1), nn.Sigmoid())
        self.register_buffer("pairs", torch.tril_indices(27, 27, -1))

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        dense = self.bottom(numbers)
        vectors = torch.stack([dense, *self.embeddings(categories)], 1)
        products = vectors @ vectors.transpose(1, 2)
        return self.top(torch.cat([dense, products[:, self.pairs[0], self.pairs[1]]], 1))


def dlrm() -> nn.Module:
    """DLRM, with Criteo's columns."""
    return _Dlrm()


class _Dcn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = 13 + 26 * 16
        self.embeddings, self.deep, self.out = _Embeddings(26, 16), _mlp(width, 768, 768), nn.Linear(width + 768, 1)
        self.crosses = nn.ModuleList(nn.Linear(width, width) for _ in range(2))

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        x = first = torch.cat([numbers, *self.embeddings(categories)], 1)
        for cross in self.crosses:
            x = first * cross(x) + x
        return self.out(torch.cat([x, self.deep(first)], 1)).sigmoid()


def dcn() -> nn.Module:
    """The Deep & Cross Network, version 2."""
    return _Dcn()


class _SasRec(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.items, self.positions = nn.Embedding(VOCABULARY, 64), nn.Embedding(200, 64)
        self.blocks = nn.Sequential()
        for _ in range(2):
            self.blocks.append(Residual(nn.LayerNorm(64), SelfAttention(64, 2, causal=True)))
            self.blocks.append(Residual(nn.LayerNorm(64), _mlp(64, 256), nn.Linear(256, 64)))
        self.blocks.append(nn.LayerNorm(64))

    def forward(self, ids: Tensor) -> Tensor:
        x = (self.items(ids) + self.positions(torch.arange(ids.shape[1]))) * (ids != 0)[..., None]
        return self.blocks(x)[:, -1] @ self.items.weight.T


def sasrec() -> nn.Module:
    """SASRec, which scores every item as the next of a sequence."""
    return _SasRec()


class _FeatureTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(14, 192)), nn.Parameter(torch.empty(14, 192))
        self.summary, self.embeddings = nn.Parameter(torch.empty(1, 1, 192)), _Embeddings(8, 192)
        self.blocks, self.out = nn.Sequential(), nn.Sequential(nn.LayerNorm(192), nn.ReLU(), nn.Linear(192, 2))
        for _ in range(2):
            gate = Apply(lambda x: x[..., :256] * x[..., 256:].relu())
            self.blocks.append(Residual(nn.LayerNorm(192), SelfAttention(192, 8)))
            self.blocks.append(Residual(nn.LayerNorm(192), nn.Linear(192, 512), gate, nn.Linear(256, 192)))

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        columns = numbers[..., None] * self.weight + self.bias, torch.stack(self.embeddings(categories), 1)
        return self.out(self.blocks(torch.cat([self.summary.expand(numbers.shape[0], -1, -1), *columns], 1))[:, 0])


def ft_transformer() -> nn.Module:
    """FT-Transformer, with a token for each column."""
    return _FeatureTransformer()


class _TabularResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        blocks = (Residual(nn.BatchNorm1d(256), nn.Linear(256, 512), nn.Mish(), nn.Linear(512, 256)) for _ in range(3))
        head = nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 7), nn.Softmax(1)
        self.embeddings, self.layers = _Embeddings(4, 8), nn.Sequential(nn.Linear(54 + 32, 256), *blocks, *head)

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        return self.layers(torch.cat([numbers, *self.embeddings(categories)], 1))


def tabular_resnet() -> nn.Module:
    """A residual network for tables."""
    return _TabularResNet()


class _NBeats(nn.ModuleList):
    def __init__(self) -> None:
        super().__init__(nn.Sequential(_mlp(168, 512, 512, 512, 512), nn.Linear(512, 168 + 24)) for _ in range(3))

    def forward(self, history: Tensor) -> Tensor:
        rest, forecast = history.flip(1), history[:, -1:]
        for block in self:
            explained, part = block(rest).split([168, 24], 1)
            rest, forecast = rest - explained, forecast + part
        return forecast


def nbeats() -> nn.Module:
    """N-BEATS, which forecasts a day from a week of hours."""
    return _NBeats()


ARCHITECTURES = (dlrm, dcn, sasrec, ft_transformer, tabular_resnet, nbeats)
