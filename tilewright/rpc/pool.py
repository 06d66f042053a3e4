"""Like devices, as one thing that runs jobs."""

import asyncio
import threading
import time
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import msgspec

from tilewright.errors import ArgumentError, DeviceError, RPCError
from tilewright.rpc.background import NoDevice
from tilewright.rpc.client import LEAST_WAIT_SECONDS, Lease, Upload
from tilewright.rpc.messages import Describe, Description, Failed, Job, Message, Reply, Stored
from tilewright.rpc.protocol import Join, LinkError, checked_seconds, decode_reply, encode
from tilewright.rpc.server import this_machine
from tilewright.runtime.arrays import Array
from tilewright.target import HOST_NAMES, Target, means_own_gpu, resolve

if TYPE_CHECKING:
    from tilewright.rpc.farm import Farm

PATIENCE_SECONDS = 600  # for a device, where no deadline is given
MAX_LOSSES = 6  # under one job. Past that it may be what brings the devices down
OVERDUE_SECONDS = 1  # past both the deadline and its timeout, after which a job is abandoned
_REPLIES: "msgspec.msgpack.Decoder[Reply]" = msgspec.msgpack.Decoder(Reply)


class Pool:
    """The devices of one kind under a key. Any thread may call it.

    Each job takes a lease of its own, so other clients get their turns in between.
    """

    def __init__(self, farm: "Farm", kinds: list[list[Join]], priority: int) -> None:
        devices, *others = kinds
        self._farm, self._key, self._priority = farm, (key := devices[0].key), priority
        if unlike := [device.name for kind in others for device in kind]:
            warnings.warn(
                f"leaving out {', '.join(unlike)}: unlike the other devices under the key {key!r}",
                stacklevel=2,
            )
        self._kind, self._machine = devices[0].kind, this_machine()
        self.description = devices[0].description
        self.width = len(devices)  # how many jobs can usefully be in flight now
        self.shares_cores = any(device.machine == self._machine for device in devices)
        self.loss: str | None = None  # how a device was lost, if none has answered since
        self._offered: WeakValueDictionary[int, Upload] = WeakValueDictionary()
        self._offering = threading.Lock()

    def target(self, name: Target | str | None, deadline: float | None = None) -> Target:
        """What a name means on these devices. They must be able to run its code."""
        own = self.description.target
        if name in HOST_NAMES:
            return own
        if not means_own_gpu(name):
            if (named := resolve(name)).gpu:
                raise ArgumentError(f"to run on a GPU, give the target {named.gpu.api}")
            if missing := own.lacks(named):
                raise ArgumentError(f"{own.cpu} lacks {', '.join(missing)} of {named.cpu}")
            return named
        reply = self.run(Describe(str(name)), PATIENCE_SECONDS, deadline, PATIENCE_SECONDS)
        if not isinstance(reply, Description):
            raise DeviceError(reply.message if isinstance(reply, Failed) else "it has no such GPU")
        return reply.target

    def offer(self, array: Array) -> Upload:
        """Let jobs name `array` while the result lives. It travels when a job first needs it."""
        upload = Upload(array)
        with self._offering:
            self._offered[id(upload.stored)] = upload
        return upload

    def send(self, *uploads: Upload, deadline: float | None = None) -> None:
        """Let arrays travel now, to the device that the next job is likeliest to get."""
        self._farm.background.call(self._run(encode(Describe()), list(uploads), None, deadline))

    def run(
        self, job: Job, timeout: float, deadline: float | None = None, patience: float = 0
    ) -> Reply:
        """The reply to `job`, whose `timeout` starts when a device has all that it needs.

        When a device or the tracker is lost the job is run again, so `Failed` means that the job
        itself is at fault. `deadline`, on the monotonic clock, bounds the wait for a device,
        and for one that has stopped answering but has not yet missed its heartbeats. Devices that
        are only busy with others' jobs are waited for `patience` seconds, even past it.
        """
        timeout, uploads = checked_seconds(timeout, "a timeout"), self._uploads(job)
        running = self._run(encode(job), uploads, timeout, deadline, patience)
        outcome = self._farm.background.call(running)
        return outcome if isinstance(outcome, Failed) else decode_reply(_REPLIES, outcome)

    def _uploads(self, job: Job) -> list[Upload]:
        named = list(_stored_in([job]))
        with self._offering:
            # An upload's own `stored` finds it at once, but a job may hold an equal one.
            return [self._offered.get(id(stored)) or self._equal(stored) for stored in named]

    def _equal(self, stored: Stored) -> Upload:
        for upload in self._offered.values():
            if upload.stored.key == stored.key:
                return upload
        raise RPCError("the job names an array that was not offered")

    async def _run(
        self,
        job: bytes,
        uploads: list[Upload],
        timeout: float | None,
        deadline: float | None,
        patience: float = 0,
    ) -> memoryview | Failed:
        for _ in range(MAX_LOSSES):
            wait = PATIENCE_SECONDS if deadline is None else deadline - time.monotonic()
            lease = await self._lease(wait, patience)
            self.width = max(lease.granted.alike, 1)
            self.shares_cores |= lease.granted.device.machine == self._machine
            allowed = None
            if deadline is not None:
                lease.watch(deadline)
                allowed = timeout and max(timeout, deadline - time.monotonic()) + OVERDUE_SECONDS
            try:
                async with asyncio.timeout(allowed):
                    outcome = await lease.run(job, uploads, timeout)
                self.loss = None
                return outcome
            except TimeoutError:
                problem = f"{lease.granted.device.name} had not answered when the time ran out"
                self.loss = problem if lease.is_silent else None
                raise NoDevice(problem) from None
            except LinkError as error:
                self.loss = str(error)
                if error.cause == "silent" and deadline is not None and time.monotonic() > deadline:
                    raise NoDevice(self.loss) from None
            finally:
                lease.release()
        raise NoDevice(f"one job lost its device {MAX_LOSSES} times. The last time, {self.loss}")

    async def _lease(self, wait: float, patience: float) -> Lease:
        lease = partial(self._farm.client.lease, self._key, self._kind, self._priority, None)
        try:
            return await lease(wait)
        except NoDevice:
            if absence := await self._absence():
                self.loss = self.loss or absence
                raise NoDevice(self.loss) from None
            if patience <= max(wait, 0):
                raise
        return await lease(patience - max(wait, 0))

    async def _absence(self) -> str | None:
        """Why none of these devices can be reached, unless one can."""
        try:
            async with asyncio.timeout(LEAST_WAIT_SECONDS):
                status = await self._farm.client.status()
        except (TimeoutError, LinkError) as error:
            return str(error) or "the tracker does not answer"
        if any((x.device.key, x.device.kind) == (self._key, self._kind) for x in status.devices):
            return None
        return f"no device with the key {self._key!r} is connected"


def _stored_in(values: Iterable[object]) -> Iterator[Stored]:
    for value in values:
        if isinstance(value, Stored):
            yield value
        elif isinstance(value, Message):
            yield from _stored_in(msgspec.structs.astuple(value))
        elif isinstance(value, tuple | list | dict):
            yield from _stored_in(value.values() if isinstance(value, dict) else value)
