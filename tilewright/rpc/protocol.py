"""What clients, trackers and servers say to each other. `docs/protocol.md` gives the order."""

import hashlib
import re
from typing import Annotated, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Meta

from tilewright.errors import ArgumentError, Error, RPCError
from tilewright.rpc.messages import Description, Digest, Failed, Message, Stored
from tilewright.version import __version__

PATH = "/rpc"
# The release, and no number of the protocol's own: a job's machine code calls its device's runtime.
UPGRADE = f"tilewright/{__version__}"

HANDSHAKE_SECONDS = 20
MAX_HEADER_BYTES = 16 << 10  # all that is read from a peer before it has authenticated
MAX_MESSAGE_BYTES = 4 << 20
MAX_TEXT = 500
PIECE_BYTES = 256 << 10  # anything larger travels in pieces, so that heartbeats get through
WINDOW = 8  # unanswered requests under one lease

_NAME = r"\A[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,200}\Z"
Name = Annotated[str, Meta(pattern=_NAME)]
Text = Annotated[str, Meta(max_length=MAX_TEXT)]
Count = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]

Cause: TypeAlias = Literal[
    "address", "connection", "version", "token",  # the steps of dialling, in order
    "malformed", "oversized", "unexpected", "silent", "backlog", "broken", "expired", "closed",
]  # fmt: skip


class LinkError(RPCError):
    """A connection or a lease could not be had, or has ended. No job is at fault."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(cause, message)
        self.cause, self.message = cause, message

    def __str__(self) -> str:
        return self.message


def checked_name(text: str, what: str) -> str:
    if not (isinstance(text, str) and re.search(_NAME, text)):
        raise ArgumentError(f"{what} must be 1 to 200 printable characters, not {text!r}")
    return text


def checked_seconds(seconds: float, what: str) -> float:
    if not (isinstance(seconds, int | float) and 0 < seconds <= 1e9):
        raise ArgumentError(f"{what} must be a positive number of seconds, not {seconds!r}")
    return float(seconds)


# Between any two ends.


class Heartbeat(Message, frozen=True):
    pass


class Goodbye(Message, frozen=True):
    cause: Cause
    message: Text


# The first message after the handshake says what the peer is.


class Join(Message, frozen=True):
    """A device offers itself under `key`."""

    key: Name
    name: Name
    instance: Name  # the same after a reconnection
    description: Description
    gpus: Text  # those beside the CPU of `description`
    machine: Text  # equal for processes that share their cores

    @property
    def kind(self) -> str:
        """Equal for devices whose times can stand for each other."""
        return hashlib.sha256(encode((self.description, self.gpus))).hexdigest()[:16]


class Visit(Message, frozen=True):
    """A client says who it is."""

    name: Name


# Between a client and the tracker.


class Survey(Message, frozen=True):
    pass


class DeviceStatus(Message, frozen=True):
    device: Join
    address: str
    holder: str | None
    jobs: int


class Waiting(Message, frozen=True):
    key: str
    client: str
    priority: int
    requests: int


class Incident(Message, frozen=True):
    time: float  # seconds since 1970
    source: str
    cause: str
    message: str


class Status(Message, frozen=True):
    devices: tuple[DeviceStatus, ...]
    queues: tuple[Waiting, ...]
    failures: tuple[Incident, ...]  # the latest first


class Acquire(Message, frozen=True):
    """Wait for a device under `key`. `only` is a kind, or one device's instance."""

    lease: Count  # of the client's choice
    key: Name
    only: Name | None = None
    priority: int = 0
    seconds: Seconds | None = None


class Granted(Message, frozen=True):
    lease: Count
    device: Join
    alike: Count  # how many devices of its kind there are under the key


class Release(Message, frozen=True):
    """Give a device back, or stop waiting. The tracker also tells the device with it."""

    lease: Count


class Revoked(Message, frozen=True):
    lease: Count
    cause: Cause
    message: Text


# Between a client and a device, through the tracker.


class Run(Message, frozen=True):
    job: bytes | Stored  # encoded, and uploaded if it is larger than a piece
    needs: dict[Digest, Count]  # the bytes of each upload that the job names
    timeout: Seconds | None
    session: bool = False  # whether it builds on earlier jobs under the lease


class Put(Message, frozen=True):
    key: Digest
    offset: Count
    data: memoryview


class Fetch(Message, frozen=True):
    """Send the next piece of the reply."""


class Ping(Message, frozen=True):
    """A device sends it back at once, even during a job."""


class Missing(Message, frozen=True):
    """The uploads to send, from these offsets on, before asking again."""

    offsets: dict[Digest, Count]


class Taken(Message, frozen=True):
    pass


class Piece(Message, frozen=True):
    """Part of an encoded reply of `total` bytes."""

    data: memoryview
    total: Count


class Refused(Message, frozen=True):
    """The device will not do this, which says nothing about the job's code."""

    message: Text


Request: TypeAlias = Run | Put | Fetch | Ping
Response: TypeAlias = Missing | Taken | Piece | Failed | Refused | Ping


class Ask(Message, frozen=True):
    lease: Count
    request: Request


class Answer(Message, frozen=True):
    lease: Count
    response: Response


_Reply = TypeVar("_Reply")
encode = msgspec.msgpack.encode
# msgspec lets through what a `__post_init__` raises, as that of `Target` may.
DECODING_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, Error)
_decoder = msgspec.msgpack.Decoder(
    Heartbeat | Goodbye | Join | Visit | Survey | Status | Acquire | Granted | Release | Revoked
    | Ask | Answer
)  # fmt: skip


def decode(data: bytes) -> Message:
    try:
        message: Message = _decoder.decode(data)
    except DECODING_ERRORS as error:
        raise LinkError("malformed", f"a message is malformed: {error}") from error
    return message


def decode_reply(decoder: "msgspec.msgpack.Decoder[_Reply]", data: memoryview) -> _Reply:
    try:
        return decoder.decode(data)
    except DECODING_ERRORS as error:
        raise RPCError(f"a device's reply is malformed: {error}") from error


def unexpected(message: Message) -> LinkError:
    return LinkError("unexpected", f"the message {type(message).__name__} came out of turn")
