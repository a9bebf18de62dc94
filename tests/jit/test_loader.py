"""Our own loader of object code, and LLVM's linker behind it."""

import ctypes

import pytest

from glassine.jit import cases, compiler, loader, targets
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


def results(loaded):
    return list(map(ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(loaded[1]), range(13)))


EXPECTED = [(x + x * x) ** 2 - 3 * x for x in range(12)] + [-1]


def test_llvm_links_jump_tables_and_calls():
    assert results(compiler._link(table_of_calls().image, {square().symbol: square().address})) == EXPECTED


def test_the_loader_links_jump_tables_and_calls():
    if not table_of_calls().image.startswith(b"\x7fELF") or not targets.current().is_x86:
        pytest.skip("the loader is for x86-64 ELF")
    assert results(loader.load(table_of_calls().image, ENTRY, {square().symbol: square().address})) == EXPECTED


def test_the_loader_declines_a_missing_symbol_and_another_architecture():
    assert loader.load(table_of_calls().image, ENTRY, {}) is None
    with compiling_for(targets.TARGETS["neon"]):
        assert loader.load(square().image, ENTRY, {}) is None
