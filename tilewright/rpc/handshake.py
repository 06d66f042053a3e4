"""Each end shows that it holds the token, which itself never travels.

The listener must show it too: whoever a server dials can run code on it, and on loopback any user
of the machine can listen on a free port.
"""

import hmac
import secrets
from typing import TypeVar

from tilewright.rpc.credentials import VARIABLE, Token
from tilewright.rpc.messages import Message
from tilewright.rpc.protocol import Challenge, Goodbye, Hello, LinkError, Welcome, unexpected
from tilewright.rpc.socket_link import SocketLink
from tilewright.rpc.tables import printable

HANDSHAKE_SECONDS = 20
_Expected = TypeVar("_Expected", bound=Message)


async def admit(link: SocketLink, token: Token, heartbeat: float) -> None:
    """The listener's half."""
    challenge = secrets.token_bytes(32)
    link.send(Challenge(challenge))
    hello = await _expect(link, Hello)
    if not hmac.compare_digest(hello.proof, token.proof("dialler", challenge, hello.nonce)):
        raise LinkError(
            "token",
            f"the token is wrong: set {VARIABLE} to what `tilewright token` prints for the tracker",
        )
    link.send(Welcome(token.proof("listener", challenge, hello.nonce), heartbeat))
    link.trust(heartbeat)


async def introduce(link: SocketLink, token: Token) -> None:
    """The dialler's half."""
    challenge, nonce = (await _expect(link, Challenge)).nonce, secrets.token_bytes(32)
    link.send(Hello(nonce, token.proof("dialler", challenge, nonce)))
    welcome = await _expect(link, Welcome)
    if not hmac.compare_digest(welcome.proof, token.proof("listener", challenge, nonce)):
        raise LinkError("token", "what listens there does not hold the token")
    link.trust(welcome.heartbeat)


async def _expect(link: SocketLink, kind: type[_Expected]) -> _Expected:
    message = await link.read()
    if isinstance(message, kind):
        return message
    if kind is Welcome and isinstance(message, Goodbye):
        raise LinkError(message.cause, printable(message.message))  # anyone may have sent it
    raise unexpected(message)
