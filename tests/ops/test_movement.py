import itertools
import math

import numpy as np
import pytest
from ops.every_way import check, check_refused

from glassine import dims, ir, ops
from glassine.dtypes import TensorType, f32, i32, i64, u32
from glassine.errors import RunError
from glassine.ops.movement import slice_ranges

END = 2**63 - 1
n, m = dims.symbol("n"), dims.symbol("m")


def counting(*shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)


def inferred(function, optimistic=False, **inputs):
    graph = ir.Graph()
    graph.facts.optimistic = optimistic
    return function(*(graph.add_input(name, t) for name, t in inputs.items())).type


def size(x, axis):
    return ops.Gather(ops.Shape(x), [axis])


@pytest.mark.parametrize("step", [1, 2, END, -3])
@pytest.mark.parametrize("length", [0, 4])
def test_slice_clamps_its_bounds(length, step):
    x = counting(length)
    for start, end in itertools.product([-END, -5, -1, 0, 2, 2**31 - 1], [-END, -2, 0, 3, END]):
        # Walking backward, ONNX clamps a start before the axis to its first element, where Python takes nothing.
        check(ops.Slice, [x, [start], [end], [0], [step]], x[max(start, -length) : end : step])


def test_slice_ranges_cover_every_axis():
    bounds = [TensorType.of(np.array([entry])) for entry in (-1, -END, 1, -1)]
    assert slice_ranges(f32[3, "n"], *bounds) == ((0, 1, 3), (n - 1, -1, n))
    assert slice_ranges(f32[3, "n"], i64[1], *bounds[1:]) is None


def test_slice_bets_on_computed_bounds_but_not_on_constant_ones():
    def prefix(table, x):
        return ops.Slice(table, [0], size(x, 0))

    assert inferred(prefix, True, table=f32[512], x=f32["n"]) == f32[n]
    assert inferred(prefix, False, table=f32[512], x=f32["n"]) == f32[dims.minimum(n, 512)]
    assert inferred(lambda x: ops.Slice(x, [0], [100]), True, x=f32["n"]) == f32[dims.minimum(n, 100)]


@pytest.mark.parametrize(
    ("shape", "target", "allowzero", "result"),
    [
        ((2, 3, 4), [0, -1], 0, (2, 12)),
        ((2, 3, 4), [-1, 0, 2], 0, (4, 3, 2)),
        ((2, 3, 4), [4, 6], 0, (4, 6)),
        ((0, 3, 4), [0, -1], 0, (0, 12)),
        ((0, 3), [-1, 2], 0, (0, 2)),
        ((3, 0), [7, 0, 0], 1, (7, 0, 0)),
        ((1, 1), [], 0, ()),
        ((), [-1], 0, (1,)),
    ],
)
def test_reshape(shape, target, allowzero, result):
    check(ops.Reshape, [counting(*shape), np.int64(target)], counting(*result), allowzero=allowzero)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        *[(ops.Reshape, [counting(2, 3), shape], {}) for shape in ([5], [-1, -1], [-2, -3], [4, -1], [2, 3, 0])],
        (ops.Reshape, [counting(2, 3), [0, -1]], {"allowzero": 1}),
        (ops.Squeeze, [counting(2, 1), [0]], {}),
        (ops.Unsqueeze, [counting(2), [0, 0]], {}),
        (ops.Transpose, [counting(2, 3)], {"perm": (0, 0)}),
        (ops.Concat, [counting(2, 3), counting(2, 4)], {"axis": 0}),
        (ops.Split, [counting(5), [2, 2]], {}),
        (ops.Split, [counting(5), [6, -1]], {}),
        (ops.Split, [counting(5)], {"outputs": 4}),
        (ops.Slice, [counting(5), [0], [1], [0], [0]], {}),
        (ops.Slice, [counting(5), [0], [1, 2]], {}),
        (ops.Expand, [counting(2), [3]], {}),
        (ops.Expand, [counting(1), [-1]], {}),
        (ops.Tile, [counting(2), [-1]], {}),
        (ops.Pad, [counting(2), [-2, -1]], {}),
        (ops.Pad, [counting(2), [1, 1, 1, 1]], {}),
        (ops.Pad, [counting(2), [-2, 1]], {"mode": "edge"}),
        (ops.ConstantOfShape, [[2, -1]], {}),
        (ops.Range, [0, 5, 0], {}),
        (ops.GatherElements, [counting(2, 2), np.zeros((1, 3), np.int64)], {}),
        (ops.GatherND, [counting(2, 2), np.zeros((1, 3), np.int64)], {}),
        (ops.GatherND, [counting(2, 2), np.zeros((3, 1), np.int64)], {"batch_dims": 1}),
        (ops.ScatterElements, [counting(4), [0, 1], counting(3)], {}),
        (ops.ScatterND, [counting(4, 2), [[0]], counting(1, 3)], {}),
        (ops.TensorScatter, [counting(1, 2, 1), counting(1, 3, 1)], {}),
        (ops.TopK, [counting(3), [4]], {}),
        (ops.TopK, [counting(3), [-1]], {}),
        (ops.DepthToSpace, [counting(1, 6, 1, 1)], {"blocksize": 2}),
        (ops.Unpack, [np.uint8([1]), 3], {"bits": 3}),
    ],
    ids=lambda given: given.name if isinstance(given, ir.Op) else "",
)
def test_sizes_that_do_not_fit_are_refused(op, inputs, attributes):
    check_refused(op, inputs, **attributes)


def test_shape_arithmetic_folds_to_sizes():
    def heads(x):
        batch, length, width = ops.Split(ops.Cast(ops.Shape(x), to=i32), outputs=3)
        return ops.Reshape(x, ops.Cast(ops.Concat(batch, length, width / 64, np.int32([-1]), axis=0), to=i64))

    def expanded(x):
        target = ops.Concat(ops.ReduceProd(ops.Shape(x)), [-1], axis=0)
        return ops.Expand(x, ops.Where(ops.Equal(target, -1), 1, target))

    assert inferred(heads, x=f32["n", "m", 768]) == f32[n, m, 12, 64]
    assert inferred(expanded, x=f32["n"]) == f32[n, n]
    assert inferred(lambda x: ops.Range(1, ops.Size(x) * 2 + 1, 2), x=f32["n", "m"]) == i64[n * m]


def test_known_entries_of_a_shape_survive_an_unknown_one():
    result = inferred(lambda x, k: ops.ConstantOfShape(ops.Concat(ops.Shape(x), k, axis=0)), x=f32["n", 2], k=i64[1])
    assert result.shape[:2] == (n, 2) and dims.as_symbol(result.shape[2])


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_plain_movement_matches_numpy(rows):
    x = counting(rows, 1, 5)
    check(ops.Shape, [x], [1, 5], start=-2)
    check(ops.Flatten, [x], x.reshape(rows, 5), axis=-1)
    check(ops.Squeeze, [x], x.squeeze())
    check(ops.Squeeze, [x, [-2]], x[:, 0])
    check(ops.Unsqueeze, [x, [-1, 0]], x[None, ..., None])
    check(ops.Transpose, [x], x.T)
    check(ops.Concat, [x, x], np.concatenate([x, x], 1), axis=-2)
    check(ops.Split, [x], (x[..., :2], x[..., 2:4], x[..., 4:]), axis=2, outputs=3)
    check(ops.Split, [x, [0, 5]], (x[..., :0], x), axis=-1, outputs=2)
    check(ops.Expand, [x, [2, 1, 4, 1]], x + np.zeros((2, 1, 4, 1), np.float32))
    check(ops.Tile, [x, [2, 1, 3]], np.tile(x, [2, 1, 3]))
    check(ops.Gather, [x, [[-1], [0]]], x[:, :, [[-1], [0]]], axis=2)
    check(ops.Trilu, [counting(rows, 4), 1], np.triu(counting(rows, 4), 1))
    check(ops.EyeLike, [counting(rows, 4)], np.eye(rows, 4, -1, np.int32), k=-1, dtype=i32)


@pytest.mark.parametrize(
    ("pads", "mode", "expected"),
    [
        ([1, -1], "constant", [0, 1, 2]),
        ([-5, 4], "constant", [0, 0]),
        ([4, -5], "constant", [0, 0]),
        ([-1, 3], "reflect", [2, 3, 2, 3, 2]),
        ([4, -1], "wrap", [1, 2, 1, 2, 1, 2]),
        ([2, 1], "edge", [1, 1, 1, 2, 3, 3]),
    ],
)
def test_pad_crops_before_it_adds(pads, mode, expected):
    check(ops.Pad, [np.float32([1, 2, 3]), pads], np.float32(expected), mode=mode)


def test_strings_move_like_numbers():
    text = np.array(["a", "b"], object)
    check(ops.Pad, [text, [1, 0]], np.array(["", "a", "b"], object))
    check(ops.Gather, [text, 1], np.array("b", object))


@pytest.mark.parametrize("limits", [(3, 10, 3), (10, 4, -2), (5, 2, 1), (1.0, 2.0, 0.25)])
def test_range(limits):
    check(ops.Range, limits, np.arange(*limits))


def test_element_and_tuple_indices_may_count_from_the_end():
    x = counting(2, 3)
    check(ops.GatherElements, [x, [[-1, 0]]], np.float32([[3, 1]]))
    check(ops.GatherND, [x, [[1, -1], [0, 1]]], np.float32([5, 1]))
    check(ops.GatherND, [x, [[-1], [0]]], np.float32([2, 3]), batch_dims=1)
    check(ops.ScatterND, [x, [[-1]], np.float32([[7, 8, 9]])], np.float32([[0, 1, 2], [7, 8, 9]]))


@pytest.mark.parametrize(
    ("reduction", "expected"), [("none", -8), ("add", -4), ("mul", -24), ("max", 3), ("min", -8), ("mean", -2)]
)
def test_scatter_combines_repeated_indices(reduction, expected):
    check(ops.ScatterElements, [[1, 2], [0, -2], [3, -8]], [expected, 2], reduction=reduction)
    check(ops.ScatterND, [[1, 2], [[0], [-2]], [3, -8]], [expected, 2], reduction=reduction)


@pytest.mark.parametrize("index", [3, -4])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: ops.Gather(x, i),
        lambda x, i: ops.GatherElements(x, i),
        lambda x, i: ops.GatherND(x, i),
        lambda x, i: ops.ScatterElements(x, i, [1.0]),
        lambda x, i: ops.ScatterND(x, i, 1.0),
    ],
)
def test_an_index_out_of_range_is_named_with_the_size(use, index):
    with pytest.raises(RunError, match=f"index {index} is out of range for axis 0, which has size 3"):
        ir.interpret(ir.trace(use, x=f32[3], i=i64[1]), {"x": counting(3), "i": np.array([index])})


def test_a_circular_cache_wraps():
    cache, update = np.zeros((2, 3, 1), np.float32), counting(2, 2, 1) + 1
    check(ops.TensorScatter, [cache, update, [2, 0]], np.float32([[2, 0, 1], [3, 4, 0]])[..., None], mode="circular")


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_blocks_move_between_depth_and_space(mode):
    deep = counting(1, 8, 1, 1)
    wide = np.float32([0, 2, 4, 6, 1, 3, 5, 7] if mode == "DCR" else range(8)).reshape(1, 2, 2, 2)
    check(ops.DepthToSpace, [deep], wide, blocksize=2, mode=mode)
    check(ops.SpaceToDepth, [wide], deep, blocksize=2, mode=mode)


def test_reverse_sequence():
    expected = np.float32([[1, 0, 2], [3, 4, 5]])
    check(ops.ReverseSequence, [counting(2, 3), [2, 0]], expected, batch_axis=0, time_axis=1)
    check(ops.ReverseSequence, [counting(2, 3).T, [2, 0]], expected.T)


def test_center_crop_pad_puts_the_odd_element_last():
    check(ops.CenterCropPad, [counting(5, 1) + 1, [4, 2]], np.float32([[0, 2, 0, 0], [0, 3, 0, 0]]), axes=(-1, 0))


def test_one_hot_ignores_indices_out_of_range():
    check(ops.OneHot, [[-1, 5, 0], 2, [0.5, 2.0]], [[0.5, 0.5, 2], [2, 0.5, 0.5]], axis=0)


def test_choices_by_value():
    check(ops.NonZero, [[[0, math.nan], [2, 0]]], [[0, 1], [1, 0]])
    check(ops.Compress, [counting(2, 3), [False, True]], np.float32([[1], [4]]), axis=-1)
    check(ops.Unique, [[2, 1, 1, 3]], ([2, 1, 3], [0, 1, 3], [0, 1, 1, 2], [1, 2, 1]), sorted=0, outputs=4)
    check(ops.Unique, [[[5, 1, 5], [0, 9, 0]]], ([[1, 5], [9, 0]], [1, 0], [1, 0, 1]), axis=1, outputs=3)
    check(ops.Unique, [counting(0, 2)], counting(0, 2), axis=0)
    check(ops.TopK, [np.uint8([0, 7, 7, 3]), [3]], (np.uint8([7, 7, 3]), [1, 2, 3]))
    check(ops.TopK, [[1, math.nan, 1, 0], [2]], ([0.0, 1], [3, 0]), largest=0)


@pytest.mark.parametrize(
    ("codes", "words", "spelling"),
    [
        (range(8), np.uint8([136, 198, 250]), {"bits": 3}),
        ([1, 2, 3], np.uint32([3137]), {"bits": 5}),
        ([0, 1, 2, 0, 1, 1, 2], np.uint8([102, 7]), {"radix": 3, "group_size": 5}),
        ([], np.uint8([]), {"bits": 3}),
    ],
)
def test_codes_pack_and_unpack(codes, words, spelling):
    check(ops.Pack, [np.uint8(codes)], words, **spelling, **({"output_type": u32} if words.itemsize == 4 else {}))
    check(ops.Unpack, [words, len(codes)], np.uint8(codes), **spelling)
