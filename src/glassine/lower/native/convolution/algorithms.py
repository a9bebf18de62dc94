"""The ways to convolve. Each bids for a whole node, or for a part of a transposed convolution."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from glassine import ops
from glassine.dtypes import DType, f32, u8, u16
from glassine.ir import Node
from glassine.kernels.matmul.formats import FORMATS
from glassine.lower.auction import Context
from glassine.lower.candidate import Candidate, Offer
from glassine.lower.native.convolution.direct import offer_gemm
from glassine.lower.native.convolution.problem import Convolution, unusual_weights
from glassine.lower.native.convolution.sliding import expanded, offer_depthwise, offer_direct
from glassine.lower.native.convolution.winograd import offer_winograd
from glassine.lower.native.rounded import Bfloat16Conv
from glassine.lower.obstacles import not_f32
from glassine.lower.operators import ByteConv

Algorithm = Callable[[Convolution, Context], Offer | str]

_PLAIN = {f32: "f32", u8: "int8"}
_OPERATORS = {f32: ops.Conv, u8: ByteConv, u16: Bfloat16Conv}


def _candidate(
    name: str, algorithm: Algorithm, form: str = "", dtypes: Sequence[DType] = (f32, u8)
) -> tuple[Candidate, Algorithm]:
    def offer(node: Node, context: Context) -> Offer | str:
        return (
            (not_f32(node) if node.op is ops.Conv else None)
            or unusual_weights(node)
            or algorithm(Convolution.of(node), context)
        )

    return Candidate(name, tuple(_OPERATORS[dtype] for dtype in dtypes), offer, form), algorithm


ALGORITHMS = dict(
    [
        *(_candidate("depthwise", offer_depthwise, name, [dtype]) for dtype, name in _PLAIN.items()),
        *(_candidate("sliding", offer_direct, name, [dtype]) for dtype, name in _PLAIN.items()),
        *(_candidate("GEMM", functools.partial(offer_gemm, form), form.name, [form.operand]) for form in FORMATS),
        _candidate("winograd", offer_winograd),
    ]
)

CANDIDATES = (*ALGORITHMS, expanded)
