"""What gets tuned."""

import hashlib
import math
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from tilewright import tir
from tilewright.errors import ArgumentError
from tilewright.runtime.arrays import Array
from tilewright.schedule import Schedule, Trace
from tilewright.tir import Expr, dtypes
from tilewright.tir.dependence import touches
from tilewright.tir.expr import ZERO
from tilewright.tir.headroom import headroom
from tilewright.tir.index_map import IndexMap
from tilewright.tir.intrinsics import minimum, product
from tilewright.tuner.records import TraceJSON
from tilewright.tuner.rules.estimate import kernel_cycles
from tilewright.tuner.rules.inlining import find_blocks
from tilewright.tuner.space import Rule, generate
from tilewright.tuner.stages import Context, Stage, stages_of


@dataclass(eq=False)
class Kernel:
    """One algorithm for a task: an unscheduled function, and the values of its constants."""

    variant: str
    func: tir.PrimFunc
    context: Context
    constants: Mapping[int, Callable[[], Array]] = field(default_factory=dict)  # by parameter
    rules: Sequence[Rule] | None = None  # a user's space, in place of the target's
    hand_written: bool = False  # so its candidates are compiled as `build` will compile the winner

    @cached_property
    def digest(self) -> str:
        return tir.digest(self.func)

    def in_blocks(self) -> Schedule:
        """The function with blocks, even if it was written as plain loops."""
        return generate(self.func, self.context, rules=[find_blocks])

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_of(self.in_blocks().func, self.context)

    @cached_property
    def estimate(self) -> float:
        return kernel_cycles(self.func, self.stages, self.context)

    @cached_property
    def work(self) -> tuple[Expr, Expr]:
        """Operations and bytes. Of a table that is looked up, only the cells read count."""
        size: Expr = ZERO
        for buffer in self.func.buffers:
            users = [stage for stage in self.stages if touches(stage.block, buffer)]
            steps = (product(axis.extent for axis in x.block.axes) * x.repeats for x in users)
            cells = product(buffer.shape)  # all of them, if only looser code touches it
            size += (minimum(cells, sum(steps, ZERO)) if users else cells) * dtypes.itemsize(
                buffer.dtype
            )
        return sum((stage.flops * stage.repeats for stage in self.stages), ZERO), size

    @cached_property
    def _heaviest(self) -> Stage | None:
        return max(self.stages, key=lambda s: (s.is_product, s.cycles), default=None)

    @cached_property
    def family(self) -> str:
        """Equal for kernels whose heaviest stages index their operands alike."""
        if (stage := self._heaviest) is None:
            return self.digest
        pattern = [
            (load.dtype, [[axis in index.vars for axis in stage.extents] for index in load.indices])
            for load in (stage.cell, *stage.loads)
        ]
        reductions = sum(bool(other.reduced) for other in self.stages)
        return text_hash(repr((self.variant, stage.name, pattern, reductions)))

    @cached_property
    def extents(self) -> tuple[int, ...]:
        return tuple(self._heaviest.extents.values()) if self._heaviest else ()

    def distance(self, extents: Sequence[int]) -> float:
        """How many doublings lie between our extents and those of a relative."""
        return sum(abs(math.log2(a / b)) for a, b in zip(self.extents, extents, strict=False))

    def replay(self, trace: TraceJSON) -> Schedule:
        sch = Schedule(self.func)
        Trace.from_json(trace).apply_to_schedule(sch)
        return sch

    @cached_property
    @headroom
    def _pickled(self) -> bytes:
        import cloudpickle

        fields: object = (self.variant, self.func, self.context, {}, self.rules, self.hand_written)
        try:
            return bytes(cloudpickle.dumps(fields))
        except (pickle.PicklingError, TypeError) as error:
            raise ArgumentError(f"the space cannot be sent to the builders: {error}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        """A builder needs no weights, and keeps each kernel, so that analyses are remembered."""
        return _unpickled, (self._pickled,)


@lru_cache(maxsize=256)
def _unpickled(data: bytes) -> Kernel:
    return Kernel(*pickle.loads(data))


@dataclass(eq=False)
class Task:
    """Kernels that compute the same thing, of which the fastest will be used `calls` times."""

    name: str
    kernels: list[Kernel]
    calls: int = 1

    @property
    def default(self) -> Kernel:
        """The variant that is used without tuning."""
        if len(self.kernels) == 1:
            return self.kernels[0]
        return min(self.kernels, key=lambda kernel: kernel.estimate)

    def kernel(self, digest: str) -> Kernel:
        return next(kernel for kernel in self.kernels if kernel.digest == digest)


def text_hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def packed(array: Array, layouts: Iterable[IndexMap]) -> Array:
    """A constant, laid out as a schedule wants it."""
    for layout in layouts:
        array = layout.pack(array)
    return array
