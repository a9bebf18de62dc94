"""The protobuf wire format, as far as ONNX uses it.

The protobuf library copies every weight twice as it parses and is slow to import. Here bulk data is only located when
reading, and only referred to when writing.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from glassine.errors import ModelError

MAX_NESTING = 64
"""How deeply regions, function calls and types may nest."""

INT, FLOAT, TEXT, BYTES, BULK, MESSAGE = range(6)
"""Kinds of field. A `BULK` field is read as the (start, end) of each piece, which together are its packed form."""

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_MAX_DEPTH = 3 * MAX_NESTING + 16  # a region is a graph in an attribute in a node
_SMALL = 4096  # a payload below this many bytes is cheaper to copy than to write by itself

M = TypeVar("M", bound="Message")


class Malformed(ModelError):
    """The bytes are not a protobuf message."""


class Truncated(Malformed):
    """The bytes stop in the middle of a field."""


class Field(NamedTuple):
    """How one field of a message is stored. `message` names the class of a nested message."""

    number: int
    kind: int
    repeated: bool
    default: Any
    message: str


def field(number: int, kind: int | str, *, repeated: bool = False) -> Any:
    """Declare a field of a `Message`: of a scalar kind, or of the message class that `kind` names."""
    if isinstance(kind, str):
        return Field(number, MESSAGE, repeated, () if repeated else None, kind)
    repeated = repeated or kind == BULK
    return Field(number, kind, repeated, () if repeated else (0, 0.0, "", b"")[kind], "")


class Message:
    """A message. The instance's `__dict__` holds just the fields that are present; the class holds the defaults."""

    classes: ClassVar[dict[str, type[Message]]] = {}
    fields: ClassVar[dict[str, Field]]
    by_number: ClassVar[dict[int, tuple[str, int, bool, str]]]

    def __init_subclass__(cls) -> None:
        cls.fields = {name: found for name, found in vars(cls).items() if isinstance(found, Field)}
        cls.by_number = {f.number: (name, f.kind, f.repeated, f.message) for name, f in cls.fields.items()}
        Message.classes[cls.__name__] = cls
        for name, found in cls.fields.items():
            setattr(cls, name, found.default)

    def __init__(self, **present: Any) -> None:
        self.__dict__ = present

    def has(self, name: str) -> bool:
        """Say whether the field `name` is present."""
        return name in self.__dict__


def decode(cls: type[M], data: Any, bulky: list[Any] | None = None) -> M:
    """Parse `data`, which is bytes or a mapped file. Each message of a class with `BULK` fields joins `bulky`."""
    size = len(data)
    classes = Message.classes
    collected = (
        {c for c in classes.values() if any(f.kind == BULK for f in c.fields.values())} if bulky is not None else ()
    )

    def parse(cls: type[Any], at: int, end: int, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ModelError(f"it nests more than {MAX_NESTING} levels deep")
        message = cls()
        present, by_number = message.__dict__, cls.by_number
        value: Any
        while at < end:
            key = data[at]
            at += 1
            if key > 127:
                key, at = _read_varint(data, at - 1)
            start, wire = at, key & 7
            if wire == _DELIMITED or wire == _VARINT:  # noqa: SIM109  (the hottest line of loading)
                value = data[at]
                at += 1
                if value > 127:
                    value, at = _read_varint(data, at - 1)
                if wire == _DELIMITED:
                    start, at = at, at + value
            elif wire in (_FIXED32, _FIXED64):
                at += 4 if wire == _FIXED32 else 8
            else:
                raise Malformed(f"byte {at - 1} starts no field")
            if at > end:
                if depth == 0:
                    raise Truncated(f"it has {size:,} bytes, but its contents run to byte {at:,}")
                raise Malformed(f"the field at byte {start} overruns its {cls.__name__}")
            if (known := by_number.get(key >> 3)) is None:
                if key < 8:
                    raise Malformed(f"byte {start - 1} starts no field")
                continue
            name, kind, repeated, nested = known
            if kind == TEXT and wire == _DELIMITED:
                value = data[start:at].decode("utf-8", "surrogateescape")
            elif kind == MESSAGE and wire == _DELIMITED:
                value = parse(classes[nested], start, at, depth + 1)
            elif kind == INT and wire == _VARINT:
                value -= value >> 63 << 64
            elif kind == BULK:
                value = start, at
            elif kind == BYTES and wire == _DELIMITED:
                value = data[start:at]
            elif kind == FLOAT and wire == _FIXED32:
                (value,) = struct.unpack("<f", data[start:at])
            elif repeated and wire == _DELIMITED and (kind == INT or (at - start) % 4 == 0):
                packed = unpack_varints(data[start:at]) if kind == INT else np.frombuffer(data[start:at], "<f4")
                present.setdefault(name, []).extend(packed.tolist())
                continue
            else:
                raise Malformed(f'the field "{name}" of a {cls.__name__} at byte {start} has the wrong encoding')
            if not repeated:
                present[name] = value
            elif name in present:
                (listed := present[name]).append(value)
                if len(listed) % _LONG_LIST == 0 and key < 128 and kind in _ELEMENTS:
                    at = _read_run(data, at, end, key, kind, listed)
            else:
                present[name] = [value]
        if bulky is not None and cls in collected:
            bulky.append(message)
        return message

    try:
        return parse(cls, 0, size, 0)
    except IndexError:
        raise Truncated(f"it ends in the middle of a number, after {size:,} bytes") from None
    finally:
        parse = None  # type: ignore[assignment]  # it refers to itself, and that cycle would keep `data` alive


_LONG_LIST = 64
_ELEMENTS = {
    INT: rb"[\x80-\xff]{0,9}+[\x00-\x7f]",
    FLOAT: rb".{4}",
    TEXT: b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(32)),
}


def _read_run(data: Any, at: int, end: int, key: int, kind: int, listed: list[Any]) -> int:
    """Read at once the elements of an unpacked list that follow, and return their end. A forest has millions."""
    element = rb"(?s:\x%02x(?:%b))" % (key, _ELEMENTS[kind])
    found = re.compile(element + b"*+").match(data, at, end)
    run = found[0] if found else b""
    if kind == INT:
        listed += unpack_varints(run)[1::2].tolist()
    elif kind == FLOAT:
        listed += np.frombuffer(run, [("key", "u1"), ("value", "<f4")])["value"].tolist()
    else:
        fields = re.findall(element, run)
        listed += map({field: field[2:].decode("utf-8", "surrogateescape") for field in set(fields)}.get, fields)
    return at + len(run)


def _read_varint(data: Any, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value & 0xFFFF_FFFF_FFFF_FFFF, at
    raise Malformed(f"the number that ends after byte {at} is too long")


def unpack_varints(payload: bytes) -> np.ndarray:
    """Return the int64 values of a packed field."""
    octets = np.frombuffer(payload, np.uint8)
    ends = np.flatnonzero(octets < 128) + 1
    lengths = np.diff(ends, prepend=0)
    if octets.size and (octets[-1] > 127 or lengths.max() > 10):
        raise Malformed("a list of integers is damaged")
    values = np.zeros(ends.size, np.uint64)
    for place in range(lengths.max(initial=0)):
        reach = lengths > place
        values[reach] |= (octets[(ends - lengths)[reach] + place] & 127).astype(np.uint64) << np.uint64(7 * place)
    return values.view(np.int64)


def encode(message: Message) -> tuple[list[Any], int]:
    """Return the buffers that make up `message`, and their total size. Large payloads are shared, not copied."""
    tail = bytearray()
    pieces: list[Any] = [tail]
    present, closed = message.__dict__, 0
    for name, (number, kind, repeated, _, _) in message.fields.items():
        if (held := present.get(name)) is None:
            continue
        key = _varint(number << 3 | (_VARINT if kind == INT else _FIXED32 if kind == FLOAT else _DELIMITED))
        for value in held if repeated else (held,):
            tail += key
            if kind == INT:
                tail += _varint(value & 0xFFFF_FFFF_FFFF_FFFF)
                continue
            if kind == FLOAT:
                tail += np.array(value, "<f4").tobytes()
                continue
            if isinstance(value, Message):
                parts, size = encode(value)
            else:
                parts = [value.encode("utf-8", "surrogateescape") if kind == TEXT else value]
                size = len(parts[0])
            tail += _varint(size)
            if size < _SMALL:
                tail += parts[0]
            else:
                closed += len(tail) + size
                tail = bytearray()
                pieces += (*parts, tail)
    return pieces, closed + len(tail)


def to_bytes(message: Message) -> bytes:
    """Return `message` in one piece."""
    return b"".join(encode(message)[0])


def walk(message: Message) -> Iterator[Message]:
    """Yield `message` and every message inside it."""
    pending = [message]
    while pending:
        yield (message := pending.pop())
        for name, held in message.__dict__.items():
            if (found := message.fields.get(name)) and found.kind == MESSAGE and held is not None:
                pending += reversed(held) if found.repeated else (held,)


_ONE_BYTE = [bytes([value]) for value in range(128)]


def _varint(value: int) -> bytes:
    if value < 128:
        return _ONE_BYTE[value]
    octets = []
    while value > 127:
        octets.append(value & 127 | 128)
        value >>= 7
    return bytes([*octets, value])
