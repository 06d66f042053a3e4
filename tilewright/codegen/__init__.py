"""From lowered TIR to LLVM IR, and on to machine code."""

from tilewright.codegen.function import emit_module
from tilewright.codegen.native import NativeCode

__all__ = ["NativeCode", "emit_module"]
