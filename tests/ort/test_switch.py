import subprocess
import sys
import textwrap

import pytest

import glassine.ort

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
    assert ended.stdout == "['InferenceSession', 'IOBinding']\nTrue\n", ended.stderr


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


LAUNCHERS = {"real": [], "switched": ["-m", "glassine.ort"], "verified": ["-m", "glassine.ort", "--verify"]}

DECODER = """
    import abc, sys, numpy as np, onnxruntime
    from onnxruntime import InferenceSession, IOBinding, OrtValue

    class Session(InferenceSession, abc.ABC):
        pass

    session = Session(sys.argv[1], providers=onnxruntime.get_available_providers()[:1])
    binding, past = IOBinding(session), np.empty((1, 0), np.float32)
    assert isinstance(binding, IOBinding) and isinstance(session.io_binding(), IOBinding)
    assert session._model_path == sys.argv[1] and [x.name for x in session.get_inputs()] == ["past", "x"]
    for step in range(3):
        x, present = np.full((1, 1), step + 1, np.float32), np.empty((1, step + 1), np.float32)
        binding.bind_input("past", "cpu", 0, np.float32, past.shape, past.ctypes.data)
        binding.bind_ortvalue_input("x", OrtValue.ortvalue_from_numpy(x))
        binding.bind_output("present", "cpu", 0, np.float32, present.shape, present.ctypes.data)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding, onnxruntime.RunOptions())
        past = present
    (value,) = binding.get_outputs()
    (negated,) = InferenceSession("negate.onnx").run_with_ort_values(None, {"x": OrtValue.from_dlpack(past[0])})
    assert isinstance(value, OrtValue) and isinstance(negated, OrtValue)
    print(np.asarray(value).tolist(), np.from_dlpack(negated).tolist())
"""


@pytest.fixture
def decoders(tmp_path, serialize):
    """Two models that append to a cache. glassine lacks an operator of the second."""
    graph = """g (float[1, n] past, float[1, 1] x) => (float[1, m] present) {{
        y = {}
        present = Concat<axis = 1>(past, y)
    }}"""
    (tmp_path / "ours.onnx").write_bytes(serialize(graph.format("Abs(x)")))
    (tmp_path / "theirs.onnx").write_bytes(serialize(graph.format("MemcpyToHost(x)")))


DECODED = "[[1.0, 2.0, 3.0]] [-1.0, -2.0, -3.0]\n"


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_decoder_binds_its_cache_by_address(python, decoders, launcher):
    ended = python(DECODER, *LAUNCHERS[launcher], "app.py", "ours.onnx")
    assert (ended.stdout, ended.returncode) == (DECODED, 0), ended.stderr
    assert "Warning" not in ended.stderr
    if launcher == "verified":
        assert rows(ended)["ours.onnx"].split()[1::7] == ["3", "same"]


@pytest.mark.parametrize("launcher", ["switched", "verified"])
def test_a_refused_model_falls_back_with_one_warning(python, decoders, launcher):
    ended = python(DECODER, "-W", "always::UserWarning", *LAUNCHERS[launcher], "--fallback", "app.py", "theirs.onnx")
    assert (ended.stdout, ended.returncode) == (DECODED, 0), ended.stderr
    assert ended.stderr.count("UserWarning") == ended.stderr.count("theirs.onnx runs on ONNX Runtime") == 1
    if launcher == "verified":
        assert rows(ended)["theirs.onnx"].endswith("fell back")
        assert rows(ended)["negate.onnx"].endswith("same")


def test_a_fallback_is_only_on_request_and_takes_our_options_and_values(python, decoders):
    program = """
    import numpy as np, pytest, glassine, glassine.ort as ort
    ort.install()
    with pytest.raises(glassine.GlassineError, match="MemcpyToHost"):
        ort.InferenceSession("theirs.onnx")
    ort.install(fallback=True)
    ort.install()
    options = ort.SessionOptions(execution_mode=ort.ExecutionMode.ORT_PARALLEL)
    options.add_free_dimension_override_by_name("n", 1)
    with pytest.warns(UserWarning, match="MemcpyToHost"):
        session = ort.InferenceSession("theirs.onnx", options)
    assert session.get_inputs()[0].shape == [1, 1]
    binding, one = ort.IOBinding(session), ort.OrtValue.ortvalue_from_numpy(np.ones((1, 1), np.float32))
    binding.bind_ortvalue_input("past", one)
    binding.bind_ortvalue_input("x", one)
    binding.bind_output("present")
    session.run_with_iobinding(binding, ort.RunOptions())
    print(binding.copy_outputs_to_cpu()[0], session.run(None, {"past": one, "x": [[2]]}, ort.RunOptions())[0])

    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, InvalidProtobuf
    with pytest.raises(InvalidProtobuf):
        ort.InferenceSession(b"junk")
    session = ort.InferenceSession("negate.onnx")
    with pytest.raises(InvalidArgument):
        session.run(None, {"x": [[1]]})

    def refuse(*_, **__):
        raise glassine.errors.UnsupportedError("found out late")

    glassine.Model.run = refuse
    binding = session.io_binding()
    binding.bind_cpu_input("x", np.ones(1, np.float32))
    binding.bind_output("y")
    with pytest.warns(UserWarning, match="found out late"):
        session.run_with_iobinding(binding)
    session.run_with_iobinding(binding)
    print(binding.copy_outputs_to_cpu()[0])
    """
    ended = python(program, "-W", "error::UserWarning", "app.py")
    assert ended.stdout == "[[1. 1.]] [[1. 2.]]\n[-1.]\n", ended.stderr


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_real_package_s_options_take_effect(python, serialize, tmp_path, launcher):
    graph = "g (float[n] x) => (float[n] y) <float[1] w = {1}> { y = Add(x, w) }"
    (tmp_path / "add.onnx").write_bytes(serialize(graph))
    program = """
    import numpy as np, onnxruntime
    options, weight = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([5]))
    options.add_initializer("w", weight)
    options.add_free_dimension_override_by_name("n", 2)
    session = onnxruntime.InferenceSession("add.onnx", options)
    print(session.get_inputs()[0].shape, session.run(None, {"x": [1, 2]})[0])
    """
    ended = python(program, *LAUNCHERS[launcher], "app.py")
    assert (ended.stdout, ended.returncode) == ("[2] [6. 7.]\n", 0), ended.stderr


def test_every_way_to_a_session_leads_to_glassine_and_is_strict_on_request(python):
    program = """
    import glassine, numpy as np, onnxruntime, onnxruntime.backend
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession, IOBinding
    assert (InferenceSession, IOBinding) == (onnxruntime.InferenceSession, onnxruntime.IOBinding)
    compile = glassine.compile
    glassine.compile = lambda source, **options: print(options["strict"]) or compile(source, **options)
    print(onnxruntime.backend.run("negate.onnx", np.float32([1])))
    """
    ended = python(program, "-m", "glassine.ort", "--strict", "app.py")
    assert ended.stdout == "True\n[array([-1.], dtype=float32)]\n", ended.stderr


def test_the_stand_in_has_the_modules_and_metadata_and_says_what_it_lacks(python):
    program = """
    import importlib.metadata, sys, pytest
    sys.modules["onnxruntime"] = None
    import glassine.ort
    with pytest.raises(glassine.GlassineError, match="pip install onnxruntime"):
        glassine.ort.install(fallback=True)
    glassine.ort.install()
    from onnxruntime import SparseTensor, OrtDevice
    from onnxruntime.capi._pybind_state import NotFound, get_available_providers
    from onnxruntime.capi.onnxruntime_inference_collection import IOBinding, Session
    with pytest.raises(ImportError, match="onnxruntime.quantization is not supported"):
        from onnxruntime.quantization import quantize_dynamic
    sys.path[:] = [entry for entry in sys.path if 'site-packages' not in entry]
    print(importlib.metadata.version("onnxruntime"))
    """
    ended = python(program, "app.py")
    assert ended.stdout == glassine.ort.__version__ + "\n", ended.stderr


def test_the_real_package_s_terminate_stops_a_run_that_is_under_way(python, serialize, tmp_path):
    graph = """g (int64 count, float[1] x) => (float[1] y) {
        y = Loop(count, "", x) <body = b (int64 i, bool go, float[1] a) => (bool on, float[1] c) {
            on = Identity(go)
            c = Sin(a)
        }>
    }"""
    (tmp_path / "endless.onnx").write_bytes(serialize(graph))
    program = """
    import threading, numpy as np, onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import Fail
    session, options = onnxruntime.InferenceSession("endless.onnx"), onnxruntime.RunOptions()
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    try:
        session.run(None, {"count": np.array(2**62), "x": [1]}, options)
    except Fail:
        print(options.terminate)
    """
    ended = python(program, "-m", "glassine.ort", "app.py")
    assert ended.stdout == "True\n", ended.stderr
