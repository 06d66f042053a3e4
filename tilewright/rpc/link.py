"""Messages between two ends, and the kind of link that stays within one process."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from tilewright.rpc.messages import Message
from tilewright.rpc.protocol import MAX_TEXT, Goodbye, Heartbeat, LinkError


class Link(ABC):
    """One end. Sending never waits or fails: `receive` is what tells that the link has ended."""

    def __init__(self, peer: str) -> None:
        self.peer = peer
        self.error: LinkError | None = None

    @abstractmethod
    def send(self, message: Message) -> None: ...

    @abstractmethod
    async def _next(self) -> Message: ...

    @abstractmethod
    def _hang_up(self) -> None: ...

    async def receive(self) -> Message:
        try:
            while self.error is None:
                message = await self._next()
                if isinstance(message, Goodbye):
                    raise LinkError(message.cause, message.message)
                if self.error is None and not isinstance(message, Heartbeat):
                    return message
        except LinkError as error:
            self.close(error)
        assert self.error
        raise self.error

    def close(self, error: LinkError) -> None:
        """End the link, and tell the peer why."""
        if self.error is None:
            self.error = error
            self.send(Goodbye(error.cause, error.message[:MAX_TEXT]))
            self._hang_up()

    @contextmanager
    def closing(self) -> Iterator[None]:
        """End the link after a block. A `LinkError` in the block is the reason, and stops there."""
        try:
            yield
        except LinkError as error:
            self.close(error)
        finally:
            self.close(LinkError("closed", "the other end closed the connection"))


Dial: TypeAlias = Callable[[], Awaitable[Link]]


class MemoryLink(Link):
    def __init__(self, inbox: asyncio.Queue[Message], outbox: asyncio.Queue[Message]) -> None:
        super().__init__("this process")
        self._inbox, self._outbox = inbox, outbox

    @classmethod
    def pair(cls) -> tuple[Link, Link]:
        there: asyncio.Queue[Message] = asyncio.Queue()
        back: asyncio.Queue[Message] = asyncio.Queue()
        return cls(there, back), cls(back, there)

    def send(self, message: Message) -> None:
        self._outbox.put_nowait(message)

    async def _next(self) -> Message:
        return await self._inbox.get()

    def _hang_up(self) -> None:
        self._inbox.put_nowait(Heartbeat())  # wakes whoever waits in `receive`
