"""How results are judged and reported, and that a failure stays in its own cell."""

import json
import math
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from benchmarks import suites
from benchmarks.__main__ import main
from benchmarks.catalog import find_suites
from benchmarks.engines import Engine
from benchmarks.judge import Judge, Verdict, relative_error
from benchmarks.probe import Probe
from benchmarks.race import admitted, alternating, race
from benchmarks.sources import ModelFile
from benchmarks.suites.optimize import count_nodes
from benchmarks.table import Column, Table, ratio_column
from benchmarks.worker import EngineError, Worker
from benchmarks.workloads import EVERYTHING, Workload

PEER = Engine("onnxruntime")


def scaling(factor):
    text = f"""<ir_version: 8, opset_import: ["": 17]>
    scale (float[n] x) => (float[n] y) {{ c = Constant<value_float={factor}>() y = Mul(x, c) }}"""
    return ModelFile(f"times-{factor}", lambda target: onnx.save(onnx.parser.parse_model(text), target))


def ones(length):
    return lambda: {"x": np.ones(length, np.float32)}


def scaled(judge, **factors):
    return {label: [feed["x"] * np.float32(factors[label])] for label, feed in judge.feeds.items()}


DOUBLING = Workload("doubling", scaling(2.0), ones(3), {"longer": ones(17)})


@pytest.mark.parametrize(
    ("found", "error"),
    [
        ([np.array([3.0, 4.0])], 0),
        ([np.array([3.0, 5.0])], 0.2),
        ([np.array([3.0, np.nan])], math.inf),
        ([np.array([[3.0, 4.0]])], math.inf),
        ([np.array([3, 4])], math.inf),
        ([], math.inf),
    ],
)
def test_relative_error(found, error):
    assert relative_error(found, [np.array([3.0, 4.0])]) == pytest.approx(error)


def test_one_wrong_variant_fails_the_workload():
    judge = Judge(DOUBLING, variants=True)
    assert not judge.verdict(scaled(judge, main=2, longer=2.0001)).problem
    assert "longer" in judge.verdict(scaled(judge, main=2, longer=2.001)).problem


def test_a_quantised_model_may_err_a_fifth_more_than_the_reference_does():
    judge = Judge(replace(DOUBLING, model=scaling(2.1), unquantized=scaling(2.0)))
    assert not judge.verdict(scaled(judge, main=1.8, longer=2.03)).problem
    assert judge.verdict(scaled(judge, main=1.8, longer=2.05)).problem


def test_wrong_results_void_our_time_but_not_a_peers():
    table = Table("Times", [Column("glassine"), Column("onnxruntime")])
    assert not admitted(table, "row", Engine("glassine"), Verdict(1, "off"))
    assert admitted(table, "row", PEER, Verdict(1, "off"))
    assert table.rows == {"row": {"glassine": "wrong"}}
    assert [failure.excused for failure in table.failures] == [False, True]


def test_each_round_has_another_first():
    assert "".join(alternating("abc", 3)) == "abcbcacab"


def test_a_failing_engine_does_not_stop_the_others():
    broken = Engine("onnxruntime", options={"unknown": "setting"})
    table = Table("Times", [Column(broken.label), Column(PEER.label)])
    race(table, DOUBLING, [broken, PEER], rounds=1)
    assert table.rows["doubling"][broken.label] == "failed"
    assert table.number("doubling", PEER.label) > 0
    assert "unknown" in table.markdown()


def test_a_process_that_dies_is_an_engine_error(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("import os; os._exit(7)")
    with (
        Worker(replace(PEER, environment={"PYTHONPATH": str(tmp_path)})) as worker,
        pytest.raises(EngineError, match="status 7"),
    ):
        worker.call(Probe.load, "model.onnx")


def test_a_process_that_hangs_is_an_engine_error(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("import threading; threading.Event().wait()")
    with (
        Worker(replace(PEER, environment={"PYTHONPATH": str(tmp_path)}, patience=0.2)) as worker,
        pytest.raises(EngineError, match="no answer"),
    ):
        worker.call(Probe.load, "model.onnx")


def test_a_mean_says_when_rows_are_missing():
    table = Table("Ratios", [ratio_column("speed-up")])
    for row, value in {"a": 1.0, "b": 4.0, "c": "failed"}.items():
        table.put(row, "speed-up", value)
    assert table.markdown().endswith("| Geometric mean | 2.00x (2 of 3) |")


def test_constants_are_not_counted_as_nodes():
    assert count_nodes(DOUBLING.path()) == 1


def test_the_command_writes_a_table_json_and_a_chart(tmp_path, capsys):
    report, chart = tmp_path / "report.json", tmp_path / "chart.svg"
    assert main(["--only=branches", "--engines=onnxruntime", "--rounds=1", f"--json={report}", f"--chart={chart}"]) == 0
    assert "| branches |" in capsys.readouterr().out
    assert json.loads(report.read_text())["tables"][0]["rows"]["branches"]["onnxruntime"] > 0
    assert "branches" in ElementTree.parse(chart).getroot().itertext()


def test_a_model_that_cannot_be_had_fails_its_row_and_the_run(monkeypatch, capsys):
    monkeypatch.setitem(EVERYTHING, "absent", Workload("absent", ModelFile("absent", open), ones(1)))
    assert main(["match", "--only=absent,branches", "--engines=onnxruntime"]) == 1
    printed = capsys.readouterr().out
    assert "cannot prepare absent" in printed
    assert "0.0e+00" in printed


@pytest.mark.parametrize("mistake", ["--only=nothing", "--engines=onnxslim", "--rounds=0"])
def test_a_mistake_is_refused_before_any_work(mistake, model_cache):
    with pytest.raises(SystemExit, match="2"):
        main([mistake])
    assert not model_cache.exists()


def test_a_new_file_is_a_new_suite(tmp_path, monkeypatch):
    (tmp_path / "novel.py").write_text("NOVEL_ROWS = ['first']\ndef novel(settings): return []")
    monkeypatch.setattr(suites, "__path__", [*suites.__path__, str(tmp_path)])
    found = find_suites()
    assert found["novel"].rows == ["first"]
    assert found["further"].rows is EVERYTHING
    assert "cosine" in found["precision"].rows
    assert "onnxslim" in found["optimize"].engines
