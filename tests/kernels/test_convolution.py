import numpy as np
import pytest
from native import check, weights

import glassine
from glassine.dtypes import f32
from glassine.ir import trace
from glassine.lower.auction import preferring
from glassine.ops import Concat, Conv, ConvTranspose, Relu, Sigmoid

IMAGES = [dict(zip("nhw", run)) for run in [(1, 9, 9), (2, 13, 31), (0, 9, 10), (1, 30, 11)]]


def random_geometry(seed):
    random = np.random.default_rng(seed)
    rank = int(random.choice([1, 2, 2, 3]))
    groups, inputs, outputs = [(1, 3, 5), (1, 9, 20), (3, 2, 7), (11, 1, 1), (4, 1, 2), (1, 1, 1)][seed % 6]
    attributes = {
        "group": groups,
        "strides": random.integers(1, 4, rank).tolist(),
        "dilations": random.integers(1, 3, rank).tolist(),
        "pads": random.integers(0, 3, 2 * rank).tolist(),
    }
    space = [("w",), ("h", "w"), (7, "h", 8)][rank - 1]
    return groups, inputs, outputs, random.integers(1, 5, rank).tolist(), space, attributes


@pytest.mark.parametrize("seed", range(24))
def test_random_convolutions_match_the_reference(seed):
    groups, inputs, outputs, kernel, space, attributes = random_geometry(seed)
    w, bias = weights(groups * outputs, inputs, *kernel), weights(groups * outputs)
    check(lambda x: Relu(Conv(x, w, bias, **attributes)), IMAGES, x=f32[("n", groups * inputs, *space)])


@pytest.mark.parametrize("seed", range(12))
def test_random_transposed_convolutions_match_the_reference(seed):
    groups, inputs, outputs, kernel, space, attributes = random_geometry(seed)
    w, bias = weights(groups * inputs, outputs, *kernel), weights(groups * outputs)
    check(lambda x: Sigmoid(ConvTranspose(x, w, bias, **attributes)), IMAGES[:3], x=f32[("n", groups * inputs, *space)])


def test_merged_phases_take_an_epilogue_that_varies_by_channel():
    w = weights(8, 5, 2, 2)
    check(lambda x, z: ConvTranspose(x, w, weights(5), strides=(2, 2)) * z, x=f32[2, 8, 3, 4], z=f32[5, 1, 1])


@pytest.mark.parametrize(
    ("kernel", "dilation", "outputs"), [((3, 3), 1, 64), ((3, 3), 2, 70), ((5, 3), 1, 64), ((3,), 1, 64), ((5,), 3, 50)]
)
def test_wide_stride_one_convolutions_use_winograd(each_target, kernel, dilation, outputs):
    w, space = weights(outputs, 60, *kernel), ("h", "w")[-len(kernel) :]
    attributes = {"dilations": [dilation] * len(kernel), "auto_pad": "SAME_UPPER"}
    runs = [*IMAGES, {"n": 1, "h": 1, "w": 1}]
    mix = weights(60, 60, *[1] * len(kernel))  # a convolution of raw data would not qualify
    steps = check(lambda x: Relu(Conv(Conv(x, mix), w, weights(outputs), **attributes)), runs, x=f32[("n", 60, *space)])
    assert "Winograd" in steps[-1].detail


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((24, 16, 3, 3, 3), {"pads": (1, 1, 1, 1, 1, 1)}),
        ((17, 9, 3, 1, 1), {"pads": (1, 0, 0, 2, 0, 0), "strides": (1, 2, 1)}),
        ((16, 8, 2, 3, 3), {"dilations": (2, 1, 2), "strides": (3, 1, 1), "auto_pad": "SAME_LOWER"}),
        ((40, 20, 3, 3), {"pads": (1, 1, 1, 1), "strides": (2, 2)}),
        ((16, 11, 4, 7), {"pads": (3, 4, 2, 3), "strides": (2, 3)}),
        ((39, 9, 3, 3), {"pads": (1, 1, 1, 1), "group": 3}),
        ((16, 24, 7, 1), {"pads": (3, 0, 3, 0)}),
        ((3, 16, 9, 9), {"pads": (4, 4, 4, 4)}),
        ((32, 32, 11), {"pads": (15, 15), "dilations": (3,)}),
        ((16, 8, 33), {"pads": (16, 16), "group": 2}),
        ((16, 8, 10), {"pads": (5, 5), "strides": (5,)}),
    ],
)
def test_winograd_takes_volumes_strides_groups_and_long_windows(each_target, shape, attributes):
    channels, space = shape[1] * attributes.get("group", 1), ("d", "h", "w")[2 - len(shape) :]
    w, mix = weights(*shape), weights(channels, channels, *[1] * len(space))
    sizes = [{"d": 1, "h": 1, "w": 1}, {"d": 4, "h": 9, "w": 13}, {"d": 7, "h": 6, "w": 41}]
    runs = [{"n": n} | {axis: size[axis] for axis in space} for n, size in zip((0, 1, 2, 1), sizes[1:2] + sizes)]
    with preferring("winograd"):
        steps = check(
            lambda x: Relu(Conv(Conv(x, mix), w, weights(len(w)), **attributes)), runs, x=f32[("n", channels, *space)]
        )
    assert "Winograd" in steps[-1].detail


@pytest.mark.parametrize("dilation", [1, 6, 12, 36])
def test_taps_that_lie_in_the_padding_are_skipped_and_change_no_bit(each_target, dilation):
    w, attributes = weights(40, 24, 3, 3), {"dilations": [dilation] * 2, "pads": [dilation] * 4}
    runs = [{"n": 7, "h": 1, "w": 1}, {"n": 1, "h": 2, "w": 2}, {"n": 2, "h": 13, "w": 20}]
    check(lambda x: Conv(x, w, **attributes), runs, x=f32["n", 24, "h", "w"])
    model = glassine.compile(trace(lambda x: Conv(x, w, **attributes), x=f32["n", 24, 5, 7]), backend="jit")
    x = weights(3, 24, 5, 7, seed=2)
    np.testing.assert_array_equal(model.run({"x": x[1:2]})["y"], model.run({"x": x})["y"][1:2])


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (5, 1)])
def test_depthwise_rows_of_every_length(each_target, taps, stride):
    w, runs = weights(19, 1, taps, taps), [{"w": width} for width in (1, 2, 9, 10, 11, 12, 19, 40)]
    check(lambda x: Conv(x, w, group=19, pads=[taps // 2] * 4, strides=[stride] * 2), runs, x=f32[1, 19, 3, "w"])


def test_a_residual_block_keeps_one_layout_and_stores_only_its_convolutions():
    def block(x):
        x = Conv(x, weights(16, 3, 3, 3))
        return Relu(Conv(Relu(Conv(x, weights(8, 16, 1, 1))), weights(16, 8, 3, 3), pads=[1] * 4) + x)

    steps = check(block, IMAGES, x=f32["n", 3, "h", "w"])
    assert len(steps) == 3


def test_deep_convolutions_are_summed_in_passes():
    check(lambda x: Conv(x, weights(20, 300, 3, 3), strides=[2, 2], pads=[1] * 4), IMAGES, x=f32["n", 300, "h", "w"])


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_weights_may_be_computed(groups):
    check(lambda x, w: Conv(x, w, group=groups, pads=[1] * 4), x=f32[2, 6, 5, 7], w=f32[6, 6 // groups, 3, 2])


def test_parts_are_written_straight_into_their_concatenation():
    def block(x):
        first = Relu(Conv(x, weights(9, 10, 1, 1)))
        return Concat(first, Conv(first, weights(20, 9, 3, 3), pads=[1] * 4), Sigmoid(first), axis=1)

    assert "concatenation" not in [step.detail for step in check(block, IMAGES, x=f32["n", 10, "h", "w"])]


def test_parts_that_lie_elsewhere_are_copied_beside_those_that_do_not():
    def block(x):
        shared = Conv(x, weights(9, 10, 1, 1))
        return Concat(x, shared, Relu(x), axis=1), Concat(shared, Conv(x, weights(8, 10, 1, 1)), axis=1), shared

    check(block, IMAGES, x=f32["n", 10, "h", "w"])


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_planes_are_interleaved_for_a_first_layer(each_target, channels):
    w, sizes = weights(16, channels, 3, 3), [*IMAGES, {"n": 1, "h": 3, "w": 1050}]
    check(lambda x: Conv(x, w, pads=[1] * 4, strides=[2, 2]), sizes, x=f32["n", channels, "h", "w"])


@pytest.mark.parametrize(("width", "taps", "stride"), [(1, 3, 1), (7, 5, 1), (14, 3, 2), (19, 7, 1), (33, 5, 2)])
def test_depthwise_rows_of_a_fixed_width_are_right_at_their_edges(each_target, width, taps, stride):
    w, attributes = weights(21, 1, taps, taps), {"group": 21, "pads": [taps // 2] * 4, "strides": [stride] * 2}
    check(lambda x: Relu(Conv(x, w, **attributes)), IMAGES, x=f32["n", 21, "h", width])
