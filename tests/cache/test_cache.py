"""What the cache keeps, what makes it compile again, and what it survives."""

import ctypes
import errno
import gc
import importlib
import json
import os
import platform
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from released import models
from small_models import assert_dense, dense, parsed, rows, weights

import glassine
from glassine import cache, ir, ops
from glassine.cache import digests, files, toolchain
from glassine.cli import main
from glassine.errors import ModelError, OptionError
from glassine.rewrite import rule

WIDE = 20_000  # columns enough for the weights to be mapped
ON_WINDOWS = sys.platform == "win32"


def compiled(source, **options):
    """Return the model, and whether it came from the cache."""
    stages = set()
    model = glassine.compile(source, progress=lambda stage, done, total: stages.add(stage), **options)
    return model, stages == {"reading"}


def is_cached(source, **options):
    return compiled(source, **options)[1]


@pytest.fixture
def path(tmp_path):
    onnx.save(dense(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def own_registry(monkeypatch):
    module = importlib.import_module("glassine.ir.op")
    monkeypatch.setattr(module, "_registry", dict(module._registry))
    for op in toolchain.users_operators():  # those of other tests
        del module._registry[op.domain, op.name]


@pytest.mark.parametrize("columns", [8, WIDE])
@pytest.mark.parametrize("options", [{}, {"backend": "reference"}, {"executor": "dag"}])
def test_the_second_compile_comes_from_the_cache(path, columns, options):
    onnx.save(dense(columns=columns), path)
    assert not is_cached(path, **options)
    model, found = compiled(path, **options)
    assert found
    assert_dense(model, columns=columns)


def test_a_large_model_runs_from_its_entry_from_the_first_compile_on(monkeypatch):
    monkeypatch.setattr("glassine.api.recipe._LARGE_BYTES", 1000)
    model, found = compiled(dense(columns=WIDE))
    packed = max((slot.constant for slot in model.plan.slots.values() if slot.constant is not None), key=np.size)
    assert not found and not packed.flags.writeable and packed.ctypes.data % 64 == 0
    assert_dense(model, columns=WIDE)


def test_an_entry_follows_the_content_and_not_the_name(path):
    glassine.compile(path)
    assert is_cached(shutil.copy(path, path.with_name("copy.onnx")))
    assert is_cached(path.read_bytes())
    assert is_cached(onnx.load(path))


def test_new_weights_are_noticed_though_size_and_time_are_as_before(path):
    time.sleep(0.03)  # so that its hash is remembered
    glassine.compile(path)
    before = path.stat()
    onnx.save(dense(seed=1), path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert_dense(glassine.compile(path), seed=1)


def test_models_that_differ_only_in_external_data_have_an_entry_each(tmp_path):
    paths = [tmp_path / name / "model.onnx" for name in "ab"]
    for seed, path in enumerate(paths):
        path.parent.mkdir()
        onnx.save(dense(seed), path, save_as_external_data=True, location="data", size_threshold=0)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    for expected in (False, True):
        for seed, path in enumerate(paths):
            model, found = compiled(path)
            assert found == expected
            assert_dense(model, seed)
    paths[0].with_name("data").write_bytes(weights(2).tobytes())
    assert_dense(glassine.compile(paths[0]), seed=2)
    paths[0].with_name("data").unlink()
    with pytest.raises(ModelError, match="missing"):
        glassine.compile(paths[0])


def test_a_file_that_changes_while_it_is_compiled_is_not_kept(path):
    glassine.compile(path, progress=lambda stage, *_: stage == "simplifying" and onnx.save(dense(seed=1), path))
    assert cache.entries() == []


def test_hashes_are_remembered_once_a_file_has_settled(path, folder, monkeypatch):
    monkeypatch.setattr(digests, "has_settled", lambda changed, now: True)
    first = digests.of_files([path], folder)
    monkeypatch.setattr(digests, "_read", None)
    assert digests.of_files([path], folder) == first == digests.of_bytes(path.read_bytes())


def test_options_settings_and_the_cpu_are_in_the_key(path, monkeypatch):
    glassine.compile(path, threads=1)
    assert is_cached(path, threads=1, memory_limit=10**9)
    for options in ({"threads": 2}, {"backend": "jit"}, {"executor": "dag"}, {"shapes": {"n": 3}}):
        assert not is_cached(path, **{"threads": 1} | options)
    monkeypatch.setenv("GLASSINE_TARGET", "sse2" if platform.machine() in ("x86_64", "AMD64") else "neon")
    assert not is_cached(path, threads=1)
    monkeypatch.setattr("glassine.jit.cpu.identity", lambda: "another")
    assert not is_cached(path, threads=1)


def test_the_general_plan_is_kept_too():
    source = parsed("g (float[a] x, float[b] y) => (float[c] z) { z = Add(x, y) }")
    feed = {"x": np.float32([1]), "y": np.float32([1, 2])}
    for _ in range(2):
        assert glassine.compile(source).run(feed)["z"].tolist() == [2, 3]
        assert len(cache.entries()) == 2


def test_a_change_in_what_a_pass_reads_is_noticed(path):
    glassine.compile(path)
    settings = {}

    @rule(lambda x: ops.Relu(x))
    def scale(x):
        return x * settings["factor"]

    for factor in (2.0, 3.0):
        settings["factor"] = factor
        result = glassine.compile(path, passes=[scale]).run({"x": rows()})["y"]
        np.testing.assert_array_equal(result, rows() @ weights() * factor)


RULE = """
import os
import numpy as np
from glassine import ops
from glassine.rewrite import rule

FACTOR, TABLE, calls = 1.0, np.ones(1, np.float32), []

def helper(default=1.0):
    return default

def make(cell):
    @rule(lambda x: ops.Relu(x))
    def scale(x):
        return x * float(1.0 * FACTOR * TABLE[0] * helper() * cell)
    return scale

passes = [make(1.0)]
"""


def passes_of(text):
    exec(text, namespace := {"__name__": "mine"})
    return namespace["passes"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("float(1.0", "float(2.0"),
        ("= 1.0, np", "= 2.0, np"),
        ("np.ones(1, np.float32)", "np.full(1, 2, np.float32)"),
        ("default=1.0", "default=2.0"),
        ("return default", "return default + default"),
        ("make(1.0)", "make(2.0)"),
    ],
)
def test_a_rule_is_cached_and_an_edited_one_never_gets_its_plan(path, own_registry, old, new):
    for expected in (False, True):
        for factor, text in ((1, RULE), (2, RULE.replace(old, new))):
            model, found = compiled(path, passes=passes_of(text))
            assert found == expected
            np.testing.assert_array_equal(model.run({"x": rows()})["y"], rows() @ weights() * factor)


def test_a_function_behind_a_wrapper_is_not_taken_for_its_name(path, own_registry):
    wrapped = RULE.replace("def helper", "import functools\n@functools.cache\ndef helper")
    for factor in (1.0, 2.0):
        model = glassine.compile(path, passes=passes_of(wrapped.replace("default=1.0", f"default={factor}")))
        np.testing.assert_array_equal(model.run({"x": rows()})["y"], rows() @ weights() * factor)


def test_an_edited_pattern_is_noticed(path, own_registry):
    glassine.compile(path, passes=passes_of(RULE))
    assert_dense(glassine.compile(path, passes=passes_of(RULE.replace("Relu", "Tanh"))))


@pytest.mark.parametrize(
    "statement",
    ["os.getcwd()", "np.random.rand()", "import time", "print(end='')", "calls.append(1)", "open", "np.load"],
)
def test_a_rule_that_looks_outside_or_leaves_a_trace_always_runs(path, own_registry, statement):
    glassine.compile(path, passes=passes_of(RULE.replace("return default", f"{statement}; return default")))
    assert cache.entries() == []


@pytest.mark.parametrize("spelling", ["decomposition", "reference"])
def test_a_users_operator_is_cached_by_its_code(own_registry, spelling):
    for expected in (False, True):
        for factor in (2.0, 3.0):
            scale = ir.op(lambda x: x, name="Scale", domain="mine", replace=True)
            getattr(scale, spelling)(lambda x, factor=factor: x * factor)
            model, found = compiled(dense(last="Scale", domain="mine"))
            assert found == expected
            np.testing.assert_array_equal(model.run({"x": rows()})["y"], rows() @ weights() * factor)


def test_a_stream_comes_from_the_cache():
    source = parsed("g (float[2] x, float[2] s) => (float[2] y, float[2] t) { t = Add(x, s) y = Neg(t) }")
    for _ in range(2):
        stream = glassine.Stream(source, {"t": "s"})
        assert [stream.run({"x": np.float32([1, 2])})["y"].tolist() for _ in range(2)] == [[-1, -2], [-2, -4]]
        assert len(cache.entries()) == 1


@pytest.mark.parametrize("is_attention", [False, True])
def test_a_stream_whose_cache_grows_in_place_starts_without_reading_the_model(is_attention, monkeypatch):
    appending = """g (float[s,1,1] x, float[n,1,1] past_x) => (float y, float[?,1,1] present_x) {
        present_x = Concat<axis=0>(past_x, x)  y = ReduceSum<keepdims=0>(present_x) }"""
    source = models.DECODER.encode() if is_attention else parsed(appending)
    feeds = [models.token_feed(index) if is_attention else {"x": [[[1.0]], [[2.0]]]} for index in range(3)]
    glassine.compile(source)  # its entry is not the stream's
    cold = glassine.Stream(source, {"present_*": "past_*"})
    monkeypatch.delattr("glassine.api.source.Source.graph")
    warm = glassine.Stream(source, {"present_*": "past_*"})
    assert any(step.updates for step in warm._model.plan.steps) if is_attention else warm._lender.growing
    np.testing.assert_equal([warm.run(feed) for feed in feeds], [cold.run(feed) for feed in feeds])


def test_a_users_operator_is_never_stale_and_leaves_other_models_cached(path, own_registry, monkeypatch):
    scale = ir.op(lambda x: x, name="Scale", domain="mine", replace=True)
    scale.decomposition(lambda x: x * float(os.environ["FACTOR"]))
    for factor in (2.0, 3.0):
        monkeypatch.setenv("FACTOR", str(factor))
        result = glassine.compile(dense(last="Scale", domain="mine")).run({"x": rows()})["y"]
        np.testing.assert_array_equal(result, rows() @ weights() * factor)
    assert [is_cached(path), is_cached(path)] == [False, True]


def test_a_replaced_kernel_of_ours_is_noticed(path, monkeypatch):
    glassine.compile(path)
    monkeypatch.setitem(ops.Abs.kernels, "cpu", lambda x: x)
    assert not is_cached(path)


def flip(position):
    def damage(path):
        with open(path, "r+b") as file:
            file.seek(where := position(path.stat().st_size))
            octet = file.read(1)[0]
            file.seek(where)
            file.write(bytes([octet ^ 0x40]))

    return damage


def let_everyone_write(path):
    if not ON_WINDOWS:
        path.chmod(0o777)
        return
    security, descriptor, access_list = ctypes.CDLL("advapi32"), ctypes.c_void_p(), 4
    parse = security.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert parse("D:(A;;FA;;;WD)", 1, ctypes.byref(descriptor), None)
    assert security.SetFileSecurityW(str(path), access_list, descriptor)


DAMAGES = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "head": flip(lambda size: 15),
    "description": flip(lambda size: 80),
    "code": flip(lambda size: 3000),
    "weights": flip(lambda size: size - 200),
    "writable by others": let_everyone_write,
}


@pytest.mark.parametrize("columns", [8, WIDE])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_rebuilt_silently(columns, damage, capfd):
    source = dense(columns=columns)
    glassine.compile(source)
    DAMAGES[damage](cache.entries()[0].path)
    assert len(cache.entries()) == 1
    for expected in (False, True):
        model, found = compiled(source)
        assert found == expected
        assert_dense(model, columns=columns)
    assert capfd.readouterr() == ("", "")


def test_large_weights_are_not_checked_again_while_their_entry_is_untouched(monkeypatch):
    glassine.compile(source := dense(columns=WIDE))
    module, checked = importlib.import_module("glassine.cache.entries"), []
    monkeypatch.setattr(module, "_boot", lambda: b"this boot")
    assert is_cached(source)
    monkeypatch.setattr(module, "_checksum", checked.append)
    assert is_cached(source) and not checked


def test_a_copied_cache_is_checked_and_then_used():
    glassine.compile(source := dense(columns=WIDE))
    os.utime(cache.entries()[0].path, (0, 0))
    assert is_cached(source)


@pytest.mark.skipif(ON_WINDOWS, reason="Windows has no modes")
def test_the_cache_is_private(path, folder):
    mask = os.umask(0)
    try:
        glassine.compile(path)
    finally:
        os.umask(mask)
    assert {found.stat().st_mode & 0o777 for found in (folder, *folder.iterdir())} == {0o700, 0o600}


def test_entries_are_private_in_a_folder_that_is_not(path, folder):
    folder.mkdir()
    let_everyone_write(folder)
    assert [is_cached(path), is_cached(path)] == [False, True]


def test_another_users_entry_is_not_run(path, monkeypatch):
    glassine.compile(path)
    if ON_WINDOWS:
        monkeypatch.setattr("glassine.cache.windows._user", lambda: "S-1-5-21-1-2-3-4")
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert not is_cached(path)


def test_the_least_recently_used_entry_goes_first(monkeypatch):
    a, b, c = (dense(seed, WIDE) for seed in range(3))
    for age, source in ((200, a), (100, b)):
        glassine.compile(source)
        os.utime(cache.entries()[0].path, (time.time() - age,) * 2)
    limit = cache.entries()[0].size * 5 // 2
    monkeypatch.setenv("GLASSINE_CACHE_SIZE", str(limit))
    assert is_cached(a)
    glassine.compile(c)
    assert sum(entry.size for entry in cache.entries()) <= limit
    assert [is_cached(a), is_cached(c), is_cached(b)] == [True, True, False]


def test_a_model_over_the_limit_is_not_kept_and_evicts_nothing(path, monkeypatch):
    monkeypatch.setenv("GLASSINE_CACHE_SIZE", "1MB")
    glassine.compile(path)
    glassine.compile(dense(columns=WIDE))
    assert [entry.source for entry in cache.entries()] == [str(path)]


def test_a_limit_that_is_no_size_is_an_error(path, monkeypatch):
    monkeypatch.setenv("GLASSINE_CACHE_SIZE", "lots")
    with pytest.raises(OptionError, match="GLASSINE_CACHE_SIZE"):
        glassine.compile(path)


def test_writers_may_race(folder):
    source = dense(columns=WIDE)
    with ThreadPoolExecutor(4) as threads:
        for model in threads.map(glassine.compile, [source] * 8):
            assert_dense(model, columns=WIDE)
    assert len(cache.entries()) == 1 and not list(folder.glob("*.part"))
    assert is_cached(source)


def test_a_disk_that_fills_up_leaves_nothing_behind(path, folder, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(importlib.import_module("glassine.cache.entries"), "_seal", full)
    assert_dense(glassine.compile(path))
    assert [found for found in folder.iterdir() if found.suffix != files.DIGEST] == []


def test_a_folder_that_cannot_be_made_is_no_obstacle(path, monkeypatch):
    monkeypatch.setenv("GLASSINE_CACHE", str(path / "beneath a file"))
    assert_dense(glassine.compile(path))
    assert cache.entries() == [] and cache.clear() == 0


def test_a_read_only_cache_is_read(monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.EROFS, "Read-only file system")

    glassine.compile(source := dense(columns=WIDE))
    for name in ("utime", "replace"):
        monkeypatch.setattr(os, name, refuse)
    assert is_cached(source)
    assert_dense(glassine.compile(dense()))


def test_it_can_be_turned_off(path, folder, monkeypatch):
    monkeypatch.setenv("GLASSINE_CACHE", "off")
    assert [is_cached(path), is_cached(path), cache.folder(), folder.exists()] == [False, False, None, False]


def test_clearing_spares_running_models_and_the_users_own_files(folder):
    glassine.compile(source := dense(columns=WIDE))
    model = glassine.compile(source)
    (folder / "holiday.plan").write_text("mine")
    freed = cache.clear()
    assert_dense(model, columns=WIDE)
    if ON_WINDOWS:  # which keeps a file while it is mapped
        del model
        gc.collect()
        freed += cache.clear()
    assert freed > weights(columns=WIDE).nbytes
    assert [found.name for found in folder.iterdir()] == ["holiday.plan"]


def test_the_command_lists_clears_and_prints_the_path(path, folder, capsys):
    def command(*words):
        with pytest.raises(SystemExit, match="0"):
            main(["cache", *words])
        return capsys.readouterr().out

    glassine.compile(path)
    assert command("path") == f"{folder}\n"
    assert str(path) in command() == command("list")
    assert [entry["source"] for entry in json.loads(command("list", "--json"))["entries"]] == [str(path)]
    assert command("clear").startswith("Removed")
    assert command().startswith("0 models")
