"""Packing constants as their kernels want them."""

import json
from collections.abc import Sequence

import numpy as np

from tilewright.graph import Value
from tilewright.runtime.abi import ALIGNMENT
from tilewright.runtime.arrays import Array, on_huge_pages
from tilewright.runtime.manifest import Constant
from tilewright.runtime.module_file import piece_key
from tilewright.tir import Buffer, Const, Expr, Load, dtypes
from tilewright.tir.index_map import IndexMap
from tilewright.tuner.stages import Context
from tilewright.tuner.task import packed


class Weights:
    """A function's constants in the order of their use, each once for every layout that is wanted.

    The code finds them through a `table` of addresses, so that functions can share them.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._places: dict[tuple[Value, str], int] = {}
        self._entries: list[tuple[Value, tuple[int, ...], Sequence[IndexMap]]] = []
        self._bytes = 0
        self.table = Buffer("weights", [0], dtypes.HANDLE)

    def address(
        self, value: Value, before: Buffer, after: Buffer, layouts: Sequence[IndexMap]
    ) -> Expr:
        """The address of `value`, which `layouts` take from the shape of `before` to `after`."""
        shape = tuple(map(self._context.typical, before.shape))
        key = value, json.dumps([(shape, layout.as_json()) for layout in layouts])
        if key not in self._places:
            self._places[key] = len(self._entries)
            self._entries.append((value, shape, layouts))
            self._bytes += self._context.bytes_of(after) + ALIGNMENT
        return Load(self.table, [Const(self._places[key])])

    def pack(self, pieces: dict[str, Array]) -> tuple[Constant, ...]:
        """Add the constants that `pieces` lacks, one at a time, and say what the table holds."""
        free, constants = on_huge_pages(self._bytes), []
        for value, shape, layouts in self._entries:
            piece = write_cells(_laid_out(value, shape, layouts, free), free)
            if pieces.setdefault(key := piece_key("weights", piece), piece) is piece:
                free = free[len(piece) + -len(piece) % ALIGNMENT :]
            constants.append(Constant(key, value.dtype))
        return tuple(constants)


def _laid_out(
    value: Value, shape: Sequence[int], layouts: Sequence[IndexMap], room: Array
) -> Array:
    """The last layout is written straight into `room`, which saves a copy of a large constant."""
    if not layouts:
        return value.array
    return layouts[-1].pack(packed(value.array.reshape(shape), layouts[:-1]), room)


def write_cells(array: Array, room: Array) -> Array:
    """The start of `room`, filled with the cells of `array` in little-endian order."""
    width = array.dtype.itemsize
    np.ndarray(array.shape, f"<u{width}", room)[...] = array.view(f"u{width}")
    return room[: array.nbytes]
