"""Quantises an image model with ONNX Runtime's tools: `python -m benchmarks.quantize SOURCE TARGET`."""

import sys
import tempfile
from pathlib import Path

from onnxruntime import quantization

from benchmarks.engines import Feed
from benchmarks.feeds import photographs


class Photographs(quantization.CalibrationDataReader):
    """The calibration images, one at a time."""

    def __init__(self, count: int) -> None:
        self.feeds = ({"pixel_values": image[None]} for image in photographs(count)["pixel_values"])

    def get_next(self) -> Feed | None:
        """The next feed, or `None` at the end."""
        return next(self.feeds, None)


def quantize(source: str, target: str) -> None:
    """Write a QuantizeLinear/DequantizeLinear graph, with the uint8 activations that ONNX Runtime runs fastest."""
    with tempfile.TemporaryDirectory() as scratch:
        prepared = Path(scratch, "prepared.onnx")
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
        quantization.quantize_static(prepared, target, Photographs(8), per_channel=True, **types)


if __name__ == "__main__":
    quantize(*sys.argv[1:])
