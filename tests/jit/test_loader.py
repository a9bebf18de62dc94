"""The loader of object code."""

import ctypes

import pytest

from glassine.errors import UnsupportedError
from glassine.jit import cases, loader, targets
from glassine.jit.control import give
from glassine.jit.emitter import ENTRY
from glassine.jit.launch import compiling_for, invoke, routine


@routine
def square(x):
    return x * x


@routine
def table_of_calls(x):
    for case in cases(x, range(12)):
        give(invoke(square(), x + case * case) - 3 * case)
    return -1


def test_jump_tables_and_calls_are_linked():
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(table_of_calls().address)
    assert list(map(function, range(13))) == [(x + x * x) ** 2 - 3 * x for x in range(12)] + [-1]


def test_a_missing_routine_is_named():
    with pytest.raises(UnsupportedError, match=square().symbol):
        loader.load(table_of_calls().image, ENTRY, {})


def test_code_for_another_machine_is_compiled_but_never_loaded():
    other = targets.named("neon" if targets.host().is_x86 else "sse2")
    with compiling_for(other):
        code = square()
    with pytest.raises(UnsupportedError, match=f"this code is for {other.full_name}"):
        code.pin()
    with pytest.raises(UnsupportedError, match=f"this code is for {other.architecture}"):
        loader.load(code.image, ENTRY, {})
