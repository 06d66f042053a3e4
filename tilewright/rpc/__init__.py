"""Measuring code on a device: a server that runs jobs in a child process, and its client."""

from tilewright.rpc.client import Device
from tilewright.rpc.server import private_device

__all__ = ["Device", "private_device"]
