"""Classical models, fitted on seeded tables and converted by skl2onnx and onnxmltools with their default options."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.engines import Feed

FEATURES, TRAINING_ROWS = 30, 10_000
_CITIES, _PLANS = [f"city {number}" for number in range(12)], ["free", "basic", "family", "business"]


def numbers(rows: int, seed: int) -> Feed:
    """One input that holds a table of numbers."""
    return {"X": np.random.default_rng(seed).standard_normal((rows, FEATURES), np.float32)}


def columns(rows: int, seed: int) -> Feed:
    """One input for each column: six of numbers, with gaps, and two of strings."""
    random = np.random.default_rng(seed)
    values = np.where(random.random((6, rows, 1)) < 0.05, np.nan, random.standard_normal((6, rows, 1)))
    words = {"city": _CITIES, "plan": _PLANS}
    return {f"f{i}": column.astype(np.float32) for i, column in enumerate(values)} | {
        name: np.array(choices, object)[random.integers(len(choices), size=(rows, 1))]
        for name, choices in words.items()
    }


def _classes(x: np.ndarray) -> np.ndarray:
    """Two classes that depend on all features, on some of them in pairs, and on chance."""
    random = np.random.default_rng(1)
    margin = x @ random.standard_normal(x.shape[1]) / 3 + x[:, 0] * x[:, 1] + np.sin(3 * x[:, 2])
    return (margin + random.standard_normal(len(x)) / 2 > 0).astype(np.int64)


def _fitted(estimator: Any) -> Any:
    x = numbers(TRAINING_ROWS, 0)["X"]
    return estimator.fit(x, _classes(x))


def _by_skl2onnx(estimator: Any) -> Any:
    from skl2onnx import to_onnx

    return to_onnx(_fitted(estimator), numbers(1, 0)["X"])


def _by_onnxmltools(library: str, estimator: Any) -> Any:
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    convert = getattr(onnxmltools, f"convert_{library}")
    return convert(_fitted(estimator), initial_types=[("X", FloatTensorType([None, FEATURES]))])


def _logistic() -> Any:
    from sklearn.linear_model import LogisticRegression

    return _by_skl2onnx(LogisticRegression())


def _forest() -> Any:
    from sklearn.ensemble import RandomForestClassifier

    return _by_skl2onnx(RandomForestClassifier(random_state=0))


def _histogram() -> Any:
    from sklearn.ensemble import HistGradientBoostingClassifier

    return _by_skl2onnx(HistGradientBoostingClassifier(random_state=0))


def _xgboost() -> Any:
    from xgboost import XGBClassifier

    return _by_onnxmltools("xgboost", XGBClassifier(random_state=0))


def _lightgbm() -> Any:
    from lightgbm import LGBMClassifier

    return _by_onnxmltools("lightgbm", LGBMClassifier(random_state=0, verbose=-1))


def _pipeline() -> Any:
    import pandas as pd
    from skl2onnx import to_onnx
    from sklearn import compose, ensemble, impute, pipeline, preprocessing

    table = pd.DataFrame({name: column[:, 0] for name, column in columns(TRAINING_ROWS, 0).items()})
    numeric, words = list(table.columns[:6]), list(table.columns[6:])
    prepare = compose.make_column_transformer(
        (pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), numeric),
        (preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False), words),
    )
    model = pipeline.make_pipeline(prepare, ensemble.GradientBoostingClassifier(random_state=0))
    return to_onnx(model.fit(table, _classes(prepare.fit_transform(table))), table[:1])


MODELS: dict[str, tuple[Callable[[], Any], Callable[[int, int], Feed]]] = {
    "logistic": (_logistic, numbers),
    "forest": (_forest, numbers),
    "histogram": (_histogram, numbers),
    "xgboost": (_xgboost, numbers),
    "lightgbm": (_lightgbm, numbers),
    "pipeline": (_pipeline, columns),
}
"""How to make each model, and a feed for it."""
