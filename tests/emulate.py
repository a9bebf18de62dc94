"""Run Python as on another system: Linux on Arm under QEMU, or Windows under Wine.

    python tests/emulate.py dotprod -m pytest tests/jit
    python tests/emulate.py windows -m glassine doctor

The first use fetches that system's Python with micromamba and its wheels with pip, into `.venv-arm` or `.venv-windows`.
docs/testing.md lists the programs that must be installed.
"""

import argparse
import compileall
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VERSION = "{}.{}".format(*sys.version_info)
"""The same as ours, so that we can compile its bytecode at full speed."""
ARM_LIBRARIES = "/usr/aarch64-linux-gnu/lib"
ARM_CORE = """processor: {}
CPU implementer: 0x41
CPU architecture: 8
CPU variant: 0x0
CPU part: 0xd08
CPU revision: 3

"""
ARM_CPUS = {"i8mm": "max,sve=off,pauth=off", "dotprod": "neoverse-n1", "neon": "cortex-a72"}
"""For each of our targets, a CPU of QEMU's that has nothing better."""
MACHINES = (*ARM_CPUS, "windows")


def program(name):
    return shutil.which(name) or sys.exit(f"{name} is not installed; see docs/testing.md")


def install(prefix, conda_platform, packages, library, wheel_platforms, wheels=()):
    """Put another system's Python in `prefix`, with all that glassine and its main tests import."""
    if (prefix / "installed").exists():
        return
    create = ["create", "--yes", "--quiet", "--no-pyc", "--prefix", prefix, "--platform", conda_platform]
    channel = ["--override-channels", "--channel", "conda-forge"]
    subprocess.run([program("micromamba"), *create, *channel, f"python={VERSION}", *packages], check=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    testing = [name for name in project["optional-dependencies"]["test"] if name.startswith(("onnx", "pytest>"))]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:", "--upgrade"]
    where = ["--target", prefix / library / "site-packages", *(f"--platform={name}" for name in wheel_platforms)]
    subprocess.run([*pip, *where, *project["dependencies"], *testing, *wheels], check=True)
    compileall.compile_dir(prefix / library, quiet=2)
    (prefix / "installed").touch()


def arm(cpu):
    """Return the command and the settings that start Python on an Arm CPU."""
    qemu, prefix = program("qemu-aarch64-static"), ROOT / ".venv-arm"
    platforms = [f"manylinux_2_{minor}_aarch64" for minor in range(17, 35)]
    install(prefix, "linux-aarch64", ["libstdcxx"], f"lib/python{VERSION}", [*platforms, "manylinux2014_aarch64"])
    # Python takes this script for its own executable, so that its children are emulated too.
    launcher = prefix / "bin/python-emulated"
    if not launcher.exists():
        launcher.write_text(f'#!/bin/sh\nexec {shlex.quote(qemu)} -0 "$0" "${{0%/*}}/python{VERSION}" "$@"\n')
        launcher.chmod(0o755)
    # QEMU looks here first for any path. ONNX Runtime crashes on the /proc/cpuinfo of an x86 machine.
    if not (overlay := prefix / "overlay").exists():
        (overlay / "proc").mkdir(parents=True)
        (overlay / "proc/cpuinfo").write_text("".join(map(ARM_CORE.format, range(os.cpu_count()))))
        (overlay / "lib").symlink_to(ARM_LIBRARIES)
    return [launcher], {"QEMU_CPU": cpu, "QEMU_LD_PREFIX": str(overlay), "LD_LIBRARY_PATH": str(prefix / "lib")}


def windows():
    """Return the command and the settings that start Python for Windows."""
    wine, prefix = program("wine"), ROOT / ".venv-windows"
    # Later releases of NumPy, and the pydantic of later typers, call functions that Wine 8 lacks.
    install(prefix, "win-64", [], "Lib", ["win_amd64"], ["numpy==2.0.2", "typer==0.16.0", "click<8.3", "colorama"])
    settings = {"WINEPREFIX": str(prefix / "wine"), "WINEDEBUG": "-all", "WINEPATH": str(prefix / "Library/bin")}
    # Wine's own C library lacks complex functions. Microsoft's comes with Python.
    return [wine, prefix / "python.exe"], settings | {"WINEDLLOVERRIDES": "ucrtbase=n,b", "PYTHONUTF8": "1"}


def run(machine, *arguments):
    """Run Python on one of `MACHINES`, and return its status."""
    command, settings = windows() if machine == "windows" else arm(ARM_CPUS[machine])
    compileall.compile_dir(ROOT / "src", quiet=2)
    settings |= {"PYTHONPATH": str(ROOT / "src"), "OPENBLAS_NUM_THREADS": "1"}
    # Under Wine, Python cannot start with a file for its output.
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*command, *arguments], env=os.environ | settings, bufsize=0, **streams) as process:
        while printed := process.stdout.read(1 << 16):
            sys.stdout.buffer.write(printed)
            sys.stdout.flush()
    return process.returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("machine", choices=MACHINES, help="an Arm CPU by its target, or Windows on this CPU")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for Python")
    options = parser.parse_args()
    sys.exit(run(options.machine, *options.arguments))
