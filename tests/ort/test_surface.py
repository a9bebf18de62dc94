"""Each public name of ONNX Runtime's package works on ours, or raises an error that says so and is in the manual."""

import enum
import inspect
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as native

import glassine
import glassine.ort

PAGE = (Path(__file__).parents[2] / "docs" / "onnxruntime.md").read_text(encoding="utf-8")
PRESENT, ABSENT = (
    set(re.findall(r"`(\w+)`", re.search(rf"^## {heading}\n(.*?)^## ", PAGE, re.MULTILINE | re.DOTALL)[1]))
    for heading in ("What there is", "What is not supported")
)
OPTIONS = set(re.findall(r"`(?:\w+\.)?(\w+)`", PAGE.partition("## Options")[2].partition("\n## ")[0]))
NEGATE = "g (float[n] x) => (float[n] y) { y = Neg(x) }"


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


NAMES = [name for name in public(onnxruntime) if not inspect.ismodule(getattr(onnxruntime, name))]
NAMES.remove("import_capi_exception")  # a variable that its import leaves behind


def assert_refused(function):
    with pytest.raises(NotImplementedError, match="is not supported: glassine has no") as caught:
        function()
    assert isinstance(caught.value, glassine.errors.UnsupportedError)


def is_refusal(member):
    return (member.__doc__ or "").startswith("Not supported")


@pytest.mark.parametrize("name", NAMES)
def test_a_name_works_or_says_that_it_does_not(name):
    ours, theirs = getattr(glassine.ort, name), getattr(onnxruntime, name)
    assert (name in PRESENT, name in ABSENT) == (not is_refusal(ours), is_refusal(ours))
    assert isinstance(ours, type) == isinstance(theirs, type)
    if is_refusal(ours):
        for function in (ours, *(getattr(ours, member) for member in public(theirs))):
            assert_refused(function)
    elif isinstance(ours, enum.EnumType):
        assert dict(ours.__members__) == {key: int(value) for key, value in theirs.__members__.items()}
    elif isinstance(ours, str):
        assert ours == theirs


@pytest.fixture
def instances(serialize):
    ort = glassine.ort
    session = ort.InferenceSession(serialize(NEGATE))
    return {
        "InferenceSession": session,
        "IOBinding": session.io_binding(),
        "SessionIOBinding": session.io_binding(),
        "OrtValue": ort.OrtValue.ortvalue_from_numpy(np.ones(1)),
        "SessionOptions": ort.SessionOptions(),
        "RunOptions": ort.RunOptions(),
        "NodeArg": session.get_inputs()[0],
        "ModelMetadata": session.get_modelmeta(),
        "OrtDevice": ort.OrtDevice.make("cpu", 0),
        "OrtMemoryInfo": session.get_input_memory_infos()[0],
        "OrtArenaCfg": ort.OrtArenaCfg({}),
    }


def test_every_member_of_a_class_works_or_says_that_it_does_not(instances):
    classes = [name for name in NAMES if type(getattr(glassine.ort, name)) is type]
    assert sorted(classes) == sorted(instances)
    for name, instance in instances.items():
        for member in public(getattr(onnxruntime, name)):
            found = getattr(instance, member)
            if is_refusal(found):
                assert_refused(found)
                assert member in ABSENT, f"{name}.{member}"
            else:
                assert member in PRESENT | OPTIONS, f"{name}.{member}"


@pytest.mark.parametrize("name", ["InferenceSession", "IOBinding", "OrtValue", "OrtDevice"])
def test_methods_take_the_same_parameters(name):
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(x.name * (x.kind is not x.POSITIONAL_ONLY), x.default) for x in found]

    for member in public(theirs := getattr(onnxruntime, name)):
        if not is_refusal(ours := getattr(getattr(glassine.ort, name), member)):
            assert parameters(ours) == parameters(getattr(theirs, member)), member


def test_every_exception_can_be_caught():
    names = [name for name, x in vars(native).items() if isinstance(x, type) and issubclass(x, Exception)]
    assert len(names) > 10
    assert all(issubclass(getattr(glassine.ort, name), glassine.GlassineError) for name in names)


def test_the_package_and_its_device_are_described(ort):
    assert ort.get_version_string() == ort.__version__
    assert ort.get_build_info().startswith("ORT Build Info")
    assert ort.has_collective_ops() is False
    device = ort.OrtDevice.make("cpu", 0)
    assert [device.device_id(), device.device_type(), device.device_vendor_id(), device.device_mem_type()] == [0] * 4
    assert (ort.OrtArenaCfg(8, 1, -1, -1).max_mem, ort.OrtArenaCfg({"max_mem": 9}).max_mem) == (8, 9)
    with pytest.raises(RuntimeError):
        ort.OrtArenaCfg({"most": 9})


def test_memory_is_the_cpu_s(ort, serialize):
    session = ort.InferenceSession(serialize(NEGATE))
    for info in (*session.get_input_memory_infos(), *session.get_output_memory_infos()):
        assert (info.name, info.device_id, info.mem_type) == ("Cpu", 0, ort.OrtMemType.DEFAULT)
    info = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    assert glassine.ort.OrtValue.ortvalue_from_shape_and_type([2], np.int8, memory_info=info).shape() == [2]
    assert session.create_ortvalue_from_shape_and_type([3], 1, "cpu").data_type() == "tensor(float)"
    assert (session.get_tuning_results(), session.get_profiling_start_time_ns()) == ([], 0)
