"""The jobs that a client sends and the replies that it gets, as MessagePack."""

from typing import Annotated, Literal, TypeAlias

import msgspec

from tilewright.runtime.abi import Signature
from tilewright.runtime.manifest import Manifest
from tilewright.target import Target

PATH = "/v1/job"
MAX_MESSAGE_BYTES = 2**32 - 1
MAX_TIMEOUT_SECONDS = 3600


class _Message(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    pass


class Stored(_Message, frozen=True):
    """An array whose bytes the device keeps under `key`, a hash of them."""

    key: str
    shape: tuple[int, ...]
    dtype: str


class Output(_Message, frozen=True):
    """An array that a kernel writes. It starts as `initial`, and must end as `expected`."""

    initial: Stored
    expected: Stored | None
    is_updated: bool = False  # whether the kernel may read what was there


class Describe(_Message, frozen=True):
    pass


class RunKernel(_Message, frozen=True):
    """Call a kernel. With outputs to expect, check them and time it; otherwise return them."""

    code: bytes
    target: Target
    signature: Signature
    threads: int
    arguments: tuple[Stored | Output | int | float, ...]
    cold: tuple[int, ...] = ()  # the arguments that are weights
    cold_bytes: int = 0  # how much else is read between two calls in the real model
    hopeless: float | None = None  # a time past which precision is of no interest


class ModelParts(_Message, frozen=True):
    manifest: Manifest
    pieces: dict[str, Stored]


class ProfileModels(_Message, frozen=True):
    """Run builds of one model in turn, check that they agree with the first, and time each step."""

    models: Annotated[tuple[ModelParts, ...], msgspec.Meta(min_length=1)]
    inputs: dict[str, Stored]
    threads: int
    seconds: float


Job: TypeAlias = Describe | RunKernel | ProfileModels


class Request(_Message, frozen=True):
    job: Job
    timeout: Annotated[float, msgspec.Meta(gt=0, le=MAX_TIMEOUT_SECONDS)]
    uploads: dict[str, memoryview] = {}


class Description(_Message, frozen=True):
    target: Target
    threads: int


class Outputs(_Message, frozen=True):
    arrays: tuple[bytes, ...]


class Measured(_Message, frozen=True):
    seconds: float


class Profiles(_Message, frozen=True):
    """For each model the seconds of each step, or None if its outputs were wrong."""

    steps: tuple[tuple[float, ...] | None, ...]


class Missing(_Message, frozen=True):
    """The job needs these arrays: send it again with them."""

    keys: tuple[str, ...]


class Failed(_Message, frozen=True):
    cause: Literal["build", "error", "crash", "timeout", "wrong"]
    message: str


Reply: TypeAlias = Description | Outputs | Measured | Profiles | Missing | Failed

encode = msgspec.msgpack.encode
decode_request = msgspec.msgpack.Decoder(Request).decode
decode_reply = msgspec.msgpack.Decoder(Reply).decode
