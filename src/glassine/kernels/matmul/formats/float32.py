"""Plain f32, the format that takes any product."""

from __future__ import annotations

from glassine.dims import Dim
from glassine.kernels.matmul.format import Format
from glassine.kernels.matmul.panels import pack_panels, width


class Float32(Format):
    """One multiply-add for each product, with rows read where they lie."""

    name = "f32"
    reads_strided_rows = True
    packer = pack_panels

    def width(self, columns: Dim) -> int:
        return width(columns, odd=True)
