"""Joining object files into one, as `ld -r` would, so that compiling and exporting need no linker.

Sections are carried over as they are, and relocations are left for the final link. So this knows
nothing of any architecture, and the exported code is the very code that Python runs.
"""

import struct
from collections.abc import Mapping, Sequence
from enum import IntEnum

from tilewright.errors import ModelError
from tilewright.runtime import elf
from tilewright.runtime.elf import Header, ObjectFile, Section, Symbol

_MAX_SECTIONS = 0xFF00
_STRINGS_AT, _SYMBOLS_AT = 1, 2  # section numbers
_STACK_NOTE = ".note.GNU-stack"  # says that the stack need not be executable
_KIND_BITS = 15  # of a symbol's `info`. Those above them are its binding


class Binding(IntEnum):
    LOCAL = 0
    GLOBAL = 1
    WEAK = 2  # of several definitions, the final link keeps one


def join_objects(
    objects: Sequence[tuple[str, bytes]], public: Mapping[str, tuple[str, Binding]]
) -> bytes:
    """One object. Each part comes with a prefix, by which the others refer to what it defines.

    The symbols in `public` take the names and bindings that it gives them. All others become local.
    """
    joined = _Joined([(prefix, ObjectFile(code)) for prefix, code in objects], public)
    return joined.write()


class _Joined:
    def __init__(
        self, parts: list[tuple[str, ObjectFile]], public: Mapping[str, tuple[str, Binding]]
    ) -> None:
        self._header, self._order = parts[0][1].header, parts[0][1].order
        self._strings = bytearray(1)
        self._sections: list[tuple[Section, bytes]] = []
        self._symbols: dict[object, Symbol] = {}  # by name, or by place if it was local
        self._relocations: list[tuple[ObjectFile, Section, int, dict[int, object]]] = []
        for kind in (0, elf.STRINGS, elf.SYMBOLS):  # filled in at the end
            self._add_section("", Section(0, kind, *[0] * 8), b"")
        for prefix, file in parts:
            self._add_object(prefix, file, public)

    def _string(self, text: str) -> int:
        start = len(self._strings)
        self._strings += text.encode() + b"\0"
        return start

    def _add_section(self, name: str, section: Section, contents: bytes) -> int:
        self._sections.append((section._replace(name=self._string(name) if name else 0), contents))
        return len(self._sections) - 1

    def _add_object(
        self, prefix: str, file: ObjectFile, public: Mapping[str, tuple[str, Binding]]
    ) -> None:
        places = {
            number: self._add_section(name, section, file.contents(section))
            for number, section in enumerate(file.sections)
            if (name := file.name(section)) == _STACK_NOTE
            or (section.flags & elf.LOADED and name != ".eh_frame")
        }
        keys: dict[int, object] = {0: None}
        for number, symbol in enumerate(file.symbols[1:], start=1):
            name = file.name(symbol)
            if symbol.section in places:
                keys[number] = key = (id(file), number) if symbol.is_local else prefix + name
                shown, binding = public.get(prefix + name, (name, Binding.LOCAL))
                self._symbols[key] = symbol._replace(
                    name=self._string(shown),
                    info=binding << 4 | symbol.info & _KIND_BITS,
                    section=places[symbol.section],
                )
            elif not symbol.section:  # if no part defines it, the final link must
                keys[number] = name
                self._symbols.setdefault(name, symbol._replace(name=self._string(name)))
        for section in file.sections:
            if section.kind == elf.RELOCATIONS and section.info in places:
                self._relocations.append((file, section, places[section.info], keys))

    def write(self) -> bytes:
        symbols = {None: Symbol(0, 0, 0, 0, 0, 0), **self._symbols}
        ordered = sorted(symbols, key=lambda key: not symbols[key].is_local)
        numbers = {key: number for number, key in enumerate(ordered)}
        for file, section, changed, keys in self._relocations:
            rows = (
                self._pack(elf.RELOCATION, (offset, numbers[keys[symbol]] << 32 | kind, addend))
                for offset, symbol, kind, addend in file.relocations(section)
            )
            linked = section._replace(link=_SYMBOLS_AT, info=changed)
            self._add_section(file.name(section), linked, b"".join(rows))
        if len(self._sections) >= _MAX_SECTIONS:
            raise ModelError("the module has too many functions for one object file")
        table = b"".join(self._pack(elf.SYMBOL, symbols[key]) for key in ordered)
        local_count = sum(symbol.is_local for symbol in symbols.values())
        entry = len(table) // len(ordered)
        self._sections[_SYMBOLS_AT] = (
            Section(self._string(".symtab"), elf.SYMBOLS, 0, 0, 0, 0, 1, local_count, 8, entry),
            table,
        )
        strings = Section(self._string(".strtab"), elf.STRINGS, 0, 0, 0, 0, 0, 0, 1, 0)
        self._sections[_STRINGS_AT] = strings, bytes(self._strings)
        return self._lay_out()

    def _lay_out(self) -> bytes:
        data, rows = bytearray(self._header.size), []
        for section, contents in self._sections:
            placed = section._replace(offset=len(data) if section.kind else 0, size=len(contents))
            rows.append(self._pack(elf.SECTION, placed))
            data += b"" if section.kind == elf.ZEROS else contents + bytes(-len(contents) % 8)
        header: Header = self._header._replace(
            sections_at=len(data), sections=len(rows), names=_STRINGS_AT
        )
        data[: header.size] = self._pack(elf.HEADER, header)
        return bytes(data) + b"".join(rows)

    def _pack(self, layout: str, fields: Sequence[object]) -> bytes:
        return struct.pack(self._order + layout, *fields)
