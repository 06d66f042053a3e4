"""Compiling a model's functions while the later ones are still being lowered."""

from collections.abc import Mapping
from concurrent.futures import Executor, Future

from tilewright.codegen.builder import ModuleText
from tilewright.codegen.function import emit_entry, emit_function
from tilewright.codegen.linking import Binding, join_objects
from tilewright.codegen.native import NativeCode
from tilewright.runtime.abi import entry_symbol
from tilewright.target import Target
from tilewright.tir import PrimFunc

BATCH_CHARACTERS = 30_000  # of LLVM's text: enough to outweigh the cost of starting on a module


class ObjectWriter:
    """One object file, which LLVM compiles in batches on the thread `other`, without the GIL.

    The code is that of one module, since `NativeCode` tidies each function by itself.
    """

    def __init__(self, target: Target, other: Executor) -> None:
        self._other, self._batch = other, ModuleText(target)
        self._objects: list[Future[bytes]] = []

    def add(self, name: str, func: PrimFunc) -> None:
        emit_function(self._batch, name, func, "hidden")
        if sum(map(len, self._batch.definitions)) >= BATCH_CHARACTERS:
            self._submit()

    def finish(self, entries: Mapping[str, PrimFunc]) -> Future[bytes]:
        """The object file, with these functions too, which Python can call."""
        for name, func in entries.items():
            emit_function(self._batch, name, func, "internal")
            emit_entry(self._batch, name, func)
        self._submit()
        public = {symbol: (symbol, Binding.GLOBAL) for symbol in map(entry_symbol, entries)}
        return self._other.submit(
            lambda: join_objects([("", each.result()) for each in self._objects], public)
        )

    def _submit(self) -> None:
        target = self._batch.target
        self._objects.append(self._other.submit(NativeCode(str(self._batch), target).object_file))
        self._batch = ModuleText(target)
