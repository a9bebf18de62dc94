import gc
import pickle

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import glassine.ort

NEGATE = "g (float[n] x) => (float[n] y) { y = Neg(x) }"


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64, np.uint8, bool])
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_numpy_and_dlpack_share_a_value_s_memory(ort, dtype, shape):
    array = np.ones(shape, dtype)
    value = ort.OrtValue.ortvalue_from_numpy(array)
    taken = [ort.OrtValue.from_dlpack(source) for source in (array, array.__dlpack__(), value)]
    for shared in (np.asarray(value), np.from_dlpack(value), *(x.numpy() for x in taken)):
        assert (shared.dtype, shared.shape, shared.ctypes.data) == (dtype, shape, array.ctypes.data)
    assert value.__dlpack_device__() == (1, 0)
    assert not np.shares_memory(np.array(value), array)
    np.testing.assert_array_equal(np.asarray(value, np.float64), np.ones(shape), strict=True)


def test_a_value_from_a_capsule_owns_its_memory_and_takes_an_output(ort, serialize):
    value = ort.OrtValue.from_dlpack(np.zeros(2**16, np.float32).__dlpack__())
    gc.collect()
    session = ort.InferenceSession(serialize(NEGATE))
    binding = ort.IOBinding(session)
    binding.bind_cpu_input("x", np.ones(2**16, np.float32))
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    assert (value.numpy() == -1).all()


def test_bad_values_and_bindings_are_refused(ort, serialize):
    with pytest.raises(RuntimeError):
        ort.OrtValue.from_dlpack(np.ones((2, 3)).T)
    with pytest.raises(RuntimeError):
        ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.ones(2, np.uint16), 1)
    one, other = (ort.InferenceSession(serialize(NEGATE)) for _ in range(2))
    with pytest.raises(ValueError, match=r"(?i)session"):
        one.run_with_iobinding(other.io_binding())


def test_what_is_no_tensor_or_no_session_is_named():
    with pytest.raises(RuntimeError, match="this list through DLPack"):
        glassine.ort.OrtValue.from_dlpack([1])
    with pytest.raises(TypeError, match="not str"):
        glassine.ort.IOBinding("model.onnx")
    with pytest.raises(NotImplementedError, match="packed"):
        glassine.ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.ones(2, np.uint8), 22)


@pytest.mark.parametrize("maker", [onnxruntime, glassine.ort], ids=["real values", "our values"])
def test_either_package_s_session_takes_either_package_s_values(ort, maker, serialize):
    session = ort.InferenceSession(serialize("g (bfloat16[n] x) => (float[n] y) { y = Cast<to = 1>(x) }"))
    bits = np.array([1.5, -2], ml_dtypes.bfloat16).view(np.uint16)
    x = maker.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, 16)
    (y,) = session.run_with_ort_values(None, {"x": x})
    assert isinstance(y, ort.OrtValue)
    assert isinstance(y, onnxruntime.OrtValue)
    assert np.asarray(y).tolist() == session.run(None, {"x": x})[0].tolist() == [1.5, -2]

    binding, target = ort.IOBinding(session), maker.OrtValue.ortvalue_from_shape_and_type([2], np.float32)
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", target)
    session.run_with_iobinding(binding)
    assert target.numpy().tolist() == [1.5, -2]


def test_values_are_copied_and_sessions_and_values_pickled(serialize):
    ort = glassine.ort
    session = pickle.loads(pickle.dumps(ort.InferenceSession(serialize(NEGATE))))
    outputs = pickle.loads(pickle.dumps(session.run_with_ort_values(None, {"x": [1, 2]})))
    ort.copy_tensors(outputs, [ort.OrtValue.ortvalue_from_numpy(target := np.zeros(2, np.float32))])
    assert target.tolist() == [-1, -2]
