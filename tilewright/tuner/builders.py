"""The processes that make and compile candidates side by side, since LLVM has one global lock."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Future, wait
from typing import Self, TypeVar

from loky import ProcessPoolExecutor

from tilewright.errors import Error
from tilewright.rpc.messages import Failed
from tilewright.rpc.worker import exit_with_parent
from tilewright.tuner.candidates import start_builder

BUILD_SECONDS = 60
_Result = TypeVar("_Result")


class OutOfTime(Exception):
    """The deadline passed in the middle of some work, which is no fault of that work."""


class Builders:
    """A pool of processes, in which a call that raises, dies or hangs costs only itself."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        self._submit(int)  # the processes start now, while the caller does something else
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def run(
        self, calls: Sequence[Callable[[], _Result]], deadline: float
    ) -> list[_Result | Failed]:
        """What each call gives. Raises `OutOfTime` at `deadline`, on the monotonic clock."""
        futures = [self._submit(call) for call in calls]
        left = deadline - time.monotonic()
        finished, late = wait(futures, min(left, BUILD_SECONDS))
        broken = {each for each in finished if isinstance(each.exception(), BrokenExecutor)}
        if late or broken:
            self._stop()
        if late and left <= BUILD_SECONDS:
            raise OutOfTime
        results: list[_Result | Failed] = []
        for call, future in zip(calls, futures, strict=True):
            if future not in late | broken:
                results.append(_outcome(future))
            elif len(calls) > 1:
                results += self.run([call], deadline)  # alone, to find which one is to blame
            else:
                ending = f"was still at work after {BUILD_SECONDS} s" if late else "died"
                results.append(Failed("build", f"the compiler {ending}"))
        return results

    def _submit(self, call: Callable[[], _Result]) -> Future[_Result]:
        self._pool = self._pool or ProcessPoolExecutor(
            self._count,
            initializer=_start_process,
            initargs=(os.getpid(),),
            env={"OPENBLAS_NUM_THREADS": "1"},
        )
        future: Future[_Result] = Future()
        try:
            future = self._pool.submit(call)
        except BrokenExecutor as error:
            future.set_exception(error)
        return future

    def _stop(self) -> None:
        if self._pool:
            self._pool.shutdown(kill_workers=True)
        self._pool = None


def _outcome(future: Future[_Result]) -> _Result | Failed:
    if (error := future.exception()) is None:
        return future.result()
    return Failed("build", str(error) if isinstance(error, Error) else repr(error))


def _start_process(parent: int) -> None:
    exit_with_parent(parent)
    start_builder()
