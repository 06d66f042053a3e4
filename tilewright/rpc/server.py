"""The server: it offers this machine to a tracker, and does what the holder of its lease asks."""

import asyncio
import logging
import random
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import psutil

from tilewright.errors import ArgumentError, RPCError
from tilewright.rpc.jobs import KEPT_BYTES
from tilewright.rpc.link import Dial, Link
from tilewright.rpc.messages import Description, Message
from tilewright.rpc.protocol import (
    MAX_TEXT,
    Answer,
    Ask,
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
    Run,
    Taken,
    checked_name,
    unexpected,
)
from tilewright.rpc.supervisor import Outcome, Supervisor
from tilewright.rpc.uploads import UploadCache, upload_folder

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 3.0  # seconds between attempts to join
MIN_MEMORY = 64 << 20  # with less a worker starts, but fails good jobs
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Limits:
    """What a server allows, whatever its clients ask for."""

    seconds: float = 1800  # of one job
    memory: int = field(default_factory=lambda: psutil.virtual_memory().total * 3 // 4)
    upload: int = 16 << 30  # the bytes that one job needs
    cache: int = KEPT_BYTES  # the bytes that are kept for later jobs

    def __post_init__(self) -> None:
        if self.memory < MIN_MEMORY:
            raise ArgumentError(
                f"--max-memory is {self.memory} bytes, and must be {MIN_MEMORY >> 20}M or more"
            )


class Worker(Protocol):
    async def start(self) -> Description: ...
    async def run(self, run: Run, timeout: float) -> Outcome: ...
    async def fetch(self) -> Piece: ...
    def end_lease(self) -> None: ...
    def stop(self) -> None: ...


class Server:
    def __init__(
        self, key: str, name: str, worker: Worker, cache: UploadCache, limits: Limits
    ) -> None:
        self.key, self.name = checked_name(key, "a key"), checked_name(name, "a device's name")
        self.worker, self._cache, self._limits = worker, cache, limits
        self._identity = secrets.token_hex(8), ", ".join(sorted(_gpus()))[:MAX_TEXT], this_machine()

    async def run(self, dial: Dial) -> None:
        """Serve for ever, joining again after each loss. Only a bad set-up is an error."""
        has_joined, pause, complaint = False, FIRST_PAUSE, ""
        instance, gpus, machine = self._identity
        try:
            while True:
                try:
                    description = await self.worker.start()
                    link = await dial()
                except LinkError as error:
                    if not has_joined and error.cause not in ("address", "connection"):
                        raise
                    if complaint != (complaint := error.message):
                        log.info("will keep trying to join: %r", complaint)
                else:
                    log.info("serving as %s, under the key %s", self.name, self.key)
                    link.send(Join(self.key, self.name, instance, description, gpus, machine))
                    with link.closing():
                        await self._serve(link)
                    assert link.error
                    log.info("lost %s: %r", link.peer, link.error.message)
                    # A device that cannot work stays away, so that its jobs go to the others.
                    pause = LONGEST_PAUSE if link.error.cause == "broken" else FIRST_PAUSE
                    has_joined, complaint = True, ""
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, LONGEST_PAUSE)
        finally:
            self.worker.stop()

    async def _serve(self, link: Link) -> None:
        while True:
            first = await link.receive()
            if isinstance(first, Ask):
                await self._serve_lease(link, first)
            elif not isinstance(first, Release):
                raise unexpected(first)

    async def _serve_lease(self, link: Link, message: Message) -> None:
        """Answer in order, while listening for the lease's end, which stops the job under way."""
        asks: asyncio.Queue[Ask] = asyncio.Queue()
        answering = asyncio.create_task(self._answer_each(link, asks))
        try:
            while isinstance(message, Ask):
                if isinstance(message.request, Ping):
                    link.send(Answer(message.lease, message.request))
                else:
                    asks.put_nowait(message)
                message = await link.receive()
            if not isinstance(message, Release):
                raise unexpected(message)
        finally:
            answering.cancel()
            await asyncio.wait([answering])
            self.worker.end_lease()

    async def _answer_each(self, link: Link, asks: asyncio.Queue[Ask]) -> None:
        while True:
            ask = await asks.get()
            try:
                link.send(Answer(ask.lease, await self._respond(ask.request)))
            except LinkError as error:
                link.close(error)
            except RPCError as error:
                link.send(Answer(ask.lease, Refused(str(error)[:MAX_TEXT])))
            except Exception as error:  # such as a full disk. The client must not be left waiting
                link.close(LinkError("broken", f"the server failed with {error!r}"))

    async def _respond(self, request: Request) -> Response:
        match request:
            case Run():
                return await self._run(request)
            case Put():
                self._cache.put(request.key, request.offset, request.data)
                return Taken()
        return await self.worker.fetch()

    async def _run(self, run: Run) -> Response:
        limits = self._limits
        if (size := sum(run.needs.values())) > limits.upload:
            raise RPCError(
                f"the job needs {size} bytes of uploads, and the server's --max-upload is "
                f"{limits.upload}"
            )
        if missing := self._cache.missing(run.needs):
            return Missing(missing)
        return await self.worker.run(run, min(run.timeout or limits.seconds, limits.seconds))


@contextmanager
def local_server(
    key: str, name: str, limits: Limits, cache_parent: Path | None = None
) -> Iterator[Server]:
    """A server for this machine's own cores."""
    with upload_folder(cache_parent) as folder:
        worker, cache = Supervisor(limits.memory, folder), UploadCache(folder, limits.cache)
        yield Server(key, name, worker, cache, limits)


def this_machine() -> str:
    """Text that processes share if they run on one kernel, in whatever containers."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def _gpus() -> set[str]:
    """By their PCI numbers, since asking a driver would take seconds, and memory on the GPU."""

    def number(device: Path, name: str) -> str:
        return (device / name).read_text().strip().removeprefix("0x")

    with suppress(OSError):
        return {
            f"GPU {number(device, 'vendor')}:{number(device, 'device')}"
            for device in Path("/sys/bus/pci/devices").iterdir()
            if number(device, "class").startswith("03")
        }
    return set()
