import io
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from glassine import ops, passes
from glassine.cli import COMMANDS, optimize
from glassine.cli.terminal import format_bytes, format_seconds, progress
from glassine.rewrite import rule

WASTEFUL = """wasteful (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
    a = Transpose<perm = [1, 0]>(x)
    b = Transpose<perm = [1, 0]>(a)
    c = Identity(b)
    d = MatMul(c, w)
    y = Relu(d)
}"""
FOREIGN = "g (float[2] x) => (float[2] y) { a = Identity(x)\n y = custom.Mystery(a) }"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(cli, name):
    assert name in cli("--help").out
    outcome = cli(name, "--help")
    assert outcome.status == 0
    assert outcome.out.startswith(f"Usage: glassine {name}")


def test_inspect_lists_the_interface_operators_and_weights(cli, write_model):
    facts = cli("inspect", write_model(WASTEFUL), "--json").json
    assert facts["inputs"] == [{"name": "x", "type": "f32[n, 2]", "optional": False}]
    assert facts["operators"] == {"Transpose": 2, "Identity": 1, "MatMul": 1, "Relu": 1}
    assert facts["weights"] == {"f32": {"tensors": 1, "elements": 4, "bytes": 16}}
    assert "y       f32[7, 2]" in cli("inspect", "model.onnx", "--shape", "n=7").out


def test_inspect_shows_the_declared_name_of_a_size_that_is_a_formula(cli, write_model):
    model = write_model("g (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }")
    assert cli("inspect", model, "--json").json["outputs"] == [{"name": "y", "type": "f32[n]"}]


def test_inspect_reads_a_model_that_cannot_run(cli, write_model):
    assert cli("inspect", write_model(FOREIGN), "--json").json["unsupported"] == ["Mystery"]
    outcome = cli("inspect", "model.onnx", "--plan")
    assert outcome.status == 2
    assert "Mystery" in outcome.err


def test_the_plan_marks_each_numpy_step(cli, write_model):
    assert "all run natively" in cli("inspect", write_model(WASTEFUL), "--plan").out
    model = write_model("""g (float[n] x, string[n] s) => (float[n] y, string[?] t) {
        y = Relu(x)
        t = StringNormalizer<case_change_action = "UPPER">(s)
    }""")
    out = cli("inspect", model, "--plan").out
    (marked,) = [line for line in out.splitlines() if "NumPy (!)" in line]
    assert "StringNormalizer" in marked
    assert "1 of them" in out


@pytest.mark.parametrize("target", ["small.onnx", "model.onnx"])
def test_optimize_writes_a_smaller_file_that_onnx_runtime_runs(cli, write_model, tmp_path, target):
    result = cli("optimize", write_model(WASTEFUL), "-o", target, "--opset", 13, "--json").json
    written = onnx.load(target)
    assert (result["before"]["nodes"], result["after"]["nodes"], len(written.graph.node)) == (5, 2, 2)
    assert result["check"]["results"] == "same"
    assert result["passes"]
    assert {opset.domain: opset.version for opset in written.opset_import}[""] == 13
    (y,) = onnxruntime.InferenceSession(target).run(None, {"x": np.array([[1, 1], [-1, 0]], np.float32)})
    assert y.tolist() == [[4, 6], [0, 0]]
    assert {path.name for path in tmp_path.iterdir()} == {"model.onnx", target}


def test_optimize_writes_nothing_if_the_results_change(cli, write_model, monkeypatch):
    @rule(lambda x: ops.Relu(x))
    def unsound(x):
        return ops.Neg(x)

    monkeypatch.setattr(optimize, "optimize_in_place", lambda graph: passes.optimize_in_place(graph, [unsound]))
    model = write_model(WASTEFUL)
    before = model.read_bytes()
    outcome = cli("optimize", model, "-o", model)
    assert (outcome.status, model.read_bytes()) == (1, before)
    assert "was not written" in outcome.err
    assert "not checked" in cli("optimize", model, "-o", model, "--no-check").out
    assert model.read_bytes() != before


@pytest.mark.parametrize(
    ("graph", "ending"),
    [
        (FOREIGN, "not checked: glassine cannot run Mystery."),
        ("g (float[9] x) => (float[9] y) { y = RandomNormalLike(x) }", "the model draws random numbers."),
    ],
)
def test_optimize_says_when_it_could_not_check(cli, write_model, graph, ending):
    outcome = cli("optimize", write_model(graph), "-o", "small.onnx")
    assert outcome.status == 0
    assert outcome.out.rstrip().endswith(ending)


def test_bench_races_onnx_runtime_and_compares_results(cli, write_model):
    model = write_model(WASTEFUL)
    engines = cli("bench", model, "--against", "onnxruntime", "--seconds", 0, "--threads", 1, "--json").json["engines"]
    ours, theirs = engines["glassine"], engines["onnxruntime"]
    assert (ours["runs"], theirs["runs"], theirs["results"]) == (3, 3, "same")
    assert theirs["speedup"] == pytest.approx(theirs["seconds"]["median"] / ours["seconds"]["median"])


def test_a_peer_that_fails_costs_only_its_own_row(cli, write_model):
    model = write_model("g (bfloat16[2] x) => (bfloat16[2] y) { y = Neg(x) }")
    outcome = cli("bench", model, "--against", "onnxruntime", "--seconds", 0)
    assert outcome.status == 0
    assert outcome.out.splitlines()[1].startswith("glassine")
    assert "onnxruntime failed: " in outcome.out


@pytest.mark.parametrize("words", [["--against", "tensorrt"], ["--seconds", "nan"], ["--seconds", "-1"]])
def test_bench_refuses_bad_options(cli, write_model, words):
    outcome = cli("bench", write_model(WASTEFUL), *words)
    assert outcome.status == 2
    assert words[0] in outcome.err


def test_doctor_reports_the_machine(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("GLASSINE_CACHE", str(tmp_path / "cache"))
    facts = cli("doctor", "--json").json
    assert facts["cpu"]["target"] in facts["cpu"]["runnable"]
    assert facts["cache"] == {"path": str(tmp_path / "cache"), "writable": True}
    assert bool(facts["onednn"]["version"]) != bool(facts["onednn"]["problem"])
    assert facts["problems"] == []


def test_doctor_names_a_bad_setting_and_still_reports_the_rest(cli, monkeypatch):
    monkeypatch.setenv("GLASSINE_TARGET", "abacus")
    outcome = cli("doctor")
    assert outcome.status == 1
    assert "Problem: GLASSINE_TARGET is 'abacus'" in outcome.out
    assert "Threads" in outcome.out


def test_progress_is_drawn_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress("starting") as report:
        report("compiling [kernels]", 1, 2)
    assert "compiling [kernels]" in terminal.getvalue()


def test_figures_keep_three_digits_across_units():
    assert [format_seconds(x) for x in (2e-6, 0.00099996, 0.0123, 0.1, 75)] == [
        "2.00 us", "1.00 ms", "12.3 ms", "100 ms", "75.0 s",
    ]  # fmt: skip
    assert [format_bytes(x) for x in (999, 90_400_000)] == ["999 B", "90.4 MB"]
