import numpy as np
import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as real

FEED = {"x": np.zeros(300, np.float32)}
WEIGHTS = np.arange(300, dtype=np.float32)


@pytest.fixture
def path(serialize, tmp_path):
    """A model that adds `WEIGHTS`, which are in a file of their own."""
    model = onnx.load_from_string(serialize("g (float[n] x) => (float[?] y) { y = Add(x, w) }"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_FEATURE"
    onnx.save(model, tmp_path / "add.onnx", save_as_external_data=True, location="weights")
    return tmp_path / "add.onnx"


@pytest.mark.parametrize("way", ["shared", "external", "file"])
def test_options_replace_weights(ort, path, way):
    options, value, data = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(-WEIGHTS), (-WEIGHTS).tobytes()
    if way == "shared":
        options.add_initializer("w", value)
    else:
        (path.parent / "weights").unlink()
        if way == "external":
            options.add_external_initializers(["w"], [value])
        else:
            options.add_external_initializers_from_files_in_memory(["weights"], [data], [len(data)])
    np.testing.assert_array_equal(ort.InferenceSession(path, options).run(None, FEED)[0], -WEIGHTS)


@pytest.mark.parametrize(("name", "array"), [("v", WEIGHTS), ("w", WEIGHTS[:5]), ("w", WEIGHTS.astype(int))])
def test_weights_that_do_not_fit_are_refused(ort, path, name, array):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(array)
    options.add_external_initializers([name], [value])
    with pytest.raises((real.Fail, real.InvalidArgument)):
        ort.InferenceSession(path, options)


def test_a_size_is_pinned_by_its_denotation(ort, path):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_denotation("data_feature", 300)
    session = ort.InferenceSession(path, options)
    assert session.get_inputs()[0].shape == [300]
    np.testing.assert_array_equal(session.run(None, FEED)[0], WEIGHTS)


def test_a_load_is_cancelled(ort, path):
    options = ort.SessionOptions()
    options.set_load_cancellation_flag(True)
    with pytest.raises(real.ModelLoadCanceled):
        ort.InferenceSession(path, options)
    options.set_load_cancellation_flag(False)
    assert ort.InferenceSession(path, options).get_outputs()[0].name == "y"
