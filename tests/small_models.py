"""A model that compiles in a moment, and a way to run a script in a new process."""

import subprocess
import sys
import textwrap

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH = 16


def weights(seed=0, columns=8):
    return np.random.default_rng(seed).integers(-4, 4, (WIDTH, columns)).astype(np.float32)


def rows(count=3):
    return np.random.default_rng(count).integers(-4, 4, (count, WIDTH)).astype(np.float32)


def dense(seed=0, columns=8, last="Relu", domain=""):
    """y = last(x @ weights), which is exact on `rows`."""
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["h"], "product"), helper.make_node(last, ["h"], ["y"], domain=domain)],
        "dense",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", WIDTH])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(weights(seed, columns), "w")],
    )
    imports = [helper.make_opsetid("", 17), *([helper.make_opsetid(domain, 1)] if domain else [])]
    return helper.make_model(graph, opset_imports=imports)


def assert_dense(model, seed=0, columns=8, count=3):
    expected = np.maximum(rows(count) @ weights(seed, columns), 0)
    np.testing.assert_array_equal(model.run({"x": rows(count)})["y"], expected)


def parsed(text):
    return onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 17]>' + text)


def python(script, *arguments, check=True, **options):
    """Run a script and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0 or not check, done.stderr
    return done.stdout.strip()
