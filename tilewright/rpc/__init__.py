"""Measuring code on a device: a server that runs jobs in a child process, and its client."""

from tilewright.rpc.client import Device, Upload
from tilewright.rpc.pool import NoDevice, Pool, open_pool
from tilewright.rpc.server import private_device

__all__ = ["Device", "NoDevice", "Pool", "Upload", "open_pool", "private_device"]
