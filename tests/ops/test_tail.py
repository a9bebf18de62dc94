"""What ONNX's node suite leaves untested in the long tail: types, bad input, random draws and rare attributes."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from glassine import onnxio
from glassine.dtypes import DType, MapType, f32, i64
from glassine.errors import GlassineError
from glassine.ir import interpret, trace
from glassine.ops import tail

NUMBERS = np.random.default_rng(0)
IMAGES = NUMBERS.standard_normal((2, 3, 7, 9)).astype("f")
STUMP = {
    "nodes_treeids": (0, 0, 0), "nodes_nodeids": (0, 1, 2), "nodes_featureids": (1, 0, 0),
    "nodes_modes": ("BRANCH_LT", "LEAF", "LEAF"), "nodes_values": (0.5, 0.0, 0.0), "nodes_truenodeids": (1, 0, 0),
    "nodes_falsenodeids": (2, 0, 0), "nodes_missing_value_tracks_true": (1, 0, 0), "n_targets": 2,
    "target_treeids": (0, 0), "target_nodeids": (1, 2), "target_ids": (0, 1), "target_weights": (-3.0, 4.0),
}  # fmt: skip


def run(function, *arrays):
    feed = {f"x{index}": np.asarray(array) for index, array in enumerate(arrays)}
    types = {name: DType.of(array.dtype)[array.shape] for name, array in feed.items()}
    return interpret(trace(lambda **inputs: function(*inputs.values()), **types), feed)["y"]


def assert_agrees(op, *arrays, domain="", opset=20, **attributes):
    feed = {f"x{index}": array for index, array in enumerate(arrays)}
    inputs = [helper.make_tensor_value_info(name, DType.of(x.dtype).code, x.shape) for name, x in feed.items()]
    node = helper.make_node(op, feed, ["y"], domain=domain, **attributes)
    graph = helper.make_graph([node], op, inputs, [helper.make_empty_tensor_value_info("y")])
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 3)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    (wanted,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    read = onnxio.read(model)
    np.testing.assert_allclose(interpret(read, feed)["y"], wanted, rtol=1e-4, atol=1e-4, strict=True)
    assert all(size == real for size, real in zip(read.outputs["y"].shape, wanted.shape) if isinstance(size, int))


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_grid_sample_agrees_far_outside_the_image(mode, padding_mode, align_corners):
    grid = np.random.default_rng(1).uniform(-4, 4, (2, 5, 6, 2)).astype("f")
    assert_agrees("GridSample", IMAGES, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners)


def test_regions_agree_where_they_overhang():
    boxes, images = np.array([[0, 0, 8, 6], [-5, 2.5, 7, 30], [3, 3, 3, 3]], "f"), np.array([0, 1, 1])
    assert_agrees("RoiAlign", IMAGES, boxes, images, output_height=2, output_width=3, spatial_scale=0.7)
    assert_agrees("MaxRoiPool", IMAGES, np.c_[images.astype("f"), boxes], pooled_shape=(2, 3), spatial_scale=0.7)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_trees_agree_on_missing_values(aggregate):
    x = np.array([[0, np.nan], [0, 0.5], [9, 0]], "f")
    assert_agrees("TreeEnsembleRegressor", x, domain="ai.onnx.ml", aggregate_function=aggregate, **STUMP)


def test_features_are_cut_or_padded_to_their_widths():
    assert_agrees("FeatureVectorizer", IMAGES[0, 0], IMAGES[0, 1], domain="ai.onnx.ml", inputdimensions=(4, 11))


def test_maps_become_rows():
    graph = trace(
        lambda x: (tail.DictVectorizer(x, int64_vocabulary=(3, 7, 1)), tail.CastMap(x, map_form="SPARSE", max_map=3)),
        x=MapType(i64, f32[()]),
    )
    assert [y.tolist() for y in interpret(graph, {"x": {1: 0.5, 3: 2.0}}).values()] == [[[2, 0, 0.5]], [[0, 0.5, 0]]]


@pytest.mark.parametrize(("split", "shape"), [(2, (2, 3)), (4, None), ([3, 3], (3, 3)), ([1, 5], None)])
def test_a_sequence_claims_only_the_shape_that_all_elements_share(split, shape):
    graph = trace(lambda x: tail.SplitToSequence(x, split), x=f32[6, 3])
    assert graph.outputs["y"].type.element.known_shape == shape


def test_draws_follow_their_distributions():
    normal = run(lambda _: tail.RandomNormal(shape=(9999,), mean=3.0, scale=2.0, seed=1.0), 0)
    assert (normal.mean(), normal.std()) == pytest.approx((3, 2), abs=0.1)
    uniform = run(lambda x: tail.RandomUniformLike(x, low=-1.0, high=3.0, seed=1.0), normal)
    assert (uniform.min(), uniform.mean(), uniform.max()) == pytest.approx((-1, 1, 3), abs=0.1)
    assert run(lambda p: tail.Bernoulli(p, seed=1.0), np.full(9999, 0.2)).mean() == pytest.approx(0.2, abs=0.02)
    classes = run(lambda x: tail.Multinomial(x, sample_size=9999, seed=1.0), [[0, -np.inf, np.log(3)]])
    assert np.bincount(classes[0]) / 9999 == pytest.approx([0.25, 0, 0.75], abs=0.02)


@pytest.mark.parametrize(("seed", "repeats"), [(None, False), (0.0, True)])
def test_only_seeded_draws_repeat(seed, repeats):
    first, second = (run(lambda _: tail.RandomUniform(shape=(99,), seed=seed), 0) for _ in range(2))
    assert np.array_equal(first, second) == repeats


def test_patterns_take_posix_classes():
    matches = run(lambda x: tail.RegexFullMatch(x, pattern=r"[[:upper:]]\d+\z"), np.array(["A1", "a1", "A"], object))
    assert matches.tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tail.SequenceAt(tail.SplitToSequence(x), 2), "position 2 is out of range"),
        (lambda x: tail.OptionalGetElement(tail.Optional(type=f32[2])), "is empty"),
        (lambda x: tail.NegativeLogLikelihoodLoss(x, [0, 2]), "names class 2"),
        (lambda x: tail.ImageDecoder(np.zeros(9, np.uint8)), "not a whole image"),
        (lambda x: tail.TreeEnsembleRegressor(x, **STUMP | {"nodes_truenodeids": (0, 0, 0)}), "cycle"),
        (lambda x: tail.TreeEnsembleRegressor(x, **STUMP | {"nodes_truenodeids": (7, 0, 0)}), "not in its tree"),
        (lambda x: tail.TreeEnsembleRegressor(x, **STUMP | {"nodes_featureids": (5, 0, 0)}), "read 6 features"),
    ],
)
def test_bad_input_is_named(function, message):
    with pytest.raises(GlassineError, match=message):
        run(function, np.zeros((2, 2), "f"))
