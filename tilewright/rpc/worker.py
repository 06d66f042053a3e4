"""The child process that runs jobs, so that a crash or a hang costs only that job.

Its standard input is a socket, on which it gets each `Run` and sends what came of it.
"""

import enum
import os
import resource
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from tilewright.errors import Error
from tilewright.rpc.jobs import KEPT_BYTES, Runner
from tilewright.rpc.messages import Failed, Job, RunKernel, Stored
from tilewright.rpc.protocol import DECODING_ERRORS, MAX_TEXT, Refused, Run, encode
from tilewright.rpc.session_jobs import InSession, SessionRunner
from tilewright.rpc.store import Store
from tilewright.runtime.machine import support_object
from tilewright.target import host, local_gpu

HEADER = struct.Struct("<BQ")  # a frame's kind and length
MAX_FAILURE_TEXT = 10_000
_decode_run = msgspec.msgpack.Decoder(Run).decode
_decode_job = msgspec.msgpack.Decoder(Job | InSession).decode


class Frame(enum.IntEnum):
    RUN = enum.auto()
    STARTED = enum.auto()  # the arrays are in memory, so the job's clock may start
    REPLY = enum.auto()
    PROBLEM = enum.auto()  # `Failed` or `Refused`


def exit_with_parent(parent: int) -> None:
    """End this process when `parent` ends, even while a kernel is stuck in a loop."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash here is no surprise
    threading.Thread(target=watch, daemon=True).start()


def _limit_memory(size: int) -> None:
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    size = size if ceiling == resource.RLIM_INFINITY else min(size, ceiling)
    resource.setrlimit(resource.RLIMIT_DATA, (size, size))
    with suppress(OSError):  # if the machine runs out first, Linux ends this and not the server
        Path("/proc/self/oom_score_adj").write_text("1000")


class _Worker:
    def __init__(self, store: Store) -> None:
        self._store, self._runner, self._session = store, Runner(store.array), SessionRunner(store)

    def frames(self, run: Run) -> Iterator[tuple[Frame, Sequence[bytes | memoryview]]]:
        try:
            encoded = self._store.read(run.job).data if isinstance(run.job, Stored) else run.job
            job = _decode_job(encoded)
        except DECODING_ERRORS as error:
            yield Frame.PROBLEM, [encode(Refused(f"the job is malformed: {error}"[:MAX_TEXT]))]
            return
        try:
            if not isinstance(job, InSession):
                self._store.keep(run.needs)
            if isinstance(job, RunKernel) and job.target.gpu:
                local_gpu(job.target.gpu.api)  # a driver takes seconds to start
            yield Frame.STARTED, []
            if isinstance(job, InSession):
                yield Frame.REPLY, self._session.run(job).parts()
            else:
                reply = self._runner.run(job)
                yield Frame.PROBLEM if isinstance(reply, Failed) else Frame.REPLY, [encode(reply)]
        except Error as error:
            yield Frame.PROBLEM, [encode(Failed("error", str(error)[:MAX_FAILURE_TEXT]))]
        except MemoryError:
            yield Frame.PROBLEM, [encode(Failed("error", "out of memory"))]


def main() -> None:
    parent, memory, folder = sys.argv[1:]
    exit_with_parent(int(parent))
    support_object(host())  # compiled now, outside any job's time
    _limit_memory(int(memory))
    worker = _Worker(Store(Path(folder), min(KEPT_BYTES, int(memory) // 4)))
    with suppress(ConnectionError), socket.socket(fileno=0).makefile("rwb") as server:
        while header := server.read(HEADER.size):
            for kind, parts in worker.frames(_decode_run(server.read(HEADER.unpack(header)[1]))):
                server.writelines([HEADER.pack(kind, sum(map(len, parts))), *parts])
                server.flush()
