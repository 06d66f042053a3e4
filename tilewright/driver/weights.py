"""Laying a model's constants out in one block of memory."""

import json
from collections.abc import Sequence

import numpy as np

from tilewright.graph import Value
from tilewright.runtime.abi import ALIGNMENT
from tilewright.runtime.arrays import Array, on_huge_pages
from tilewright.tir import Buffer
from tilewright.tir.index_map import IndexMap
from tilewright.tuner.stages import Context
from tilewright.tuner.task import packed


class Weights:
    """Constants in the order of their use, each once for every layout that a kernel wants."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._offsets: dict[tuple[Value, str], int] = {}
        self._entries: list[tuple[Value, tuple[int, ...], Sequence[IndexMap], int]] = []
        self.size = 0

    def place(
        self, value: Value, before: Buffer, after: Buffer, layouts: Sequence[IndexMap]
    ) -> int:
        """The offset of `value`, which `layouts` take from the shape of `before` to `after`."""
        shape = tuple(map(self._context.typical, before.shape))
        key = value, json.dumps([(shape, layout.as_json()) for layout in layouts])
        if key not in self._offsets:
            self._offsets[key] = self.size
            self._entries.append((value, shape, layouts, self.size))
            self.size += -(-self._context.bytes_of(after) // ALIGNMENT) * ALIGNMENT
        return self._offsets[key]

    def pack(self) -> Array:
        block = on_huge_pages(self.size)
        block[:] = 0  # between the arrays too, so that equal models give equal files
        for value, shape, layouts, offset in self._entries:
            array = packed(value.array.reshape(shape), layouts) if layouts else value.array
            np.ndarray(array.shape, array.dtype, block, offset)[...] = array
        return block
