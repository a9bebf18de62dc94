"""Running totals along an axis."""

from __future__ import annotations

import numpy as np

from glassine.dtypes import TensorType
from glassine.ir import Op, op
from glassine.ir.sizes import normalize_axis
from glassine.ops.common import FLOATS, INDICES, NUMBERS, require_least_rank, scalar, widened


def _cumulative(name: str, doc: str, combine: np.ufunc) -> Op:
    def rule(x: TensorType, axis: TensorType, *, exclusive: int = 0, reverse: int = 0) -> TensorType:
        require_least_rank(x, "its input", 1)
        if isinstance(known := scalar(axis, "the axis"), int):
            normalize_axis(known, x.rank)
        return x

    def reference(x: np.ndarray, axis: np.ndarray, *, exclusive: int, reverse: int) -> np.ndarray:
        step = -1 if reverse else 1
        totals = combine.accumulate(np.moveaxis(x, axis.item(), 0)[::step], dtype=x.dtype)
        if exclusive:
            totals = np.concatenate([np.full_like(totals[:1], combine.identity), totals[:-1]])
        return np.moveaxis(totals[::step], 0, axis.item())

    rule.__doc__ = f"{doc} `exclusive` leaves each element out of its own result; `reverse` starts from the end."
    defined = op(rule, name=name, dtypes={"x": NUMBERS, "axis": INDICES})
    defined.reference(widened(reference))
    return defined


CumSum = _cumulative("CumSum", "The running sum along `axis`.", np.add)
CumProd = _cumulative("CumProd", "The running product along `axis`.", np.multiply)


@op(dtypes={"x": FLOATS})
def LogCumSumExp(x: TensorType, *, axis: int = 0) -> TensorType:
    """The log of the running sum of exp(x) along `axis`."""
    normalize_axis(axis, x.rank)
    return x


LogCumSumExp.reference(widened(lambda x, *, axis: np.logaddexp.accumulate(x, axis, np.float64)))
