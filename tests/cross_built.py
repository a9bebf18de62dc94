"""What is built here for another system gives this machine's results there. It needs the emulators of `emulate.py`."""

import functools
from pathlib import Path

import emulate
import numpy as np
import pytest
from kernel_families import shared_families
from native import assert_close, weights

import glassine
from glassine import ir, ops
from glassine.dtypes import f32, i64, u8
from glassine.jit import cpu, targets
from glassine.ops.nn.microsoft_quantized import MatMulNBits

SIZES = (1, 6, 47)

THERE = """
import sys
sys.modules["llvmlite"] = sys.modules["onnx"] = None
tests, model, library, folder = sys.argv[1:]
sys.path.append(tests)
from pathlib import Path
import numpy as np
import glassine
from c_library import Instance, Library

opened = glassine.compile(model, threads=2)
chosen = next(launch.code.target.name for step in opened.plan.steps for launch in step.launches)
with Instance(Library(library, "model"), threads=2) as instance:
    for path in Path(folder).glob("feed-*.npz"):
        feed = dict(np.load(path))
        np.savez(path.with_name(f"file-{path.name}"), **opened.run(feed), target=chosen)
        np.savez(path.with_name(f"library-{path.name}"), **instance.run(feed), target=instance.target)
"""


def octets(*shape):
    return np.random.default_rng(3).integers(0, 256, shape, np.uint8)


def every_family(x, image, sequence, indices, row_bytes, image_bytes):
    return shared_families(x, image, sequence, indices) | {
        "gemm": ops.Tanh(x @ weights(64, 75)),
        "reductions": ops.Softmax(ops.LayerNormalization(x, weights(64)), axis=-1),
        "int8 gemm": ops.MatMulInteger(row_bytes, octets(93, 37).view(np.int8)),
        "int8 convolution": ops.ConvInteger(image_bytes, octets(19, 21, 3, 3).view(np.int8), strides=(2, 2)),
        "4-bit": MatMulNBits(x, octets(16, 2, 16), weights(32), K=64, N=16, bits=4, block_size=32),
        "from the C library": ops.Asin(ops.Tanh(x) * 0.5),
    }


def feed(n):
    floats = {"x": weights(n, 64, seed=n), "image": weights(1, 64, 28, 28), "sequence": weights(n, 1, 6)}
    return floats | {
        "indices": np.int64([0, -1, n // 2]),
        "row_bytes": octets(n, 93),
        "image_bytes": octets(1, 21, 9, 9),
    }


def graph():
    floats = {"x": f32["n", 64], "image": f32[1, 64, 28, 28], "sequence": f32["t", 1, 6]}
    return ir.trace(every_family, **floats, indices=i64[3], row_bytes=u8["m", 93], image_bytes=u8[1, 21, 9, 9])


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def build(target, name):
        glassine.build(graph(), path := tmp_path_factory.mktemp("built") / name, targets=target, threads=2)
        return path

    return build


@pytest.mark.parametrize("machine", emulate.MACHINES)
def test_a_file_and_a_library_give_the_same_results(machine, built, tmp_path):
    """Arm's vectors are narrower, so its float sums round differently. Windows gives the same bits as Linux."""
    best = targets.runnable()[0]
    if machine == "windows":
        target, library, chosen = f"{cpu.architecture()}-windows-{best}", "model.dll", best
    else:
        target, library, chosen = "aarch64-linux", "libmodel.so", machine
    for n in SIZES:
        np.savez(tmp_path / f"feed-{n}.npz", **feed(n))
    (script := tmp_path / "there.py").write_text(THERE)
    products = built(target, "model.glassine"), built(target, library)
    assert emulate.run(machine, script, Path(__file__).parent, *products, tmp_path) == 0

    here = glassine.compile(built(best, "model.glassine"))
    for n in SIZES:
        from_file, from_library = (dict(np.load(tmp_path / f"{kind}-feed-{n}.npz")) for kind in ("file", "library"))
        np.testing.assert_equal(from_library, from_file)
        assert from_file.pop("target") == chosen
        for name, expected in here.run(feed(n)).items():
            assert_close(from_file[name], expected)
            if expected.dtype.kind != "f" or (machine == "windows" and name != "from the C library"):
                np.testing.assert_array_equal(from_file[name], expected, name)
