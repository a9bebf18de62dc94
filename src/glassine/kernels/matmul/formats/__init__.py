"""The number formats of products, one to a file."""

from glassine.kernels.matmul.format import Format
from glassine.kernels.matmul.formats.amx_bfloat16 import AmxBfloat16, AmxStoredBfloat16
from glassine.kernels.matmul.formats.amx_int8 import AmxInt8
from glassine.kernels.matmul.formats.bfloat16 import Bfloat16
from glassine.kernels.matmul.formats.dots import Dots
from glassine.kernels.matmul.formats.float32 import Float32
from glassine.kernels.matmul.formats.int8 import Int7, Int8
from glassine.kernels.matmul.formats.paired import Paired

FORMATS: tuple[Format, ...] = (
    Float32(),
    Dots(),
    Paired(),
    Bfloat16(),
    Int8(),
    Int7(),
    AmxBfloat16(),
    AmxStoredBfloat16(),
    AmxInt8(),
)
"""Each bids for every product and convolution of its operand's type. `Blockwise` is made from a node's attributes."""
