"""Object detectors."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.architectures.layers import Library, Residual, conv_norm

_CLASSES, _BINS = 80, 16


def _conv(inputs: int, outputs: int, window: int = 1, stride: int = 1) -> nn.Module:
    return nn.Sequential(conv_norm(inputs, outputs, window, stride), nn.SiLU())


class _C2f(nn.Module):
    def __init__(self, inputs: int, outputs: int, count: int = 1, kind: type[nn.Sequential] = nn.Sequential) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = _conv(inputs, outputs), _conv((2 + count) * half, outputs)
        self.blocks = nn.ModuleList(kind(_conv(half, half, 3), _conv(half, half, 3)) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class _Pyramid(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last, self.pool = _conv(width, width // 2), _conv(2 * width, width), nn.MaxPool2d(5, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(self.pool(parts[-1]))
        return self.last(torch.cat(parts, 1))


class _Suppression(torch.autograd.Function):
    """Exports as NonMaxSuppression. In PyTorch it only gives the candidates, which is enough for tracing."""

    @staticmethod
    def forward(context: Any, boxes: Tensor, scores: Tensor, most: Tensor, overlap: Tensor, least: Tensor) -> Tensor:
        return (scores > least).nonzero()

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        return graph.op("NonMaxSuppression", *inputs, center_point_box_i=1)


class _Yolo(nn.Module):
    """Its first run sets the score threshold so that `candidates` pairs of a class and an anchor pass."""

    def __init__(self, candidates: int) -> None:
        super().__init__()

        def stage(width: int, count: int) -> nn.Module:
            return nn.Sequential(_conv(width // 2, width, 3, 2), _C2f(width, width, count, Residual))

        def branches(hidden: int, outputs: int) -> nn.ModuleList:
            return nn.ModuleList(
                nn.Sequential(_conv(width, hidden, 3), _conv(hidden, hidden, 3), nn.Conv2d(hidden, outputs, 1))
                for width in (64, 128, 256)
            )

        self.fine = nn.Sequential(_conv(3, 16, 3, 2), stage(32, 1), stage(64, 2))
        self.middle, self.coarse = stage(128, 2), nn.Sequential(stage(256, 1), _Pyramid(256))
        self.neck = nn.ModuleList([_C2f(384, 128), _C2f(192, 64), _C2f(192, 128), _C2f(384, 256)])
        self.up, self.down = nn.Upsample(scale_factor=2), nn.ModuleList([_conv(64, 64, 3, 2), _conv(128, 128, 3, 2)])
        self.sides, self.classes = branches(64, 4 * _BINS), branches(_CLASSES, _CLASSES)
        self.candidates, self.threshold = candidates, 0.0

        grids = [(stride, torch.arange(640 // stride) + 0.5) for stride in (8, 16, 32)]
        self.anchors = torch.cat([torch.cartesian_prod(line, line).flip(1) for _, line in grids]).T.contiguous()
        self.strides = torch.cat([torch.full([len(line) ** 2], float(stride)) for stride, line in grids])
        self.bins = torch.arange(float(_BINS)).view(1, _BINS, 1, 1)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        fine = self.fine(image)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.neck[0](torch.cat([self.up(coarse), middle], 1))
        fine = self.neck[1](torch.cat([self.up(middle), fine], 1))
        middle = self.neck[2](torch.cat([self.down[0](fine), middle], 1))
        coarse = self.neck[3](torch.cat([self.down[1](middle), coarse], 1))
        levels = zip((fine, middle, coarse), self.sides, self.classes)
        found = torch.cat([torch.cat([sides(x), classes(x)], 1).flatten(2) for x, sides, classes in levels], 2)
        sides, logits = found.split([4 * _BINS, _CLASSES], 1)

        distances = nn.functional.conv2d(sides.view(1, 4, _BINS, -1).transpose(1, 2).softmax(1), self.bins)
        before, after = distances.view(1, 4, -1).chunk(2, 1)
        low, high = self.anchors - before, self.anchors + after
        boxes = (torch.cat([(low + high) / 2, high - low], 1) * self.strides).transpose(1, 2)
        scores = logits.sigmoid()
        self.threshold = self.threshold or float(scores.flatten().topk(self.candidates + 1).values[-2:].mean())
        kept = _Suppression.apply(boxes, scores, *(torch.tensor([x]) for x in (300, 0.7, self.threshold)))
        return kept, boxes[0][kept[:, 2]], scores.flatten()[kept[:, 1] * len(self.strides) + kept[:, 2]]


def yolov8n_300() -> nn.Module:
    """YOLOv8n at a threshold for use."""
    return _Yolo(300)


def yolov8n_10000() -> nn.Module:
    """YOLOv8n at a threshold for evaluation."""
    return _Yolo(10_000)


def detr() -> nn.Module:
    """The whole of DETR, on ResNet-50."""
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    return Library("DetrForObjectDetection", "logits", "pred_boxes", backbone_config=backbone, num_labels=91)


ARCHITECTURES = (yolov8n_300, yolov8n_10000, detr)
