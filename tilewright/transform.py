"""The passes of lowering by name, to run one at a time: `transform.LowerOpaqueBlock()(mod)`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright.lower import PASSES, Instrument, Pass, PassContext, PassTimer, PrintAfterAll
from tilewright.target import Target
from tilewright.tir import Block, IRModule, PrimFunc, find_all, verify

__all__ = ["Instrument", "PassContext", "PassTimer", "PrintAfterAll"]

_BY_NAME = {step.name: step for step in PASSES}


def _with_prerequisites(step: Pass, func: PrimFunc) -> list[Pass]:
    """`step`, after the passes without which it would misread `func`."""
    names = []
    if find_all(func.body, Block):
        names += ["BindBlockAxes", "LowerOpaqueBlock"] if step.phase > 1 else ["BindBlockAxes"]
    if step.name == "VectorizeLoops":
        names.append("FitVectors")
    return [*(_BY_NAME[name] for name in names if name != step.name), step]


def _run(step: Pass, target: Target | str | None, program: PrimFunc | IRModule) -> Any:
    """A function for a function, and a module for a module."""
    verify(program)
    if isinstance(program, IRModule):
        return IRModule({name: _run(step, target, func) for name, func in program.items()})
    for each in _with_prerequisites(step, program):
        program = each(program, target)
    return program


def __getattr__(name: str) -> Callable[..., Callable[[PrimFunc | IRModule], Any]]:
    if name not in _BY_NAME:
        raise AttributeError(f"there is no pass {name!r}; the passes are {', '.join(_BY_NAME)}")
    return lambda target=None: partial(_run, _BY_NAME[name], target)


def __dir__() -> list[str]:
    return [*__all__, *_BY_NAME]
