"""Spell values in C. A name from a model is only ever text: it cannot end a string or a comment."""

from __future__ import annotations

import re
from collections.abc import Iterable

_NUMBER = "\ud800"
"""Marks a register's number in a message. No text from a file holds it, and it is written as the byte 0xFF."""


def shown(register: int) -> str:
    """Return what stands in a message for the value that a register has when the message is given."""
    return f"{_NUMBER}{register}{_NUMBER}"


def literal(text: str) -> str:
    """Return a string literal that is safe in a comment too. Beyond letters and harmless signs, bytes are escaped."""
    encoded = text.replace("\0", "\\0").encode(errors="backslashreplace")
    return _quoted(encoded)


def message(text: str) -> str:
    """Return the literal of a message that may hold `shown` registers."""
    parts = text.replace("\0", "\\0").split(_NUMBER)
    pieces = (
        b"\xff%s\xff" % part.encode() if index % 2 and part.isdigit() else part.encode(errors="backslashreplace")
        for index, part in enumerate(parts)
    )
    return _quoted(b"".join(pieces))


def _quoted(text: bytes) -> str:
    return '"' + re.sub(rb"[^\w .,:;/=+()\[\]<>'-]", lambda found: b"\\%03o" % found[0][0], text).decode() + '"'


def braces(*fields: object) -> str:
    """Return the initialiser of a struct."""
    return "{" + ", ".join(map(str, fields)) + "}"


def array(kind: str, items: Iterable[object]) -> str:
    """Return a pointer to constant items, which is null if there are none."""
    listed = ",".join(map(str, items))
    return f"({kind} const[]){{{listed}}}" if listed else "0"


def counted(kind: str, items: Iterable[object]) -> str:
    """Return the initialiser of a `LIST`."""
    listed = list(items)
    return "\n" + braces(array(kind, listed), len(listed))
