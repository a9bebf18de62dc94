"""Trees, scores and encoders, compiled, against the NumPy reference and ONNX Runtime."""

import itertools

import numpy as np
import onnxruntime
import pytest
from native import assert_close, check, weights
from onnx import helper, numpy_helper

import glassine
from glassine import ops
from glassine.dtypes import DType, f32, f64, i32, i64, string
from glassine.errors import RunError
from glassine.ir import interpret, trace

FEATURES = 5
VALUES = np.array([-np.inf, -3e38, -2, -1e-45, -0.0, 0, 1e-45, 0.1, 1, 2, 3, 2**24 + 2, np.inf, np.nan])
TRANSFORMS = "NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"


def random_trees(sizes, dtype=np.float32, targets=3, modes=range(7), values=VALUES, seed=0):
    """The attributes of a TreeEnsemble whose trees have so many branches. Odd trees vote for one target."""
    random, roots, ids, is_leaf, leaf_targets = np.random.default_rng(seed), [], [], [], []
    for tree, size in enumerate(sizes):
        roots.append(root := len(ids))
        ids += [[0, 0] for _ in range(size)]
        is_leaf += [[0, 0] for _ in range(size)]
        free = [(root, 0), (root, 1)]
        for node in range(root + 1, root + size):
            parent, side = free.pop(random.integers(len(free)))
            ids[parent][side] = node
            free += [(node, 0), (node, 1)]
        for parent, side in free:
            ids[parent][side], is_leaf[parent][side] = len(leaf_targets), 1
            leaf_targets.append(tree % targets if tree % 2 else int(random.integers(targets)))
    chosen = random.choice(modes, len(ids)).astype(np.uint8)
    sets = [[*random.choice(values[:-1], random.integers(1, 5)), np.nan] for _ in range((chosen == 6).sum())]
    return {
        "leaf_targetids": tuple(leaf_targets),
        "leaf_weights": random.standard_normal(len(leaf_targets)).astype(dtype),
        "nodes_featureids": tuple(random.integers(FEATURES, size=len(ids)).tolist()),
        "nodes_missing_value_tracks_true": tuple(random.integers(2, size=len(ids)).tolist()),
        "nodes_modes": chosen,
        "nodes_splits": random.choice(values, len(ids)).astype(dtype),
        "n_targets": targets,
        "tree_roots": tuple(roots),
        **({"membership_values": np.concatenate(sets).astype(dtype)} if sets else {}),
        **dict(zip(("nodes_truenodeids", "nodes_falsenodeids"), zip(*ids))),
        **dict(zip(("nodes_trueleafs", "nodes_falseleafs"), zip(*is_leaf))),
    }


def rows_of(count, dtype=np.float32, values=VALUES):
    return np.random.default_rng(1).choice(values, (count, FEATURES)).astype(dtype)


def assert_native_and_right(function, x, counts=(0, 1, 11, 12, 65, 517)):
    graph = trace(function, x=DType.of(x.dtype)["n", *x.shape[1:]])
    model = glassine.compile(graph, threads=2)
    assert not [step for step in model.plan.walk() if step.kind == "numpy"]
    whole = model.run({"x": x})
    for name, expected in interpret(graph, {"x": x}).items():
        assert_close(whole[name], expected, 2e-6)
    for count in counts:
        for name, found in model.run({"x": x[len(x) - count :]}).items():
            np.testing.assert_array_equal(found, whole[name][len(x) - count :], strict=True)


def one_node(op, x, outputs, **attributes):
    given = {k: numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for k, v in attributes.items()}
    given = {k: v for k, v in given.items() if v != ()}
    domain = "com.microsoft" if op == "Tokenizer" else "ai.onnx.ml"
    graph = helper.make_graph(
        [helper.make_node(op, ["x"], list(outputs), domain=domain, **given)],
        op,
        [helper.make_tensor_value_info("x", DType.of(x.dtype).code, [None, *x.shape[1:]])],
        [helper.make_tensor_value_info(name, dtype.code, None) for name, dtype in outputs.items()],
    )
    versions = {"": 18, "ai.onnx.ml": 5 if op == "TreeEnsemble" else 3, "com.microsoft": 1}
    return helper.make_model(
        graph, opset_imports=[*itertools.starmap(helper.make_opsetid, versions.items())], ir_version=10
    )


def assert_like_peer(model, x):
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    for backend in ("jit", "reference"):
        for found, wanted in zip(
            glassine.compile(model, backend=backend).run({"x": x}).values(), expected, strict=True
        ):
            if wanted.dtype.kind == "f":
                assert_close(found, wanted)
            else:
                np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_mode_is_exact_at_ties_zeros_infinities_and_gaps(each_target, dtype):
    trees = random_trees([1, 3, 20, 300, 2, 9, 7, 5, 40], dtype)
    assert_native_and_right(lambda x: ops.TreeEnsemble(x, **trees), rows_of(1100, dtype))


@pytest.mark.parametrize("aggregate", range(4))
def test_aggregates_agree_with_onnx_runtime(aggregate):
    trees = random_trees([4, 6, 250], targets=4, modes=range(6), values=VALUES[:-1]) | {"aggregate_function": aggregate}
    assert_like_peer(one_node("TreeEnsemble", x := rows_of(70), {"y": f32}, **trees), x)


def test_trees_may_share_nodes():
    trees = random_trees([6, 9]) | {"tree_roots": (0, 6, 0, 8)}
    assert_native_and_right(lambda x: ops.TreeEnsemble(x, **trees), rows_of(100), (1,))


def test_a_cycle_is_an_error():
    trees = random_trees([1]) | dict.fromkeys(
        ("nodes_trueleafs", "nodes_falseleafs", "nodes_truenodeids", "nodes_falsenodeids"), (0,)
    )
    with pytest.raises(RunError, match="cycle"):
        glassine.compile(trace(lambda x: ops.TreeEnsemble(x, **trees), x=f32["n", FEATURES])).run({"x": rows_of(2)})


def stumps(kind, thresholds, modes, ids, votes):
    """A tree of one branch for each threshold, with two votes each."""
    count = len(modes)
    return {
        "nodes_treeids": tuple(np.arange(count).repeat(3).tolist()),
        "nodes_nodeids": (0, 1, 2) * count,
        "nodes_truenodeids": (1, 0, 0) * count,
        "nodes_falsenodeids": (2, 0, 0) * count,
        "nodes_featureids": (0,) * 3 * count,
        "nodes_modes": tuple(name for mode in modes for name in (f"BRANCH_{mode}", "LEAF", "LEAF")),
        "nodes_values_as_tensor": np.repeat(thresholds, 3),
        f"{kind}_treeids": tuple(np.arange(count).repeat(2).tolist()),
        f"{kind}_nodeids": (1, 2) * count,
        f"{kind}_ids": ids,
        f"{kind}_weights": votes,
    }


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.int32])
def test_thresholds_that_f32_cannot_hold_are_not_rounded(dtype):
    modes, thresholds = zip(*itertools.product(("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"), (1 - 1e-12, 1 + 1e-12, 1e300)))
    trees = stumps("target", thresholds, modes, tuple(np.arange(18).repeat(2).tolist()), (1.0, 0.0) * 18)
    x = np.array([[0], [1], [2]] * 7, dtype)
    assert_native_and_right(lambda x: ops.TreeEnsembleRegressor(x, base_values=(0.5,), **trees), x, (1,))


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("votes", [(0.2, 0.7), (-0.2, 0.3)])
@pytest.mark.parametrize(("voted", "base"), [(0, ()), (0, (0.1,)), (0, (0.05, 0.25)), (1, ())])
def test_two_classes_with_one_score_agree_with_onnx_runtime(voted, base, votes, transform):
    trees = stumps("class", [np.float32(0.5)], ["LEQ"], (voted, voted), votes)
    trees["nodes_values"] = trees.pop("nodes_values_as_tensor").tolist()
    settings = {"classlabels_int64s": (5, 7), "base_values": base, "post_transform": transform}
    x = np.array([[0], [1]], np.float32)
    assert_like_peer(one_node("TreeEnsembleClassifier", x, {"label": i64, "scores": f32}, **trees, **settings), x)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_post_transforms(each_target, transform):
    x = np.random.default_rng(0).choice([0, 1, 0.5, 1e-30, 0.01, 0.3, 0.999, -2, 50], (300, 3)).astype(np.float32)
    same = {"coefficients": tuple(np.eye(3).flat), "targets": 3, "post_transform": transform}
    assert_native_and_right(lambda x: ops.LinearRegressor(x, **same), x, (0, 1, 17))


@pytest.mark.parametrize(("kernel", "classes"), [("RBF", 4), ("POLY", 2)])
def test_support_vector_classifiers(each_target, kernel, classes):
    pairs, supports = classes * (classes - 1) // 2, 11 * classes
    model = {
        "support_vectors": tuple(weights(supports * 3).tolist()),
        "coefficients": tuple(weights(supports * (classes - 1), seed=2).tolist()),
        "rho": tuple(weights(pairs).tolist()),
        "vectors_per_class": (11,) * classes,
        "classlabels_ints": tuple(range(3, 3 + classes)),
        "kernel_type": kernel,
        "kernel_params": (0.3, 0.5, 2.0),
        "prob_a": (-0.5,) * pairs,
        "prob_b": (0.1,) * pairs,
    }
    check(lambda x: ops.SVMClassifier(x, **model), [{"n": n} for n in (1, 7, 37)], x=f32["n", 3])


@pytest.mark.parametrize("dtype", [f32, f64, i64, i32])
def test_features(dtype):
    def features(x):
        return (
            ops.Scaler(x, offset=(1.0, 2.0, 3.0), scale=(0.5,)),
            ops.Imputer(x, imputed_value_floats=(1.0,), imputed_value_int64s=(4, 5, 6), replaced_value_int64=2),
            ops.Binarizer(x, threshold=-0.5),
            *(ops.Normalizer(x, norm=norm) for norm in ("MAX", "L1", "L2")),
            ops.OneHotEncoder(x, cats_int64s=(3, 0, -1, 3, 8)),
            ops.ArrayFeatureExtractor(x, np.array([[2, 0]])),
            ops.FeatureVectorizer(x, x, x, inputdimensions=(2, 3, 5)),
        )

    check(features, [{"n": n} for n in (0, 1, 400)], x=dtype["n", 3])


def test_label_encoder_finds_nan_and_both_zeros(each_target):
    table = {"keys_floats": (2.0, np.nan, 0.0, -np.inf, -2.0), "values_int64s": (1, 2, 3, 4, 5), "default_int64": 9}
    assert_native_and_right(lambda x: ops.LabelEncoder(x, **table), rows_of(300), (0, 1))


@pytest.mark.parametrize(
    ("categories", "known", "unknown"),
    [({"cats_int64s": (4, 2)}, [2, 4], [4, 77]), ({"cats_strings": ("b", "a")}, ["a", "b"], ["b", "77"])],
)
def test_an_unknown_category_is_named(categories, known, unknown):
    dtype = string if "cats_strings" in categories else i64
    model = glassine.compile(trace(lambda x: ops.OneHotEncoder(x, zeros=0, **categories), x=dtype["n"]))
    with pytest.raises(RunError, match=r"77'? is not one of its categories"):
        model.run({"x": unknown})
    assert model.run({"x": known})["y"].tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("labels", ["a", "ab", "abcde"])
def test_maps_belong_to_the_caller(labels):
    graph = trace(lambda x: ops.ZipMap(-x, classlabels_strings=tuple(labels)), x=f32["n", len(labels)])
    model, inputs = glassine.compile(graph), [weights(n, len(labels), seed=s) for n in (0, 1, 300) for s in range(3)]
    results = [model.run({"x": x})["y"] for x in inputs]
    assert results == [[dict(zip(labels, row)) for row in (-x).tolist()] for x in inputs]


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "how",
    [
        {"tokenexp": "[a-zA-Z0-9_]+", "mincharnum": 2},
        {"tokenexp": "a|ab|abc|é+?", "mincharnum": 1},
        {"tokenexp": ".", "mincharnum": 1},
        {"separators": [" ", ",|, x"], "mincharnum": 2},
        {"separators": [""], "mincharnum": 1},
    ],
)
def test_tokenizer_agrees_with_onnx_runtime(how, mark):
    for texts in (["abc ab,a  éé x_1", "", "a"], ["", ""]):
        x = np.array(texts, object)
        assert_like_peer(one_node("Tokenizer", x, {"y": string}, mark=mark, pad_value="#", **how), x)
