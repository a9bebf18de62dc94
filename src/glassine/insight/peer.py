"""Compute a model's inner values in ONNX Runtime, with all of its optimisations off."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from glassine.api.recipe import Recipe
from glassine.errors import RunError, UnsupportedError
from glassine.onnxio import to_bytes


def onnxruntime_values(recipe: Recipe, feed: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return the values `names`, none of which may lie in a region.

    It is given the user's own file if that is still there, so that a fault of our reader shows too.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        onnx, onnxruntime = map(importlib.import_module, ("onnx", "onnxruntime"))
    except ImportError as error:
        raise UnsupportedError("onnxruntime is not installed; run: pip install onnxruntime") from error
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = recipe.options.threads, 4
    source = recipe.source
    original = to_bytes(source.graph()) if source.onnx is None or source.changed() else source.onnx
    try:
        if isinstance(original, Path):
            model = onnx.load(original, load_external_data=False)
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(original.parent)
            )
        else:
            model = onnx.load_from_string(original)
        declared = {output.name for output in model.graph.output}
        defined = {name for node in model.graph.node for name in node.output}
        wanted = [name for name in names if name in defined]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted if name not in declared)
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return dict(zip(wanted, session.run(wanted, dict(feed))))
    except Exception as error:  # its errors have no base class of their own
        raise RunError(f"ONNX Runtime cannot run the model: {' '.join(str(error).split())}") from error
