"""The devices that a tuning run measures on."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.errors import RPCError
from tilewright.rpc.client import Device, Upload
from tilewright.rpc.messages import Job, Reply
from tilewright.rpc.server import private_device
from tilewright.runtime.arrays import Array


class NoDevice(RPCError):
    """No device could be had in time. The job is not at fault."""


class Pool:
    """Like devices. Any thread may call it."""

    width = 1  # how many jobs can usefully be in flight now
    shares_cores = True  # whether a device is this very machine

    def __init__(self, device: Device) -> None:
        self._device, self._turn = device, threading.Lock()
        self.description = device.description

    def offer(self, array: Array) -> Upload:
        """Make `array` available to jobs. It travels when a job first needs it."""
        return self._device.offer(array)

    def send(self, upload: Upload) -> None:
        """Let an array travel now."""
        with self._turn:
            self._device.send(upload)

    def run(self, job: Job, timeout: float, deadline: float | None = None) -> Reply:
        """The reply to `job`. `Failed` means that the job itself is at fault."""
        with self._turn:
            return self._device.run(job, timeout)


@contextmanager
def open_pool(device: str | None) -> Iterator[Pool]:
    """The devices under the key `device`, or with None this machine, privately."""
    if device is not None:
        raise NoDevice(f"there is no device {device!r}")
    with private_device() as private:
        yield Pool(private)
