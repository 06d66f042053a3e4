"""A tracker or a server as a process: it logs, and ends cleanly when it is told to."""

import asyncio
import logging
import signal
import sys
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial

from tilewright.rpc.addresses import Address
from tilewright.rpc.credentials import VARIABLE, Token, join_token, load_token
from tilewright.rpc.dialling import dial
from tilewright.rpc.farm import attach
from tilewright.rpc.listening import Listener, listen
from tilewright.rpc.protocol import checked_seconds
from tilewright.rpc.server import Server
from tilewright.rpc.tracker import Tracker


def run_tracker(address: Address, max_lease: float, heartbeat: float) -> None:
    tracker, token = Tracker(checked_seconds(max_lease, "--max-lease")), load_token()
    checked_seconds(heartbeat, "--heartbeat")

    async def track() -> None:
        async with listen(tracker, address, token, heartbeat) as listener:
            _announce(listener, token)
            await asyncio.Future()

    _until_stopped(track())


def run_server(server: Server, address: Address, listening: bool) -> None:
    """A server that listens is the one device of a tracker of its own."""
    token = load_token()

    async def serve_directly() -> None:
        await attach(server, tracker := Tracker())
        async with listen(tracker, address, token) as listener:
            _announce(listener, token)
            await asyncio.Future()

    _until_stopped(serve_directly() if listening else server.run(partial(dial, address, token)))


def _announce(listener: Listener, token: Token) -> None:
    lines = [f"listening on {listener.address}"]
    if listener.exposed:
        # Anything but a terminal may be a log.
        how = "what `tilewright token` prints here"
        shown = join_token(token).reveal() if sys.stdout.isatty() else f"<{how}>"
        lines.append(f"on other machines: export {VARIABLE}={shown}")
    scheme = "https" if listener.exposed else "http"
    lines.append(f"status page, with the token as its password: {scheme}://{listener.address}/")
    print("\n".join(lines), flush=True)


def _until_stopped(work: Coroutine[None, None, None]) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("tilewright").setLevel(logging.INFO)
    logging.getLogger("tornado.general").setLevel(logging.ERROR)  # it quotes what strangers send

    async def main() -> None:
        task = asyncio.create_task(work)
        for each in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(each, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    asyncio.run(main())
