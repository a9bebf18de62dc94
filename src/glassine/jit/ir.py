"""A writer of LLVM IR, for the few instructions that the kernel language uses.

`llvmlite.ir` would do, but it keeps an object model that we never look at again, and tracing through it took twice as
long. Here an instruction is text from the start. LLVM parses and verifies the result.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import Any


class Type(str):
    """A type, as LLVM spells it. Calling a scalar type gives a constant."""

    def __call__(self, number: float) -> Constant:
        if self in ("float", "double"):
            return Constant(self, "0x" + struct.pack(">d", number).hex())
        return Constant(self, str(number))

    def times(self, width: int) -> Type:
        """Return the type of `width` of these."""
        return self if width == 1 else Type(f"<{width} x {self}>")


VOID, BIT, LANE, WORD, POINTER = map(Type, ("void", "i1", "i32", "i64", "ptr"))


class Value:
    """A typed operand. As text, it is its type and then its name."""

    __slots__ = ("name", "type")

    def __init__(self, kind: Type, name: str) -> None:
        self.type, self.name = kind, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


class Constant(Value):
    """An operand that needs no instruction."""

    __slots__ = ()


def constant_vector(elements: Sequence[Value]) -> Constant:
    """Return the vector of two or more constants."""
    return Constant(elements[0].type.times(len(elements)), f"<{_listed(elements)}>")


class Block:
    """A basic block."""

    def __init__(self, label: str) -> None:
        self.label = f"label %{label}"
        self.lines = [f"{label}:"]
        self.known: dict[Any, Value] = {}
        """What need not be worked out again in this block: pure instructions by their text, and variables."""


class Function:
    """A function from words to a word, with the declarations that it needs."""

    def __init__(self, name: str, parameters: int) -> None:
        self.name, self.parameters = name, [Value(WORD, f"%p{index}") for index in range(parameters)]
        self.blocks: list[Block] = []
        self.declarations: dict[str, str] = {}
        self.count = 0

    def block(self) -> Block:
        """Return a new basic block."""
        self.blocks.append(Block(f"b{len(self.blocks)}"))
        return self.blocks[-1]

    def __str__(self) -> str:
        body = "\n".join(line for block in self.blocks for line in block.lines)
        definition = f"define i64 @{self.name}({_listed(self.parameters)}) nounwind {{\n{body}\n}}"
        return "\n".join([definition, *self.declarations.values()])


class Builder:
    """Appends instructions to `block`."""

    def __init__(self, function: Function) -> None:
        self.function, self.block = function, function.block()

    def do(self, text: str) -> None:
        """Add an instruction that has no result."""
        self.block.lines.append(text)

    def effect(self, result: Type, text: str) -> Value:
        """Add an instruction that reads or writes memory."""
        self.function.count += 1
        value = Value(result, f"%v{self.function.count}")
        self.block.lines.append(f"{value.name} = {text}")
        return value

    def pure(self, result: Type, text: str) -> Value:
        """Add an instruction that depends on its operands alone, unless the block has it already."""
        known = self.block.known
        if text not in known:
            known[text] = self.effect(result, text)
        return known[text]

    def binary(self, operation: str, a: Value, b: Value, result: Type | None = None) -> Value:
        """Add arithmetic or a comparison."""
        return self.pure(result or a.type, f"{operation} {a.type} {a.name}, {b.name}")

    def convert(self, operation: str, value: Value, result: Type) -> Value:
        """Add a cast."""
        return self.pure(result, f"{operation} {value} to {result}")

    def element_address(self, element: Type, base: Value, index: Value, width: int = 1) -> Value:
        """Return the address of `base[index]`, or `width` of them for a vector of indices."""
        return self.pure(POINTER.times(width), f"getelementptr {element}, {base}, {index}")

    def load(self, kind: Type, pointer: Value, align: int) -> Value:
        """Read memory."""
        return self.effect(kind, f"load {kind}, {pointer}, align {align}")

    def store(self, value: Value, pointer: Value, align: int) -> None:
        """Write memory."""
        self.do(f"store {value}, {pointer}, align {align}")

    def call(self, result: Type, callee: str, operands: Sequence[Value]) -> Value:
        """Call whatever `callee` spells: a name, a pointer or assembly."""
        text = f"call {result} {callee}({_listed(operands)})"
        if result != VOID:
            return self.effect(result, text)
        self.do(text)
        return Constant(VOID, "")

    def jump(self, block: Block) -> None:
        """End the block by going to another."""
        self.do(f"br {block.label}")

    def fork(self, condition: Value, then: Block, otherwise: Block) -> None:
        """End the block by going to one of two."""
        self.do(f"br {condition}, {then.label}, {otherwise.label}")


def _listed(values: Iterable[Value]) -> str:
    return ", ".join([f"{value.type} {value.name}" for value in values])
