"""Running code on devices: a tracker leases them, and a server on each runs jobs in a child."""

from tilewright.rpc.background import NoDevice
from tilewright.rpc.client import Upload
from tilewright.rpc.farm import Farm, connect, connect_tracker, describe_device, open_pool
from tilewright.rpc.pool import Pool
from tilewright.rpc.session import RemoteArray, RemoteModel, RemoteModule, Session

__all__ = [
    "Farm",
    "NoDevice",
    "Pool",
    "RemoteArray",
    "RemoteModel",
    "RemoteModule",
    "Session",
    "Upload",
    "connect",
    "connect_tracker",
    "describe_device",
    "open_pool",
]
