"""Load an x86-64 ELF object without LLVM, whose library alone takes more time and memory than a cached model's start.

A kernel's object is code and constants that refer to one another, and to a few outside functions, by 32-bit distances.
Any other object is declined, and left to LLVM's linker.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

_ELF64_LITTLE_ENDIAN, _X86_64 = b"\x7fELF\x02\x01", 62
_HEADER, _SECTION, _SYMBOL, _RELOCATION = map(struct.Struct, ("<18xH20xQ12xH", "<IIQQQQIIQQ", "<I2xHQ8x", "<QIIq"))
_PROGBITS, _SYMTAB, _RELA = 1, 2, 4  # kinds of section
_WRITE, _ALLOC = 1, 2  # and their flags
_PC32, _PLT32 = 2, 4  # kinds of relocation
_JUMP_TO_NEXT_WORD = b"\xff\x25\0\0\0\0"
_LINE = 64


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Declined(Exception):
    """The object needs more than this loader does."""


def load(image: bytes, entry: str, imports: Mapping[str, int]) -> tuple[Any, int] | None:
    """Load `image`, and return its mapping and the address of its symbol `entry`, or `None` to decline."""
    try:
        linked, start = _link(image, entry, imports)
        pages = mmap.mmap(-1, len(linked), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (_Declined, OSError):
        return None
    pages.write(linked)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    return None if _protect()(address, len(linked), mmap.PROT_READ | mmap.PROT_EXEC) else (pages, address + start)


def _link(image: bytes, entry: str, imports: Mapping[str, int]) -> tuple[bytearray, int]:
    """Return position-independent code, and the offset of `entry` in them."""
    machine, table, count = _HEADER.unpack_from(image)
    if not image.startswith(_ELF64_LITTLE_ENDIAN) or machine != _X86_64:
        raise _Declined
    sections = list(map(_Section._make, _SECTION.iter_unpack(image[table : table + count * _SECTION.size])))
    linked = bytearray()

    def contents(section: _Section) -> bytes:
        return image[section.offset : section.offset + section.size]

    def append(data: bytes, alignment: int = 1) -> int:
        linked.extend(bytes(-len(linked) % alignment) + data)
        return len(linked) - len(data)

    starts: dict[int, int] = {}
    for index, section in enumerate(sections):
        if section.flags & _ALLOC:
            if section.kind != _PROGBITS or section.flags & _WRITE:
                raise _Declined
            starts[index] = append(contents(section), max(section.alignment, _LINE))

    symbol_table = next(section for section in sections if section.kind == _SYMTAB)
    text = contents(sections[symbol_table.link])
    symbols = [
        (text[name : text.index(0, name)].decode(), starts[home] + offset if home in starts else None)
        for name, home, offset in _SYMBOL.iter_unpack(contents(symbol_table))
    ]

    @functools.cache
    def stub(name: str) -> int:  # an outside function may be further away than 32 bits reach
        return append(_JUMP_TO_NEXT_WORD + struct.pack("<Q", imports[name]), 16)

    for section in sections:
        if section.kind == _RELA and section.info in starts:
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(contents(section)):
                name, destination = symbols[symbol]
                if kind == _PLT32 and destination is None and name in imports:
                    destination = stub(name)
                if kind not in (_PC32, _PLT32) or destination is None:
                    raise _Declined
                place = starts[section.info] + offset
                struct.pack_into("<i", linked, place, destination + addend - place)
    return linked, dict(symbols)[entry] or 0


@functools.cache
def _protect() -> Any:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return signature(("mprotect", ctypes.CDLL(None)))
