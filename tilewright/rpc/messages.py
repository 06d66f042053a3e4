"""The jobs that a client sends and the replies that it gets, as MessagePack."""

from typing import Annotated, Literal, TypeAlias

import msgspec
import numpy as np

from tilewright.runtime.abi import Signature
from tilewright.runtime.arrays import Array
from tilewright.runtime.manifest import Manifest
from tilewright.target import Target

Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]  # SHA-256


class Message(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    pass


class Stored(Message, frozen=True):
    """An array whose bytes the device keeps under `key`, a hash of them."""

    key: Digest
    shape: tuple[int, ...]
    dtype: str


def bytes_of(array: Array) -> memoryview:
    """An array's cells as they travel."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class Output(Message, frozen=True):
    """An array that a kernel writes. It starts as `initial`, and must end as `expected`."""

    initial: Stored
    expected: Stored | None
    is_updated: bool = False  # whether the kernel may read what was there


class Describe(Message, frozen=True):
    target: str | None = None  # a name that the device resolves, such as "cuda"; else its CPU


class RunKernel(Message, frozen=True):
    """Call a kernel. With outputs to expect, check them and time it; otherwise return them."""

    code: bytes
    target: Target
    signature: Signature
    threads: int
    arguments: tuple[Stored | Output | bool | int | float, ...]
    cold: tuple[int, ...] = ()  # the arguments that are weights
    cold_bytes: int = 0  # how much else is read between two calls in the real model
    hopeless: float | None = None  # a time past which precision is of no interest


class ModelParts(Message, frozen=True):
    manifest: Manifest
    pieces: dict[str, Stored]


class ProfileModels(Message, frozen=True):
    """Run builds of one model in turn, check that they agree with the first, and time each step."""

    models: Annotated[tuple[ModelParts, ...], msgspec.Meta(min_length=1)]
    inputs: dict[str, Stored]
    threads: int
    seconds: float
    quantized: bool = False  # whether the model rounds its activations, so that builds differ more


Job: TypeAlias = Describe | RunKernel | ProfileModels


class Description(Message, frozen=True):
    target: Target
    threads: int


class Outputs(Message, frozen=True):
    arrays: tuple[bytes, ...]


class Measured(Message, frozen=True):
    seconds: float


class Profiles(Message, frozen=True):
    """For each model the seconds of each step, or None if its outputs were wrong."""

    steps: tuple[tuple[float, ...] | None, ...]


class Failed(Message, frozen=True):
    cause: Literal["build", "error", "crash", "timeout", "wrong"]
    message: str


Reply: TypeAlias = Description | Outputs | Measured | Profiles | Failed
