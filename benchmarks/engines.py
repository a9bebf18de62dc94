"""The contestants behind one interface. Each library is imported only in the process that runs it."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Feed = dict[str, np.ndarray]
Outputs = list[np.ndarray]


@dataclass(frozen=True)
class Session:
    """A compiled model: how to run it, and the library's own object."""

    run: Callable[[Feed], Outputs]
    model: Any


@dataclass(frozen=True)
class Engine:
    """A library with its settings."""

    library: str
    threads: int = 2
    options: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    patience: float = 600
    """The seconds after which a call counts as hung."""

    @property
    def label(self) -> str:
        """What tables call it."""
        return " ".join([self.library, *map(str, self.options.values())])

    @property
    def is_peer(self) -> bool:
        """Whether it is someone else's library."""
        return self.library != "glassine"

    def compile(self, path: str) -> Session:
        """Load a model as it is, with no sizes pinned."""
        return LIBRARIES[self.library](path, self.threads, **self.options)


def _glassine(path: str, threads: int, **options: Any) -> Session:
    import glassine

    model = glassine.compile(path, threads=threads, **options)
    return Session(lambda feed: list(model.run(feed).values()), model)


def _onnxruntime(path: str, threads: int) -> Session:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    model = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return Session(lambda feed: model.run(None, feed), model)


def _openvino(path: str, threads: int, precision: str = "f32") -> Session:
    # The model converter reports its own import over the network. The runtime works without it.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,  # or it picks bf16 where the CPU has it
        "ENABLE_HYPER_THREADING": True,  # or it starts fewer threads than asked for where they would share a core
    }
    model = openvino.Core().compile_model(path, "CPU", settings)
    request = model.create_infer_request()
    return Session(lambda feed: list(request.infer(feed, share_inputs=True).to_tuple()), model)


LIBRARIES: dict[str, Callable[..., Session]] = {
    "glassine": _glassine,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
}
