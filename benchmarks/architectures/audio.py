"""Models of speech."""

import torch
import transformers
from torch import Tensor, nn

from benchmarks.architectures.layers import Apply, Library, Residual, swap


class _RelativeAttention(nn.Module):
    """The attention of Transformer-XL, which shifts each row of the scores for positions into place."""

    def __init__(self, width: int, heads: int, longest: int = 1000) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.position = nn.Linear(width, width, bias=False)
        self.content_bias, self.position_bias = (nn.Parameter(torch.empty(heads, 1, width // heads)) for _ in range(2))
        angles = torch.arange(longest - 1, -longest, -1)[:, None] * 1e4 ** (-torch.arange(0, width, 2) / width)
        self.register_buffer("table", torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[None])
        self.heads, self.longest = heads, longest

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        depth = width // self.heads
        positions = self.position(self.table[:, self.longest - length : self.longest + length - 1])
        projected = self.q(x), self.k(x), self.v(x), positions
        q, k, v, p = (each.unflatten(2, (self.heads, depth)).transpose(1, 2) for each in projected)
        relative = nn.functional.pad((q + self.position_bias) @ p.transpose(2, 3), (1, 0))
        relative = relative.view(batch, self.heads, -1, length)[:, :, 1:].reshape(batch, self.heads, length, -1)
        scores = ((q + self.content_bias) @ k.transpose(2, 3) + relative[..., :length]) / depth**0.5
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, length, width))


def conformer() -> nn.Module:
    """A whole Conformer for CTC: 12 blocks of width 256, after subsampling by four."""
    width = 256

    def half_step() -> nn.Module:
        layers = nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
        return Residual(nn.LayerNorm(width), *layers, Apply(lambda x: 0.5 * x))

    def convolution() -> nn.Module:
        gate = nn.Conv1d(width, 2 * width, 1), nn.GLU(1)
        depthwise = nn.Conv1d(width, width, 31, padding=15, groups=width), nn.BatchNorm1d(width), nn.SiLU()
        return Residual(nn.LayerNorm(width), swap(), *gate, *depthwise, nn.Conv1d(width, width, 1), swap())

    layers = [
        Apply(lambda x: x[:, None]),
        nn.Conv2d(1, width, 3, 2),
        nn.ReLU(),
        nn.Conv2d(width, width, 3, 2),
        nn.ReLU(),
    ]
    layers += [swap(), nn.Flatten(2), nn.Linear(19 * width, width)]
    for _ in range(12):
        attention = Residual(nn.LayerNorm(width), _RelativeAttention(width, 4))
        layers += [half_step(), attention, convolution(), half_step(), nn.LayerNorm(width)]
    return nn.Sequential(*layers, nn.Linear(width, 1024), nn.LogSoftmax(-1))


def _tdnn(inputs: int, outputs: int, window: int = 1, dilation: int = 1) -> nn.Module:
    conv = nn.Conv1d(inputs, outputs, window, padding=dilation * (window // 2), dilation=dilation)
    return nn.Sequential(conv, nn.ReLU(), nn.BatchNorm1d(outputs))


class _Res2Block(nn.Module):
    def __init__(self, dilation: int) -> None:
        super().__init__()
        self.first, self.last = _tdnn(512, 512), _tdnn(512, 512)
        self.scales = nn.ModuleList(_tdnn(64, 64, 3, dilation) for _ in range(7))
        self.gate = nn.Sequential(nn.Conv1d(512, 128, 1), nn.ReLU(), nn.Conv1d(128, 512, 1), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).split(64, 1))
        for i, scale in enumerate(self.scales, 1):
            parts[i] = scale(parts[i] + parts[i - 1] if i > 1 else parts[i])
        y = self.last(torch.cat(parts, 1))
        return x + y * self.gate(y.mean(2, keepdim=True))


class _Ecapa(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.first, self.second = _tdnn(80, 512, 5), _Res2Block(2), _Res2Block(3)
        self.merge, self.out = _tdnn(1024, 1536), nn.Sequential(nn.BatchNorm1d(3072), nn.Linear(3072, 192))
        self.attention = nn.Sequential(_tdnn(1536, 128), nn.Tanh(), nn.Conv1d(128, 1536, 1), nn.Softmax(2))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(self.stem(x.transpose(1, 2)))
        x = self.merge(torch.cat([x, self.second(x)], 1))
        weights = self.attention(x)
        mean = (weights * x).sum(2)
        deviation = (weights * (x - mean[..., None]) ** 2).sum(2).clamp(1e-6).sqrt()
        return self.out(torch.cat([mean, deviation], 1))


def ecapa() -> nn.Module:
    """ECAPA-TDNN, which embeds speakers."""
    return _Ecapa()


def hifigan() -> nn.Module:
    """The HiFi-GAN vocoder of SpeechT5."""
    settings = {"resblock_kernel_sizes": [3, 7], "resblock_dilation_sizes": [[1], [3]]}
    return transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig(**settings))


class _GlobalNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain, self.bias = nn.Parameter(torch.empty(width, 1)), nn.Parameter(torch.empty(width, 1))

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean((1, 2), keepdim=True)
        return self.gain * centred / (centred.pow(2).mean((1, 2), keepdim=True) + 1e-8).sqrt() + self.bias


class _TasNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def block(dilation: int) -> nn.Module:
            depthwise = nn.Conv1d(512, 512, 3, padding=dilation, dilation=dilation, groups=512)
            layers = nn.Conv1d(128, 512, 1), nn.PReLU(), _GlobalNorm(512), depthwise, nn.PReLU(), _GlobalNorm(512)
            return Residual(*layers, nn.Conv1d(512, 128, 1))

        self.encoder, self.decoder = nn.Conv1d(1, 512, 16, 8), nn.ConvTranspose1d(512, 1, 16, 8)
        layers = _GlobalNorm(512), nn.Conv1d(512, 128, 1), *map(block, (1, 8, 64))
        self.masks = nn.Sequential(*layers, nn.PReLU(), nn.Conv1d(128, 1024, 1), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        encoded = self.encoder(x[:, None]).relu()
        sources = self.masks(encoded).unflatten(1, (2, 512)) * encoded[:, None]
        return self.decoder(sources.flatten(0, 1)).reshape(x.shape[0], 2, -1)


def tasnet() -> nn.Module:
    """Conv-TasNet, which separates two speakers."""
    return _TasNet()


def wavlm() -> nn.Module:
    """WavLM Base."""
    return Library("WavLMModel", num_hidden_layers=2)


class _Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.recurrent = nn.Linear(161, 400), nn.GRU(400, 400, 2, batch_first=True)
        layers = nn.Linear(400, 600), nn.ReLU(), nn.Linear(600, 600), nn.ReLU(), nn.Linear(600, 161)
        self.gains = nn.Sequential(*layers, nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return self.gains(self.recurrent(self.first(x).relu())[0])


def gru_denoiser() -> nn.Module:
    """NSNet2, which suppresses noise."""
    return _Denoiser()


ARCHITECTURES = (conformer, ecapa, hifigan, tasnet, wavlm, gru_denoiser)
