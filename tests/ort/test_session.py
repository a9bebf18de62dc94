import json
import pickle
import queue
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as real

import glassine
import glassine.ort

CPU = "CPUExecutionProvider"
PICK = """pick (float[n, 3] x, int64[?] i, float[3] w) => (float[?, ?] y, float[] z, float[k, 3] u)
    <float[3] w = {1, 2, 3}> {
    t = Add(x, w)
    y = Gather(t, i)
    z = Relu(x)
    u = Neg(x)
}"""
X, ROWS = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([1], np.int64)
FEED = {"x": X, "i": ROWS}


@pytest.fixture
def session(ort, serialize):
    return ort.InferenceSession(serialize(PICK))


def described(args):
    return [(arg.name, arg.type, arg.shape) for arg in args]


def test_inputs_outputs_and_initializers_are_described(session):
    assert described(session.get_inputs()) == [("x", "tensor(float)", ["n", 3]), ("i", "tensor(int64)", [None])]
    assert [arg.shape for arg in session.get_outputs()] == [[None, 3], ["n", 3], ["k", 3]]
    assert described(session.get_overridable_initializers()) == [("w", "tensor(float)", [3])]


@pytest.mark.parametrize("name", ["double", "float16", "bfloat16", "uint8", "int32", "bool", "string", "float8e4m3fn"])
def test_element_types_have_their_names(ort, serialize, name):
    session = ort.InferenceSession(serialize(f"g ({name}[2] x) => ({name}[2] y) {{ y = Identity(x) }}", opset=19))
    assert session.get_outputs()[0].type == f"tensor({name})"


def test_a_model_is_a_str_a_path_or_bytes_and_has_its_metadata(ort, serialize, tmp_path):
    model = serialize(PICK, ', producer_name: "me", doc_string: "about", metadata_props: ["labels": "a b"]')
    (path := tmp_path / "pick.onnx").write_bytes(model)
    for source, model_path in [(str(path), str(path)), (path, str(path)), (model, None)]:
        session = ort.InferenceSession(source)
        meta = session.get_modelmeta()
        assert session._model_path == model_path
        assert (meta.producer_name, meta.graph_name, meta.description, meta.version) == (
            "me",
            "pick",
            "about",
            2**63 - 1,
        )
        assert meta.custom_metadata_map == {"labels": "a b"}


def test_run_gives_the_outputs_that_are_asked_for(ort, session):
    everything = [[[4, 6, 8]], X.tolist(), (-X).tolist()]
    assert [y.tolist() for y in session.run(None, FEED)] == everything
    assert [y.tolist() for y in session.run([], FEED, ort.RunOptions())] == everything
    assert [y.tolist() for y in session.run(("u", "y"), input_feed=FEED)] == [everything[2], everything[0]]


def test_inputs_may_be_lists_views_values_and_overrides(ort, session):
    for x in (X.astype(int).tolist(), np.asfortranarray(X), ort.OrtValue.ortvalue_from_numpy(X)):
        (y,) = session.run(["y"], {"x": x, "i": [1]})
        assert (y.dtype, y.tolist()) == (np.float32, [[4, 6, 8]])
    assert session.run(["y"], FEED | {"w": np.zeros(3, np.float32)})[0].tolist() == [[3, 4, 5]]


def test_strings_sequences_and_maps(ort, serialize):
    graph = """g (float[n, 2] x, string[n] s) => (seq(map(int64, float)) y, seq(float[n, 2]) q, string[n] t) {
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8]>(x)
        q = SequenceConstruct(x, x)
        t = Identity(s)
    }"""
    session = ort.InferenceSession(serialize(graph))
    types = ["seq(map(int64,tensor(float)))", "seq(tensor(float))", "tensor(string)"]
    assert described(session.get_outputs()) == list(zip("yqt", types, [[], [], ["n"]]))
    y, q, t = session.run(None, {"x": [[1, 2]], "s": np.array(["é"])})
    assert (y, [x.tolist() for x in q], t.dtype, t.tolist()) == ([{7: 1, 8: 2}], [[[1, 2]]] * 2, object, ["é"])


@pytest.mark.parametrize(
    ("outputs", "feed", "kind"),
    [
        (None, {"x": X}, ValueError),
        (None, {"x": X.astype(float)}, ValueError),
        (None, FEED | {"q": X}, real.InvalidArgument),
        (None, FEED | {"x": X.astype(float)}, real.InvalidArgument),
        (None, FEED | {"i": ROWS.astype(np.int32)}, real.InvalidArgument),
        (None, FEED | {"x": X[0]}, real.InvalidArgument),
        (None, FEED | {"x": X[:, :2]}, real.InvalidArgument),
        (None, FEED | {"i": ROWS + 9}, real.InvalidArgument),
        (None, FEED | {"x": [[1, 2, 3], [1]]}, RuntimeError),
        (None, FEED | {"i": 0}, RuntimeError),
        (["t"], FEED, real.InvalidArgument),
        ("y", FEED, TypeError),
    ],
)
def test_a_bad_run_raises_the_same_class_and_leaves_the_session_usable(session, outputs, feed, kind):
    with pytest.raises(kind):
        session.run(outputs, feed)
    assert session.run(["y"], FEED)[0].tolist() == [[4, 6, 8]]


def test_sizes_that_clash_in_the_graph_fail(ort, serialize):
    session = ort.InferenceSession(serialize("g (float[n] a, float[m] b) => (float[n] y) { y = Add(a, b) }"))
    with pytest.raises(real.Fail):
        session.run(None, {"a": [1, 2], "b": [1, 2, 3]})


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("absent.onnx", real.NoSuchFile),
        (".", real.InvalidProtobuf),
        (b"junk", real.InvalidProtobuf),
        (b"", real.InvalidArgument),
        (3, TypeError),
        ("{ y = custom.Mystery(x) }", real.Fail),
        ("{ y = Mystery(x) }", real.InvalidGraph),
        ("{ y = Relu(x, x) }", real.InvalidGraph),
        ("{ y = Relu(nowhere) }", real.InvalidArgument),
        ("{ y = Add(x, z) }", real.Fail),
    ],
)
def test_a_bad_model_raises_the_same_class(ort, serialize, source, kind):
    if str(source).startswith("{"):
        source = serialize("g (float[2] x, float[3] z) => (float[2] y) " + source)
    with pytest.raises(kind):
        ort.InferenceSession(source)


def test_our_errors_are_ours_too_and_pickle():
    with pytest.raises(glassine.ort.NoSuchFile, match="absent") as caught:
        glassine.ort.InferenceSession("absent.onnx")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, real.NoSuchFile)
    assert isinstance(copy, glassine.GlassineError)


def test_providers(ort, serialize):
    assert CPU in ort.get_available_providers()
    assert (ort.get_device(), int(ort.__version__.split(".")[0])) == ("CPU", 1)
    session = ort.InferenceSession(serialize(PICK), None, [(CPU, {"arena_extend_strategy": "kSameAsRequested"})])
    session.set_providers([CPU], [{}])
    assert (session.get_providers(), session.get_provider_options()) == ([CPU], {CPU: {}})
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        assert ort.InferenceSession(serialize(PICK), providers=["CUDAExecutionProvider", CPU]).get_providers() == [CPU]
    with pytest.raises(ValueError, match="provider_options"):
        session.set_providers([CPU], [{}, {}])


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_real_defaults_and_refuse_a_misspelling(name):
    ours, theirs = getattr(glassine.ort, name)(), getattr(onnxruntime, name)()
    for field in dir(theirs):
        if not field.startswith("_") and not callable(default := getattr(theirs, field)):
            assert getattr(ours, field) == getattr(default, "value", default), field
    with pytest.raises(AttributeError):
        ours.threads = 1


def test_either_package_s_options_choose_threads_and_executor(ort, serialize, monkeypatch):
    seen, compile = {}, glassine.compile
    monkeypatch.setattr(glassine, "compile", lambda source, **given: seen.update(given) or compile(source, **given))
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.execution_mode = 3, ort.ExecutionMode.ORT_PARALLEL
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    assert glassine.ort.InferenceSession(serialize(PICK), options).run(["y"], FEED)[0].tolist() == [[4, 6, 8]]
    assert (seen["threads"], seen["executor"]) == (3, "dag")


def test_a_free_dimension_is_pinned(ort, serialize):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    options.add_free_dimension_override_by_name("absent", 2)
    session = ort.InferenceSession(serialize(PICK), sess_options=options)
    assert session.get_inputs()[0].shape == [2, 3]
    with pytest.raises(real.InvalidArgument):
        session.run(None, FEED | {"x": X[:1]})


def test_the_optimised_model_and_the_profile_are_written(ort, serialize, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "small.onnx")
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    model = serialize("g (float[n] x) => (float[n] y) { a = Identity(x)\n y = Sigmoid(a) }")
    session = ort.InferenceSession(model, options)
    for _ in range(3):
        session.run(None, {"x": [1]})
    assert [node.op_type for node in onnx.load(tmp_path / "small.onnx").graph.node] == ["Sigmoid"]
    with open(session.end_profiling()) as file:
        events = json.load(file)
    assert [event["name"] for event in events].count("model_run") == 3
    assert [event["args"]["op_name"] for event in events if event["cat"] == "Node"] == ["Sigmoid"] * 3
    assert ort.InferenceSession(model).end_profiling() == ""


def test_terminate_stops_a_run_that_is_under_way(ort, serialize):
    graph = """g (int64 count, float[1] x) => (float[1] y) {
        y = Loop(count, "", x) <body = b (int64 i, bool go, float[1] a) => (bool on, float[1] c) {
            on = Identity(go)
            c = Sin(a)
        }>
    }"""
    session, options = ort.InferenceSession(serialize(graph)), ort.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    for count in (2**62, 1):
        with pytest.raises(real.Fail):
            session.run(None, {"count": np.array(count), "x": [1]}, options)
    options.terminate = False
    assert session.run(None, {"count": np.array(1), "x": [1]}, options)[0] == pytest.approx(np.sin(1))


def test_a_value_shares_its_array(ort):
    array = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert (value.data_ptr(), value.tensor_size_in_bytes(), value.device_name()) == (array.ctypes.data, 24, "cpu")
    value.update_inplace(-X)
    assert array.tolist() == value.numpy().tolist() == (-X).tolist()
    with pytest.raises(RuntimeError):
        value.update_inplace(X[0])
    with pytest.raises(RuntimeError):
        ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0)


def test_bound_inputs_are_read_anew_and_bound_outputs_filled(ort, session):
    x, negated = X.copy(), np.zeros_like(X)
    picked = ort.OrtValue.ortvalue_from_shape_and_type([1, 3], np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("i", ROWS)
    binding.bind_output("z")
    binding.bind_output("u", "cpu", 0, np.float32, x.shape, negated.ctypes.data)
    binding.bind_ortvalue_output("y", picked)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        expected = [x.tolist(), (-x).tolist(), [(x[1] + [1, 2, 3]).tolist()]]
        assert [array.tolist() for array in binding.copy_outputs_to_cpu()] == expected
        assert [binding.get_outputs()[0].numpy().tolist(), negated.tolist(), picked.numpy().tolist()] == expected


def test_a_bad_binding_is_a_runtime_error(ort, session):
    binding = session.io_binding()
    with pytest.raises(RuntimeError):
        binding.bind_cpu_input("q", X)
    for name, array in FEED.items():
        binding.bind_cpu_input(name, array)
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(np.zeros((5, 3), np.float32)))
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)


def test_run_async_calls_back_with_outputs_or_a_message(ort, serialize):
    options, calls = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(serialize(PICK), options)
    session.run_async(["y"], FEED, lambda *given: calls.put(given), "mine")
    (y,), data, message = calls.get(timeout=60)
    assert (y.tolist(), data, message) == ([[4, 6, 8]], "mine", "")
    session.run_async(["y"], bad := FEED | {"x": X[0]}, lambda *given: calls.put(given), bad)
    outputs, _, message = calls.get(timeout=60)
    assert (outputs, "x" in message) == ([], True)


def test_sessions_without_threads_of_their_own_take_the_global_number(serialize, monkeypatch):
    seen, compile = {}, glassine.compile
    monkeypatch.setattr(glassine, "compile", lambda source, **given: seen.update(given) or compile(source, **given))
    monkeypatch.setattr(glassine.ort.settings, "shared_threads", 0)
    glassine.ort.set_global_thread_pool_sizes(3, 1)
    for is_own, threads in [(True, None), (False, 3)]:
        glassine.ort.InferenceSession(serialize(PICK), glassine.ort.SessionOptions(use_per_session_threads=is_own))
        assert seen["threads"] == threads
