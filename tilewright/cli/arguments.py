"""Reading what users type, and the files of arrays that they name."""

import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.runtime.arrays import Array
from tilewright.runtime.module_file import replacing

_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def parse_budget(text: str) -> float:
    """`90`, `90s`, `2m` or `1.5h`, in seconds."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in _SECONDS:
        raise ArgumentError(f"cannot read the budget {text!r}; write it like 90s, 2m or 1h")
    return float(match[1]) * _SECONDS[match[2]]


def parse_shapes(texts: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    """Each of `ids=1x128`, `ids=1,128` and `ids=[1, 128]` gives the same shape."""
    shapes: dict[str, tuple[int, ...]] = {}
    for text in texts or ():
        name, _, written = text.rpartition("=")
        extents = re.split(r"\s*[xX,\u00d7]\s*|\s+", written.strip(" ()[],"))
        if not name.strip() or not (extents == [""] or all(map(str.isdecimal, extents))):
            raise ArgumentError(f"cannot read the shape {text!r}; write it like ids=1x128")
        shape = tuple(int(extent) for extent in extents if extent)
        if shapes.setdefault(name.strip(), shape) != shape:
            raise ArgumentError(f"two different shapes were given for {name.strip()!r}")
    return shapes


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ArgumentError(f"{path} is not a file from numpy.savez: {error}") from error


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    # Not `np.savez`, whose own keywords would swallow outputs called "file" or "allow_pickle".
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def check_writable(path: Path | None) -> None:
    """Refuse an output that cannot be written now, rather than after minutes of work."""
    if path and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise ArgumentError(f"cannot write {path}: it is a folder, or is not in a writable one")
