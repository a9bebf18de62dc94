"""The layers that the tests of other targets and systems share."""

import numpy as np
from native import weights

from glassine import ops


def shared_families(x, image, sequence, indices):
    """Take `x[n, 64]`, `image[1, 64, 28, 28]` and `sequence[t, 1, 6]` through four families of kernels."""
    heads = ops.Reshape(x, np.int64([1, 2, -1, 32]))
    wide = ops.Conv(ops.Conv(image, weights(64, 64, 1, 1)), weights(64, 64, 3, 3), pads=(1, 1, 1, 1))
    strided = ops.Conv(wide, weights(8, 64, 3, 3), strides=(2, 2))
    return {
        "convolutions": ops.MaxPool(ops.Conv(strided, weights(8, 1, 3, 3), group=8), kernel_shape=(2, 2)),
        "attention": ops.Attention(heads, heads, heads),
        "recurrent": ops.LSTM(sequence, weights(1, 32, 6), weights(1, 32, 8)),
        "indexing": ops.Gather(x, indices),
    }
