"""Image models."""

import torch
from torch import Tensor, nn

from benchmarks.architectures.layers import Apply, Library, Residual, SelfAttention, conv_norm, swap


def _classifier(family: str, **settings: object) -> nn.Module:
    return Library(f"{family}ForImageClassification", "logits", num_labels=1000, **settings)


def _head(width: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]


def mobilenetv2() -> nn.Module:
    """The whole of MobileNetV2."""
    return _classifier("MobileNetV2", tf_padding=False)


def convnext() -> nn.Module:
    """ConvNeXt-T."""
    return _classifier("ConvNext", depths=[1, 1, 2, 1])


def swin() -> nn.Module:
    """Swin-T. The second stage has a block with shifted windows."""
    return _classifier("Swin", depths=[1, 2, 1, 1])


def efficientnet() -> nn.Module:
    """EfficientNet-B0."""
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280}
    return _classifier("EfficientNet", num_block_repeats=[1, 2, 1, 1, 2, 1, 1], **sizes)


def regnet() -> nn.Module:
    """RegNetY-800MF."""
    return _classifier("RegNet", depths=[1, 1, 2, 1], hidden_sizes=[64, 128, 320, 768], groups_width=16)


def segformer() -> nn.Module:
    """SegFormer-B0 with its decoder."""
    return Library("SegformerForSemanticSegmentation", "logits", depths=[1, 1, 1, 1], num_labels=150)


def mobilevit() -> nn.Module:
    """MobileViT-XS."""
    model = _classifier("MobileViT", hidden_sizes=[96, 120, 144], neck_hidden_sizes=[16, 32, 48, 64, 80, 96, 384])
    for name, module in list(model.named_modules()):
        if name.endswith(".transformer"):
            del module.layer[1:]
    return model


def poolformer() -> nn.Module:
    """PoolFormer-S12."""
    return _classifier("PoolFormer", depths=[1, 1, 2, 1])


class _ShuffleUnit(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half, stride = outputs // 2, 1 if inputs == outputs else 2
        self.left = None
        if stride == 2:
            self.left = nn.Sequential(conv_norm(inputs, inputs, 3, 2, inputs), conv_norm(inputs, half), nn.ReLU())
        first = conv_norm(inputs if stride == 2 else half, half)
        self.right = nn.Sequential(
            first, nn.ReLU(), conv_norm(half, half, 3, stride, half), conv_norm(half, half), nn.ReLU()
        )

    def forward(self, x: Tensor) -> Tensor:
        left, right = x.chunk(2, 1) if self.left is None else (self.left(x), x)
        x = torch.cat([left, self.right(right)], 1)
        batch, channels, height, width = x.shape
        return x.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(batch, channels, height, width)


def shufflenet() -> nn.Module:
    """ShuffleNetV2 1.0x."""
    widths = [24, 116, 116, 232, 232, 232, 464, 464]
    stem = [conv_norm(3, 24, 3, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*stem, *map(_ShuffleUnit, widths, widths[1:]), conv_norm(464, 1024), nn.ReLU(), *_head(1024))


def _preactivated(inputs: int, outputs: int, window: int) -> nn.Module:
    return nn.Sequential(
        nn.BatchNorm2d(inputs), nn.ReLU(), nn.Conv2d(inputs, outputs, window, 1, window // 2, bias=False)
    )


class _DenseBlock(nn.ModuleList):
    def __init__(self, width: int, count: int) -> None:
        widths = range(width, width + 32 * count, 32)
        super().__init__(nn.Sequential(_preactivated(each, 128, 1), _preactivated(128, 32, 3)) for each in widths)

    def forward(self, x: Tensor) -> Tensor:
        found = [x]
        for layer in self:
            found.append(layer(torch.cat(found, 1)))
        return torch.cat(found, 1)


def densenet() -> nn.Module:
    """DenseNet-121."""
    layers = [conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for width in (64, 128, 256):
        layers += [_DenseBlock(width, 3), _preactivated(width + 96, 2 * width, 1), nn.AvgPool2d(2)]
    return nn.Sequential(*layers, _DenseBlock(512, 3), nn.BatchNorm2d(608), nn.ReLU(), *_head(608))


def mixer() -> nn.Module:
    """MLP-Mixer S/16."""

    def mlp(width: int, hidden: int) -> list[nn.Module]:
        return [nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)]

    layers = [nn.Conv2d(3, 512, 16, 16), nn.Flatten(2), swap()]
    for _ in range(2):
        layers += [
            Residual(nn.LayerNorm(512), swap(), *mlp(196, 256), swap()),
            Residual(nn.LayerNorm(512), *mlp(512, 2048)),
        ]
    return nn.Sequential(*layers, nn.LayerNorm(512), Apply(lambda x: x.mean(1)), nn.Linear(512, 1000))


def _group_norm_conv(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))


class _UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.top = nn.Sequential(nn.Conv2d(3, 128, 3, padding=1), Residual(_group_norm_conv(128, 128)))
        self.down = nn.Sequential(nn.Conv2d(128, 128, 3, 2, 1), _group_norm_conv(128, 256), nn.AvgPool2d(2))
        self.norm, self.attention = nn.GroupNorm(32, 256), SelfAttention(256, 4)
        self.up = nn.Sequential(
            Residual(_group_norm_conv(256, 256)), _group_norm_conv(256, 128), nn.Upsample(scale_factor=4)
        )
        self.out = nn.Sequential(_group_norm_conv(256, 128), _group_norm_conv(128, 3))

    def forward(self, x: Tensor) -> Tensor:
        skip = self.top(x)
        x = self.down(skip)
        x = x + self.attention(self.norm(x).flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)
        return self.out(torch.cat([self.up(x), skip], 1))


def diffusion_unet() -> nn.Module:
    """The U-Net of DDPM, without the time step."""
    return _UNet()


def style_transfer() -> nn.Module:
    """Johnson's network for style transfer, with instance normalisation and reflected borders."""

    def conv(inputs: int, outputs: int, window: int, stride: int = 1) -> nn.Sequential:
        layers = nn.ReflectionPad2d(window // 2), nn.Conv2d(inputs, outputs, window, stride)
        return nn.Sequential(*layers, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU())

    down = conv(3, 32, 9), conv(32, 64, 3, 2), conv(64, 128, 3, 2)
    up = nn.Upsample(scale_factor=2), conv(128, 64, 3), nn.Upsample(scale_factor=2), conv(64, 32, 3)
    return nn.Sequential(*down, Residual(conv(128, 128, 3), *list(conv(128, 128, 3))[:3]), *up, conv(32, 3, 9)[:2])


ARCHITECTURES = (
    mobilenetv2,
    convnext,
    swin,
    efficientnet,
    regnet,
    segformer,
    mobilevit,
    poolformer,
    shufflenet,
    densenet,
    mixer,
    diffusion_unet,
    style_transfer,
)
