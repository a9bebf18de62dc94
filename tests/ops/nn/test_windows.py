"""Convolutions, pools and the other operators over sliding windows."""

import itertools

import numpy as np
import pytest
from ops.nn.harness import Fixed, check, random, run

from glassine import dims, ops
from glassine.dtypes import f32, f64
from glassine.errors import GlassineError
from glassine.ir import interpret, trace
from glassine.ops.nn.window import sliding_window

GEOMETRIES = [
    {},
    {"strides": [2, 3], "pads": [1, 0, 2, 1]},
    {"dilations": [2, 1], "pads": [2, 1, 0, 1]},
    {"auto_pad": "SAME_UPPER", "strides": [2, 2]},
    {"auto_pad": "SAME_LOWER", "strides": [3, 1]},
    {"auto_pad": "VALID", "strides": [2, 2]},
]


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.parametrize("group", [1, 2, 4])
def test_convolution_and_its_transpose(geometry, group):
    x = random(2, 4, 7, 8)
    check("Conv", x, random(8, 4 // group, 3, 2), random(8), group=group, **geometry)
    check("ConvTranspose", x, random(4, 3, 3, 2), random(3 * group), group=group, **geometry)


@pytest.mark.parametrize("rank", [1, 3])
def test_convolution_in_other_ranks(rank):
    x = random(1, 2, *[5] * rank)
    check("Conv", x, random(3, 2, *[2] * rank), strides=[2] * rank)
    check("ConvTranspose", x, random(2, 3, *[2] * rank), strides=[2] * rank, output_padding=[1] * rank)


@pytest.mark.parametrize("shape", [[9, 7], [8, 6], [10, 8]])
def test_transposed_convolution_to_a_given_shape(shape):
    check("ConvTranspose", random(1, 2, 3, 3), random(2, 2, 3, 3), strides=[3, 2], output_shape=shape)


def test_automatic_padding_follows_the_dilated_kernel():
    window = sliding_window((9, 9), (3, 2), dilations=(3, 3), auto_pad="SAME_UPPER")
    assert (window.begins, window.ends, window.output) == ((3, 1), (3, 2), (9, 9))


def test_symbolic_windows_count_the_windows_that_fit():
    n = dims.symbol("n")
    for taps, stride, begin, end, ceil_mode in itertools.product((1, 2, 3), (1, 2, 3), (0, 1), (0, 2), (0, 1)):
        (output,) = sliding_window((n,), (taps,), strides=(stride,), pads=(begin, end), ceil_mode=ceil_mode).output
        for size in range(3, 10):
            overhang = stride - 1 if ceil_mode else 0
            starts = [at for at in range(-begin, size + end, stride) if at + taps <= size + end + overhang]
            count = sum(at < size or not ceil_mode for at in starts)
            assert dims.substitute(output, {dims.as_symbol(n): size}) == count


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_pools(geometry, ceil_mode):
    x, attributes = random(2, 3, 8, 9), {"kernel_shape": [3, 2], "ceil_mode": ceil_mode, **geometry}
    check("MaxPool", x, outputs=2, storage_order=ceil_mode, **attributes)
    check("MaxPool", random(2, 3, 8, 9, dtype=np.int8), **attributes)
    check("AveragePool", x, **attributes)
    check("AveragePool", x, count_include_pad=1, **attributes)
    check("LpPool", x, p=3, **attributes)


@pytest.mark.parametrize("name", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools(name):
    check(name, random(2, 3, 4, 5), opset=21)


def test_nan_wins_a_max_pool():
    y, indices = run("MaxPool", np.float32([[[1, np.nan, 3, 2]]]), kernel_shape=[2], outputs=2)
    np.testing.assert_array_equal(y, [[[np.nan, np.nan, 3]]])
    np.testing.assert_array_equal(indices, [[[1, 1, 2]]])


@pytest.mark.parametrize("shape", [(0, 2, 4), (2, 2, 0)])
def test_empty_inputs_give_empty_outputs(shape):
    x = random(*shape)
    for name in ("Conv", "ConvTranspose"):
        check(name, x, random(2, 2, 3), random(2), pads=[1, 1], expected=[x])
    for name in ("MaxPool", "AveragePool", "LpPool"):
        check(name, x, kernel_shape=[3], pads=[1, 1], expected=[x])


def test_unpooling_puts_maxima_back():
    y, indices = run("MaxPool", random(2, 2, 4, 6), kernel_shape=[2, 2], strides=[2, 2], outputs=2)
    check("MaxUnpool", y, indices, kernel_shape=[2, 2], strides=[2, 2])


def test_columns_add_up_to_an_image():
    check(
        "Col2Im", random(2, 12, 12), Fixed([5, 7]), Fixed([2, 3]), strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 0]
    )


def test_deformable_convolution():
    inputs = random(2, 4, 5, 6), random(6, 2, 2, 3), 2 * random(2, 24, 3, 4), random(6), random(2, 12, 3, 4)
    check("DeformConv", *inputs, group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 1, 0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": f32[4, 3, 3, 3]}, "has 4 channels"),
        ({"w": f32[3, 2, 3, 3], "group": 2}, "equal parts"),
        ({"w": f32[4, 4, 3]}, "rank"),
        ({"w": f64[4, 4, 3, 3]}, "element type"),
        ({"w": f32[4, 4, 9, 3]}, "too small"),
        ({"w": f32[4, 4, 0, 3]}, "kernel"),
        ({"b": f32[5]}, "bias"),
        ({"kernel_shape": (2, 2)}, "kernel_shape"),
        ({"strides": (1, 0)}, "strides"),
        ({"dilations": (1, 2**62)}, "dilations"),
        ({"pads": (1, 1)}, "pads"),
        ({"pads": (0, 0, 0, -1)}, "pads"),
        ({"auto_pad": "SAME"}, "auto_pad"),
        ({"group": 0}, "group"),
    ],
)
def test_a_convolution_that_does_not_fit_is_refused(changes, message):
    attributes = {"x": f32[1, 4, 5, 5], "w": f32[4, 4, 3, 3], "b": f32[4]} | changes
    types = {name: attributes.pop(name) for name in "xwb"}
    with pytest.raises(GlassineError, match=message):
        trace(lambda x, w, b: ops.Conv(x, w, b, **attributes), **types)


def test_symbolic_sizes_leave_guards():
    graph = trace(lambda x: ops.Conv(x, random(2, 3, 5)), x=f32["n", "c", "w"])
    guards = graph.outputs["y"].producer.guards
    for channels, width, fits in [(3, 4, True), (3, 3, False), (2, 9, False)]:
        known = {dims.Symbol("c"): channels, dims.Symbol("w"): width}
        assert all(dims.substitute(guard.violation, known) == 0 for guard in guards) == fits


def test_absurd_padding_is_refused_without_being_built():
    with pytest.raises(GlassineError, match="proportion"):
        run("MaxPool", Fixed(random(1, 1, 2)), kernel_shape=[2**30], pads=[2**30, 0])


def test_a_layer_of_unknown_rank_stays_whole():
    graph = trace(lambda x: ops.GlobalAveragePool(x), x=f32[1].with_shape(None))
    assert ops.GlobalAveragePool.decompose(graph.inputs[0]) is None
    found = interpret(graph, {"x": np.float32([[[1, 2]]])})
    np.testing.assert_array_equal(found["y"], [[[1.5]]])
