"""A compilation's stages as text."""

from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilewright.driver.compiling import Compilation


class Stage(StrEnum):
    GRAPH = "graph"
    TIR = "tir"
    TRACE = "trace"
    SCHEDULED = "scheduled"
    LOWERED = "lowered"
    LLVM = "llvm"
    ASM = "asm"


def show_stage(compilation: "Compilation", stage: Stage) -> str:
    """The stages that have a function for each kernel are Python, with the kernels' names."""
    if stage is Stage.GRAPH:
        return str(compilation.workload.graph)
    if stage in (Stage.LLVM, Stage.ASM):
        return (
            compilation.native.llvm_ir() if stage is Stage.LLVM else compilation.native.assembly()
        )
    parts = []
    for task, chosen in compilation.selections.items():
        if stage is Stage.TRACE:
            text = chosen.schedule.trace.as_python().replace("apply_trace", task.name, 1)
        else:
            func = chosen.kernel.func if stage is Stage.TIR else chosen.schedule.func
            func = compilation.lowered[task.name] if stage is Stage.LOWERED else func
            text = replace(func, name=task.name).script()
        heading = f"# {chosen.kernel.variant}, {chosen.origin} schedule, calls: {task.calls}"
        parts.append(f"{heading}\n{text.strip()}")
    return "\n\n\n".join(parts)
