"""Putting object files into this process."""

import ctypes
import itertools
import os
from collections.abc import Callable, Iterable
from functools import cache
from importlib.resources import files
from string import Template
from typing import Any

import llvmlite.binding as llvm

from tilewright.errors import ExecutionError, ModelError
from tilewright.runtime.abi import PARALLEL_FOR, RESERVE, entry_symbol
from tilewright.target import Target, host

# How each architecture pauses in a busy wait, and how many pauses make about a millisecond.
_BUSY_WAITS = {
    "x86_64": ("call void @llvm.x86.sse2.pause()", 40_000),
    "aarch64": ("call void @llvm.aarch64.isb(i32 15)", 60_000),
}
Entry = Callable[[int, object], None]  # called with a thread count and slots
_Native = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p)  # releases the GIL
_library_numbers = itertools.count()


@cache
def target_machine(target: Target) -> llvm.TargetMachine:
    if target.architecture == host().architecture:  # the others' code then stays out of memory
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    # Naming the CPU would imply features that a virtual machine may have turned off.
    return llvm.Target.from_triple(target.triple).create_target_machine(
        features=",".join(f"+{feature}" for feature in target.features),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


@cache
def _engine() -> tuple[Any, dict[str, int]]:
    """The JIT, and the addresses of the support functions in it."""
    machine = target_machine(host())
    pause, spins = _BUSY_WAITS.get(host().architecture, ("", 1_000_000))
    text = Template(files(__package__).joinpath("support.ll").read_text())
    module = llvm.parse_assembly(text.substitute(pause=pause, spins=spins))
    module.triple = host().triple
    engine = llvm.create_lljit_compiler(use_jit_link=True)
    support = _link(
        engine, machine.emit_object(module), [PARALLEL_FOR, RESERVE, "tilewright_reset"], {}
    )
    # Workers run this code until the process ends, so neither may ever be collected.
    for permanent in (engine, support):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(permanent))
    reset = ctypes.PYFUNCTYPE(None)(support["tilewright_reset"])
    reset()
    os.register_at_fork(after_in_child=reset)
    return engine, {name: support[name] for name in (PARALLEL_FOR, RESERVE)}


def _link(engine: Any, code: bytes, exports: Iterable[str], imports: dict[str, int]) -> Any:
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    return builder.link(engine, f"library{next(_library_numbers)}")


class Library:
    """Loaded machine code, which is unloaded when this and its entry points are collected."""

    def __init__(self, code: bytes, target: Target, entries: Iterable[str]) -> None:
        if missing := host().lacks(target):
            raise ModelError(
                f"this code was compiled for a CPU with {', '.join(missing)}, which this one lacks"
            )
        engine, support = _engine()
        try:
            self._loaded = _link(engine, code, map(entry_symbol, entries), support)
        except RuntimeError as error:
            raise ModelError(f"cannot load the compiled code: {error}") from error

    def entry(self, name: str) -> Entry:
        """An entry point, which raises the failures that the code reports."""
        native = _Native(self._loaded[entry_symbol(name)])

        def call(threads: int, slots: object, _keep_loaded: Library = self) -> None:
            if (message := native(threads, slots)) is not None:
                raise ExecutionError(message.decode(errors="replace"))

        return call
