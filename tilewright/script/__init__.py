"""Writing TIR in TVMScript's syntax: `from tilewright.script import ir as I, tir as T`."""

from tilewright.script import ir, tir
from tilewright.script import tir as tirx
from tilewright.script.ir import ir_module
from tilewright.script.text import from_source

__all__ = ["from_source", "ir", "ir_module", "tir", "tirx"]
