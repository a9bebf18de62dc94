"""Load an ELF object for x86-64 or AArch64, on any system and without LLVM.

An object's code and constants go into one block of pages, together with a stub for each outside function that it
calls. So every reference is to somewhere near, wherever the system puts the block.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Mapping
from typing import NamedTuple

from glassine.errors import UnsupportedError
from glassine.jit import cpu
from glassine.jit.pages import executable

_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_HEADER, _SECTION, _SYMBOL, _RELOCATION = map(struct.Struct, ("<18xH20xQ12xH", "<IIQQQQIIQQ", "<I2xHQ8x", "<QIIq"))
_PROGBITS, _SYMTAB, _RELA = 1, 2, 4  # kinds of section
_WRITE, _ALLOC = 1, 2  # and their flags
_MACHINES = {62: "x86_64", 183: "aarch64"}
_STUBS = {  # each jumps to the address in the word after it
    "x86_64": bytes.fromhex("ff2502000000 cccc"),  # jmp [rip + 2]
    "aarch64": struct.pack("<2I", 0x58000050, 0xD61F0200),  # ldr x16, .+8; br x16
}
_LINE = 64

# Kinds of relocation. The two architectures number theirs apart.
_DISTANCE_32 = (2, 4, 261)  # PC32, PLT32 and PREL32
_DISTANCE_64 = (24, 260)  # PC64 and PREL64
_BRANCH = (282, 283)  # JUMP26 and CALL26
_PAGE = 275  # ADR_PREL_PG_HI21
_WITHIN_PAGE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # ADD and LDST*_ABS_LO12_NC, and the shift of each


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


def load(image: bytes, entry: str, imports: Mapping[str, int]) -> tuple[object, int]:
    """Load `image`. Return the owner of its pages, and the address of its symbol `entry`."""
    if (architecture := _architecture(image)) != cpu.architecture():
        raise UnsupportedError(f"this code is for {architecture}, but this machine is {cpu.architecture()}")
    linked, start = link(image, entry, imports)
    pages, address = executable(linked)
    return pages, address + start


def link(image: bytes, entry: str, imports: Mapping[str, int]) -> tuple[bytearray, int]:
    """Return code that runs at the start of any page, and the offset of `entry` in it."""
    jump = _STUBS[_architecture(image)]
    _, table, count = _HEADER.unpack_from(image)
    sections = list(map(_Section._make, _SECTION.iter_unpack(image[table : table + count * _SECTION.size])))
    linked = bytearray()

    def contents(section: _Section) -> bytes:
        return image[section.offset : section.offset + section.size]

    def append(data: bytes, alignment: int) -> int:
        linked.extend(bytes(-len(linked) % alignment) + data)
        return len(linked) - len(data)

    starts: dict[int, int] = {}
    for index, section in enumerate(sections):
        if section.flags & _ALLOC:
            if section.kind != _PROGBITS or section.flags & _WRITE:
                raise UnsupportedError("a kernel has a section that is neither code nor constants")
            starts[index] = append(contents(section), max(section.alignment, _LINE))

    symbol_table = next(section for section in sections if section.kind == _SYMTAB)
    text = contents(sections[symbol_table.link])
    symbols = [
        (text[name : text.index(0, name)].decode(), starts[home] + offset if home in starts else None)
        for name, home, offset in _SYMBOL.iter_unpack(contents(symbol_table))
    ]

    @functools.cache
    def stub(name: str) -> int:
        if name not in imports:
            raise UnsupportedError(f"a kernel needs a routine that this machine lacks: {name}")
        return append(jump + struct.pack("<Q", imports[name]), 16)

    for section in sections:
        if section.kind == _RELA and section.info in starts:
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(contents(section)):
                name, destination = symbols[symbol]
                destination = stub(name) if destination is None else destination
                _relocate(linked, kind, starts[section.info] + offset, destination + addend)
    return linked, dict(symbols)[entry] or 0


def _architecture(image: bytes) -> str:
    if not image.startswith(_ELF64_LITTLE_ENDIAN) or (machine := _HEADER.unpack_from(image)[0]) not in _MACHINES:
        raise UnsupportedError("a kernel is not an ELF object for x86-64 or AArch64")
    return _MACHINES[machine]


def _relocate(linked: bytearray, kind: int, place: int, destination: int) -> None:
    """Make the instruction or the word at `place` refer to `destination`."""
    if kind in _DISTANCE_32 or kind in _DISTANCE_64:
        struct.pack_into("<i" if kind in _DISTANCE_32 else "<q", linked, place, destination - place)
        return
    if kind in _BRANCH:
        field = (destination - place) >> 2 & 0x3FFFFFF
    elif kind == _PAGE:
        pages = (destination >> 12) - (place >> 12)
        field = (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif kind in _WITHIN_PAGE:
        field = (destination & 0xFFF) >> _WITHIN_PAGE[kind] << 10
    else:
        raise UnsupportedError(f"a kernel has a relocation of kind {kind}, which the loader does not know")
    struct.pack_into("<I", linked, place, struct.unpack_from("<I", linked, place)[0] | field)
