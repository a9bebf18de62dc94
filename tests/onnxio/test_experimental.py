"""The experimental operators of opsets before 10, against ONNX Runtime."""

import numpy as np
import pytest
from ops.nn.harness import Fixed, model_of, random
from ops.peer import check_model

import glassine
from glassine.errors import GlassineError

IMAGE = random(2, 3, 6, 7)
CASES = [
    ("Affine", (), {}),
    ("Affine", (), {"alpha": 2.0, "beta": -1.0}),
    ("Scale", (), {"scale": 0.3}),
    ("ImageScaler", (), {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
    ("ImageScaler", (), {"bias": [1.0, 2.0, 3.0]}),
    ("Crop", (), {"border": [1, 2, 3, 0]}),
    ("Crop", (), {"border": [1, 2, 0, 0], "scale": [3, 5]}),
    ("ParametricSoftplus", (), {"alpha": 2.0, "beta": 60.0}),
    ("ScaledTanh", (), {"alpha": 2.0, "beta": 0.7}),
    ("ThresholdedRelu", (), {}),
    ("ThresholdedRelu", (), {"alpha": 0.2}),
    ("DynamicSlice", (np.int64([1, -2]), np.int64([9, 3])), {}),
    ("DynamicSlice", (np.int32([1, -4]), np.int32([-1, 99]), Fixed([3, 2], np.int32)), {}),
    ("DynamicSlice", (Fixed([1]), Fixed([4]), Fixed([2])), {}),
    *(
        ("MeanVarianceNormalization", (), {"across_channels": across, "normalize_variance": divides})
        for across in (0, 1)
        for divides in (0, 1)
    ),
]


@pytest.mark.parametrize(("name", "more", "attributes"), CASES, ids=[case[0] for case in CASES])
@pytest.mark.parametrize(("opset", "symbolic"), [(7, False), (8, True)])
def test_results_are_those_of_onnx_runtime(name, more, attributes, opset, symbolic):
    model, feed = model_of(name, (IMAGE, *more), opset=opset, symbolic=symbolic, **attributes)
    check_model(model, feed, native=not (symbolic and name == "DynamicSlice"))


@pytest.mark.parametrize(
    ("name", "x", "attributes", "message"),
    [
        ("ImageScaler", IMAGE, {"bias": [1.0, 2.0]}, "3 channels"),
        ("ImageScaler", IMAGE[0], {"bias": [1.0]}, "4 axes"),
        ("Crop", IMAGE, {"border": [1, 1]}, "border of 4"),
        ("Crop", IMAGE, {"border": [4, 0, 4, 0]}, "Crop"),
        ("Crop", IMAGE, {"border": [4, 0, 0, 0], "scale": [2, 4]}, "Crop"),
        ("ScaledTanh", IMAGE, {"beta": 1.0}, '"alpha" must be a number'),
        ("DynamicSlice", IMAGE, {}, "takes 3 to 4"),
    ],
)
def test_bad_uses_are_refused(name, x, attributes, message):
    model, feed = model_of(name, (x,), opset=7, **attributes)
    with pytest.raises(GlassineError, match=message):
        glassine.compile(model).run(feed)
