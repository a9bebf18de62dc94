import subprocess
import sys
import textwrap

import pytest

PROGRAM = """
    import sys
    from onnxruntime import InferenceSession, SessionOptions
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
    from neighbour import FEED

    session = InferenceSession("negate.onnx", SessionOptions())
    try:
        session.run(["nothing"], FEED)
    except InvalidArgument:
        print(type(session).__module__, session.run(None, FEED)[0], __name__, sys.argv[1:])
"""


@pytest.fixture
def python(tmp_path, serialize):
    """Run Python in a folder with two models and the given `app.py`."""
    (tmp_path / "negate.onnx").write_bytes(serialize("g (float[n] x) => (float[n] y) { y = Neg(x) }"))
    (tmp_path / "noise.onnx").write_bytes(serialize("g (float[n] x) => (float[n] y) { y = RandomNormalLike(x) }"))
    (tmp_path / "neighbour.py").write_text("FEED = {'x': [1, 2]}")

    def run(program, *words):
        (tmp_path / "app.py").write_text(textwrap.dedent(program))
        command = [sys.executable, *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False, timeout=300)

    return run


@pytest.mark.parametrize("program", [["app.py"], ["-m", "app"]])
def test_an_unchanged_program_runs_on_glassine_with_its_arguments_and_status(python, program):
    ended = python(PROGRAM + "    sys.exit(7)", "-m", "glassine.ort", *program, "--verify", "-m")
    assert (ended.stdout, ended.returncode) == ("glassine.ort [-1. -2.] __main__ ['--verify', '-m']\n", 7), ended.stderr


def test_glassine_stands_in_where_the_real_package_is_absent(python):
    hidden = """
    import importlib.util, sys
    sys.modules["onnxruntime"] = None
    import glassine.ort
    glassine.ort.install()
    glassine.ort.install()
    assert importlib.util.find_spec("onnxruntime")
    """
    ended = python(hidden + PROGRAM, "app.py")
    assert ended.stdout == "glassine.ort.session [-1. -2.] __main__ []\n", ended.stderr


def test_the_real_package_keeps_its_tools_and_they_keep_its_session(python):
    program = """
    import onnxruntime
    before = dict(vars(onnxruntime))
    import glassine.ort
    glassine.ort.install()
    print([name for name, value in before.items() if getattr(onnxruntime, name) is not value])

    from pathlib import Path
    from onnxruntime.tools.onnx_model_utils import optimize_model
    glassine.compile = None
    optimize_model(Path("negate.onnx"), Path("theirs.onnx"))
    print(Path("theirs.onnx").exists())
    """
    ended = python(program, "app.py")
    assert ended.stdout == "['InferenceSession']\nTrue\n", ended.stderr


def rows(ended):
    return {line.split()[0]: line for line in ended.stderr.splitlines() if line.strip()}


def test_verify_ends_with_a_row_for_each_model(python):
    program = """
    import onnxruntime
    for name in ("negate.onnx", "noise.onnx"):
        session = onnxruntime.InferenceSession(name)
        for size in (1, 2, 3):
            session.run(None, {"x": [1] * size})
    """
    ended = python(program, "-m", "glassine.ort", "--verify", "app.py")
    assert (ended.returncode, ended.stdout) == (0, ""), ended.stderr
    assert rows(ended)["negate.onnx"].split()[1] == "3"
    assert rows(ended)["negate.onnx"].endswith("0.0e+00  same")
    assert rows(ended)["noise.onnx"].endswith("not comparable: draws random numbers")


def test_verify_fails_if_the_results_differ(python):
    program = """
    import numpy as np, onnxruntime, glassine
    glassine.Model.run = lambda *_, **__: {"y": np.array([-1.5], np.float32)}
    onnxruntime.InferenceSession("negate.onnx").run(None, {"x": [1]})
    """
    ended = python(program, "-m", "glassine.ort", "--verify", "app.py")
    assert ended.returncode == 1
    assert rows(ended)["negate.onnx"].endswith("5.0e-01  different")


@pytest.mark.parametrize("words", [[], ["absent.py"], ["-m", "absent"]])
def test_a_missing_program_is_a_message_and_status_2(python, words):
    ended = python("", "-m", "glassine.ort", *words)
    assert ended.returncode == 2
    assert "Traceback" not in ended.stderr
