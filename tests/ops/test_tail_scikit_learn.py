"""Real scikit-learn models, converted by skl2onnx, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from skl2onnx import to_onnx
from sklearn import compose, ensemble, impute, linear_model, neighbors, pipeline, preprocessing, svm, tree

from glassine import onnxio
from glassine.ir import interpret

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.random.default_rng(0).standard_normal((120, 5)).astype(np.float32)
Y = X[:, 0] * X[:, 1] + X[:, 2]
CLASSES = {"two": (Y > 0).astype(np.int64), "three": np.array(["low", "mid", "high"])[np.digitize(Y, [-0.5, 0.5])]}


def assert_agrees(estimator, x, y):
    model = to_onnx(estimator.fit(x[:80], y[:80]), x[:1], target_opset={"": 18, "ai.onnx.ml": 3})
    graph, session = onnxio.read(model), onnxruntime.InferenceSession(model.SerializeToString())
    for rows in (x[80:], x[:1]):
        for found, wanted in zip(interpret(graph, {"X": rows}).values(), session.run(None, {"X": rows}), strict=True):
            if isinstance(wanted, list):
                assert found == [pytest.approx(row, abs=1e-4) for row in wanted]
            elif wanted.dtype.kind == "f":
                np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4, strict=True)
            else:
                np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("classes", CLASSES)
@pytest.mark.parametrize(
    "classifier",
    [
        tree.DecisionTreeClassifier(random_state=0),
        ensemble.RandomForestClassifier(7, min_samples_leaf=3, random_state=0),
        ensemble.GradientBoostingClassifier(n_estimators=9, random_state=0),
        linear_model.LogisticRegression(),
        svm.LinearSVC(random_state=0),
        svm.SVC(),
        svm.SVC(kernel="poly", probability=True, random_state=0),
        neighbors.KNeighborsClassifier(3),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_classifier_agrees(classifier, classes):
    assert_agrees(classifier, X, CLASSES[classes])


@pytest.mark.parametrize(
    "estimator",
    [
        ensemble.ExtraTreesRegressor(5, random_state=0),
        ensemble.GradientBoostingRegressor(n_estimators=9, random_state=0),
        linear_model.Ridge(),
        svm.SVR(kernel="sigmoid"),
        svm.OneClassSVM(),
        preprocessing.Binarizer(threshold=0.3),
        preprocessing.Normalizer("l1"),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_regressor_or_transformer_agrees(estimator):
    assert_agrees(estimator, X, Y)


def test_missing_values_and_categories_agree():
    x = np.where(X > 1, np.float32("nan"), X)
    x[:, 0] = np.round(X[:, 0])
    columns = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [0]), (impute.SimpleImputer(), [1, 2, 4])
    )
    assert_agrees(pipeline.make_pipeline(columns, preprocessing.StandardScaler(), linear_model.Ridge()), x, Y)


def test_words_agree():
    words = np.array(["a", "é", "c"], object)[np.digitize(X[:, :2], [-1, 1])]
    assert_agrees(preprocessing.OrdinalEncoder(), words, Y)
    assert_agrees(preprocessing.OneHotEncoder(sparse_output=False), words, Y)
