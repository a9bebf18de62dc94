"""Write a `Program` as the C tables that `c/tables.h` declares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from glassine import dims
from glassine.api.inputs import Port
from glassine.clib.spelling import array, braces, counted, literal, message, shown
from glassine.clib.weights import Weights
from glassine.dims import Dim
from glassine.dtypes import TensorType
from glassine.guards import describe_problem
from glassine.jit import Tensor
from glassine.jit.compiler import Code
from glassine.jit.system import FAILURE_WORDS
from glassine.runtime.instructions import Described, Opcode
from glassine.runtime.plan import ROOM
from glassine.runtime.program import Grow, GuardFailure, LaunchFailure, Program, Request, SizeMismatch
from glassine.runtime.writer import Writer

NONE = -1


def codes_of(program: Program) -> list[Code]:
    """Return the native functions whose addresses a program's table holds."""
    return [program.interpreter, program.worker, *(code for _, code in program.codes if isinstance(code, Code))]


def port_table(port: Port) -> str:
    """Return the initialiser of a `glassine_port`."""
    assert isinstance(port.type, TensorType)
    dtype, shape = port.type.dtype, port.type.shape
    sizes = array("word", (size if isinstance(size, int) else NONE for size in shape))
    names = array("text", (literal("" if isinstance(size, int) else str(size)) for size in shape))
    return braces(
        literal(port.name), dtype.code, len(shape), sizes, names, dtype.itemsize, int(port.default is not None)
    )


def default_table(port: Port, weights: Weights) -> str:
    """Return the initialiser of a `struct default_value`."""
    assert isinstance(port.type, TensorType)
    if port.default is None:
        return "{{0}}"
    tensor = braces(port.type.dtype.code, port.default.ndim, array("word", port.default.shape))
    return braces(tensor, weights.add(port.default))


class ProgramTable:
    """One program in the course of being written down.

    Python evaluates the sizes of outputs and of messages itself. Here they become *queries*: further instructions,
    which the same interpreter runs on the same registers.
    """

    def __init__(self, program: Program, weights: Weights) -> None:
        self.program, self.weights, self.writer = program, weights, Writer.beside(program)
        self.addresses = dict(program.addresses)

    def write(self, ports: Sequence[int]) -> str:
        """Return the initialiser of a `struct program`. `ports` says which of the model's inputs the plan's are."""
        program, writer = self.program, self.writer
        output_query, outputs = self._outputs()
        requests = {at: fields for at, request in program.requests.items() if (fields := self._request(request))}
        queries, _ = writer.link()
        inputs = [
            braces(port, sizes.start if sizes else NONE, self.addresses.get(name, NONE))
            for port, (name, sizes) in zip(ports, program.inputs, strict=True)
        ]
        constants = [
            braces(self.addresses[name], self.weights.add(constant))
            for name, constant in program.constants.items()
            if name in self.addresses
        ]
        return braces(
            program.interpreter.symbol,
            program.worker.symbol,
            counted("word", program.instructions.ravel().tolist()),
            counted("word", queries.ravel().tolist()),
            writer.registers[output_query],
            counted("word", writer.registers),
            counted("word", program.pointers.tolist()),
            counted("word", map(int, program.arenas)),
            counted("struct code", (braces(int(at), x.symbol) for at, x in program.codes if isinstance(x, Code))),
            counted("struct constant", constants),
            counted("struct input", inputs),
            counted("struct output", outputs),
            counted("struct request", (self._linked(at, *fields) for at, fields in requests.items())),
            counted("struct failure", self._failures()),
        )

    def _query(self, sizes: Sequence[Dim]) -> tuple[int, list[int]]:
        """Write instructions that work out `sizes`. Return their label, and the registers that then hold them."""
        writer = self.writer
        writer.place(label := writer.allocate())
        with writer.nested():
            writer.begin_segment()
            registers = list(map(writer.size, sizes))
        writer.emit(Opcode.RETURN)
        return label, registers

    def _outputs(self) -> tuple[int, list[str]]:
        program, tensors = self.program, list(map(self._tensor, self.program.plan.outputs))
        layouts = [
            [x.offset * x.dtype.itemsize, *x.shape, *(stride * x.dtype.itemsize for stride in x.strides)]
            for x in tensors
        ]
        label, registers = self._query([size for layout in layouts for size in layout])
        remaining, outputs = iter(registers), []
        for tensor, layout in zip(tensors, layouts):
            if tensor.base not in self.addresses:  # an input or a constant that no kernel reads
                self.addresses[tensor.base] = self.writer.allocate()
            is_in_place = tensor.is_dense and (tensor.base in program.homes or tensor.base in program.constants)
            sizes = array("word", [next(remaining) for _ in layout])
            outputs.append(braces(self.addresses[tensor.base], sizes, int(is_in_place)))
        return label, outputs

    def _tensor(self, name: str) -> Tensor:
        slot = self.program.slots[name]
        found = slot.type if slot.constant is None else TensorType.of(slot.constant)
        assert isinstance(found, TensorType)
        view = slot.view or Tensor.dense(name, found.dtype, found.shape)
        return replace(view, strides=tuple(dims.substitute(stride, {ROOM: 0}) for stride in view.strides))

    def _request(self, request: Request) -> tuple[str, int, int, str] | None:
        """Return the fields of a `struct request` after its position, or `None` if a library never stops for it."""
        match request:
            case Grow(arena, size, keep):
                return "GROW_AND_KEEP" if keep else "GROW", int(arena), size, ""
            case LaunchFailure(register, True):
                return "INDIRECT_LAUNCH", int(register), 0, ""
            case LaunchFailure(register, False) if self.program.launches[register][1].failures:
                return "LAUNCH", register, 0, ""
            case SizeMismatch(where, problem, registers):
                return "MISMATCH", NONE, 0, f"{where}: {problem.format(*map(shown, registers))}"
            case GuardFailure(guard) if guard.assumed:
                return "ASSUMPTION", NONE, 0, ""
            case GuardFailure():
                label, text = self._explanation(request)
                return "MISMATCH", label, 0, text
        return None

    def _linked(self, position: int, kind: str, subject: int, size: int, text: str) -> str:
        is_label = kind == "MISMATCH" and subject != NONE
        return braces(position, kind, self.writer.registers[subject] if is_label else subject, size, message(text))

    def _explanation(self, request: GuardFailure) -> tuple[int, str]:
        """Return the label of a query, and the message that `Guard.explain` would give after it."""
        guard, known = request.guard, set(request.known)
        shapes = [x.known_shape or () for _, x in guard.operands if isinstance(x, TensorType)]
        mentioned = (*guard.shown, *(size for shape in shapes for size in shape))
        sizes = [x for x in mentioned if isinstance(x, dims.Expr) and known.issuperset(x.symbols)]
        label, registers = self._query(sizes)
        marks: dict[Dim, Dim] = {size: dims.symbol(shown(at)) for size, at in zip(sizes, registers)}

        def marked(shape: Sequence[Dim]) -> tuple[Dim, ...]:
            return tuple(marks.get(size, size) for size in shape)

        operands = [
            (name, x.with_shape(marked(x.known_shape)) if isinstance(x, TensorType) and x.known_shape else x)
            for name, x in guard.operands
        ]
        return label, describe_problem(guard.where, guard.problem.format(*marked(guard.shown)), operands)

    def _failures(self) -> Iterator[str]:
        for first, (step, launch) in self.program.launches.items():
            numbers = [shown(first + Described.FAILURE + word) for word in range(1, FAILURE_WORDS)]
            for number, problem in enumerate(launch.failures, 1):
                yield braces(first, number, message(f"{step}: {problem.format(*numbers)}"))
