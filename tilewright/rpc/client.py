"""A client's side of the protocol. All of it runs on one event loop."""

import asyncio
import getpass
import hashlib
import itertools
import os
import socket
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TypeVar

import numpy as np

from tilewright.errors import RPCError
from tilewright.rpc.background import NoDevice
from tilewright.rpc.link import Dial, Link
from tilewright.rpc.messages import Failed, Message, Stored, bytes_of
from tilewright.rpc.protocol import (
    PIECE_BYTES,
    WINDOW,
    Acquire,
    Answer,
    Ask,
    Fetch,
    Granted,
    Join,
    LinkError,
    Missing,
    Piece,
    Ping,
    Put,
    Refused,
    Release,
    Request,
    Response,
    Revoked,
    Run,
    Status,
    Survey,
    Visit,
    unexpected,
)
from tilewright.runtime.arrays import Array, allocator

LEAST_WAIT_SECONDS = 1  # for a device, even past a deadline, so that a free one is always had
JOINING_SECONDS = 5  # for a key's first device, which may be just starting
FIRST_PAUSE, LONGEST_PAUSE = 0.005, 0.5
PING_SECONDS, MISSED_PINGS = 0.25, 8
_Expected = TypeVar("_Expected", bound=Message)


class Upload:
    """An array that jobs can name by `stored`. It must not change while this object lives."""

    def __init__(self, array: Array) -> None:
        self.data = bytes_of(array)
        self.stored = Stored(hashlib.sha256(self.data).hexdigest(), array.shape, array.dtype.name)


class Lease:
    """One device, for this client alone."""

    granted: Granted

    def __init__(self, connection: "_Connection", number: int) -> None:
        self._connection, self._number = connection, number
        self._inbox: asyncio.Queue[Message | LinkError] = asyncio.Queue()
        self._ending: LinkError | None = None
        self._turn = asyncio.Lock()
        self._spare = deque[Array](maxlen=1)
        self._watch: asyncio.TimerHandle | None = None
        self._missed_pings, self._pinged = 0, False

    async def run(
        self, job: bytes, uploads: Iterable[Upload], timeout: float | None, session: bool = False
    ) -> memoryview | Failed:
        """Send what the device lacks of `uploads`, run an encoded job, and fetch its reply."""
        data = {upload.stored.key: upload.data for upload in uploads}
        body: bytes | Stored = job
        if len(job) > PIECE_BYTES:
            large = Upload(np.frombuffer(job, np.uint8))
            body, data[large.stored.key] = large.stored, large.data
        run = Run(body, {key: len(each) for key, each in data.items()}, timeout, session)
        async with self._turn:
            try:
                [response] = await self._ask([run])
                if isinstance(response, Missing):
                    await self._ask(_pieces(data, response.offsets))
                    [response] = await self._ask([run])
                return response if isinstance(response, Failed) else await self._fetch(response)
            except asyncio.CancelledError:
                self.release()  # that is how a job is stopped
                raise

    def watch(self, deadline: float) -> None:
        """From `deadline` on, end as soon as the device is silent. Heartbeats take far longer."""
        self._ping_in(deadline - time.monotonic() - MISSED_PINGS * PING_SECONDS)

    @property
    def is_silent(self) -> bool:
        """Whether a watched device has begun to miss pings."""
        return self._missed_pings > 2

    def _ping_in(self, seconds: float) -> None:
        if self._ending is None:
            self._watch = asyncio.get_running_loop().call_later(
                max(seconds, PING_SECONDS), self._ping
            )

    def _ping(self) -> None:
        if not self._pinged:
            self._pinged = True
            self._connection.link.send(Ask(self._number, Ping()))
        self._missed_pings += 1
        if self._missed_pings > MISSED_PINGS:
            self.release(LinkError("silent", f"{self.granted.device.name} stopped answering"))
        self._ping_in(0)

    def release(self, reason: LinkError | None = None) -> None:
        if self._ending is None:
            self._connection.link.send(Release(self._number))
            self.end(reason or LinkError("closed", "the device was given back"))

    def deliver(self, message: Message) -> None:
        self._missed_pings = 0
        if isinstance(message, Answer) and isinstance(message.response, Ping):
            self._pinged = False
        else:
            self._inbox.put_nowait(message)

    def end(self, error: LinkError) -> None:
        if self._watch:
            self._watch.cancel()
        self._ending = error
        self._inbox.put_nowait(error)
        del self._connection.leases[self._number]

    async def expect(self, kind: type[_Expected]) -> _Expected:
        """What came before the lease ended still counts: no finished job is lost."""
        message = self._ending if self._ending and self._inbox.empty() else await self._inbox.get()
        if isinstance(message, LinkError):
            raise LinkError(message.cause, message.message)
        return _as(kind, message)

    async def _responses(self, requests: Iterable[Request]) -> AsyncIterator[Response]:
        """In order, with as many requests on their way at once as leave room for a ping."""
        unanswered = 0
        for request in requests:
            self._connection.link.send(Ask(self._number, request))
            if (unanswered := unanswered + 1) == WINDOW - 1:
                unanswered -= 1
                yield (await self.expect(Answer)).response
        for _ in range(unanswered):
            yield (await self.expect(Answer)).response

    async def _ask(self, requests: Iterable[Request]) -> list[Response]:
        responses = [response async for response in self._responses(requests)]
        if refusal := next((each for each in responses if isinstance(each, Refused)), None):
            raise RPCError(f"{self.granted.device.name} refused the job: {refusal.message}")
        return responses

    async def _fetch(self, response: Response) -> memoryview:
        """Each piece goes to its place as it comes."""
        first = _as(Piece, response)
        reply = allocator([first.total], np.uint8, self._spare)().data
        rest = _filled(reply, first)
        async for each in self._responses(Fetch() for _ in range(0, len(rest), PIECE_BYTES)):
            rest = _filled(rest, _as(Piece, each))
        return reply


def _filled(room: memoryview, piece: Piece) -> memoryview:
    """What is left of `room` after `piece`."""
    if len(piece.data) != min(len(room), PIECE_BYTES):
        raise unexpected(piece)
    room[:PIECE_BYTES] = piece.data
    return room[PIECE_BYTES:]


def _as(kind: type[_Expected], message: Message) -> _Expected:
    if not isinstance(message, kind):
        raise unexpected(message)
    return message


def _pieces(data: Mapping[str, memoryview], offsets: Mapping[str, int]) -> Iterator[Put]:
    for key, start in offsets.items():
        if key not in data:
            raise LinkError("unexpected", "the device asked for an array that the job has not")
        for offset in range(start, max(len(data[key]), 1), PIECE_BYTES):
            yield Put(key, offset, data[key][offset : offset + PIECE_BYTES])


class _Connection:
    """One link to a tracker, shared by any number of leases."""

    def __init__(self, link: Link, name: str) -> None:
        self.link = link
        self.leases: dict[int, Lease] = {}
        self._surveys: deque[asyncio.Future[Status | LinkError]] = deque()
        link.send(Visit(name))
        self._reading = asyncio.create_task(self._read())

    async def status(self) -> Status:
        self._surveys.append(future := asyncio.get_running_loop().create_future())
        self.link.send(Survey())
        answer: Status | LinkError = await future
        if isinstance(answer, LinkError):
            raise answer
        return answer

    async def acquire(self, request: Acquire) -> Lease:
        self.leases[request.lease] = lease = Lease(self, request.lease)
        self.link.send(request)
        try:
            lease.granted = await lease.expect(Granted)
        except BaseException:
            lease.release()
            raise
        return lease

    async def _read(self) -> None:
        with self.link.closing():
            while True:
                self._route(await self.link.receive())
        assert self.link.error
        error = LinkError(self.link.error.cause, f"lost {self.link.peer}: {self.link.error}")
        for lease in list(self.leases.values()):
            lease.end(error)
        while self._surveys:
            self._tell_surveyor(error)

    def _route(self, message: Message) -> None:
        match message:
            case Answer() | Granted():
                if lease := self.leases.get(message.lease):
                    lease.deliver(message)
            case Revoked():
                if lease := self.leases.get(message.lease):
                    lease.end(LinkError(message.cause, message.message))
            case Status() if self._surveys:
                self._tell_surveyor(message)
            case _:
                raise unexpected(message)

    def _tell_surveyor(self, answer: Status | LinkError) -> None:
        if not (future := self._surveys.popleft()).cancelled():
            future.set_result(answer)


class Client:
    """A tracker's client, which dials again when it has lost its link."""

    def __init__(self, dial: Dial) -> None:
        self._dial, self._dialling = dial, asyncio.Lock()
        self._current: _Connection | None = None
        self._numbers = itertools.count()

    async def status(self) -> Status:
        return await (await self._connection()).status()

    async def like_devices(self, key: str) -> list[list[Join]]:
        """The devices under `key` by kind, the commonest first. Ties always fall the same way."""
        deadline, pauses = time.monotonic() + JOINING_SECONDS, _pauses()
        while True:
            devices = [each.device for each in (await self.status()).devices]
            kinds = defaultdict(list)
            for device in (device for device in devices if device.key == key):
                kinds[device.kind].append(device)
            if kinds:
                return sorted((kinds[kind] for kind in sorted(kinds)), key=len, reverse=True)
            if time.monotonic() > deadline:
                keys = sorted({device.key for device in devices})
                known = f"the keys are {keys}" if keys else "the tracker has none at all"
                raise NoDevice(f"no device has the key {key!r}; {known}")
            await asyncio.sleep(next(pauses))

    async def lease(
        self, key: str, only: str | None, priority: int, seconds: float | None, wait: float
    ) -> Lease:
        """A device within `wait` seconds, through any loss of the tracker."""
        reason, pauses = "", _pauses()
        with suppress(TimeoutError):
            async with asyncio.timeout(wait := max(wait, LEAST_WAIT_SECONDS)):
                while True:
                    try:
                        connection, reason = await self._connection(), ""
                        request = Acquire(next(self._numbers), key, only, priority, seconds)
                        return await connection.acquire(request)
                    except LinkError as error:
                        reason = f": {error}"
                        await asyncio.sleep(next(pauses))
        raise NoDevice(f"no device with the key {key!r} was free within {wait:.0f} s{reason}")

    async def _connection(self) -> _Connection:
        async with self._dialling:
            if self._current is None or self._current.link.error:
                self._current = _Connection(await self._dial(), _own_name())
            return self._current


def _pauses() -> Iterator[float]:
    pause = FIRST_PAUSE
    while True:
        yield pause
        pause = min(2 * pause, LONGEST_PAUSE)


def _own_name() -> str:
    user = str(os.getuid())
    with suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    return f"{user}@{socket.gethostname()} (process {os.getpid()})"
