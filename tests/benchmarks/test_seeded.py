"""The suites of models with seeded weights."""

from collections import Counter

import numpy as np
import pytest

from benchmarks.seeded import UNTUNED, VARIED, WIDE


def test_each_architecture_meets_both_exporters_and_both_kinds_of_size():
    for architecture in UNTUNED:
        words = [word for name in WIDE if name.startswith(f"{architecture}-") for word in name.split("-")[-2:]]
        assert sorted(words) == ["dynamic", "dynamo", "fixed", "torchscript"]
    assert set(Counter(tuple(name.split("-")[-2:]) for name in WIDE).values()) == {len(UNTUNED) // 2}


def test_dynamic_exports_are_checked_at_a_second_size():
    for name, workload in WIDE.items():
        shapes = {tuple(x.shape for x in feed.values()) for feed in [workload.feed(), *workload.variants().values()]}
        assert len(shapes) == 1 + name.endswith("dynamic")


def test_detections_are_compared_in_any_order():
    kept, scores = np.array([[0, 3, 9], [0, 3, 2], [0, 1, 9]]), np.array([0.9, 0.8, 0.7])
    canonical = VARIED["yolov8n-300"].canonical
    np.testing.assert_equal(canonical([kept, scores]), canonical([kept[::-1], scores[::-1]]))
    assert (canonical([kept, scores])[1] != canonical([kept, scores[::-1]])[1]).any()


def test_seeded_weights_keep_a_deep_network_at_size_one():
    torch = pytest.importorskip("torch")
    from benchmarks.architectures.weights import seed_weights

    torch.manual_seed(0)
    nn, x = torch.nn, torch.randn(8, 32)
    model = nn.Sequential(*(layer for _ in range(30) for layer in (nn.BatchNorm1d(32), nn.SiLU(), nn.Linear(32, 32))))
    seed_weights(model.eval(), (x,))
    assert model(x).square().mean().item() == pytest.approx(1, abs=0.01)
    assert all(((weights != 0) & (weights != 1)).all() for weights in model.parameters())
