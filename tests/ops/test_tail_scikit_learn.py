"""Real scikit-learn models, converted by skl2onnx, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType
from sklearn import compose, ensemble, impute, linear_model, neighbors, pipeline, preprocessing, svm, tree
from sklearn.feature_extraction import text

import glassine
from glassine import onnxio
from glassine.ir import interpret

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.random.default_rng(0).standard_normal((120, 5)).astype(np.float32)
Y = X[:, 0] * X[:, 1] + X[:, 2]
CLASSES = {"two": (Y > 0).astype(np.int64), "three": np.array(["low", "mid", "high"])[np.digitize(Y, [-0.5, 0.5])]}


def assert_same(results, expected):
    for found, wanted in zip(results.values(), expected, strict=True):
        if isinstance(wanted, list):
            assert found == [pytest.approx(row, abs=1e-4) for row in wanted]
        elif wanted.dtype.kind == "f":
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4, strict=True)
        else:
            np.testing.assert_array_equal(found, wanted, strict=True)


def assert_model_agrees(model, feed):
    """Check the reference and the compiled model, and return the operators that the latter runs in Python."""
    graph, session = onnxio.read(model), onnxruntime.InferenceSession(model.SerializeToString())
    compiled = glassine.compile(model)
    for rows in (slice(80, None), slice(1), slice(1, 2)):
        part = {name: column[rows] for name, column in feed.items()}
        assert_same(interpret(graph, part), session.run(None, part))
        assert_same(compiled.run(part), session.run(None, part))
    return {step.operator for step in compiled.plan.walk() if step.kind == "numpy"}


def assert_agrees(estimator, x, y):
    model = to_onnx(estimator.fit(x[:80], y[:80]), x[:1], target_opset={"": 18, "ai.onnx.ml": 3})
    assert assert_model_agrees(model, {"X": x}) <= {"ZipMap", "Words", "Positions", "Gather" * (x.dtype == object)}


@pytest.mark.parametrize("classes", CLASSES)
@pytest.mark.parametrize(
    "classifier",
    [
        tree.DecisionTreeClassifier(random_state=0),
        ensemble.RandomForestClassifier(7, min_samples_leaf=3, random_state=0),
        ensemble.GradientBoostingClassifier(n_estimators=9, random_state=0),
        ensemble.HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=5),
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


def test_a_pipeline_takes_an_input_for_each_column():
    words = np.array(["a", "é", "c"], object)[np.digitize(X[:, :3], [-1, 1])]
    numbers = [np.where(X[:, 3:4] > 1, np.float32("nan"), X[:, 3:4]), X[:, 4:], np.round(X[:, :1]).astype(np.int64)]
    columns = [*np.hsplit(words, 3), *numbers]
    prepare = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [0, 1]),
        (preprocessing.OrdinalEncoder(), [1, 2]),
        (pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), [3, 4]),
        (preprocessing.OneHotEncoder(), [5]),
    )
    estimator = pipeline.make_pipeline(prepare, linear_model.LogisticRegression())
    kinds = [*[StringTensorType] * 3, FloatTensorType, FloatTensorType, Int64TensorType]
    types = [(f"c{i}", kind([None, 1])) for i, kind in enumerate(kinds)]
    model = to_onnx(estimator.fit(np.hstack(columns), CLASSES["three"]), initial_types=types)
    feed = {name: column for (name, _), column in zip(types, columns)}
    assert assert_model_agrees(model, feed) == {"Positions", "Words", "ZipMap"}


def test_tf_idf_agrees():
    random, words = np.random.default_rng(0), ["The", "cat", "sat,", "on", "a", "mat.", "x_1"]
    texts = np.array([" ".join(random.choice(words, random.integers(1, 9))) for _ in Y], object)
    estimator = pipeline.make_pipeline(text.TfidfVectorizer(ngram_range=(1, 2)), linear_model.LogisticRegression())
    model = to_onnx(
        estimator.fit(texts, CLASSES["two"]),
        initial_types=[("X", StringTensorType([None, 1]))],
        options={text.TfidfVectorizer: {"locale": "C"}},
    )
    assert "Tokenizer" in assert_model_agrees(model, {"X": texts[:, None]})


def test_words_agree():
    words = np.array(["a", "é", "c"], object)[np.digitize(X[:, :2], [-1, 1])]
    assert_agrees(preprocessing.OrdinalEncoder(), words, Y)
    assert_agrees(preprocessing.OneHotEncoder(sparse_output=False), words, Y)
