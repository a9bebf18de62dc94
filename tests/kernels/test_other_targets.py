"""Every family of kernels gives object code for CPUs that this machine may not be."""

import numpy as np
import pytest
from kernel_families import shared_families
from native import weights

from glassine import ops
from glassine.dtypes import f32, i64, u8
from glassine.ir import trace
from glassine.jit import targets
from glassine.lower import Settings, lower, rewrite
from glassine.ops.nn.microsoft_quantized import MatMulNBits

ELF_MACHINES = {"neon": 183, "avx2": 62}


def every_family(x, image, sequence, indices, octets):
    nibbles = np.ones((16, 2, 16), np.uint8)
    return shared_families(x, image, sequence, indices) | {
        "gemm": ops.Tanh(x @ weights(64, 24)),
        "reductions": ops.ArgMax(ops.Softmax(ops.LayerNormalization(x, weights(64)), axis=-1), axis=1),
        "int8": ops.MatMulInteger(octets, np.ones((64, 16), np.int8)),
        "4-bit": MatMulNBits(x, nibbles, weights(32), K=64, N=16, bits=4, block_size=32, accuracy_level=4),
    }


@pytest.mark.parametrize("name", ELF_MACHINES)
def test_every_family_of_kernels_compiles(name):
    inputs = {"image": f32[1, 64, 28, 28], "sequence": f32["t", 1, 6], "indices": i64[3], "octets": u8["n", 64]}
    settings = Settings(target=targets.TARGETS[name], backend="jit", threads=2)
    plan = lower(rewrite(trace(every_family, x=f32["n", 64], **inputs), settings))
    assert [step.detail for step in plan.walk() if step.kind == "numpy"] == []
    details = "\n".join(step.detail for step in plan.walk())
    families = "GEMM", "Winograd", "depthwise", "attention", "recurrent", "softmax", "gather", "int8 GEMM", "4-bit"
    assert [family for family in families if family not in details] == []
    codes = [launch.code for step in plan.walk() for launch in step.launches]
    images = [each.image for code in codes for each in (code, *code.callees)]
    assert {(image[:4], image[18]) for image in images} == {(b"\x7fELF", ELF_MACHINES[name])}
