"""The function being traced. Everything in the kernel language finds it here, so no signature carries a builder."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from glassine.dims import Dim
from glassine.errors import SchemaError
from glassine.jit import ir
from glassine.jit.ir import POINTER, WORD
from glassine.jit.targets import Target

if TYPE_CHECKING:
    from glassine.jit.control import Lanes

ENTRY = "entry"


class Emitter:
    """One native function under construction: 64-bit words in, one out.

    A kernel's first parameter points at its argument block. Sizes and slots join `arguments` as the trace meets them,
    so the code does not depend on their names and equal kernels share it.
    """

    def __init__(self, target: Target, parameters: int) -> None:
        self.target = target
        self.function = ir.Function(ENTRY, parameters)
        self.prologue, self.builder = ir.Builder(self.function), ir.Builder(self.function)
        self.arguments: dict[Any, ir.Value] = {}
        self.written: dict[Any, None] = {}
        self.callees: dict[Any, None] = {}
        self.failures: list[str] = []
        self.scratch: Dim = 0
        self.work: tuple[Dim, Dim] | None = None
        """The iterations of the `parallel` loop and the cost of each."""
        self.tail: Lanes | None = None
        """The partial vector that the innermost `lanes` loop is at, if it is."""

    def argument(self, key: Any, kind: ir.Type = WORD) -> ir.Value:
        """Return the run-time value of a size or of a slot's address. Word 0 of the block is for failures."""
        if key not in self.arguments:
            self.arguments[key] = self.word(1 + len(self.arguments), kind)
        return self.arguments[key]

    def word(self, index: int, kind: ir.Type = WORD) -> ir.Value:
        """Return a word of the argument block."""
        block = self.prologue.convert("inttoptr", self.function.parameters[0], POINTER)
        return self.prologue.load(kind, self.prologue.element_address(WORD, block, WORD(index)), 8)

    def intrinsic(self, name: str, result: ir.Type, operands: Sequence[ir.Value]) -> ir.Value:
        """Call a function of LLVM's or of the C library."""
        if name not in self.function.declarations:
            self.function.declarations[name] = f"declare {result} @{name}({', '.join(x.type for x in operands)})"
        return self.builder.call(result, f"@{name}", operands)

    def block(self) -> ir.Block:
        """Return a new basic block."""
        return self.function.block()

    def finish(self) -> str:
        """Close the function and return the module's text."""
        self.builder.do("ret i64 0")
        self.prologue.jump(self.function.blocks[1])
        return str(self.function)


_active: ContextVar[Emitter] = ContextVar("emitter")


def emitter() -> Emitter:
    """Return the function being traced."""
    try:
        return _active.get()
    except LookupError:
        raise SchemaError("the kernel language can be used only inside a function marked @kernel") from None


@contextmanager
def emitting(active: Emitter) -> Iterator[Emitter]:
    """Trace into `active` within this block."""
    token = _active.set(active)
    try:
        yield active
    finally:
        _active.reset(token)
