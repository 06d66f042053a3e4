from types import SimpleNamespace

import pytest

import tilewright as tw
from tests.rpc import farms

KEY = "lab:rack 1/board"  # nothing in a key has a meaning


@pytest.fixture(scope="session")
def _lab_processes():
    limits = "--max-memory", "600M", "--max-upload", "64M", "--cache-size", "8M"
    with farms.tracker() as tracker, farms.server(tracker.address, KEY, "board", *limits) as server:
        server.after("serving")
        yield tracker, server


@pytest.fixture
def lab(_lab_processes, monkeypatch):
    """A tracker with one device, both set in the environment, and a connection to them."""
    tracker, server = _lab_processes
    monkeypatch.setenv("TILEWRIGHT_TRACKER", tracker.address)
    monkeypatch.setenv("TILEWRIGHT_TOKEN", farms.TOKEN)
    with tw.rpc.connect_tracker() as farm:
        farms.until(lambda: farms.names(farm))
        yield SimpleNamespace(
            key=KEY, farm=farm, address=tracker.address, tracker=tracker, server=server
        )
