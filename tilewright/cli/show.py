"""A compilation's stages as text."""

from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING

import tilewright as tw
from tilewright.errors import ArgumentError
from tilewright.runtime.model import Model
from tilewright.target import Target

if TYPE_CHECKING:
    from tilewright.driver.compiling import Compilation
    from tilewright.schedule import Schedule
    from tilewright.tir import PrimFunc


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
        heading = _heading(chosen.kernel.variant, chosen.origin, task.calls)
        target = compilation.workload.context.target
        parts.append(
            heading + _kernel(task.name, chosen.kernel.func, chosen.schedule, target, stage)
        )
    return "\n\n\n".join(parts)


def show_stored(model: Model, stage: Stage) -> str:
    """The same from the IR that a module keeps."""
    if stage in (Stage.LLVM, Stage.ASM):
        raise ArgumentError(f"a module keeps no {stage}; show the ONNX file that it came from")
    stored, parts = tw.stored_ir(model), []
    if stage is Stage.GRAPH:
        return stored.graph
    for name, kernel in stored.kernels.items():
        steps = [step for step in model.info.steps if step.kernel == name]
        text = _kernel(name, kernel.func, kernel.schedule(), model.manifest.target, stage)
        parts.append(_heading(steps[0].variant, steps[0].origin, len(steps)) + text)
    return "\n\n\n".join(parts)


def _heading(variant: str, origin: str, calls: int) -> str:
    return f"# {variant}, {origin} schedule, calls: {calls}\n"


def _kernel(name: str, func: "PrimFunc", sch: "Schedule", target: Target, stage: Stage) -> str:
    from tilewright.lower import lower_func

    if stage is Stage.TRACE:
        return sch.trace.as_python().replace("apply_trace", name, 1).strip()
    if stage is not Stage.TIR:
        func = lower_func(sch.func, target) if stage is Stage.LOWERED else sch.func
    return replace(func, name=name).script().strip()
