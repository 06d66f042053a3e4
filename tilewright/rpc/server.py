"""The server: it takes jobs from holders of its token, and gives them to its worker one by one."""

import asyncio
import hmac
import os
import secrets
import signal
import sys
import threading
from asyncio.subprocess import PIPE, Process
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application, RequestHandler, stream_request_body

from tilewright.rpc.client import Device
from tilewright.rpc.messages import (
    MAX_MESSAGE_BYTES,
    PATH,
    Describe,
    Failed,
    Request,
    decode_request,
    encode,
)
from tilewright.rpc.worker import LENGTH

LOOPBACK = "127.0.0.1"
JOBS_PER_WORKER = 2000  # LLVM never frees the names of unloaded libraries
STARTUP_SECONDS = 120


class Worker:
    """The child process, started afresh after a crash or a timeout."""

    def __init__(self) -> None:
        self._process: Process | None = None
        self._jobs = 0
        self._turn = asyncio.Lock()

    async def run(self, request: bytes, timeout: float) -> bytes:
        async with self._turn:  # a job's clock starts only when it has a worker that is ready
            try:
                if self._process is None or self._jobs >= JOBS_PER_WORKER:
                    await self._start()
                self._jobs += 1
                return await asyncio.wait_for(self._exchange(request), timeout)
            except TimeoutError:
                await self.stop()
                return encode(Failed("timeout", f"the job was still running after {timeout:g} s"))
            except (asyncio.IncompleteReadError, ConnectionError):
                return encode(Failed("crash", f"the worker ended with {await self._exit_status()}"))

    async def _start(self) -> None:
        await self.stop()
        self._jobs = 0
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", "from tilewright.rpc.worker import main; main()"),
            str(os.getpid()),
            stdin=PIPE,
            stdout=PIPE,
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(sys.path),
                "OPENBLAS_NUM_THREADS": "1",
            },
            limit=1 << 24,
            process_group=0,  # out of reach of Ctrl-C, even while it starts
        )
        greeting = encode(Request(Describe(), STARTUP_SECONDS))
        await asyncio.wait_for(self._exchange(greeting), STARTUP_SECONDS)

    async def _exchange(self, request: bytes) -> bytes:
        process = self._process
        assert process and process.stdin and process.stdout
        process.stdin.write(LENGTH.pack(len(request)))
        for start in range(0, len(request), 1 << 16):  # a pipe's transport copies what it holds
            process.stdin.write(request[start : start + (1 << 16)])
            await process.stdin.drain()
        (size,) = LENGTH.unpack(await process.stdout.readexactly(LENGTH.size))
        return await process.stdout.readexactly(size)

    async def _exit_status(self) -> str:
        process, self._process = self._process, None
        assert process
        code = await process.wait()
        return f"status {code}" if code >= 0 else f"the signal {signal.strsignal(-code)!r}"

    async def stop(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()
            await self._exit_status()


@stream_request_body
class _JobHandler(RequestHandler):
    """The token is checked on the headers, before any of the body is kept."""

    def initialize(self, token: str, worker: Worker) -> None:
        self._authorization, self._worker = f"Bearer {token}".encode(), worker
        self._chunks: list[bytes] = []

    def prepare(self) -> None:
        offered = self.request.headers.get("Authorization", "").encode()
        if not hmac.compare_digest(offered, self._authorization):
            self._refuse(401, "the token is wrong")

    def data_received(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    async def post(self) -> None:
        body, self._chunks = b"".join(self._chunks), []
        try:
            timeout = decode_request(body).timeout
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            self._refuse(400, f"the message is malformed: {error}")
            return
        self.set_header("Content-Type", "application/msgpack")
        self.write(await self._worker.run(body, timeout))

    def _refuse(self, status: int, reason: str) -> None:
        self.set_status(status)
        self.set_header("Content-Type", "text/plain")
        self.finish(reason)


@contextmanager
def private_device() -> Iterator[Device]:
    """This machine as a device: a server on loopback, behind a random token, for one `with`."""
    token, sockets = secrets.token_urlsafe(32), bind_sockets(0, LOOPBACK)
    loop, stopping = asyncio.new_event_loop(), asyncio.Event()

    async def serve() -> None:
        worker = Worker()
        routes = [(PATH, _JobHandler, {"token": token, "worker": worker})]
        application = Application(routes, log_function=lambda _: None)
        server = HTTPServer(application, max_body_size=MAX_MESSAGE_BYTES, chunk_size=1 << 20)
        server.add_sockets(sockets)
        await stopping.wait()
        server.stop()
        await server.close_all_connections()
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await worker.stop()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(serve())

    device = Device(LOOPBACK, sockets[0].getsockname()[1], token)
    thread = threading.Thread(target=run, name="tilewright-rpc", daemon=True)
    thread.start()
    try:
        yield device
    finally:
        device.close()
        loop.call_soon_threadsafe(stopping.set)
        thread.join()
