"""Planning one arena for a program's intermediate values."""

from functools import reduce

from tilewright.graph.ir import Value
from tilewright.graph.program import MemoryPlan, Program
from tilewright.ops.sizes import cell_count, simplify
from tilewright.runtime.abi import ALIGNMENT
from tilewright.tir import dtypes
from tilewright.tir.expr import TRUE, ZERO, Expr
from tilewright.tir.intrinsics import ceildiv, maximum


class _Slot:
    """A stretch of the arena that values take in turn. It is as large as the largest of `sizes`."""

    def __init__(self) -> None:
        self.sizes: list[Expr] = []

    def holds(self, size: Expr) -> bool:
        return any(simplify(size <= known) is TRUE for known in self.sizes)

    def grow(self, size: Expr) -> None:
        if not self.holds(size):
            self.sizes = [*(s for s in self.sizes if simplify(s <= size) is not TRUE), size]


def _choose(free: list[_Slot], size: Expr) -> _Slot:
    """A slot of just this size, else a larger, else one to grow. The first listed is warmest."""
    if roomy := [slot for slot in free if slot.holds(size)]:
        return next((slot for slot in roomy if size in slot.sizes), roomy[0])
    return reduce(lambda a, b: a if a.holds(b.sizes[-1]) else b, free) if free else _Slot()


def plan_memory(program: Program) -> MemoryPlan:
    """Give each intermediate value a slot that is free from its wave to its last reader's."""
    waves = [[step.variants[0].arguments for step in wave] for wave in program.waves()]
    last_use = {x: place for place, calls in enumerate(waves) for call in calls for x in call}
    outputs = {value for _, value in program.outputs}
    slots: dict[Value, _Slot] = {}
    free: list[_Slot] = []  # the latest first
    for place, calls in enumerate(waves):
        for value in (call[-1] for call in calls if call[-1] not in outputs):
            raw = cell_count([*value.shape, dtypes.itemsize(value.dtype)])
            size = simplify(ceildiv(raw, ALIGNMENT) * ALIGNMENT)
            slot = _choose(free, size)
            slot.grow(size)
            slots[value] = slot
            free = [other for other in free if other is not slot]
        used = dict.fromkeys(x for call in calls for x in call)
        free = [slots[x] for x in used if x in slots and last_use[x] == place] + free
    starts: dict[_Slot, Expr] = {}
    total: Expr = ZERO
    for slot in dict.fromkeys(slots.values()):
        starts[slot], total = total, simplify(total + reduce(maximum, slot.sizes))
    return MemoryPlan({value: starts[slot] for value, slot in slots.items()}, total)
