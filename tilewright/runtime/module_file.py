"""The module file: a ZIP archive of a manifest, an object file and the weights."""

import os
import secrets
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from tilewright.errors import ArgumentError, ModelError
from tilewright.runtime.abi import Parameter
from tilewright.runtime.arrays import Array, on_huge_pages
from tilewright.target import Target

FORMAT = 1
_MANIFEST, _CODE, _WEIGHTS = "manifest.json", "code.o", "weights.bin"
_READ_BYTES = 1 << 22


class StepInfo(msgspec.Struct, frozen=True):
    """One kernel call of a model."""

    kernel: str
    variant: str
    tuned: bool
    sources: tuple[str, ...]  # the ONNX nodes that it came from


class _Versioned(msgspec.Struct, frozen=True):
    format: int


class Manifest(_Versioned, frozen=True):
    target: Target
    threads: int | None  # None leaves it to the machine that runs the model
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    sizes: tuple[str, ...]  # taken from the inputs' shapes
    derived_sizes: tuple[str, ...]  # computed from those, for the outputs' shapes
    steps: tuple[StepInfo, ...]


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole."""
    final = Path(path)
    partial = final.parent / f".{secrets.token_hex(8)}.partial"
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(final)
    except OSError as error:
        raise ArgumentError(f"cannot write {final}: {error.strerror}") from error
    finally:
        if partial.exists():
            partial.unlink()


def write_module(
    path: str | os.PathLike[str], manifest: Manifest, code: bytes, weights: Array
) -> None:
    members: dict[str, bytes | memoryview] = {
        _MANIFEST: msgspec.json.encode(manifest),
        _CODE: code,
        _WEIGHTS: weights.data,
    }
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            undated = zipfile.ZipInfo(name)  # so that equal models give equal files
            archive.writestr(undated, data)


def is_module(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix == ".twm" or zipfile.is_zipfile(path)


def read_module(path: str | os.PathLike[str]) -> tuple[Manifest, bytes, Array]:
    """The parts of a module file, each checked against its checksum."""
    try:
        with zipfile.ZipFile(path) as archive:
            text = archive.read(_MANIFEST)
            if (format := msgspec.json.decode(text, type=_Versioned).format) != FORMAT:
                raise ModelError(f"{path} has format {format}, but this Tilewright reads {FORMAT}")
            return (
                msgspec.json.decode(text, type=Manifest),
                archive.read(_CODE),
                _weights(archive, path),
            )
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from error
    except (
        zipfile.BadZipFile,
        zlib.error,
        msgspec.DecodeError,
        KeyError,
        EOFError,
        RuntimeError,
        ValueError,
    ) as error:
        raise ModelError(f"{path} is not a module file, or is damaged: {error}") from error


def _weights(archive: zipfile.ZipFile, path: str | os.PathLike[str]) -> Array:
    size = archive.getinfo(_WEIGHTS).file_size
    if size > Path(path).stat().st_size:
        raise EOFError("it is shorter than its weights")
    weights = on_huge_pages(size)
    with archive.open(_WEIGHTS) as member:
        for start in range(0, size, _READ_BYTES):
            weights[start : start + _READ_BYTES] = np.frombuffer(member.read(_READ_BYTES), np.uint8)
    return weights
