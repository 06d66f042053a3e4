"""A link over an authenticated connection, with heartbeats."""

import asyncio
import socket
import ssl
import struct
from contextlib import suppress

import msgspec
from tornado.iostream import IOStream, SSLIOStream, StreamBufferFullError

from tilewright.rpc.link import Link
from tilewright.rpc.messages import Message
from tilewright.rpc.protocol import MAX_MESSAGE_BYTES, Heartbeat, LinkError, decode

LENGTH = struct.Struct(">I")
MISSED_HEARTBEATS = 5
MAX_BACKLOG_BYTES = 256 << 20  # written to a peer, and not yet taken
FRAMES_PER_TURN = 32  # after which a busy link lets the others run

RECORD_BYTES = 16 << 10  # the most that one read of TLS gives
_encode_into = msgspec.msgpack.Encoder().encode_into


class _SecureStream(SSLIOStream):
    def close_fd(self) -> None:
        # From Python 3.13, a failed write leaves its error in OpenSSL's queue, which is the whole
        # thread's: each other connection's next read would fail with it. A new session empties it.
        self.socket.context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), self.socket.server_side)
        super().close_fd()


def secured(connection: socket.socket, context: ssl.SSLContext) -> SSLIOStream:
    """Either end of a connection, with its handshake begun."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listening = context.protocol == ssl.PROTOCOL_TLS_SERVER
    wrapped = context.wrap_socket(connection, listening, do_handshake_on_connect=False)
    # Without `ssl_options` it would load the system's authorities.
    return _SecureStream(wrapped, ssl_options=context, read_chunk_size=RECORD_BYTES)


class SocketLink(Link):
    """Each message goes after its length, which is checked before any of it is kept."""

    def __init__(self, stream: IOStream, peer: str, heartbeat: float) -> None:
        super().__init__(peer)
        self._stream = stream
        self._frames = self._silent_beats = 0
        self._pulse: asyncio.TimerHandle | None = None
        stream.max_write_buffer_size = MAX_BACKLOG_BYTES
        self._beat(heartbeat)

    def _beat(self, interval: float) -> None:
        # Beats are counted, not seconds, so an end that was itself suspended blames nobody.
        self._silent_beats += 1
        if self._silent_beats > MISSED_HEARTBEATS:
            self.close(LinkError("silent", f"no heartbeat for {MISSED_HEARTBEATS * interval:g} s"))
        elif self.error is None:
            self._pulse = asyncio.get_running_loop().call_later(interval, self._beat, interval)
            self.send(Heartbeat())

    def send(self, message: Message) -> None:
        _encode_into(message, frame := bytearray(), LENGTH.size)
        LENGTH.pack_into(frame, 0, len(frame) - LENGTH.size)
        try:
            with suppress(OSError):
                self._stream.write(memoryview(frame))
        except StreamBufferFullError:
            self.close(LinkError("backlog", "the other end does not read what it is sent"))

    async def _next(self) -> Message:
        self._frames += 1
        if self._frames % FRAMES_PER_TURN == 0:
            await asyncio.sleep(0)
        try:
            (size,) = LENGTH.unpack(await self._stream.read_bytes(LENGTH.size))
            if size > MAX_MESSAGE_BYTES:
                problem = f"a message of {size} bytes is over the limit of {MAX_MESSAGE_BYTES}"
                raise LinkError("oversized", problem)
            data = await self._stream.read_bytes(size)
        except OSError as error:
            raise LinkError("connection", "the connection was lost") from error
        self._silent_beats = 0
        return decode(data)

    def _hang_up(self) -> None:
        if self._pulse:
            self._pulse.cancel()
        self._stream.close()
