"""The loops around one stage, and the choices made about them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.schedule import BlockRV, LoopRV, Schedule
from tilewright.tir import Const, Var
from tilewright.tuner.stages import Stage

PARALLEL_CYCLES = 8000  # less work than this is not worth waking another thread
MAX_OPTIONS = 12
SHARPNESS = 12  # an option that is estimated 6% slower is sampled half as often


@dataclass(frozen=True)
class Loop:
    """One of a stage's own loops."""

    handle: LoopRV
    axes: frozenset[Var]  # the stage's axes that it drives
    extent: int  # typical, unless it is static
    static: bool


@dataclass
class Nest:
    """A stage after tiling: where its neighbours can join it, and what is left to do after that."""

    parallel: list[LoopRV] = field(default_factory=list)
    for_producers: LoopRV | None = None
    for_windows: LoopRV | None = None  # for producers whose neighbouring cells are read too
    for_consumers: LoopRV | None = None
    over_rows: LoopRV | None = None  # a loop of which each step takes whole rows
    unrolled: list[LoopRV] = field(default_factory=list)
    vectorized: LoopRV | None = None
    first_reduction: LoopRV | None = None
    prefetches: list[tuple[LoopRV, list[int]]] = field(default_factory=list)


def own_loops(sch: Schedule, handles: Sequence[LoopRV], block: BlockRV, stage: Stage) -> list[Loop]:
    """Describe the loops in `handles` that run more than once."""
    bindings = list(zip(stage.block.axes, sch.block(block).node.axes, strict=True))
    loops = []
    for handle in handles:
        loop = sch.get(handle)
        axes = frozenset(axis.var for axis, bound in bindings if loop.var in bound.value.vars)
        static, extent = isinstance(loop.extent, Const), stage.context.typical(loop.extent)
        if extent > 1 or not static:
            loops.append(Loop(handle, axes, extent, static))
    return loops


def loops_of(sch: Schedule, block: BlockRV, stage: Stage) -> list[Loop]:
    """The loops of a stage that has not moved, but for those that it shares with others."""
    shared = {loop.var for loop in stage.outer_loops}
    found = [handle for handle in sch.get_loops(block) if sch.get(handle).var not in shared]
    return own_loops(sch, found, block, stage)


def cut(sch: Schedule, loop: Loop, size: int) -> tuple[Loop | None, Loop | None]:
    """`loop` as an outer loop over pieces of `size` steps, leaving out a loop of one step."""
    if size == 1:
        return loop, None
    if loop.static and size >= loop.extent:
        return None, loop
    outer, inner = sch.split(loop.handle, factors=[None, size])
    return Loop(outer, loop.axes, -(-loop.extent // size), loop.static), Loop(
        inner, loop.axes, size, True
    )


def present(*loops: Loop | None) -> list[Loop]:
    return [loop for loop in loops if loop]


def handles(*loops: Loop | None) -> list[LoopRV]:
    return [loop.handle for loop in present(*loops)]


def unevenness(tasks: int, threads: int) -> float:
    """The busiest thread's work over an even share. Cores differ, so a part of a task is added."""
    return (-(-tasks // threads) + 0.25) * threads / tasks


def choose(sch: Schedule, costs: Mapping[Any, float], name: str) -> Any:
    """Sample one of the cheapest options. The cheapest of all is the default.

    A search knows the choice by `name`, also in other kernels.
    """
    options = sorted(costs, key=costs.__getitem__)[:MAX_OPTIONS]
    if len(options) == 1:
        return options[0]
    weights = [(costs[options[0]] / costs[option]) ** SHARPNESS + 0.01 for option in options]
    listed = [list(option) if isinstance(option, tuple) else option for option in options]
    shares = [round(weight / sum(weights), 3) for weight in weights]
    picked = sch.get(sch.sample_categorical(listed, shares, name=name))
    return options[listed.index(picked)]


def choose_each(
    sch: Schedule, costs: Mapping[tuple[Any, ...], float], names: Sequence[str]
) -> tuple[Any, ...]:
    """Sample a tuple part by part, so that a search can change one part and keep the others."""
    for place, name in enumerate(names):
        best: dict[Any, float] = {}
        for option, cost in costs.items():
            best[option[place]] = min(cost, best.get(option[place], cost))
        part = choose(sch, best, name)
        costs = {option: cost for option, cost in costs.items() if option[place] == part}
    return next(iter(costs))
