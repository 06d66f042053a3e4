"""A tracker's port. It takes TLS from anywhere, and plain connections from loopback alone."""

import asyncio
import errno
import socket
import ssl
from collections import deque
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any
from weakref import WeakSet

from tornado.httpserver import HTTPServer
from tornado.iostream import IOStream, SSLIOStream
from tornado.netutil import add_accept_handler, bind_sockets
from tornado.web import Application, RequestHandler

from tilewright.errors import Error, RPCError
from tilewright.rpc.addresses import Address, is_loopback
from tilewright.rpc.credentials import Token, certificate_path, listener_context
from tilewright.rpc.handshake import HANDSHAKE_SECONDS, admit
from tilewright.rpc.protocol import PATH, UPGRADE, LinkError
from tilewright.rpc.socket_link import SocketLink
from tilewright.rpc.status_page import StatusPage
from tilewright.rpc.tracker import Tracker

HEARTBEAT_SECONDS = 2.0
MAX_STRANGERS = 512  # connections that have not authenticated; one more closes the oldest
MAX_HEADER_BYTES = 16 << 10
BACKLOG = 1024
_TLS_HANDSHAKE = b"\x16"
_SWITCHING = (
    f"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: {UPGRADE}\r\n\r\n"
)


class Listener:
    """Hands the tracker each peer that authenticates."""

    def __init__(
        self, tracker: Tracker, token: Token, heartbeat: float, address: Address, exposed: bool
    ) -> None:
        self.tracker, self.address, self.exposed = tracker, address, exposed
        self._token, self._heartbeat = token, heartbeat
        self._tls = listener_context() if exposed else None
        self._newcomers: deque[asyncio.Task[None]] = deque()
        self._members: WeakSet[IOStream] = WeakSet()
        routes: list[Any] = [
            (PATH, _Upgrade, {"listener": self}),
            ("/", StatusPage, {"tracker": tracker, "token": token}),
        ]
        self._http = HTTPServer(
            Application(routes, log_function=lambda _: None),
            no_keep_alive=True,
            max_header_size=MAX_HEADER_BYTES,
            max_body_size=1,
        )

    def accept(self, connection: socket.socket, address: Any) -> None:
        self._newcomers.append(asyncio.create_task(self._greet(connection, address)))
        if len(self._newcomers) > MAX_STRANGERS:
            self._newcomers.popleft().cancel()

    async def _greet(self, connection: socket.socket, address: Any) -> None:
        """Give a connection to the HTTP server, and close it unless it authenticates in time."""
        stream = None
        try:
            with suppress(OSError, Error):
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    if stream := await self._open(connection, address[0]):
                        self._http.handle_stream(stream, address)
                        await asyncio.Future()
        finally:
            if stream not in self._members:
                (stream or connection).close()

    async def _open(self, connection: socket.socket, ip: str) -> IOStream | None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        connection.setblocking(False)
        loop.add_reader(connection, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(connection)
        if connection.recv(1, socket.MSG_PEEK) != _TLS_HANDSHAKE:
            return IOStream(connection) if is_loopback(ip) else None
        if not self._tls and certificate_path().exists():  # `tilewright token` has made one
            self._tls = listener_context()
        return _secured(connection, self._tls) if self._tls else None

    async def serve(self, stream: IOStream, peer: str) -> None:
        link = SocketLink(stream, peer)
        with link.closing():
            try:
                await admit(link, self._token, self._heartbeat)
            except LinkError as error:
                self.tracker.turned_away(peer, error)
                raise
            self._members.add(stream)
            await self.tracker.serve(link)

    def close(self) -> None:
        for task in self._newcomers:
            task.cancel()


def _secured(connection: socket.socket, context: ssl.SSLContext) -> SSLIOStream:
    wrapped = context.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
    return SSLIOStream(wrapped, ssl_options=context)


class _Upgrade(RequestHandler):
    def initialize(self, listener: Listener) -> None:
        self._listener = listener

    def get(self) -> None:
        peer, tracker = str(self.request.remote_ip), self._listener.tracker
        if self.request.headers.get("Upgrade") != UPGRADE:
            error = LinkError("version", f"the version is wrong: this end speaks {UPGRADE}")
            tracker.turned_away(peer, error)
            self.set_status(426)
            self.set_header("Upgrade", UPGRADE)
            self.finish(error.message)
            return
        stream = self.detach()
        with suppress(OSError):
            stream.write(_SWITCHING.encode())
        tracker.spawn(self._listener.serve(stream, peer))


@asynccontextmanager
async def listen(
    tracker: Tracker, address: Address, token: Token, heartbeat: float = HEARTBEAT_SECONDS
) -> AsyncIterator[Listener]:
    """Listen for the length of a block. Port 0 takes a free one, which the listener tells."""
    ips = await address.resolve()
    with ExitStack() as stack:
        sockets = _bind(ips, address, stack)
        bound = Address(address.host, sockets[0].getsockname()[1])
        listener = Listener(tracker, token, heartbeat, bound, not all(map(is_loopback, ips)))
        stack.callback(listener.close)
        for each in sockets:
            stack.callback(add_accept_handler(each, listener.accept))
        yield listener


def _bind(ips: list[str], address: Address, stack: ExitStack) -> list[socket.socket]:
    sockets: list[socket.socket] = []
    for ip in ips:
        port = sockets[0].getsockname()[1] if sockets else address.port
        try:
            sockets += map(stack.enter_context, bind_sockets(port, ip, backlog=BACKLOG))
        except OSError as error:
            if not (sockets and error.errno == errno.EADDRNOTAVAIL):  # as with IPv6 turned off
                raise RPCError(f"cannot listen on {address}: {error.strerror}") from error
    if not sockets:
        raise RPCError(f"cannot listen on {address}: this machine has no such address")
    return sockets
