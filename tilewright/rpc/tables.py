"""A tracker's status as tables of plain text, for its page and for the terminal."""

from dataclasses import dataclass

from tilewright.rpc.protocol import DeviceStatus, Join, Status
from tilewright.target import KIB


@dataclass(frozen=True)
class Table:
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    if_empty: str


def tables(status: Status, now: float) -> list[Table]:
    queues = [(w.key, w.client, w.priority, w.requests) for w in status.queues]
    failures = [(_ago(now - f.time), f.source, f.cause, f.message) for f in status.failures]
    return [
        Table(
            "Devices",
            ("Key", "Name", "Address", "Hardware", "Jobs", "State"),
            [_printable(*_device_row(each)) for each in status.devices],
            "No device has joined. Start one with `tilewright serve --key KEY`.",
        ),
        Table(
            "Queues",
            ("Key", "Client", "Priority", "Requests"),
            [_printable(*row) for row in queues],
            "Nobody is waiting.",
        ),
        Table(
            "Recent failures",
            ("When", "Where", "Cause", "Message"),
            [_printable(*row) for row in failures],
            "Nothing has failed.",
        ),
    ]


def hardware(device: Join) -> str:
    target, threads = device.description.target, device.description.threads
    parts = [
        f"{target.architecture} {target.cpu}",
        target.processor,
        device.gpus,
        f"{threads} core{'s' * (threads != 1)}",
        f"{8 * target.vector_bytes}-bit vectors",
        f"L1 {target.l1_bytes // KIB} KiB",
        f"L2 {target.l2_bytes // KIB} KiB",
    ]
    return ", ".join(filter(None, parts))


def _device_row(each: DeviceStatus) -> tuple[object, ...]:
    state = f"leased to {each.holder}" if each.holder else "free"
    return each.device.key, each.device.name, each.address, hardware(each.device), each.jobs, state


def _ago(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return f"{max(seconds, 0):.0f} s ago"


def _printable(*cells: object) -> tuple[str, ...]:
    return tuple(printable(str(cell)) for cell in cells)


def printable(text: str) -> str:
    """Peers wrote much of what is shown, and a terminal would obey its control characters."""
    return "".join(each if each.isprintable() else " " for each in text)
