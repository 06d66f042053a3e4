"""Getting hold of devices."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Self

from tilewright.errors import ArgumentError
from tilewright.rpc.addresses import tracker_address
from tilewright.rpc.background import Background, NoDevice
from tilewright.rpc.client import Client
from tilewright.rpc.credentials import load_token
from tilewright.rpc.link import Dial
from tilewright.rpc.messages import Description
from tilewright.rpc.pool import PATIENCE_SECONDS, Pool
from tilewright.rpc.protocol import Join, Status, checked_name, checked_seconds
from tilewright.rpc.server import Limits, Server, local_server
from tilewright.rpc.session import Session
from tilewright.rpc.tracker import Tracker

LOCAL = "local"
MAX_PRIORITY = 1_000_000


class Farm:
    """A connection to a tracker. Closing it ends its sessions and pools."""

    def __init__(self, dial: Dial) -> None:
        self.background, self.client = Background(), Client(dial)
        weakref.finalize(self, self.background.stop)

    def close(self) -> None:
        self.background.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def status(self) -> Status:
        """The devices, the queues and the recent failures."""
        return self.background.call(self.client.status())

    def like_devices(self, key: str) -> list[list[Join]]:
        """The devices under `key` by kind. The first kind is the one that the key stands for."""
        return self.background.call(self.client.like_devices(checked_name(key, "a key")))

    def describe(self, key: str) -> Description:
        """The target and the thread count to compile for."""
        return self.like_devices(key)[0][0].description

    def request(
        self,
        key: str,
        priority: int = 0,
        session_timeout: float | None = None,
        *,
        wait: float = PATIENCE_SECONDS,
        call_timeout: float | None = None,
        only: str | None = None,
    ) -> Session:
        """Lease a device, waiting at most `wait` seconds behind others. Higher priorities go first.

        The lease ends after `session_timeout` seconds and a call after `call_timeout`, or at the
        tracker's and the server's limits. `only` is a kind or an instance from `status`.
        """
        term = checked_seconds(session_timeout, "session_timeout") if session_timeout else None
        each = None if call_timeout is None else checked_seconds(call_timeout, "call_timeout")
        wait, usual = checked_seconds(wait, "wait"), self.like_devices(key)[0][0].kind
        only = usual if only is None else checked_name(only, "only")
        leasing = self.client.lease(key, only, _checked_priority(priority), term, wait)
        return Session(self.background, self.background.call(leasing), each, self)

    def pool(self, key: str, priority: int = 0) -> Pool:
        return Pool(self, self.like_devices(key), _checked_priority(priority))


def _checked_priority(priority: int) -> int:
    if not isinstance(priority, int) or abs(priority) > MAX_PRIORITY:
        raise ArgumentError(f"a priority is a whole number within {MAX_PRIORITY} of 0")
    return int(priority)


def connect_tracker(
    host: str | None = None, port: int | None = None, *, token: str | None = None
) -> Farm:
    """Connect to the tracker at `host`, which may be HOST:PORT, or at `TILEWRIGHT_TRACKER`."""
    from tilewright.rpc.dialling import dial

    farm = Farm(partial(dial, tracker_address(host, port), load_token(token)))
    try:
        farm.status()
    except BaseException:
        farm.close()
        raise
    return farm


def connect(
    host: str | None = None,
    port: int | None = None,
    key: str | None = None,
    session_timeout: float | None = None,
    *,
    token: str | None = None,
    wait: float = PATIENCE_SECONDS,
    call_timeout: float | None = None,
) -> Session:
    """A session on a server that listens by itself."""
    farm = connect_tracker(host, port, token=token)
    if not key:
        keys = sorted({each.device.key for each in farm.status().devices})
        if len(keys) != 1:
            raise NoDevice(f"give the key of a device; the keys there are {keys}")
        (key,) = keys
    return farm.request(key, 0, session_timeout, wait=wait, call_timeout=call_timeout)


def describe_device(key: str) -> Description:
    with connect_tracker() as farm:
        return farm.describe(key)


async def attach(server: Server, tracker: Tracker) -> None:
    """Make `server` a device of a tracker in the same process."""
    await server.worker.start()
    tracker.spawn(server.run(tracker.dial))


@contextmanager
def private_farm() -> Iterator[Farm]:
    """This machine under the key `LOCAL`, with a tracker of its own and no port at all."""
    tracker = Tracker()
    with local_server(LOCAL, "this machine", Limits()) as server, Farm(tracker.dial) as farm:
        farm.background.call(attach(server, tracker))
        yield farm


@contextmanager
def open_pool(device: str | None) -> Iterator[Pool]:
    """The devices under the key `device`, or with None this machine, privately."""
    with private_farm() if device is None else connect_tracker() as farm:
        yield farm.pool(LOCAL if device is None else device)
