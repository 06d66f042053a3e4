"""Who gets which device next."""

import asyncio
import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from tilewright.rpc.link import Link
from tilewright.rpc.protocol import Acquire, Join, Waiting


@dataclass(eq=False)
class Device:
    link: Link
    profile: Join
    kind: str
    lease: "Lease | None" = None
    jobs: int = 0

    @property
    def answers_to(self) -> tuple[str | None, ...]:
        """The values of `Acquire.only` that it satisfies."""
        return None, self.kind, self.profile.instance


@dataclass(eq=False)
class Client:
    link: Link
    name: str
    leases: dict[int, "Lease"] = field(default_factory=dict)  # held or waited for
    held: Counter[str] = field(default_factory=Counter)  # by key
    last_turn: int = 0


@dataclass(eq=False)
class Lease:
    client: Client
    request: Acquire
    device: Device | None = None
    number: int = 0  # by which the device knows it
    unanswered: int = 0
    expiry: asyncio.TimerHandle | None = None


_Line = OrderedDict[Lease, None]


class Queue:
    """The free devices under one key, and the requests that wait for one.

    The highest priority goes first. Among equals it is the client that holds the fewest of these
    devices, and then the one whose last turn is longest ago. So asking for many gains nothing.
    """

    _turns = itertools.count(1)

    def __init__(self, key: str) -> None:
        self.key = key
        self.kinds: Counter[str] = Counter()  # of all its devices, free or not
        self._free: dict[Device, None] = {}
        self._lines: dict[tuple[Client, int, str | None], _Line] = {}

    def __bool__(self) -> bool:
        return bool(self.kinds or self._lines)

    def add(self, device: Device) -> Lease | None:
        self.kinds[device.kind] += 1
        return self.offer(device)

    def remove(self, device: Device) -> None:
        self.kinds -= Counter([device.kind])
        self._free.pop(device, None)

    def offer(self, device: Device) -> Lease | None:
        """The lease that a free device now serves, if anyone waits for it."""
        wanted = device.answers_to
        if not (lines := [line for line in self._lines if line[2] in wanted]):
            self._free[device] = None
            return None
        first = min(lines, key=lambda line: (-line[1], line[0].held[self.key], line[0].last_turn))
        self.withdraw(lease := next(iter(self._lines[first])))
        return self._match(lease, device)

    def ask(self, lease: Lease) -> Lease | None:
        """`lease`, if a device is free for it. That is the last one used, which has the uploads."""
        for device in reversed(self._free):
            if lease.request.only in device.answers_to:
                del self._free[device]
                return self._match(lease, device)
        self._lines.setdefault(_line_of(lease), OrderedDict())[lease] = None
        return None

    def withdraw(self, lease: Lease) -> None:
        """Stop a lease from waiting, or part it from its device."""
        if lease.device:
            lease.device.lease = None
            lease.client.held[self.key] -= 1
            return
        line = self._lines[_line_of(lease)]
        del line[lease]
        if not line:
            del self._lines[_line_of(lease)]

    def waiting(self) -> Iterator[Waiting]:
        for (client, priority, _), line in sorted(self._lines.items(), key=lambda x: -x[0][1]):
            yield Waiting(self.key, client.name, priority, len(line))

    def _match(self, lease: Lease, device: Device) -> Lease:
        lease.device, device.lease = device, lease
        lease.number = lease.client.last_turn = next(self._turns)
        lease.client.held[self.key] += 1
        return lease


def _line_of(lease: Lease) -> tuple[Client, int, str | None]:
    return lease.client, lease.request.priority, lease.request.only
