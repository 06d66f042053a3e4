"""Keeping a worker within its limits, and deciding whether a failure is the job's."""

import asyncio
import math
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import msgspec
import psutil

from tilewright.errors import RPCError
from tilewright.rpc import credentials
from tilewright.rpc.messages import Describe, Description, Failed
from tilewright.rpc.protocol import PIECE_BYTES, LinkError, Piece, Refused, Run, encode
from tilewright.rpc.worker import HEADER, Frame

PREPARING_SECONDS = 300  # for starting, and for reading a job's arrays from a slow disk
TICK_SECONDS = 0.25
SUSPENSION_SECONDS = 2  # that a stopped worker is waited for
Outcome: TypeAlias = Piece | Failed | Refused  # the piece is the first of the reply
_decode_problem = msgspec.msgpack.Decoder(Failed | Refused).decode


class Supervisor:
    """One worker at a time, started afresh after a crash, a timeout or a session."""

    def __init__(self, memory: int, folder: Path) -> None:
        self._arguments = str(os.getpid()), str(memory), str(folder)
        self._child: _Child | None = None
        self._used = self._in_session = False

    async def start(self) -> Description:
        """Have a worker ready, and give what it says of this machine."""
        if self._child is None:
            self._child = _Child(self._arguments)
            outcome = await self._attempt(Run(encode(Describe()), {}, None), PREPARING_SECONDS)
            if not isinstance(outcome, Piece):
                self.stop()
                raise LinkError("broken", f"the worker does not start: {outcome.message}")
            self._description = msgspec.msgpack.decode(outcome.data, type=Description)
        return self._description

    async def run(self, run: Run, timeout: float) -> Outcome:
        if self._is_sending or (run.session and self._used and not self._in_session):
            self.stop()
        await self.start()
        self._used, self._in_session = True, run.session
        child, outcome = self._child, await self._attempt(run, timeout)
        assert child
        if run.session or not isinstance(outcome, Failed):
            return outcome
        if outcome.cause == "timeout" and not child.was_suspended:
            return outcome
        # An earlier job may have damaged the worker, or someone may have killed or stopped it.
        # So a job is blamed only if it fails again in a new one.
        self.stop()
        await self.start()
        self._used = True
        return await self._attempt(run, timeout)

    async def fetch(self) -> Piece:
        """The next piece of the reply. The worker holds the rest, so the server never does."""
        if not (self._child and self._child.unsent):
            raise RPCError("no reply is left to fetch")
        try:
            return await self._child.piece()
        except (EOFError, OSError) as error:
            raise LinkError("broken", f"the worker {self._child.ending()} as it replied") from error

    def end_lease(self) -> None:
        if self._in_session or self._is_sending:
            self.stop()

    @property
    def _is_sending(self) -> bool:
        return self._child is not None and self._child.unsent > 0

    def stop(self) -> None:
        child, self._child = self._child, None
        self._used = self._in_session = False
        if child:
            child.kill()

    async def _attempt(self, run: Run, timeout: float) -> Outcome:
        assert self._child
        try:
            return await self._child.exchange(run, timeout)
        except BaseException as error:  # cancellation too: nobody wants the job any more
            crashed = isinstance(error, EOFError | ConnectionError | msgspec.DecodeError)
            ending = self._child.ending() if crashed else None
            self.stop()
            if isinstance(error, TimeoutError):
                return Failed("timeout", f"the job was still running after {timeout:g} s")
            if crashed:
                return Failed("crash", f"the worker {ending}")
            raise


class _Child:
    def __init__(self, arguments: tuple[str, ...]) -> None:
        environment = {name: x for name, x in os.environ.items() if name != credentials.VARIABLE}
        environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        code = "from tilewright.rpc.worker import main; main()"
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, *arguments],
                stdin=theirs.fileno(),
                stdout=2,  # what a kernel prints must not land in a command's output
                env=environment,
                process_group=0,  # out of reach of Ctrl-C, even while it starts
            )
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self.was_suspended = False  # during the latest job
        self.unsent = self._total = 0  # bytes of the latest reply

    async def exchange(self, run: Run, timeout: float) -> Outcome:
        if self._streams is None:
            self._streams = await asyncio.open_unix_connection(sock=self._socket, limit=1 << 20)
        reader, writer = self._streams
        request, self.was_suspended = encode(run), False
        writer.write(HEADER.pack(Frame.RUN, len(request)) + request)
        kind, size = await self._header(reader, PREPARING_SECONDS)
        if kind == Frame.STARTED:
            kind, size = await self._header(reader, timeout)
        self.unsent = self._total = size
        first = await self.piece()
        outcome: Outcome = first if kind == Frame.REPLY else _decode_problem(first.data)
        return outcome

    async def piece(self) -> Piece:
        assert self._streams
        async with asyncio.timeout(PREPARING_SECONDS):
            data = await self._streams[0].readexactly(min(self.unsent, PIECE_BYTES))
        self.unsent -= len(data)
        return Piece(memoryview(data), self._total)

    async def _header(self, reader: asyncio.StreamReader, seconds: float) -> tuple[int, int]:
        """Ticks are counted, not seconds, so a device that was frozen does not blame the job."""
        tick = min(TICK_SECONDS, seconds / 4)
        suspended_ticks = 0
        for _ in range(math.ceil(seconds / tick)):
            with suppress(TimeoutError):
                async with asyncio.timeout(tick):
                    return HEADER.unpack(await reader.readexactly(HEADER.size))
            if psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED:
                self.was_suspended, suspended_ticks = True, suspended_ticks + 1
                if suspended_ticks * tick > SUSPENSION_SECONDS:
                    break
        raise TimeoutError

    def ending(self) -> str:
        try:
            code = self._process.wait(1)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        if code >= 0:
            return f"ended with status {code}"
        hint = ", perhaps for want of memory" * (code == -signal.SIGKILL)
        return f"ended with the signal {signal.strsignal(-code)!r}{hint}"

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # and whatever a kernel started
        self._process.wait()
        if self._streams:
            self._streams[1].transport.abort()
        else:
            self._socket.close()
