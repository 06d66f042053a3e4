"""The memory that a function reserves while it runs, for tensors whose sizes are data."""

import ctypes
import math
import weakref

import numpy as np

from tilewright.runtime.arrays import Array, address, aligned_empty

_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))
GIVEN_BYTES = 1 << 16  # a smaller output is quicker to copy


class Blocks:
    """A table of addresses and capacities. Later calls reuse what earlier ones reserved."""

    def __init__(self, count: int) -> None:
        self._table = np.zeros((count, 2), np.int64)
        self.address = address(self._table)
        weakref.finalize(self, _release, self._table).atexit = False  # a thread may still run

    def output(self, record: Array, dtype: np.dtype[np.generic]) -> Array:
        """The output whose address and extents a function wrote to `record`.

        A large one that about fills its block takes the block with it, and any other is copied.
        """
        start, *shape = record.tolist()
        if (size := math.prod(shape) * dtype.itemsize) >= GIVEN_BYTES:
            entry = self._table[(self._table[:, 0] == start).argmax()]
            if entry[1] <= 2 * size:
                entry[:] = 0
                return np.ndarray(shape, dtype, np.asarray(_Owner(start, size)))
        output = aligned_empty(shape, dtype)
        ctypes.memmove(address(output), start, size)
        return output


class _Owner:
    """Bytes that are freed once no array needs them."""

    def __init__(self, start: int, size: int) -> None:
        self.__array_interface__ = {"data": (start, False), "shape": (size,), "typestr": "|u1"}
        weakref.finalize(self, _free, start).atexit = False


def _release(table: Array) -> None:
    for start in table[:, 0].tolist():
        _free(start)
