"""The memory that a function reserves while it runs, for tensors whose sizes are data."""

import ctypes
import weakref

import numpy as np

from tilewright.runtime.arrays import Array, address, aligned_empty

_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))


class Blocks:
    """A table of addresses and capacities. Later calls reuse what earlier ones reserved."""

    def __init__(self, count: int) -> None:
        table = np.zeros((count, 2), np.uint64)
        self.address = address(table)
        weakref.finalize(self, _release, table).atexit = False  # a thread may still be running


def _release(table: Array) -> None:
    for start in table[:, 0].tolist():
        _free(start)


def reported(record: Array, dtype: np.dtype[np.generic]) -> Array:
    """A copy of the output whose address and extents a function has written to `record`."""
    start, *shape = record.tolist()
    output = aligned_empty(shape, dtype)
    ctypes.memmove(address(output), start, output.nbytes)
    return output
