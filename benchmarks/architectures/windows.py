"""Models whose convolutions have unusual windows: dilated, three-dimensional, long, strided or mostly padding."""

import itertools

import torch
from torch import Tensor, nn

from benchmarks.architectures.layers import Apply, Library, Residual, conv_norm, swap


class _Branches(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], 1)


def _unit(inputs: int, outputs: int, *window: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    """A padded convolution over as many axes as its window has, with its normalisation and ReLU."""
    kinds = (nn.Conv1d, nn.BatchNorm1d), (nn.Conv2d, nn.BatchNorm2d), (nn.Conv3d, nn.BatchNorm3d)
    conv, norm = kinds[len(window) - 1]
    margins = tuple(taps // 2 * dilation for taps in window)
    return nn.Sequential(conv(inputs, outputs, window, stride, margins, dilation, bias=False), norm(outputs), nn.ReLU())


def deeplab() -> nn.Module:
    """DeepLabV3's pyramid of dilated convolutions, on a plain trunk."""
    widths = 3, 32, 64, 160, 480
    trunk = (_unit(inputs, outputs, 3, 3, stride=2) for inputs, outputs in itertools.pairwise(widths))
    pyramid = _Branches([_unit(480, 256, 1, 1), *(_unit(480, 256, 3, 3, dilation=rate) for rate in (12, 24, 36))])
    head = _unit(1024, 256, 1, 1), nn.Conv2d(256, 21, 1), nn.Upsample(scale_factor=4, mode="bilinear")
    return nn.Sequential(*trunk, pyramid, *head)


def video_resnet() -> nn.Module:
    """The first stages of R3D-18. The images of a batch are the frames of one clip."""
    blocks = [Residual(_unit(width, width, 3, 3, 3), _unit(width, width, 3, 3, 3)) for width in (64, 128)]
    stem = Apply(lambda frames: frames.transpose(0, 1)[None]), nn.Conv3d(3, 64, (3, 7, 7), (1, 2, 2), (1, 3, 3))
    head = Apply(lambda x: x.mean((2, 3, 4))), nn.Linear(128, 400)
    return nn.Sequential(*stem, nn.ReLU(), blocks[0], _unit(64, 128, 3, 3, 3, stride=2), blocks[1], *head)


def small_image_resnet() -> nn.Module:
    """ResNet-18, for images so small that its last stage has one pixel."""
    sizes = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
    return Library("ResNetForImageClassification", "logits", num_labels=10, **sizes)


def inception() -> nn.Module:
    """The middle of Inception-v3, where a window of 7 by 7 is a row and then a column."""

    def block() -> nn.Module:
        factored = nn.Sequential(_unit(384, 128, 1, 1), _unit(128, 128, 1, 7), _unit(128, 128, 7, 1))
        pooled = nn.Sequential(nn.AvgPool2d(3, 1, 1), _unit(384, 128, 1, 1))
        return _Branches([_unit(384, 128, 1, 1), factored, pooled])

    stem = conv_norm(3, 32, 3, 2), nn.MaxPool2d(3, 2), _unit(32, 96, 3, 3, stride=2), _unit(96, 384, 3, 3, stride=2)
    return nn.Sequential(*stem, block(), block(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(384, 1000))


def quartznet() -> nn.Module:
    """QuartzNet, whose depthwise windows span up to 75 frames."""
    layers = (
        nn.Sequential(nn.Conv1d(inputs, inputs, taps, padding=taps // 2, groups=inputs), _unit(inputs, outputs, 1))
        for inputs, outputs, taps in ((64, 256, 33), (256, 256, 39), (256, 512, 51), (512, 512, 75))
    )
    return nn.Sequential(swap(), *layers, nn.Conv1d(512, 29, 1), nn.LogSoftmax(1))


def dcgan() -> nn.Module:
    """DCGAN's generator."""
    layers = [Apply(lambda z: z[:, :, None, None]), nn.ConvTranspose2d(100, 256, 4)]
    for inputs, outputs in (256, 128), (128, 64), (64, 3):
        layers += [nn.BatchNorm2d(inputs), nn.ReLU(), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)]
    return nn.Sequential(*layers, nn.Tanh())


ARCHITECTURES = deeplab, video_resnet, small_image_resnet, inception, quartznet, dcgan
