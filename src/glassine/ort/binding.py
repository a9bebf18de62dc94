"""Inputs and outputs that are tied to buffers ahead of a run."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from glassine.dtypes import DType, TensorType, string
from glassine.errors import GlassineError, did_you_mean
from glassine.ort.errors import error
from glassine.ort.providers import require_cpu
from glassine.ort.values import OrtValue, unwrap

if TYPE_CHECKING:
    from glassine.ort.session import InferenceSession


class IOBinding:
    """The buffers of a run. Inputs are read where they lie; a result is copied into the buffer bound to it."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._buffers: dict[str, Any] = {}
        """For each bound output, the `OrtValue` to fill, or `None` to have each run make one."""
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Bind an input to an array, whose contents are read anew by each run."""
        if name not in (known := self._session._ports):
            raise error(RuntimeError, f'the model has no input "{name}"' + did_you_mean(name, known))
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Bind an input to an `OrtValue`."""
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """Bind an input to the memory at an address, which the caller keeps alive."""
        require_cpu(device_type)
        self.bind_cpu_input(name, _at_address(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Ask for an output: in the memory at `buffer_ptr` if that is given, and otherwise in a new array."""
        require_cpu(device_type)
        if buffer_ptr is None:
            self._buffers[name] = None
        elif element_type is None or shape is None:
            raise error(ValueError, "an output that is bound to an address needs its element_type and shape")
        else:
            self._buffers[name] = OrtValue(_at_address(buffer_ptr, element_type, shape))
        self._results.pop(name, None)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Have an output written into an `OrtValue`."""
        self._buffers[name] = self._results[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """Return the outputs of the last run, in the order in which they were bound."""
        return [self._results.get(name) or buffer or OrtValue(None) for name, buffer in self._buffers.items()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Return copies of the outputs of the last run."""
        return [value if value is None else value.copy() for value in map(unwrap, self.get_outputs())]

    def clear_binding_inputs(self) -> None:
        """Unbind every input."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Unbind every output."""
        self._buffers.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Do nothing: no copy is ever under way."""

    def synchronize_outputs(self) -> None:
        """Do nothing: no copy is ever under way."""

    def _run(self, session: InferenceSession, run_options: Any) -> None:
        if not self._buffers:
            raise error(RuntimeError, "no output is bound; call bind_output first")
        try:
            results = session.run_with_ort_values(list(self._buffers), self._inputs, run_options)
        except GlassineError as problem:
            raise error(RuntimeError, problem) from problem
        filled = []
        for (name, buffer), result in zip(self._buffers.items(), results):
            if buffer is not None:
                target, array = buffer.numpy(), result.numpy()
                if (target.shape, target.dtype) != (array.shape, array.dtype) or not target.flags.writeable:
                    found, held = TensorType.of(array), f"{'read-only ' * (not target.flags.writeable)}buffer"
                    raise error(RuntimeError, f'output "{name}" is {found}, but its {held} is {TensorType.of(target)}')
                filled.append((target, array))
        for target, array in filled:
            target[...] = array
        self._results = {name: buffer or result for (name, buffer), result in zip(self._buffers.items(), results)}


def _at_address(address: int, element_type: Any, shape: Sequence[int]) -> np.ndarray:
    dtype, count = DType.of(element_type), math.prod(shape)
    if dtype is string or min(shape, default=0) < 0 or (count and address <= 0):
        raise error(RuntimeError, f"there can be no {dtype}{list(shape)} at address {address}")
    if not count:
        return np.empty(shape, dtype.numpy)
    memory = (ctypes.c_byte * (count * dtype.itemsize)).from_address(address)
    return np.ndarray(tuple(shape), dtype.numpy, memoryview(memory))
