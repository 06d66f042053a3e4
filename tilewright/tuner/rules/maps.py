"""Tiling a stage that computes each cell by itself."""

import math
from collections.abc import Sequence

from tilewright.schedule import Schedule
from tilewright.tir import Var
from tilewright.tuner.rules.nest import Loop, Nest, choose, cut, handles, unevenness
from tilewright.tuner.stages import Stage

PIECE_VECTORS = 128  # of a long row, for one step of a parallel loop
MAX_UNROLLED_VECTORS = 32
MAX_UNROLLED_OPERATIONS = 160


def tile_map(
    sch: Schedule,
    stage: Stage,
    loops: Sequence[Loop],
    separable: set[Var],
    producers: Sequence[Stage],
    in_task: bool,
    worth_unrolling: bool,
) -> Nest:
    """Vectorize along the stored rows. Selectors, and any reduction, go just around the vector.

    A stage with selectors takes one vector's width at a time, so that the stages before and after
    it pass their cells through the nearest cache.
    """
    reducing = [loop for loop in loops if not loop.axes.isdisjoint(stage.reduced + stage.ordered)]
    spatial = [loop for loop in loops if loop not in reducing]
    selecting = [x for x in spatial if x.static and not x.axes.isdisjoint(stage.selectors)]
    spatial = [loop for loop in spatial if loop not in selecting]
    vector = next((loop for loop in reversed(spatial) if stage.last_axis in loop.axes), None)
    if vector and stage.last_axis is not None and stage.strided_along(stage.last_axis):
        if reducing:
            vector = None
        elif vector.static and vector.extent <= 4:  # a gather this short is slower than scalars
            spatial.remove(vector)
            selecting.append(vector)
            vector = None
        elif across := _transposing(stage, spatial, vector):
            side = (
                min(stage.lanes, 1 << (vector.extent - 1).bit_length())
                if vector.static
                else stage.lanes
            )
            tiles, rows = cut(sch, across, side)
            pieces, lanes = cut(sch, vector, side)
            others = [loop for loop in spatial if loop not in (across, vector)]
            spatial = [
                loop
                for loop in (
                    *others,
                    *((pieces, tiles) if vector.extent > across.extent else (tiles, pieces)),
                    lanes,
                )
                if loop
            ]
            selecting, vector = [*selecting, *([rows] if rows else [])], lanes
    if vector:
        spatial.remove(vector)
        if vector.axes <= separable and (stage.selectors or not in_task):
            vectors = 1 if stage.selectors else PIECE_VECTORS
            if reducing and not stage.selectors:
                vectors = choose(sch, _sweep_costs(stage, spatial, vector), stage.knob("piece"))
            pieces, vector = cut(sch, vector, stage.lanes * vectors)
            spatial += [pieces] if pieces else []

    linked = {
        axis for producer in producers for axis in stage.axes_for(producer, producer.selectors)
    }
    outer = [loop for loop in spatial if loop.axes <= separable - linked]
    held = [loop for loop in spatial if loop not in outer]
    order = handles(*outer, *held, *reducing, *selecting, vector)
    if len(order) > 1 and order != handles(*loops):
        sch.reorder(*order)

    nest = Nest(unrolled=handles(*selecting), vectorized=vector.handle if vector else None)
    if reducing:
        nest.first_reduction = reducing[0].handle
    if outer and (stage.selectors or not in_task):
        nest.for_producers = nest.for_consumers = outer[-1].handle
        nest.parallel = [] if in_task else handles(*outer)
    elif worth_unrolling and not (reducing or selecting) and _is_small(stage, loops):
        nest.unrolled += handles(*spatial)
    return nest


def _sweep_costs(stage: Stage, others: Sequence[Loop], vector: Loop) -> dict[int, float]:
    """By the vectors in a piece: long pieces stream well, but must go round the threads."""
    whole, threads = -(-vector.extent // stage.lanes), stage.context.threads
    tasks = math.prod(loop.extent for loop in others)
    sizes = {min(-(-whole // (parts * threads)), PIECE_VECTORS) for parts in (1, 2, 4)}
    return {
        size: unevenness(tasks * -(-whole // size), threads) * (1 + 4 / size)
        for size in sorted({*sizes, min(whole, PIECE_VECTORS)})
    }


def _transposing(stage: Stage, loops: Sequence[Loop], vector: Loop) -> Loop | None:
    """The loop along which the loads that `vector` would gather are adjacent."""
    assert stage.last_axis is not None
    gathered = stage.strided_along(stage.last_axis)
    for loop in loops:
        adjacent = all(stage.stride(load, axis) == 1 for load in gathered for axis in loop.axes)
        if loop is not vector and adjacent and loop.extent >= 4:
            return loop
    return None


def _is_small(stage: Stage, loops: Sequence[Loop]) -> bool:
    """Whether unrolling `loops` costs little code. It lets their cells live in registers."""
    vectors = math.prod(
        -(-x.extent // (stage.lanes if stage.last_axis in x.axes else 1)) for x in loops
    )
    small = (
        vectors <= MAX_UNROLLED_VECTORS and vectors * stage.operations <= MAX_UNROLLED_OPERATIONS
    )
    return small and all(loop.static for loop in loops)
