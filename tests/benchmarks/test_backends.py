import json

import pytest

from benchmarks.__main__ import main
from glassine import onednn


def test_the_backends_suite_races_ours_against_onednn(tmp_path):
    if not onednn.status():
        pytest.skip(f"oneDNN: {onednn.status()}")
    report = tmp_path / "report.json"
    assert main(["backends", "--only=branches", "--rounds=1", f"--json={report}"]) == 0
    row = json.loads(report.read_text())["tables"][0]["rows"]["branches"]
    assert row["jit over onednn"] == pytest.approx(row["glassine onednn"] / row["glassine jit"], rel=0.01)
