"""Built files give the results of `compile`, with no compiler and no source."""

import json
import os
import pickle

import numpy as np
import onnx
import pytest
from built_models import WEIGHTS, assert_classifies, classifier, feed
from small_models import assert_dense, dense, parsed, python

import glassine
import glassine.ort as ort
from glassine import insight, ir, ops
from glassine.api import prebuilt
from glassine.built.reading import BuiltFile
from glassine.dtypes import f32
from glassine.errors import ModelError, OptionError, RunError, UnsupportedError
from glassine.jit import cpu, targets

LOWEST = targets.runnable()[-1]
FOREIGN = "aarch64-linux-neon" if cpu.architecture() == "x86_64" else "x86_64-linux-sse2"

ONLY_NUMPY = """
import sys
for name in ("llvmlite", "onnx", "ml_dtypes", "platformdirs", "google"):
    sys.modules[name] = None
import numpy as np
import glassine
"""


def built(source, folder, targets=LOWEST, **options):
    path = folder / "m.glassine"
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    glassine.build(source, path, targets=targets, **options)
    return path


def test_each_target_runs_any_size_and_breaks_assumptions_without_a_compile(shipped, each_target, monkeypatch):
    monkeypatch.setattr("glassine.jit.codegen.object_code", None)
    model = glassine.compile(shipped)
    assert model.plan.steps[0].launches[0].code.target.name == each_target
    for rows in (0, 1, 37):
        assert_classifies(model, rows=rows)
    assert_classifies(model, others=1)
    assert_classifies(model, gain=np.array(3, np.float32))
    with pytest.raises(RunError, match=r'Gather "/table/Gather".*7'):
        model.run(feed(ids=np.array([7])))


def test_it_runs_and_profiles_with_only_numpy(shipped):
    script = """
sys.modules["typer"] = sys.modules["rich"] = None
import glassine.ort, glassine.insight
feed = {"x": np.ones((2, 3), np.float32), "shift": np.ones((1, 4), np.float32), "ids": np.array([1])}
model = glassine.compile(sys.argv[1])
print(model.run(feed)["y"][0], glassine.ort.InferenceSession(sys.argv[1]).run(["names"], feed)[0])
print(glassine.insight.profile(model, feed, runs=1))
for action in (glassine.compile, lambda source: glassine.build(source, "never.glassine")):
    try:
        action(glassine.ir.trace(lambda x: x + x, x=glassine.dtypes.f32[2]))
    except glassine.GlassineError as error:
        print(error)
"""
    printed = python(ONLY_NUMPY + script, shipped)
    assert f"{(WEIGHTS.sum(0) + 1) * 2} ['1']" in printed and "/dense/" in printed
    assert printed.count("compiling needs llvmlite") == 2


def test_the_commands_that_run_a_model_need_no_compiler(shipped):
    script = """
from glassine.cli import main
for words in (["run"], ["bench", "--seconds", "0"], ["profile", "--runs", "1"], ["--help"]):
    try:
        main([*words, sys.argv[1]])
    except SystemExit as ending:
        assert not ending.code, words
"""
    printed = python(ONLY_NUMPY + script, shipped)
    assert "picked" in printed and "Median" in printed and "100% of the 5 nodes" in printed


def test_a_native_model_imports_neither_the_graph_nor_the_cache(tmp_path):
    path = built(ir.trace(lambda x: ops.Relu(x), x=f32["n"]), tmp_path)
    script = """
for model in (glassine.compile(sys.argv[1]), __import__("glassine.ort").ort.InferenceSession(sys.argv[1])._model):
    assert [y.tolist() for y in model.run({"x": np.float32([-1, 2])}).values()] == [[0, 2]]
print(*sys.modules)
"""
    modules = set(python(ONLY_NUMPY + script, path).split())
    assert modules & {f"glassine.{name}" for name in ("ir", "ops", "cache", "lower", "runtime.assemble")} == set()


def test_narrow_weights_need_no_ml_dtypes_but_narrow_outputs_do(tmp_path):
    table = onnx.helper.make_tensor("table", onnx.TensorProto.BFLOAT16, [64, 32], np.arange(2048) % 100)
    inside = parsed("g (int64[n] i) => (float[n, 32] y) { r = Gather(table, i) y = Cast<to = 1>(r) }")
    outside = parsed("g (int64[n] i) => (bfloat16[n, 32] y) { y = Gather(table, i) }")
    for name, model in (("inside", inside), ("outside", outside)):
        model.graph.initializer.append(table)
        glassine.build(model, tmp_path / f"{name}.glassine", targets=LOWEST)
    script = """
print(glassine.compile(sys.argv[1] + "/inside.glassine").run({"i": np.array([1])})["y"][0, :2])
try:
    glassine.compile(sys.argv[1] + "/outside.glassine")
except glassine.GlassineError as error:
    print(error)
"""
    printed = python(ONLY_NUMPY + script, tmp_path)
    assert "[32. 33.]" in printed and "install ml_dtypes" in printed
    assert glassine.compile(tmp_path / "outside.glassine").run({"i": np.array([1])})["y"][0, 1] == 33


@pytest.mark.parametrize("backend", ["jit", "reference"])
def test_branches_loops_and_sequences_survive(tmp_path, backend):
    model = parsed("""g (float[n] x, int64 count, bool up) => (float[n] y, seq(float) parts) {
        y = Loop(count, , x) <body = b (int64 i, bool go, float[n] v) => (bool on, float[n] w) {
            on = Identity(go)
            w = If(up) <then_branch = t () => (float[n] a) { a = Add(v, v) },
                        else_branch = e () => (float[n] c) { c = Neg(v) }>
        }>
        parts = SplitToSequence(y)
    }""")
    opened = glassine.compile(built(model, tmp_path, backend=backend))
    for up, expected in ((True, [8, 16]), (False, [-1, -2])):
        outputs = opened.run({"x": np.float32([1, 2]), "count": np.array(3), "up": np.array(up)})
        assert outputs["y"].tolist() == np.concatenate(outputs["parts"]).tolist() == expected


def test_a_wide_plan_has_the_executor_that_suits_the_threads(tmp_path):
    weights = np.eye(8, dtype=np.float32)
    graph = ir.trace(lambda **xs: [x @ weights for x in xs.values()], **{f"x{i}": f32[2, 8] for i in range(16)})
    path, given = built(graph, tmp_path), {f"x{i}": np.full((2, 8), i, np.float32) for i in range(16)}
    for options, kind in (({"threads": 1}, "serial"), ({"threads": 2}, "dag"), ({"executor": "serial"}, "serial")):
        model = glassine.compile(path, **options)
        assert model.plan.executor == kind
        assert [y[0, 0] for y in model.run(given).values()] == list(range(16))


def test_plans_and_targets_share_weights_which_outlive_the_file(tmp_path):
    table = np.random.default_rng(0).random((4096, 128), np.float32)
    graph = ir.trace(lambda i: ops.Gather(table, i), i=glassine.dtypes.i64["n"])
    path = built(graph, tmp_path, targets=[LOWEST, FOREIGN])
    assert table.nbytes < path.stat().st_size < 1.05 * table.nbytes
    model = glassine.compile(path)
    if cpu.SYSTEM == "windows":  # which keeps a file while it is mapped
        with pytest.raises(ModelError, match="cannot write"):
            built(dense(), tmp_path)
    else:
        assert_dense(glassine.compile(built(dense(), tmp_path)))
    (rows,) = model.run({"i": np.array([4095, 0])}).values()
    np.testing.assert_array_equal(rows, table[[4095, 0]])


def test_observers_and_the_profile_use_the_models_names(shipped):
    class Names(glassine.Observer):
        def stop(self, running):
            seen.update({origin.name: running.outputs for origin in running.origins})

    seen, model = {}, glassine.compile(shipped)
    for operator in model.operators:
        operator.attach(Names())
    model.run(feed())
    assert {"/dense/MatMul", "/table/Gather"} <= seen.keys() and seen["/table/Cast"]["names"].tolist() == ["2", "0"]
    ours, theirs = (insight.profile(x, feed(), runs=1) for x in (model, glassine.compile(classifier())))
    assert ours.fates == theirs.fates
    assert [(x.name, x.scope) for x in ours.steps] == [(x.name, x.scope) for x in theirs.steps]


def test_a_session_describes_the_model_as_its_onnx_file_does(shipped, tmp_path):
    original = ort.InferenceSession(classifier().SerializeToString())
    session = ort.InferenceSession(shipped)
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers", "get_modelmeta"):
        assert getattr(session, method)() == getattr(original, method)()
    np.testing.assert_array_equal(session.run(None, feed())[0], original.run(None, feed())[0])
    (cut := tmp_path / "cut.glassine").write_bytes(shipped.read_bytes()[:-1])
    with pytest.raises(ort.InvalidProtobuf, match="truncated"):
        ort.InferenceSession(cut)
    with pytest.raises(ort.NoSuchFile):
        ort.InferenceSession(shipped.with_stem("absent"))
    options = ort.SessionOptions()
    options.add_initializer("weights", ort.OrtValue.ortvalue_from_numpy(WEIGHTS))
    with pytest.raises(ort.InvalidArgument, match="cannot be replaced"):
        ort.InferenceSession(shipped, options)


def test_the_command_builds_and_gives_the_same_seeded_results(cli):
    onnx.save(classifier(), "m.onnx")
    assert cli("build", "m.onnx", "-o", "m.glassine", "--target", LOWEST, "--json").json["bytes"] > 0
    expected = cli("run", "m.onnx", "--shape", "picks=9", "--json").json
    os.remove("m.onnx")
    found = cli("run", "m.glassine", "--shape", "picks=9", "--json").json
    assert found["inputs"] == expected["inputs"] and found["outputs"]["picked"] == expected["outputs"]["picked"]
    assert found["outputs"]["y"]["first"] == pytest.approx(expected["outputs"]["y"]["first"], rel=1e-5)
    for words in (["inspect"], ["explain"], ["check"], ["run", "--capture", "product"]):
        outcome = cli(*words, "m.glassine")
        assert outcome.status == 2 and "the model that it was built from" in outcome.err


def test_a_batch_job_runs_a_built_file(cli, tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    built(parsed("g (float[n] x) => (float[n] y) { y = Neg(x) }"), tmp_path)
    pq.write_table(pa.table({"x": np.float32([1, 2])}), "data.parquet")
    outcome = cli("batch", "m.glassine", "data.parquet", "-o", "results")
    assert outcome.status == 0, outcome.err
    assert pq.read_table("results")["y"].to_pylist() == [-1, -2]


def test_a_pickle_holds_a_small_file_and_recognises_a_large_one(tmp_path, monkeypatch):
    model = glassine.compile(path := built(dense(), tmp_path), threads=1)
    whole = pickle.dumps(model)
    monkeypatch.setattr(prebuilt, "_KEPT_BYTES", 0)
    by_path = pickle.dumps(model)
    assert len(by_path) < 1000
    assert_dense(pickle.loads(by_path))
    built(dense(seed=1), tmp_path)
    with pytest.raises(ModelError, match="has changed"):
        pickle.loads(by_path)
    path.unlink()
    assert_dense(pickle.loads(whole))


def test_options_are_fixed_when_it_is_built(tmp_path):
    path = built(classifier(), tmp_path, strict=True, shapes={"rows": 5})
    assert_classifies(glassine.compile(path))
    assert_classifies(glassine.compile(path, strict=True, shapes={"rows": np.int64(5)}, threads=1))
    for options in ({"precision": "int8"}, {"shapes": {"rows": 6}}, {"backend": "reference"}, {"executor": "dag"}):
        with pytest.raises(OptionError, match=f"was built with {next(iter(options))}="):
            glassine.compile(path, **options)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.onnx", {}, "must end in .glassine"),
        ("m.glassine", {"targets": "avx3"}, "no target 'avx3'"),
        ("m.glassine", {"targets": []}, "one name or more"),
        ("m.glassine", {"target": "avx2"}, 'did you mean "targets"'),
        ("m.glassine", {"backend": "onednn"}, "cannot call oneDNN"),
        ("m.glassine", {"memory_limit": 1}, "when you open"),
        ("absent/m.glassine", {}, "cannot write"),
    ],
)
def test_a_wrong_request_is_explained(tmp_path, name, options, message):
    with pytest.raises(glassine.GlassineError, match=message):
        glassine.build(dense(), tmp_path / name, **options)
    assert list(tmp_path.iterdir()) == []


def test_an_interrupted_build_leaves_the_old_file(tmp_path):
    def interrupt(stage, done, total):
        if done == 1:
            raise KeyboardInterrupt

    before = (path := built(dense(), tmp_path)).read_bytes()
    with pytest.raises(KeyboardInterrupt):
        built(dense(seed=1), tmp_path, targets=[LOWEST, FOREIGN], progress=interrupt)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before
    assert built(dense(), tmp_path).read_bytes() == before


def test_a_machine_that_no_target_fits_is_told_what_to_build(tmp_path, monkeypatch):
    with pytest.raises(UnsupportedError, match=f"only for {FOREIGN}, but this machine is {cpu.architecture()}"):
        glassine.compile(built(dense(), tmp_path, targets=FOREIGN))
    higher, feature = ("avx2", "fma") if cpu.architecture() == "x86_64" else ("dotprod", "dotprod")
    path, features = built(dense(), tmp_path, targets=higher), cpu.features()
    monkeypatch.setattr(cpu, "features", lambda: features - {feature})
    with pytest.raises(UnsupportedError, match=f"this CPU lacks.*{feature}"):
        glassine.compile(path)


@pytest.mark.skipif("amx" not in targets.runnable(), reason="needs AMX")
def test_the_next_target_is_used_if_the_system_refuses_amx(shipped):
    script = """
from glassine.jit import cpu
cpu.may_use_tiles = lambda: False
print(glassine.compile(sys.argv[1]).plan.steps[0].launches[0].code.target.name)
"""
    assert python(ONLY_NUMPY + script, shipped).strip() == "avx512"


def test_any_truncation_is_an_error(shipped, tmp_path):
    data = shipped.read_bytes()
    for size in (0, 5, 35, 36, 64, len(data) // 2, len(data) - 1):
        (path := tmp_path / "cut.glassine").write_bytes(data[:size])
        with pytest.raises(ModelError, match=r"cut\.glassine is truncated"):
            glassine.compile(path)
    path.write_bytes(data + b"\n")
    with pytest.raises(ModelError, match="damaged"):
        glassine.compile(path)
    path.write_bytes(b"version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ModelError, match=r"not a built model.*git-lfs"):
        glassine.compile(path)


def test_a_flipped_bit_is_an_error_wherever_it_matters(tmp_path):
    data = (path := built(dense(), tmp_path)).read_bytes()
    refused = 0
    for position in (*range(36), *range(64, len(data), 127)):
        path.write_bytes(data[:position] + bytes([data[position] ^ 1 << position % 8]) + data[position + 1 :])
        try:
            model = glassine.compile(path)
        except ModelError:
            refused += 1
        else:  # the bit lies in padding, or in a table that only tools read
            assert_dense(model)
    assert refused > 0.8 * len(data) / 127


def test_damage_to_large_weights_is_found(tmp_path):
    table = np.random.default_rng(0).random((1 << 14, 257), np.float32)
    graph = ir.trace(lambda i: ops.Gather(table, i), i=glassine.dtypes.i64["n"])
    data = (path := built(graph, tmp_path)).read_bytes()
    start = data.index(table[0].tobytes())
    first, second = (data[start + page * 4096 :][:4096] for page in (0, 1))
    for offset, wrong in ((9_000_001, b"\0" * 4), (table.nbytes - 4, b"\0" * 4), (0, second + first)):
        path = tmp_path / f"{offset}.glassine"  # the last one may still be mapped
        path.write_bytes(data[: start + offset] + wrong + data[start + offset + len(wrong) :])
        with pytest.raises(ModelError, match="do not match their checksum"):
            glassine.compile(path, threads=2)


def test_native_code_is_never_run_from_what_passes_for_onnx(shipped, tmp_path):
    (renamed := tmp_path / "m.onnx").write_bytes(shipped.read_bytes())
    for source in (renamed, shipped.read_bytes()):
        for opener in (glassine.compile, ort.InferenceSession):
            with pytest.raises(glassine.GlassineError, match="it is a built model"):
                opener(source)


def test_a_newer_version_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("glassine.built.container.VERSION", 99)
        path = built(dense(), tmp_path)
    with pytest.raises(UnsupportedError, match=r"version 99 .* upgrade glassine"):
        glassine.compile(path)


def test_the_file_names_none_of_our_classes(shipped):
    file = BuiltFile(shipped)
    text = json.dumps(file.index).encode() + file.data.tobytes()
    assert b"glassine." not in text and b"NativeStep" not in text
