"""Inputs and outputs that are tied to buffers ahead of a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from glassine.dtypes import TensorType
from glassine.errors import GlassineError, did_you_mean
from glassine.ort.devices import require_cpu
from glassine.ort.errors import error
from glassine.ort.real import imported_package, real_class
from glassine.ort.values import OrtValue, at_address, unwrap, wrap

if TYPE_CHECKING:
    from glassine.ort.session import InferenceSession


class IOBinding:
    """The buffers of a run. Inputs are read where they lie; a result goes into the buffer bound to it."""

    def __new__(cls, session: Any) -> Any:
        """A session that runs on the real package gets that package's binding."""
        if hasattr(session, "_ports") and session._real_session is None:
            return super().__new__(cls)
        if imported_package() is None or not hasattr(session, "_sess"):
            raise error(TypeError, f"an IOBinding needs an InferenceSession, not {type(session).__name__}")
        return real_class("IOBinding")(session)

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
        self.bind_cpu_input(name, at_address(buffer_ptr, element_type, shape))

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
            self._buffers[name] = wrap(at_address(buffer_ptr, element_type, shape))
        self._results.pop(name, None)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Have an output written into an `OrtValue`."""
        self._buffers[name] = self._results[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """Return the outputs of the last run, in the order in which they were bound."""
        return [self._results.get(name) or buffer or wrap(None) for name, buffer in self._buffers.items()]

    def get_outputs_as_ortvaluevector(self) -> list[OrtValue]:
        """Do `get_outputs`."""
        return self.get_outputs()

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
        if session is not self._session:
            raise error(ValueError, "this IOBinding was made for another session")
        if not self._buffers:
            raise error(RuntimeError, "no output is bound; call bind_output first")
        targets = {name: unwrap(buffer) for name, buffer in self._buffers.items() if buffer is not None}
        try:
            results = session._run_for_values(list(self._buffers), self._inputs, run_options, targets)
        except GlassineError as problem:
            raise error(RuntimeError, problem) from problem
        filled = []
        for (name, buffer), result in zip(self._buffers.items(), results):
            if buffer is not None:
                target, array = targets[name], result.numpy()
                if (target.shape, target.dtype) != (array.shape, array.dtype) or not target.flags.writeable:
                    found, held = TensorType.of(array), f"{'read-only ' * (not target.flags.writeable)}buffer"
                    raise error(RuntimeError, f'output "{name}" is {found}, but its {held} is {TensorType.of(target)}')
                filled.append((target, array))
        for target, array in filled:
            target[...] = array  # NumPy skips a result that lies there already
        self._results = {name: buffer or result for (name, buffer), result in zip(self._buffers.items(), results)}
