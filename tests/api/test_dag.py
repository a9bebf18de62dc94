"""The DAG executor on compiled models, whose kernels use scratch and have several launches."""

import numpy as np

import glassine
from glassine import ops
from glassine.dtypes import f32
from glassine.ir import trace


def towers(x):
    def weights(*shape):
        return random.standard_normal(shape, np.float32) / 8

    random = np.random.default_rng(0)
    images = [ops.Relu(ops.Conv(x, weights(32, 32, side, side), pads=[side // 2] * 4)) for side in (1, 3, 3, 5)]
    rows = ops.Reshape(ops.Transpose(ops.Concat(*images, axis=1), perm=(0, 2, 3, 1)), [-1, 128])
    return tuple(ops.Softmax(ops.MatMul(rows, weights(128, 512)), axis=-1) for _ in range(3))


def test_the_dag_gives_the_bits_of_the_serial_executor():
    graph = trace(towers, x=f32["n", 32, 14, 14])
    serial, dag = (glassine.compile(graph, executor=kind, threads=3) for kind in ("serial", "dag"))
    for batch in (1, 4, 2, 1):
        feed = {"x": np.random.default_rng(batch).standard_normal((batch, 32, 14, 14), np.float32)}
        np.testing.assert_equal(dag.run(feed), serial.run(feed))
