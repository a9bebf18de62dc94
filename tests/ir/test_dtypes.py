import pickle

import numpy as np
import onnx
import pytest

from glassine import dims, dtypes
from glassine.dtypes import DType, TensorType, UnknownRank, f32, i8, i64
from glassine.errors import ShapeError, UnsupportedError

n = dims.symbol("n")


@pytest.mark.parametrize("dtype", [x for x in vars(dtypes).values() if isinstance(x, DType)], ids=str)
def test_each_element_type_agrees_with_onnx_and_numpy(dtype):
    assert dtype.numpy == onnx.helper.tensor_dtype_to_np_dtype(dtype.code)
    assert DType.of(dtype.code) is DType.of(dtype.numpy) is pickle.loads(pickle.dumps(dtype)) is dtype
    assert dtype.itemsize == dtype.numpy.itemsize


def test_other_spellings_of_a_numpy_dtype_are_understood():
    assert [DType.of(x) for x in (">f4", np.longlong, "U3")] == [f32, i64, dtypes.string]


@pytest.mark.parametrize("described", [0, 99, "datetime64[s]", "no such type"])
def test_an_unknown_element_type_is_refused(described):
    with pytest.raises(UnsupportedError, match="unknown element type"):
        DType.of(described)


def test_indexing_a_dtype_makes_a_tensor_type():
    assert (str(f32["n", 3]), f32["n", 3].size, f32["n", 3].is_static) == ("f32[n, 3]", 3 * n, False)
    assert (f32[()].rank, f32[()].size, f32[np.int64(0)].is_static) == (0, 1, True)
    assert type(f32[np.int64(2)].shape[0]) is int


@pytest.mark.parametrize("size", [-1, None, 2.5, [1, 2]])
def test_a_size_is_a_count_or_a_name(size):
    with pytest.raises(ShapeError, match="size"):
        f32[size, 3]


def test_an_unknown_rank_has_no_shape():
    unknown = TensorType(f32, None)
    assert (str(unknown), unknown.is_static) == ("f32[...]", False)
    with pytest.raises(UnknownRank):
        _ = unknown.rank


def test_symbolic_contents_become_a_constant_once_all_is_known():
    shape = i64[2].with_contents(np.array([n, -1], object))
    assert (shape, shape.constant, shape.sizes) == (i64[2], None, (n, -1))
    assert shape.substitute({n.atom: 4}).constant.tolist() == [4, -1]
    assert i64[2].with_contents(np.array([n, None], object)).sizes is None
    assert i8[1].with_contents(np.array([200], object)).constant.tolist() == [-56]
