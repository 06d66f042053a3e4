"""Tiling a stage that computes each cell by itself."""

import math
from collections.abc import Sequence

from tilewright.codegen.memory import SHORT_STRIDES
from tilewright.schedule import Schedule
from tilewright.tir import Const, Load, Var, substitute
from tilewright.tir.intrinsics import flat_index
from tilewright.tir.linear import linear
from tilewright.tuner.rules.nest import Loop, Nest, choose, cut, handles, present, unevenness
from tilewright.tuner.stages import Stage

PIECE_VECTORS = 128  # of a long row, for one step of a parallel loop
SHORT_ROW = 4  # vectors, of which a ragged last one wastes much
SHUFFLE_OPERATIONS = 3  # for each vector that a strided load or store spans
SHARED_ROW_OPERATIONS = 256  # lost at each end of a piece that another thread writes beside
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
    loops = loops if in_task else _joined_rows(sch, stage, loops)
    reducing = [loop for loop in loops if not loop.axes.isdisjoint(stage.reduced + stage.ordered)]
    spatial = [loop for loop in loops if loop not in reducing]
    selecting = [x for x in spatial if x.static and not x.axes.isdisjoint(stage.selectors)]
    spatial = [loop for loop in spatial if loop not in selecting]
    vector = next((loop for loop in reversed(spatial) if stage.last_axis in loop.axes), None)
    vectors = 1 if stage.selectors else PIECE_VECTORS
    if not (in_task or reducing or selecting) and (points := _points(sch, stage, spatial, vector)):
        spatial = [loop for loop in spatial if loop is not vector]
        selecting, vector, vectors = present(vector), points, 1 if vector else vectors
    elif vector and stage.last_axis is not None and stage.strided_along(stage.last_axis):
        if reducing:
            vector = None
        elif vector.static and vector.extent <= 4:  # a gather this short is slower than scalars
            spatial.remove(vector)
            selecting, vector = [*selecting, vector], None
        elif across := _transposing(stage, spatial, vector):
            others = [loop for loop in spatial if loop not in (across, vector)]
            tiles, rows, vector = _square_tiles(sch, stage, across, vector)
            spatial, selecting = present(*others, *tiles, vector), present(*selecting, rows)
    if vector:
        spatial.remove(vector)
        if vector.axes <= separable and (stage.selectors or not in_task):
            if reducing and not stage.selectors:
                vectors = choose(sch, _sweep_costs(stage, spatial, vector), stage.knob("piece"))
            pieces, vector = cut(sch, vector, stage.lanes * vectors)
            spatial += present(pieces)
    elif reducing and spatial and not (in_task or selecting) and spatial[-1].axes <= separable:
        *spatial, lines = spatial
        jam = choose(sch, _jam_costs(stage, spatial, lines), stage.knob("jam"))
        groups, jammed = cut(sch, lines, jam)
        spatial, selecting = present(*spatial, groups), present(jammed)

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


def _joined_rows(sch: Schedule, stage: Stage, loops: Sequence[Loop]) -> Sequence[Loop]:
    """Short rows that follow each other in every array are worked as one long row."""
    ours = all(cell.buffer in sch.func.buffers for cell in stage.cells)  # temporaries get padded
    if len(loops) < 2 or not ours or stage.reduced or stage.ordered or stage.selectors:
        return loops
    *others, rows, row = loops
    if not row.static or row.extent % stage.lanes == 0 or row.extent > SHORT_ROW * stage.lanes:
        return loops
    if len(rows.axes) != 1 or (last := stage.last_axis) not in row.axes or last is None:
        return loops
    steps = {(stage.stride(cell, *rows.axes), stage.stride(cell, last)) for cell in stage.cells}
    if not steps <= {(0, 0), (row.extent, 1)}:
        return loops
    fused, extent = sch.fuse(rows.handle, row.handle), rows.extent * row.extent
    return _joined_rows(
        sch, stage, [*others, Loop(fused, rows.axes | row.axes, extent, rows.static)]
    )


def _points(sch: Schedule, stage: Stage, loops: Sequence[Loop], row: Loop | None) -> Loop | None:
    """Where a row has a few cells, as a pixel has, the loop over rows may fill the lanes better."""
    others = [loop for loop in loops if loop is not row]
    if not others or (row and not (row.static and row.extent <= max(SHORT_STRIDES))):
        return None
    points = others[-1]
    if points.extent < stage.lanes or not all(map(stage.interleaves, points.axes)):
        return None
    if not row or any(map(stage.strided_along, row.axes)):
        return points
    moves = len(stage.cells)
    costs = {
        True: row.extent * (stage.operations + SHUFFLE_OPERATIONS * row.extent * moves),
        False: stage.lanes * (stage.operations + moves),
    }
    return points if choose(sch, costs, stage.knob("across_rows")) else None


def _square_tiles(
    sch: Schedule, stage: Stage, across: Loop, along: Loop
) -> tuple[list[Loop], Loop | None, Loop | None]:
    """The loops over tiles that are transposed in registers, over a tile's rows, and over lanes."""
    side = min(stage.lanes, 1 << (along.extent - 1).bit_length()) if along.static else stage.lanes
    (down, rows), (pieces, lanes) = cut(sch, across, side), cut(sch, along, side)
    return (
        present(*((pieces, down) if along.extent > across.extent else (down, pieces))),
        rows,
        lanes,
    )


def _jam_costs(stage: Stage, others: Sequence[Loop], lines: Loop) -> dict[int, float]:
    """Each step of a scalar recurrence waits for the last, so several lines go side by side."""
    tasks, threads = math.prod(loop.extent for loop in others), stage.context.threads
    steps = {n: 1 + 2 / n + n * stage.operations / 200 for n in (1, 2, 4, 8) if n <= lines.extent}
    return {n: x * unevenness(tasks * -(-lines.extent // n), threads) for n, x in steps.items()}


def _sweep_costs(stage: Stage, others: Sequence[Loop], vector: Loop) -> dict[int, float]:
    """By the vectors in a piece: long pieces stream well, but must go round the threads."""
    whole, threads = -(-vector.extent // stage.lanes), stage.context.threads
    tasks = math.prod(loop.extent for loop in others)
    sizes = {min(-(-whole // (parts * threads)), PIECE_VECTORS) for parts in (1, 2, 4)}
    # A scan writes every row, and a core that fetches past its piece takes lines from the next.
    clash = SHARED_ROW_OPERATIONS / stage.operations if stage.ordered and threads > 1 else 0
    return {
        size: unevenness(tasks * -(-whole // size), threads)
        * (1 + (4 + clash * (size < whole)) / size)
        for size in sorted({*sizes, min(whole, PIECE_VECTORS)})
    }


def _transposing(stage: Stage, loops: Sequence[Loop], vector: Loop) -> Loop | None:
    """The loop along which the loads that `vector` would gather are adjacent."""
    assert stage.last_axis is not None
    gathered = stage.strided_along(stage.last_axis)
    if all(_stays_near(load, stage.last_axis, stage.lanes) for load in gathered):
        return None
    for loop in loops:
        adjacent = all(stage.stride(load, axis) == 1 for load in gathered for axis in loop.axes)
        if loop is not vector and adjacent and loop.extent >= 4:
            return loop
    return None


def _stays_near(load: Load, axis: Var, lanes: int) -> bool:
    """Whether a vector finds its cells in one other vector, as `A[j // 2]` does."""
    flat = flat_index(load.indices, load.buffer.shape)
    places = [linear(substitute(flat, {axis: Const(n)})) for n in range(lanes)]
    steps = (place - places[0] for place in places)
    return all(not step.terms and 0 <= step.const < lanes for step in steps)


def _is_small(stage: Stage, loops: Sequence[Loop]) -> bool:
    """Whether unrolling `loops` costs little code. It lets their cells live in registers."""
    vectors = math.prod(
        -(-x.extent // (stage.lanes if stage.last_axis in x.axes else 1)) for x in loops
    )
    small = (
        vectors <= MAX_UNROLLED_VECTORS and vectors * stage.operations <= MAX_UNROLLED_OPERATIONS
    )
    return small and all(loop.static for loop in loops)
