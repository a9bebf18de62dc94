"""glassine as an `onnx.backend`, for ONNX's test suite and tools written against that interface.

The module itself is the backend: `glassine.backend.prepare(model, threads=1).run([x])`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

import glassine
from glassine.dtypes import DType
from glassine.errors import InputError, OptionError

__all__ = ["GlassineBackend", "PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(BackendRep):
    """A compiled model that takes and gives its values by position."""

    def __init__(self, model: onnx.ModelProto, **options: Any) -> None:
        self.compiled = glassine.compile(model, **options)
        graph = model.graph
        stored = {tensor.name for tensor in graph.initializer} | {one.values.name for one in graph.sparse_initializer}
        self._inputs = [value.name for value in graph.input]
        self._required = [name for name in self._inputs if name not in stored]
        self._outputs = [value.name for value in graph.output]
        self._results: Callable[..., tuple[Any, ...]] = namedtupledict("Outputs", self._outputs)

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Return the outputs, which can be indexed by position or name.

        `inputs` is a dict by name, one array, or a list: of all inputs, or of those that have no initializer.
        """
        if not isinstance(inputs, Mapping):
            values = _as_list(inputs)
            names = self._inputs if len(values) == len(self._inputs) else self._required
            if len(values) != len(names):
                raise InputError(f"the model takes {len(names)} inputs ({', '.join(names)}), not {len(values)}")
            inputs = dict(zip(names, values))
        outputs = self.compiled.run({name: _as_value(value) for name, value in inputs.items()}, **options)
        return self._results(*(outputs[name] for name in self._outputs))


class GlassineBackend(Backend):
    """Keywords that `onnx.backend` does not define are passed on to `glassine.compile`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Say whether `device` is the CPU."""
        return device.partition(":")[0].upper() == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        """Say whether the model is worth trying on `device`."""
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        """Compile `model`."""
        if not cls.supports_device(device):
            raise OptionError(f'glassine runs on "CPU", not on "{device}"')
        # ONNX's test runner hands a case's tolerances to the backend along with its options.
        return PreparedModel(model, **{name: value for name, value in options.items() if name not in ("rtol", "atol")})

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Run one node, at the newest version of its operator or that of the keyword `opset_version`."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            values = _as_list(inputs)
            if len(values) != len(names):
                raise InputError(f"{node.op_type} takes {len(names)} inputs, not {len(values)}")
            inputs = dict(zip(names, values))
        declared = [helper.make_value_info(name, _type_of(_as_value(value))) for name, value in inputs.items()]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        newest = onnx.defs.C.schema_version_map().get(node.domain, (1, 1))[1]
        opsets = {"": onnx.defs.onnx_opset_version(), node.domain: options.pop("opset_version", newest)}
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, results),
            opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
        )
        return cls.run_model(model, inputs, device, **options)


def _as_list(inputs: Any) -> Sequence[Any]:
    return inputs if isinstance(inputs, list | tuple) else [inputs]


def _as_value(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, np.generic) else value


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):
        element = DType.of(np.asarray(value[0]).dtype).code if value else onnx.TensorProto.FLOAT
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element, None))
    array = np.asarray(value)
    return helper.make_tensor_type_proto(DType.of(array.dtype).code, array.shape)


is_compatible = GlassineBackend.is_compatible
prepare = GlassineBackend.prepare
run_model = GlassineBackend.run_model
run_node = GlassineBackend.run_node
supports_device = GlassineBackend.supports_device
