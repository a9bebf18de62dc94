"""The model cache and the seeded feeds."""

import numpy as np
import pytest

from benchmarks.feeds import tokens
from benchmarks.sources import ModelFile, UnavailableError
from benchmarks.workloads import EVERYTHING, WORKLOADS


def test_a_model_is_written_once(model_cache):
    writes = []
    model = ModelFile("tiny", lambda target: writes.append(target.write_bytes(b"model")))
    assert model.path() == model.path() == model_cache / "tiny.onnx"
    assert len(writes) == 1
    assert model.path().read_bytes() == b"model"


def test_a_write_that_fails_halfway_leaves_nothing_behind(model_cache):
    def write(target):
        target.write_bytes(b"half")
        raise OSError("disk full")

    with pytest.raises(UnavailableError, match="tiny: disk full"):
        ModelFile("tiny", write).path()
    assert list(model_cache.iterdir()) == []


def test_different_models_never_share_a_file():
    models = {workload.model for workload in EVERYTHING.values()}
    assert len({model.name for model in models}) == len(models)


@pytest.mark.parametrize("name", WORKLOADS)
def test_feeds_are_repeatable_and_variants_differ_from_them(name):
    if name == "ocr-det":
        pytest.importorskip("PIL")
    workload = WORKLOADS[name]
    feed = workload.feed()
    np.testing.assert_equal(feed, workload.feed())
    for variant in workload.variants().values():
        assert {key: x.dtype for key, x in variant.items()} == {key: x.dtype for key, x in feed.items()}
        assert all(np.isfinite(x).all() and x.flags.c_contiguous for x in variant.values())
        assert not all(np.array_equal(variant[key], feed[key]) for key in feed)


def test_padded_rows_start_with_tokens_and_end_with_padding():
    mask = tokens(5, 45, padded=True)["attention_mask"]
    assert mask[:, 0].all()
    assert not mask[:, -1].any()
    assert (np.diff(mask) <= 0).all()
