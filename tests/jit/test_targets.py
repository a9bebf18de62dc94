"""Targets by name, and what this machine runs."""

import ctypes
from dataclasses import replace
from types import SimpleNamespace

import llvmlite.binding as llvm
import pytest
from small_models import python

from glassine.dtypes import f32, i64
from glassine.errors import OptionError, UnsupportedError
from glassine.jit import cpu, pinned, targets
from glassine.jit.launch import compiling_for, routine


def names(found):
    return [target.full_name for target in found]


def test_a_short_name_means_this_system():
    assert targets.named("AVX2") == targets.named(f"x86_64-{cpu.SYSTEM}-avx2")


def test_an_architecture_and_a_system_mean_their_main_targets():
    found = targets.parse(["aarch64-macos-neon", "aarch64-macos"])
    assert names(found) == ["aarch64-macos-i8mm", "aarch64-macos-dotprod", "aarch64-macos-neon"]
    assert targets.defaults()[-1].name == targets.runnable()[-1]


@pytest.mark.parametrize("name", ["", "avx3", "aarch64-linux-avx2", "x86_64-plan9-avx2", "riscv-linux", "a-b-c-d"])
def test_an_unknown_name_is_refused_with_the_choices(name):
    with pytest.raises(OptionError, match="linux, windows, macos"):
        targets.parse([name])


def test_the_best_target_is_one_that_runs_and_that_the_setting_allows(monkeypatch):
    monkeypatch.delenv(targets.SETTING, raising=False)
    elsewhere = targets.defaults(system="macos" if cpu.SYSTEM == "linux" else "linux")
    assert targets.best_of(elsewhere) is None
    assert targets.best_of([*elsewhere, *targets.TARGETS.values()]).name == targets.runnable()[0]
    monkeypatch.setenv(targets.SETTING, targets.runnable()[-1])
    assert targets.best_of(targets.defaults()) == targets.defaults()[-1]


@pytest.mark.skipif(cpu.architecture() != "x86_64", reason="LLVM finds few of Arm's features")
def test_we_find_the_features_that_llvm_finds():
    found = {name for name, present in llvm.get_host_cpu_features().items() if present and name in cpu.KNOWN}
    assert cpu.features() == {name for name in found if cpu.may_use_tiles() or not name.startswith("amx")}


@pytest.mark.parametrize("platform", ["linux", "darwin", "win32"])
@pytest.mark.parametrize("present", [set(), {"dotprod"}, {"dotprod", "i8mm"}], ids=["neon", "dotprod", "i8mm"])
def test_each_system_is_asked_for_arms_features_in_its_own_words(monkeypatch, platform, present):
    def sysctl(key, answer, *_):
        names = {b"hw.optional.arm.FEAT_DotProd": "dotprod", b"hw.optional.arm.FEAT_I8MM": "i8mm"}
        answer._obj.value = names.get(key) in present

    def is_present(number):
        return {43: "dotprod", 66: "i8mm"}.get(number) in present

    library = SimpleNamespace(sysctlbyname=sysctl, IsProcessorFeaturePresent=is_present)
    monkeypatch.setattr(cpu, "architecture", lambda: "aarch64")
    monkeypatch.setattr(cpu, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(cpu, "_auxiliary", {16: ("dotprod" in present) << 20, 26: ("i8mm" in present) << 13}.get)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    assert cpu.features.__wrapped__() == {"neon", *present}


def test_choosing_a_target_needs_no_llvm():
    program = """
import sys
sys.modules["llvmlite"] = None
from glassine.jit import compiler, loader, targets
print(targets.best_of(targets.defaults()).full_name)
"""
    assert targets.best_of(targets.defaults()).full_name in str(python(program))


@routine
def double(x):
    return 2 * x


@pytest.mark.parametrize(
    ("name", "magic"),
    [
        ("x86_64-linux-avx2", b"\x7fELF"),
        ("x86_64-windows-avx2", b"\x64\x86"),
        ("aarch64-windows-neon", b"\x64\xaa"),
        ("aarch64-macos-dotprod", b"\xcf\xfa\xed\xfe"),
    ],
)
def test_objects_are_elf_unless_they_are_for_a_linker(name, magic):
    with compiling_for(targets.named(name)):
        assert double().image.startswith(b"\x7fELF")
    with compiling_for(replace(targets.named(name), for_linker=True)):
        assert double().image.startswith(magic)
        assert double().symbol.encode() in double().image


def test_x86_assembly_is_refused_where_llvm_cannot_read_it(monkeypatch):
    monkeypatch.setattr(cpu, "architecture", lambda: "aarch64")
    rounding = routine(lambda x: pinned.to_bf16(x.to(f32).splat(16)).lane(0).to(i64))
    with compiling_for(targets.named("zen4")), pytest.raises(UnsupportedError, match="only on an x86-64 machine"):
        rounding()
