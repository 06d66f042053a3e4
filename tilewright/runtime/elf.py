"""Reading the 64-bit relocatable ELF files that LLVM writes."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

# Layouts for `struct`, less the byte order.
HEADER, SECTION, SYMBOL, RELOCATION = "16sHHIQQQIHHHHHH", "IIQQQQIIQQ", "IBBHQQ", "QQq"
SYMBOLS, STRINGS, RELOCATIONS, ZEROS = 2, 3, 4, 8  # kinds of section
WRITABLE, LOADED = 1, 2  # flags of a section


class Header(NamedTuple):
    identity: bytes
    kind: int
    machine: int
    version: int
    entry: int
    segments_at: int
    sections_at: int
    flags: int
    size: int
    segment_size: int
    segments: int
    section_size: int
    sections: int
    names: int  # the section that holds the sections' names


class Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int  # for relocations, the section that they change
    alignment: int
    entry_size: int


class Symbol(NamedTuple):
    name: int
    info: int
    visibility: int
    section: int  # 0 if another file defines it
    value: int
    size: int

    @property
    def is_local(self) -> bool:
        return self.info >> 4 == 0


class ObjectFile:
    def __init__(self, data: bytes) -> None:
        if data[:5] != b"\x7fELF\x02":
            raise ValueError("it is not a 64-bit ELF file")
        self._data, self.order = data, "<" if data[5:6] == b"\x01" else ">"
        self.header = header = Header(*struct.unpack_from(self.order + HEADER, data))
        table = data[header.sections_at :][: header.sections * header.section_size]
        self.sections = [Section(*row) for row in struct.iter_unpack(self.order + SECTION, table)]
        (symbols,) = (section for section in self.sections if section.kind == SYMBOLS)
        rows = struct.iter_unpack(self.order + SYMBOL, self.contents(symbols))
        self.symbols = [Symbol(*row) for row in rows]
        self._names_at = {
            Symbol: self.sections[symbols.link].offset,
            Section: self.sections[header.names].offset,
        }

    def contents(self, section: Section) -> bytes:
        if section.kind == ZEROS:
            return bytes(section.size)
        return self._data[section.offset : section.offset + section.size]

    def name(self, item: Symbol | Section) -> str:
        start = self._names_at[type(item)] + item.name
        return self._data[start : self._data.index(0, start)].decode()

    def exports(self) -> dict[str, Symbol]:
        return {self.name(s): s for s in self.symbols if s.section and not s.is_local}

    def relocations(self, section: Section) -> Iterator[tuple[int, int, int, int]]:
        """The offset, symbol number, kind and addend of each in a section of them."""
        rows = struct.iter_unpack(self.order + RELOCATION, self.contents(section))
        return ((offset, info >> 32, info & 0xFFFFFFFF, addend) for offset, info, addend in rows)
