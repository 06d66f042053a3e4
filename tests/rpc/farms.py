"""Trackers and servers for tests: real processes, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import psutil

import tilewright as tw
from tilewright.rpc.messages import Output, RunKernel
from tilewright.script import from_source

ROOT = Path(__file__).parents[2]
TOKEN = "a secret of thirty-two characters"
X = np.arange(8, dtype="float32")


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@cache
def built(source):
    return tw.build(from_source(source), threads=1)


class Kernels:
    """Jobs of the kernels in `programs`, with the uploads that they need."""

    def __init__(self, pool):
        self.uploads = [pool.offer(array) for array in (X, np.zeros_like(X), 2 * X)]

    def job(self, source, checked=True):
        module, (x, initial, expected) = built(source), (each.stored for each in self.uploads)
        arguments = x, Output(initial, expected if checked else None)
        return RunKernel(module.object_file, module.target, module.signature(None), 1, arguments)


class Daemon:
    """A `tilewright` command that keeps running."""

    def __init__(self, *arguments, python=(sys.executable,), **environment):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (closed by `stop`)
        self.process = subprocess.Popen(
            [*python, "-m", "tilewright", *map(str, arguments)],
            stdout=self._log,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": str(ROOT), "TILEWRIGHT_TOKEN": TOKEN, **environment},
        )

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    def after(self, text):
        """Wait for `text` in the log, and give the rest of its line."""
        until(lambda: text in self.log or self.process.poll() is not None)
        assert text in self.log, self.log
        return self.log.partition(text)[2].partition("\n")[0]

    @property
    def address(self):
        return self.after("listening on ")

    @property
    def workers(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def signal_all(self, number):
        """As when the whole machine stops, or goes on."""
        for each in (*self.workers, self.process):
            with suppress(psutil.NoSuchProcess):
                each.send_signal(number)

    def stop(self):
        if self.process.poll() is None:
            self.signal_all(signal.SIGCONT)
            self.process.terminate()
        self.process.wait(120)
        self._log.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


def tracker(*options, port=0, **environment):
    return Daemon("tracker", "--port", port, *options, **environment)


def server(address, key, name, *options, **environment):
    arguments = "--tracker", address, "--key", key, "--name", name
    return Daemon("serve", *arguments, *options, **environment)


def names(farm):
    return sorted(each.device.name for each in farm.status().devices)


def endpoint(address):
    return "127.0.0.1", int(address.rpartition(":")[2])


class Relay:
    """Stands between a client and a tracker. It records what goes up, and can cut the line."""

    def __init__(self, address):
        self.sent, self.cut_at, self.cuts = bytearray(), None, 0
        self._target, self._listener = endpoint(address), socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[near], daemon=True).start()

    def _relay(self, near):
        with suppress(OSError), near, socket.create_connection(self._target) as far:
            down = threading.Thread(target=self._copy, args=[far, near, False], daemon=True)
            down.start()
            self._copy(near, far, True)
            down.join()

    def _copy(self, source, sink, upwards):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if upwards:
                    self.sent += data
                    if self.cut_at is not None and len(self.sent) >= self.cut_at:
                        self.cut_at, self.cuts = None, self.cuts + 1
                        break
                sink.sendall(data)
        for each in (source, sink):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
