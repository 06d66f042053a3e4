"""Uploads as a worker sees them."""

from collections import OrderedDict
from collections.abc import Collection
from pathlib import Path

from tilewright.errors import RPCError
from tilewright.rpc.messages import Stored
from tilewright.runtime.arrays import Array, numpy_dtype, on_huge_pages


class Store:
    """Reads the server's files, and keeps `capacity` bytes of them in memory for later jobs."""

    def __init__(self, folder: Path, capacity: int) -> None:
        self._folder, self._capacity = folder, capacity
        self._kept: OrderedDict[str, Array] = OrderedDict()
        self._kept_bytes = 0

    def keep(self, sizes: dict[str, int]) -> None:
        """Have these uploads in memory, even if they alone are over the capacity."""
        for key in sizes.keys() & self._kept.keys():
            self._kept.move_to_end(key)
        if new := [key for key in sizes if key not in self._kept]:
            self._make_room(sum(sizes[key] for key in new), sizes)
            for key in new:
                self._kept[key] = self._bytes(key)
                self._kept_bytes += len(self._kept[key])

    def array(self, stored: Stored) -> Array:
        """A kept array, which jobs share and must not change."""
        if stored.key not in self._kept:
            raise RPCError("the job names an array that it did not say it needs")
        return _viewed(self._kept[stored.key], stored)

    def read(self, stored: Stored) -> Array:
        """A new array."""
        return _viewed(self._bytes(stored.key), stored)

    def _make_room(self, size: int, needed: Collection[str]) -> None:
        while self._kept and self._kept_bytes + size > self._capacity:
            if (oldest := next(iter(self._kept))) in needed:
                return
            self._kept_bytes -= len(self._kept.pop(oldest))

    def _bytes(self, key: str) -> Array:
        path = self._folder / key
        try:
            data = on_huge_pages(path.stat().st_size)
            with path.open("rb") as file:
                file.readinto(data.data)
        except OSError as error:
            raise RPCError(f"cannot read an upload: {error.strerror}") from error
        return data


def _viewed(data: Array, stored: Stored) -> Array:
    try:
        return data.view(numpy_dtype(stored.dtype)).reshape(stored.shape)
    except (TypeError, ValueError) as error:
        raise RPCError(f"an upload is not the array that the job describes: {error}") from error
