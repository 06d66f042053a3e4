"""An event loop on a thread of its own, so that links stay alive while their user computes."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import TypeVar

from tilewright.errors import RPCError

_Result = TypeVar("_Result")


class NoDevice(RPCError):
    """No device could be had in time. The job is not at fault."""


class Background:
    def __init__(self) -> None:
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        self._lock, self._closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._run, name="tilewright-rpc", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        # Leaving the runner cancels every task, which is how each lets go of what it holds.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())

    def call(self, coroutine: Coroutine[None, None, _Result]) -> _Result:
        """Wait for the result. If the wait is interrupted, the coroutine is cancelled."""
        with self._lock:
            if self._closed or not self._thread.is_alive():  # a fork leaves the thread behind
                coroutine.close()
                raise NoDevice("the connection to the devices is closed")
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        except CancelledError:
            raise NoDevice("the connection to the devices was closed") from None
        finally:
            future.cancel()

    def soon(self, action: Callable[[], object]) -> None:
        """Do something on the loop, if it still runs. A finalizer may call this."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(action)

    def stop(self) -> None:
        self.soon(self._stopping.set)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self.stop()
        self._thread.join()
