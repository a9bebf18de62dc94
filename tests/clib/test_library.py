"""A model built into a C library gives the results and the errors that it gives under Python."""

import ctypes
import importlib.util
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import c_library as c
import numpy as np
import pytest
import small_models
from c_library import Failed, Instance, Library, Tensor
from onnx import numpy_helper

import glassine
from glassine.clib.header import header_path, prefix_of
from glassine.errors import GlassineError, ModelError, OptionError, UnsupportedError
from glassine.jit import cpu
from glassine.jit.targets import SETTING, runnable

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="needs the linker")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

ROOT = Path(__file__).parents[2]
SUFFIX = {"linux": ".so", "windows": ".dll", "macos": ".dylib"}[cpu.SYSTEM]
HOSTILE = 'x */ "\\\n#error ??/ @NAME@ %s {0} é /*'
BEST, BASELINE = runnable()[0], runnable()[-1]


def varied():
    """A model with each thing that a library must deal with, in ports, sizes, control flow and failures."""
    model = small_models.parsed("""
        varied (float[n, 4] x, float[m, 4] z, int64[k] at, int64 trips, float[4] gain)
            => (float[?, 4] sum, float[4, n] turned, float[k, 4] taken, float[m, 4] same, float[2] fixed,
                int64[2, ?] places, float[n, 4] last, float[?, n, 4] stack)
        <float[2] two = {1, 2}, bool yes = {1}>
        {
            scaled = Mul(x, gain)
            sum = Add(scaled, z)
            turned = Transpose(scaled)
            taken = Gather(x, at)
            same = Identity(z)
            fixed = Identity(two)
            places = NonZero(x)
            last, stack = Loop(trips, yes, x) <body = body (int64 i, bool going, float[n, 4] carried)
                => (bool still, float[n, 4] next, float[n, 4] kept) {
                still = Identity(going)
                next = Neg(carried)
                kept = Abs(carried)
            }>
        }""")
    model.graph.initializer.append(numpy_helper.from_array(np.float32([1, 2, 3, 4]), "gain"))
    model.graph.node[3].name = HOSTILE
    model.graph.node[3].output[0] = model.graph.output[2].name = HOSTILE
    return model


def feed(n=3, m=None, at=(0, -1), trips=3, **others):
    return {
        "x": small_models.rows(n)[:, :4].copy(),
        "z": small_models.rows(n if m is None else m)[:, 4:8].copy(),
        "at": np.array(at, np.int64),
        "trips": np.array(trips, np.int64),
        **others,
    }


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], strict=True, err_msg=name)


def refusal(status, function, *arguments, **keywords):
    with pytest.raises(Failed) as caught:
        function(*arguments, **keywords)
    assert caught.value.status == status
    return str(caught.value)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("varied") / f"libmy-varied{SUFFIX}"
    glassine.build(varied(), path, targets=BASELINE, executor="dag", threads=2)
    return Library(path, "my_varied")


@pytest.fixture(scope="module")
def reference():
    return glassine.compile(varied(), backend="reference")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    path = tmp_path_factory.mktemp("dense") / f"libmodel{SUFFIX}"
    glassine.build(small_models.dense(columns=256), path, targets=[BASELINE, BEST])
    return Library(path, "model")


def assert_dense(instance, count):
    x = small_models.rows(count)
    np.testing.assert_array_equal(instance.run({"x": x})["y"], np.maximum(x @ small_models.weights(columns=256), 0))


def test_the_ports_are_listed(library):
    x, gain = library.inputs["x"], library.inputs["gain"]
    assert list(library.inputs) == ["x", "z", "at", "trips", "gain"]
    assert list(library.outputs)[2] == HOSTILE
    assert (x.dtype, x.rank, x.shape[:2], x.size_names[:2], x.element_bytes) == (1, 2, [-1, 4], [b"n", b""], 4)
    assert (x.has_default, gain.has_default) == (0, 1)


@pytest.mark.parametrize("threads", [1, 3])
def test_one_instance_runs_changing_sizes_overridden_defaults_and_broken_assumptions(library, reference, threads):
    feeds = [
        feed(), feed(1), feed(0, at=()), feed(5000, trips=40), feed(m=1), feed(1, m=7), feed(trips=1),
        feed(gain=np.float32([4, 0, -1, 2])), feed(),
    ]  # fmt: skip
    with Instance(library, threads=threads) as instance:
        for given in feeds:
            assert_same(instance.run(given), reference.run(given))


def test_an_output_may_be_the_next_input(library, reference):
    with Instance(library) as instance:
        first = instance.call(feed())
        given = feed(trips=500, x=first["sum"], z=first["same"])
        expected = reference.run(given | {"x": first["sum"].copy(), "z": first["same"].copy()})
        assert_same(instance.run(given), expected)


def test_a_failed_run_says_what_python_says_and_the_instance_goes_on(library, reference):
    model = glassine.compile(varied(), backend="jit")
    with Instance(library) as instance:
        for status, given in ((c.RUN, feed(at=(1, 77))), (c.SHAPE, feed(3, m=2))):
            with pytest.raises(GlassineError) as caught:
                model.run(given)
            assert refusal(status, instance.run, given) == str(caught.value).partition("\nhint")[0]
            assert_same(instance.run(feed()), reference.run(feed()))


def tensor(*shape, data=64):
    return Tensor(1, len(shape), (ctypes.c_int64 * len(shape))(*shape), data)


@pytest.mark.parametrize(
    ("x", "problem"),
    [
        (Tensor(), "is not given, and has no default"),
        (np.zeros((3, 4)), "must be f32, not f64"),
        (Tensor(99), "must be f32, not an unknown type"),
        (tensor(3), "has rank 1, not 2"),
        (tensor(3, 5), "has size 5 on axis 1, not 4"),
        (tensor(-3, 4), "has size -3 on axis 0"),
        (tensor(1 << 62, 4), "is too large to count its bytes in 64 bits"),
        (Tensor(1, 2), "has NULL for its shape"),
        (tensor(3, 4, data=None), "has NULL for its data"),
        (tensor(3, 4, data=65), "is not aligned to 4 bytes"),
    ],
)
def test_an_input_that_does_not_fit_is_refused(library, x, problem):
    with Instance(library, threads=1) as instance:
        assert refusal(c.INPUT, instance.run, feed(x=x)) == f'input "x" {problem}'


def test_wrong_arguments_are_refused(library):
    counts = ctypes.c_size_t(5), ctypes.c_size_t(8)
    for options in ({"threads": -1}, {"memory_limit": -1}, {"timeout": float("nan")}):
        refusal(c.ARGUMENT, Instance, library, **options)
    refusal(c.ARGUMENT, library.call, "create_instance", None, None)
    refusal(c.ARGUMENT, library.call, "run", None, None, counts[0], None, counts[1])
    with Instance(library) as instance:
        assert "NULL" in refusal(c.ARGUMENT, library.call, "run", instance.handle, None, counts[0], None, counts[1])
        swapped = instance.handle, None, counts[1], None, counts[0]
        assert "5 inputs and 8 outputs" in refusal(c.ARGUMENT, library.call, "run", *swapped)
        assert library.function("run")(*swapped, None) == c.ARGUMENT
    library.function("free_instance", None)(None)


def test_a_run_stops_at_the_memory_limit_and_the_instance_goes_on(library, reference):
    with Instance(library, memory_limit=1 << 20) as instance:
        for given in (feed(100_000), feed(100, trips=10_000)):
            assert "memory_limit is 1048576" in refusal(c.MEMORY, instance.run, given)
            assert_same(instance.run(feed(100)), reference.run(feed(100)))


def test_an_endless_run_stops_at_its_timeout_and_keeps_other_callers_out(library):
    statuses, both = [], threading.Barrier(2)

    def run(instance):
        both.wait()
        with pytest.raises(Failed) as caught:
            instance.run(feed(0, at=(), trips=1 << 60))
        statuses.append(caught.value.status)

    with Instance(library, threads=1, timeout=0.05) as instance, ThreadPoolExecutor(2) as threads:
        while c.BUSY not in statuses and len(statuses) < 200:  # one may be over before the other begins
            list(threads.map(run, [instance] * 2))
    assert set(statuses) == {c.TIMEOUT, c.BUSY}


def test_two_libraries_run_in_one_process_from_several_threads(library, dense, reference):
    expected = reference.run(feed(300))

    def work(seed):
        with Instance(library, threads=2) as first, Instance(dense, threads=2) as second:
            for count in range(seed, 1000, 97):
                assert_same(first.run(feed(300)), expected)
                assert_dense(second, count)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_the_best_target_is_chosen_that_the_environment_allows(dense, monkeypatch):
    for setting, chosen in {"": BEST, **dict.fromkeys(runnable(), BASELINE), BEST.upper(): BEST}.items():
        monkeypatch.setenv(SETTING, setting)
        with Instance(dense) as instance:
            assert instance.target == (BEST if setting == BEST else chosen)
            assert_dense(instance, 33)
    monkeypatch.setenv(SETTING, "z80")
    assert '"z80"' in refusal(c.ARGUMENT, Instance, dense)


def compiled(source, *libraries):
    """Compile a C program, with every warning an error, against libraries."""
    program = libraries[0].path.with_name(source.stem)
    command = [sys.executable, "-m", "ziglang", "cc", "-target", f"{cpu.architecture()}-linux-gnu.2.28", "-O1", "-s"]
    command += ["-Wall", "-Wextra", "-Werror", source, "-o", program]
    for path in (library.path for library in libraries):
        command += [f"-I{path.parent}", path, f"-Wl,-rpath,{path.parent}"]
    subprocess.run(command, check=True, env=os.environ | {"ZIG_LOCAL_CACHE_DIR": str(program.parent / "cache")})
    return program


@on_linux
def test_the_example_runs(dense):
    program = compiled(ROOT / "examples" / "run_library.c", dense)
    printed = subprocess.run([program, "9"], check=True, capture_output=True, text=True, env={}).stdout
    row = " ".join(f"{x:g}" for x in np.maximum(small_models.weights(columns=256).sum(0), 0)[:4])
    assert printed == f"on {BEST}:\ny [9, 256] {row}\n" * 3


@on_linux
def test_the_c_of_the_manual_runs(dense, tmp_path):
    (text,) = re.findall(r"^```c\n(.*?)^```$", (ROOT / "docs" / "c-library.md").read_text("utf-8"), re.M | re.S)
    (source := tmp_path / "page.c").write_text(text)
    assert subprocess.run([compiled(source, dense)], check=True, capture_output=True).stdout.startswith(b"2 x 256")


@on_linux
def test_instances_leave_no_memory_and_no_thread_behind(dense, library):
    """The program includes both headers, one of them with a hostile name."""
    program = compiled(Path(__file__).with_name("leaks.c"), dense, library)
    ended = subprocess.run([program], capture_output=True, text=True, check=True, env={"MALLOC_ARENA_MAX": "1"})
    grown_bytes, grown_threads = map(int, ended.stdout.split())
    assert grown_bytes < 1000 * 16  # the least that a leak in each would come to; glibc caches a little
    assert grown_threads == 0


@on_linux
def test_a_library_needs_only_the_c_library_and_is_written_with_only_its_header(dense):
    contents = dense.path.read_bytes()
    assert re.findall(rb"(?i)python|llvm|\0_?Py[A-Z_]\w+\0|routine_", contents) == []
    needed = set(re.findall(rb"\0(lib\w+\.so)", contents))
    assert b"libc.so" in needed
    assert needed <= {b"libmodel.so", b"libc.so", b"libm.so", b"libpthread.so"}
    assert not list(dense.path.parent.glob(".*"))


@pytest.mark.parametrize(
    ("name", "header", "prefix"),
    [
        ("libm.so", "m.h", "m"),
        ("m.dll", "m.h", "m"),
        ("lib.so", "lib.h", "lib"),
        ("3d-é.dylib", "3d-é.h", "model_3d__"),
    ],
)
def test_the_header_and_the_functions_are_named_after_the_file(name, header, prefix):
    assert (header_path(Path(name)).name, prefix_of(Path(name))) == (header, prefix)


def test_a_model_that_needs_python_is_refused_with_its_nodes_named(tmp_path):
    model = small_models.parsed("g (float[n] x) => (float[n] y) { t = Cast<to = 8>(x) y = Cast<to = 1>(t) }")
    model.graph.node[0].name, model.graph.node[1].name = "spell", "parse"
    (earlier := tmp_path / "libm.so").write_text("earlier")
    with pytest.raises(UnsupportedError, match=r'(?s)need Python.*Cast "spell".*Cast "parse"'):
        glassine.build(model, earlier, targets=BASELINE)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_a_port_that_c_cannot_express_is_refused(tmp_path):
    model = small_models.parsed("g (string[n] words) => (string[n] y) { y = Identity(words) }")
    with pytest.raises(UnsupportedError, match=r'only tensors of numbers.*"words"'):
        glassine.build(model, tmp_path / "libm.so", targets=BASELINE)


@pytest.mark.parametrize(
    ("name", "options", "error", "problem"),
    [
        ("libm.so", {"targets": ["avx2", "neon"]}, OptionError, "one architecture"),
        ("libm.so", {"memory_limit": 1}, OptionError, "when an instance is made"),
        ("nowhere/libm.so", {}, ModelError, "cannot write"),
    ],
)
def test_a_library_that_cannot_be_built_is_refused(tmp_path, name, options, error, problem):
    with pytest.raises(error, match=problem):
        glassine.build(small_models.dense(), tmp_path / name, **options)
