"""What gets tuned."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tilewright import tir
from tilewright.runtime.arrays import Array
from tilewright.schedule import Schedule, Trace
from tilewright.tir.index_map import IndexMap
from tilewright.tuner.estimate import kernel_cycles
from tilewright.tuner.stages import Context

TraceJSON = list[Any]


@dataclass(eq=False)
class Kernel:
    """One algorithm for a task: an unscheduled function, and the values of its constants."""

    variant: str
    func: tir.PrimFunc
    context: Context
    constants: Mapping[int, Callable[[], Array]] = field(default_factory=dict)  # by parameter

    @cached_property
    def digest(self) -> str:
        return tir.digest(self.func)

    @cached_property
    def estimate(self) -> float:
        return kernel_cycles(self.func, self.context)

    def __getstate__(self) -> dict[str, Any]:
        """Builders in other processes need no weights."""
        return {**vars(self), "constants": {}}

    def replay(self, trace: TraceJSON) -> Schedule:
        sch = Schedule(self.func)
        Trace.from_json(trace).apply_to_schedule(sch)
        return sch


@dataclass(eq=False)
class Task:
    """Kernels that compute the same thing, of which the fastest will be used `calls` times."""

    name: str
    kernels: list[Kernel]
    calls: int = 1


def packed(array: Array, layouts: Iterable[IndexMap]) -> Array:
    """A constant, laid out as a schedule wants it."""
    for layout in layouts:
        array = layout.pack(array)
    return array
