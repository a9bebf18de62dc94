"""The windows of a deformable convolution."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from glassine import dims
from glassine.dims import Shape
from glassine.dtypes import i64
from glassine.jit import In, Out, clamp, fail_if, floor, kernel, lanes, number, parallel, select
from glassine.jit.control import unravel
from glassine.kernels.traversal import nested


@kernel
def sample_windows(
    x: In, offset: In, mask: In | None, columns: Out, groups: int, taps: Shape, strides: Sequence[int],
    dilations: Sequence[int], begins: Shape,
) -> None:  # fmt: skip
    """columns[part, n, *window, tap, c] = mask · a channel of x[n], interpolated where `offset` moves the tap.

    The channels fall into the convolution's parts, and also into `groups` that each have offsets of their own.
    """
    parts, batch, *windows, count, depth = columns.shape
    sizes, channels = x.shape[2:], parts * depth
    share = math.gcd(channels // groups, depth)  # so many neighbouring channels have one part and one group
    for n, *row in parallel(batch, *windows[:-1], cost=windows[-1] * count * (40 * groups + channels // 2)):
        fail_if(number(dims.prod(sizes)) == 0, "the image has no pixels")
        for column, run, tap in nested((windows[-1], channels // share, count)):
            window, first, axes = (*row, column), run * share, []
            which = first // (channels // groups) * count + tap
            for axis, (k, size) in enumerate(zip(unravel(tap, taps), sizes)):
                start = window[axis] * strides[axis] + k * dilations[axis] - begins[axis]
                at = offset[n, which * len(sizes) + axis, *window] + start
                at = clamp(at, -2.0, size + 1)
                below = select(at == at, floor(at), -2.0)
                pixel = below.to(i64)
                axes.append([(pixel, 1.0 - (at - below)), (pixel + 1, at - below)])
            scale = number(1.0) if mask is None else mask[n, which, *window]
            corners = []
            for corner in itertools.product(*axes):
                pixels, weights = zip(*corner)
                exists = functools.reduce(operator.and_, ((i >= 0) & (i < size) for i, size in zip(pixels, sizes)))
                inside = [select(exists, i, 0) for i in pixels]
                corners.append((inside, exists, functools.reduce(operator.mul, weights, scale)))
            for lane in lanes(share):
                c = lane + first
                terms = [select(exists, x[n, c, *pixels], 0.0) * weight for pixels, exists, weight in corners]
                columns[first // depth, n, *window, tap, lane + first % depth] = functools.reduce(operator.add, terms)
