"""Nothing outlives a run, however it ends."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tilewright.rpc import private_device

pytestmark = pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="needs /proc")

TUNE_A_HANG = """
import tilewright as tw
from tests.rpc.programs import HANG
from tilewright.rpc import Device
from tilewright.script import from_source

post, sent = Device._post, []
def announce(device, request):
    if sent and not request.uploads:  # the job, now that its arrays are there
        print("running", flush=True)
    sent[:] = request.uploads
    return post(device, request)
Device._post = announce
try:
    tw.tune(from_source(HANG), budget=600)
except KeyboardInterrupt:
    print("interrupted")
"""


def parents():
    """The parent of each living process."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                found[int(path.parent.name)] = int(parent)
    return found


def children(pid):
    return {child for child, parent in parents().items() if parent == pid}


def test_a_private_device_leaves_no_child_thread_or_port():
    threads, before = set(threading.enumerate()), children(os.getpid())
    with private_device() as device:
        assert device.description.threads >= 1
        assert children(os.getpid()) - before
    assert children(os.getpid()) <= before
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)  # the one with which asyncio waited for the child may be just ending
    assert set(threading.enumerate()) <= threads
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((device.host, device.port))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_tuning_leaves_no_process(ending):
    with subprocess.Popen(
        [sys.executable, "-c", TUNE_A_HANG],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        assert parent.stdout.readline() == "running\n"
        started = children(parent.pid)
        assert len(started) >= 2
        (os.killpg if ending == signal.SIGINT else os.kill)(parent.pid, ending)
        output, errors = parent.communicate(timeout=60)
    if ending == signal.SIGINT:
        assert (output, errors) == ("interrupted\n", "")
    deadline = time.monotonic() + 30
    while started & set(parents()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
