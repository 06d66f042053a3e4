"""What the GPU's rules have in common."""

from collections.abc import Sequence

from tilewright.schedule import BlockRV, LoopRV, Schedule
from tilewright.target import GPU
from tilewright.tir import AxisKind, Const
from tilewright.tir.threads import is_bound
from tilewright.tuner.stages import Context, Stage, stages_of

RESIDENT_THREADS = 1024  # that one multiprocessor needs in order to hide its waits


def gpu_of(context: Context) -> GPU:
    assert context.target.gpu is not None
    return context.target.gpu


def unbound_stages(sch: Schedule, context: Context) -> list[Stage]:
    """The stages that no rule has given to blocks or threads yet."""
    stages = stages_of(sch.func, context)
    return [x for x in stages if x.is_free and not any(map(is_bound, x.outer_loops))]


def loops_inside(sch: Schedule, block: BlockRV | str, outer: LoopRV) -> list[LoopRV]:
    loops = sch.get_loops(block)
    return loops[[sch.get(loop).var for loop in loops].index(sch.get(outer).var) + 1 :]


def spatial_first(
    sch: Schedule, block: BlockRV, loops: Sequence[LoopRV]
) -> tuple[list[LoopRV], list[LoopRV]]:
    """Move outward the loops that only count a block's results. Returns those, and the rest."""
    axes = [axis for axis in sch.get(block).axes if axis.kind is not AxisKind.SPATIAL]
    rest = [x for x in loops if any(sch.get(x).var in axis.value.vars for axis in axes)]
    spatial = [loop for loop in loops if loop not in rest]
    if [*spatial, *rest] != list(loops):
        sch.reorder(*spatial, *rest)
    return spatial, rest


def fused(sch: Schedule, loops: Sequence[LoopRV]) -> LoopRV:
    return sch.fuse(*loops) if len(loops) > 1 else loops[0]


def unroll_short(sch: Schedule, loops: Sequence[LoopRV], steps: int) -> None:
    """Unroll the innermost of `loops`, as long as they have at most so many steps together."""
    for loop in reversed(loops):
        extent = sch.get(loop).extent
        if not isinstance(extent, Const) or not 0 < extent.value <= steps:
            return
        sch.unroll(loop)
        steps //= extent.value


def over_threads(sch: Schedule, loops: Sequence[LoopRV], threads: int, axis: str) -> LoopRV:
    """Deal the iterations of `loops` out to threads in turn. Returns the loop over the rounds."""
    rounds, inner = sch.split(fused(sch, loops), factors=[None, threads])
    sch.bind(inner, axis)
    return rounds


def power_of_two(at_least: float) -> int:
    return 1 << max(int(at_least) - 1, 0).bit_length()
