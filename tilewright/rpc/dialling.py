"""Reaching a listener."""

import asyncio
import os
import re
import socket
from contextlib import ExitStack

from tornado.iostream import IOStream, SSLIOStream, UnsatisfiableReadError

from tilewright.errors import ArgumentError
from tilewright.rpc.addresses import Address, is_loopback
from tilewright.rpc.credentials import VARIABLE, Token, dialler_context, fingerprint
from tilewright.rpc.handshake import HANDSHAKE_SECONDS, introduce
from tilewright.rpc.link import Link
from tilewright.rpc.protocol import MAX_GREETING_BYTES, PATH, UPGRADE, LinkError
from tilewright.rpc.socket_link import SocketLink

CONNECT_SECONDS = 10


async def dial(address: Address, token: Token) -> Link:
    """A link on which both ends are authenticated. The error's cause is the step that failed."""
    ips = await address.resolve()
    if not token.pin and not (ips := list(filter(is_loopback, ips))):
        raise ArgumentError(
            f"{address} is not on loopback, so it takes a join token: set {VARIABLE} to what "
            "`tilewright token` prints there"
        )
    try:
        with ExitStack() as on_failure:
            connection = on_failure.enter_context(await _connect(ips, address.port))
            stream = _secured(connection) if token.pin else IOStream(connection)
            on_failure.callback(stream.close)
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                if isinstance(stream, SSLIOStream):
                    await _check_certificate(stream, token)
                await _upgrade(stream)
                await introduce(link := SocketLink(stream, str(address)), token)
            on_failure.pop_all()
            return link
    except LinkError as error:
        raise LinkError(error.cause, f"cannot connect to {address}: {error}") from error
    except TimeoutError as error:
        raise LinkError("connection", f"{address} does not answer") from error
    except OSError as error:
        raise LinkError("connection", f"{address} closed the connection") from error


async def _connect(ips: list[str], port: int) -> socket.socket:
    reasons = []
    for ip in ips:
        try:
            with ExitStack() as on_failure:
                family = socket.AF_INET6 if ":" in ip else socket.AF_INET
                connection = on_failure.enter_context(socket.socket(family))
                connection.setblocking(False)
                async with asyncio.timeout(CONNECT_SECONDS):
                    await asyncio.get_running_loop().sock_connect(connection, (ip, port))
                on_failure.pop_all()
                return connection
        except OSError as error:
            reasons.append(os.strerror(error.errno).lower() if error.errno else "no answer")
    raise LinkError("connection", f"{reasons[0]}. Is a tracker running there?")


def _secured(connection: socket.socket) -> SSLIOStream:
    context = dialler_context()
    wrapped = context.wrap_socket(connection, do_handshake_on_connect=False)
    return SSLIOStream(wrapped, ssl_options=context)


async def _check_certificate(stream: SSLIOStream, token: Token) -> None:
    try:
        await stream.wait_for_handshake()
        matches = fingerprint(stream.socket.getpeercert(binary_form=True) or b"") == token.pin
    except OSError as error:
        raise LinkError("certificate", "it shows no certificate for the join token") from error
    if not matches:
        raise LinkError("certificate", "its certificate is not the one that the join token pins")


async def _upgrade(stream: IOStream) -> None:
    """Turn from HTTP, which the port also speaks for the status page, to this version."""
    head = f"GET {PATH} HTTP/1.1\r\nHost: tracker\r\nConnection: Upgrade\r\nUpgrade: {UPGRADE}"
    stream.write(f"{head}\r\n\r\n".encode())
    try:
        reply = await stream.read_until(b"\r\n\r\n", max_bytes=MAX_GREETING_BYTES)
    except OSError:
        if not isinstance(stream.error, UnsatisfiableReadError):
            raise
        reply = b""
    if not (offered := re.search(rb"\r\nUpgrade: (tilewright/\d+)\r\n", reply)):
        raise LinkError("version", "what listens there is not a Tilewright tracker")
    if (version := offered[1].decode()) != UPGRADE:
        raise LinkError("version", f"it speaks version {version}, and this end {UPGRADE}")
