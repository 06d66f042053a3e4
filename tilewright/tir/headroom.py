"""Python's settings while the compiler works: for its stack, its collector and its threads."""

import gc
import sys
import threading
from contextlib import ContextDecorator

from tilewright.errors import ProgramError

DEPTH = 1000  # levels of statements and expressions that every pass can descend
FRAMES_PER_LEVEL = 10
GC_THRESHOLD = 100_000  # passes make short-lived nodes, which counting references frees
SWITCH_SECONDS = 1e-4  # the thread that runs LLVM waits this long for the GIL after each call


class _Headroom(ContextDecorator):
    """The settings belong to the process, so the last thread to leave puts them back."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._inside = 0

    def __enter__(self) -> None:
        with self._turn:
            if not self._inside:
                self._frames, self._thresholds = sys.getrecursionlimit(), gc.get_threshold()
                self._switch_seconds = sys.getswitchinterval()
                sys.setrecursionlimit(self._frames + DEPTH * FRAMES_PER_LEVEL)
                sys.setswitchinterval(SWITCH_SECONDS)
                gc.set_threshold(GC_THRESHOLD)
            self._inside += 1

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._turn:
            self._inside -= 1
            if not self._inside:
                sys.setrecursionlimit(self._frames)
                sys.setswitchinterval(self._switch_seconds)
                gc.set_threshold(*self._thresholds)
        if isinstance(error, RecursionError):
            raise ProgramError(
                f"the program nests over {DEPTH:,} deep, counting each operator of an expression "
                "and each loop, branch, binding and allocation around it"
            ) from None


headroom = _Headroom()
