"""Reductions along rows, as in a softmax or a normalization: a block of threads for each row."""

import math

from tilewright.errors import ScheduleError
from tilewright.schedule import BlockRV, LoopRV, Schedule
from tilewright.tir import AxisKind
from tilewright.tir.threads import BLOCK, THREAD, WARP
from tilewright.tuner.gpu.binding import (
    gpu_of,
    loops_inside,
    over_threads,
    spatial_first,
    unbound_stages,
    unroll_short,
)
from tilewright.tuner.rules.nest import choose, handles, loops_of
from tilewright.tuner.stages import Context, Stage

CELLS_PER_THREAD = 4
UNROLLED_ROUNDS = 16  # unrolled, a thread's cells of a row stay in its registers
MAX_GROWTH = 4  # times the work of the reduction, in a stage that joins it


def fuse_rows(sch: Schedule, context: Context) -> None:
    """Every stage that works on the same rows joins the first reduction, in one kernel."""
    for name in [stage.name for stage in unbound_stages(sch, context) if _runs_along_rows(stage)]:
        waiting = unbound_stages(sch, context)
        for stage in (stage for stage in waiting if stage.name == name):
            with sch.attempt():
                _fuse(sch, stage, waiting)


def _runs_along_rows(stage: Stage) -> bool:
    """Whether neighbouring threads would read neighbouring cells, or have nothing else to share."""
    if not stage.reduced or stage.ordered or len(stage.stores) > 1:
        return False
    axis, length = stage.reduced[-1], stage.count(stage.reduced)
    largest = sorted(stage.loads, key=lambda load: stage.context.bytes_of(load.buffer))[-1:]
    adjacent = any(axis in index.vars for load in largest for index in load.indices[-1:])
    return length >= WARP and (adjacent or stage.count(stage.spatial) < WARP)


def _fuse(sch: Schedule, first: Stage, waiting: list[Stage]) -> None:
    block, gpu = sch.get_block(first.name), gpu_of(first.context)
    rows, rest = spatial_first(sch, block, handles(*loops_of(sch, block, first)))
    rows = rows or [sch.add_unit_loop(rest[0])]
    members, most = {first: block}, MAX_GROWTH * math.prod(first.extents.values())
    others = [x for x in waiting if x is not first and math.prod(x.extents.values()) <= most]
    for stage in others:
        if any(stage.reads(member) for member in members):
            with sch.attempt():
                sch.reverse_compute_at(joining := sch.get_block(stage.name), rows[-1])
                _require_whole_reductions(sch, joining, rows)
                members[stage] = joining
    for stage in reversed(others):
        if stage not in members and not stage.reduced and any(x.reads(stage) for x in members):
            with sch.attempt():
                sch.compute_at(joining := sch.get_block(stage.name), rows[-1])
                members[stage] = joining

    for place, loop in enumerate(reversed(rows)):
        sch.bind(loop, f"{BLOCK}.{'xyz'[min(place, 2)]}")
    ideal = first.count(first.reduced) / CELLS_PER_THREAD
    ideal = min(ideal, 256 if first.count(first.spatial) >= gpu.multiprocessors else gpu.threads)
    sizes = [size for size in (32, 64, 128, 256, 512, 1024) if size <= gpu.threads]
    costs = {size: 1 + 0.05 * abs(math.log2(size / ideal)) for size in sizes}
    threads = choose(sch, costs, first.knob("threads"))
    for member in members.values():
        with sch.attempt():
            spatial, rest = spatial_first(sch, member, loops_inside(sch, member, rows[-1]))
            if loops := spatial or rest:
                rounds = over_threads(sch, loops, threads, f"{THREAD}.x")
                unroll_short(sch, [rounds], UNROLLED_ROUNDS)


def _require_whole_reductions(sch: Schedule, block: BlockRV, rows: list[LoopRV]) -> None:
    variables = {sch.get(loop).var for loop in rows}
    for axis in sch.get(block).axes:
        if axis.kind is not AxisKind.SPATIAL and axis.value.vars & variables:
            raise ScheduleError("it reduces across the rows")
