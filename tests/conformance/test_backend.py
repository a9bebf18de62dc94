import numpy as np
import onnx.parser
import pytest
from onnx import helper

from glassine import backend
from glassine.errors import InputError, OptionError

MODEL = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    shift (float[2] w, float[2] x) => (float[2] sum, float[2] difference) <float[2] w = {10, 20}>
    { sum = Add(x, w)  difference = Sub(x, w) }
""")
X = np.array([1, 2], np.float32)


@pytest.mark.parametrize("inputs", [X, [X], {"x": X}])
def test_inputs_with_initializers_may_be_left_out(inputs):
    outputs = backend.run_model(MODEL, inputs)
    assert outputs[0].tolist() == [11, 22]
    assert outputs["difference"].tolist() == [-9, -18]


def test_a_full_list_overrides_initializers():
    assert backend.prepare(MODEL, threads=1).run([X, X])["sum"].tolist() == [2, 4]


def test_a_wrong_number_of_inputs_is_refused():
    with pytest.raises(InputError, match="takes 1 inputs"):
        backend.prepare(MODEL).run([X, X, X])


def test_only_the_cpu_is_supported():
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA:1")
    with pytest.raises(OptionError, match="CUDA"):
        backend.prepare(MODEL, "CUDA")


def test_run_node_passes_over_inputs_left_out():
    (y,) = backend.run_node(helper.make_node("Clip", ["x", "", "high"], ["y"]), [X, np.float32(1.5)])
    assert y.tolist() == [1, 1.5]


@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 6), (13, 1 / 3)])
def test_run_node_honours_the_opset(opset, share):
    (y,) = backend.run_node(helper.make_node("Softmax", ["x"], ["y"]), [np.ones((1, 2, 3), "f")], opset_version=opset)
    np.testing.assert_allclose(y, share, rtol=1e-6)
