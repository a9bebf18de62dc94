"""`glassine doctor`."""

from __future__ import annotations

import contextlib
import os
import platform
import textwrap
from collections.abc import Callable
from importlib import metadata
from typing import Any

import numpy as np
from typer import Exit

import glassine
from glassine import cache, onednn, ops
from glassine.cli.options import Json
from glassine.cli.terminal import format_bytes, print_json
from glassine.dtypes import f32
from glassine.errors import GlassineError, RunError
from glassine.ir import trace
from glassine.jit import targets
from glassine.runtime.resources import default_memory_limit, default_threads

_PACKAGES = ("numpy", "llvmlite", "onnx", "huggingface_hub", "pyarrow", "ray", "onnxruntime", "openvino")
_VECTOR_FEATURES = ("avx", "amx", "fma", "f16c", "sse4", "neon", "sve", "dotprod", "i8mm", "bf16", "fullfp16")
_LABEL_WIDTH = 11


def command(json: Json = False) -> None:
    """Show what this machine offers, and check that compiled code runs on it.

    The status is 1 if something is wrong.
    """
    problems: list[str] = []

    def attempt(find: Callable[[], Any]) -> Any:
        try:
            return find()
        except (GlassineError, OSError) as error:
            problems.append(str(error))
            return None

    status = onednn.status()
    facts = {
        "version": glassine.__version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu": attempt(_cpu),
        "threads": default_threads(),
        "cores": os.cpu_count(),
        "memory_limit": default_memory_limit(),
        "onednn": {"version": status.version, "path": status.path, "problem": status.problem},
        "cache": attempt(_cache),
        "packages": _packages(),
        "settings": {name: value for name, value in sorted(os.environ.items()) if name.startswith("GLASSINE_")},
    }
    attempt(_try_a_model)
    facts["problems"] = list(dict.fromkeys(problems))
    if json:
        print_json(facts)
    else:
        _print(facts, str(status))
    if problems:
        raise Exit(1)


def _cpu() -> dict[str, Any]:
    target = targets.current()
    return {
        "name": target.cpu,
        "features": [feature for feature in target.features if feature.startswith(_VECTOR_FEATURES)],
        "target": target.name,
        "lanes": target.lanes,
        "runnable": targets.runnable(),
    }


def _cache() -> dict[str, Any] | None:
    if (folder := cache.folder()) is None:
        return None
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    return {"path": str(folder), "writable": nearest.is_dir() and os.access(nearest, os.W_OK)}


def _packages() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _try_a_model() -> None:
    x, weights = np.random.default_rng(0).standard_normal((2, 96, 96), np.float32)
    model = glassine.compile(trace(lambda x: ops.Relu(x @ weights), x=f32["n", 96]), backend="jit")
    (y,) = model.run({"x": x}).values()
    if not np.allclose(y, np.maximum(x @ weights, 0), atol=1e-3):
        raise RunError("a compiled matrix product gave wrong results")


def _print(facts: dict[str, Any], onednn_status: str) -> None:
    lines = {"glassine": f"{facts['version']} on Python {facts['python']}, {facts['system']}"}
    if cpu := facts["cpu"]:
        lines["CPU"] = cpu["name"]
        lines["Features"] = textwrap.fill(" ".join(cpu["features"]), 88).replace("\n", "\n" + " " * _LABEL_WIDTH)
        lines["Target"] = f"{cpu['target']}, {cpu['lanes']} floats a vector; this CPU runs {', '.join(cpu['runnable'])}"
    lines["Threads"] = f"{facts['threads']} by default; the machine has {facts['cores']} cores"
    lines["Memory"] = f"a run may take {format_bytes(facts['memory_limit'])}"
    lines["oneDNN"] = onednn_status
    lines["Cache"] = (
        facts["cache"]["path"] + " (not writable)" * (not facts["cache"]["writable"]) if facts["cache"] else "off"
    )
    lines["Packages"] = ", ".join(f"{name} {version}" for name, version in facts["packages"].items())
    lines["Settings"] = " ".join(f"{name}={value}" for name, value in facts["settings"].items()) or "none"
    for label, text in lines.items():
        print(f"{label:{_LABEL_WIDTH}}{text}")
    print()
    print(
        "\n".join(f"Problem: {problem}" for problem in facts["problems"]) or "A test model compiled and ran correctly."
    )
