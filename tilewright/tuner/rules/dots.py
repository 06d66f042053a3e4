"""Scheduling sums of products of bytes for the target's dot-product instructions.

The nest is that of any product, with one more loop innermost: over the group of neighbouring
terms that an instruction takes in each lane. The shared operand keeps each group together.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tilewright.errors import ScheduleError
from tilewright.schedule import BlockRV, Schedule
from tilewright.schedule.dot_products import DotProduct, dot_product_for
from tilewright.tir import Binary, Cast, Const, Expr, Load, Var
from tilewright.tir.dependence import accumulation
from tilewright.tir.linear import linear
from tilewright.tuner.rules.nest import Loop, Nest, handles, own_loops
from tilewright.tuner.rules.packing import pack, weight_index
from tilewright.tuner.rules.prepare import MIN_ROWS_TO_COPY
from tilewright.tuner.rules.reductions import ReductionTiler
from tilewright.tuner.stages import Context, Stage, stages_of

GROUPED_SCOPE = "groups"  # of a copy that is made only to keep groups together


@dataclass(frozen=True)
class Dot:
    """A stage that is `C[.., j] += int32(row[.., k]) * int32(shared[..])`."""

    instruction: DotProduct
    row: Load
    shared: Load
    depth: Var
    columns: Var


def dot_in(stage: Stage) -> Dot | None:
    """What makes a stage a dot product for which the target has an instruction."""
    match accumulation(stage.store):
        case "+", Binary(
            "*", Cast(value=Load() as row), Cast(value=Load() as shared), dtype="int32"
        ):
            pass
        case _:
            return None
    if (columns := stage.last_axis) is None:
        return None
    if columns in row.vars:
        row, shared = shared, row
    if columns in row.vars or columns not in shared.vars or row.buffer is shared.buffer:
        return None
    static = {axis.var for axis in stage.block.axes if isinstance(axis.extent, Const)}
    adjacent = [
        axis
        for axis in stage.reduced
        if axis in static
        and axis in shared.vars
        and linear(row.indices[-1]).terms.get(axis) == stage.stride(row, axis) == 1
    ]
    instruction = dot_product_for(stage.context.target, row.dtype, shared.dtype)
    if not (adjacent and instruction and columns in static):
        return None
    return Dot(instruction, row, shared, adjacent[-1], columns)


def _place_of(load: Load, axis: Var) -> int:
    return next(place for place, index in enumerate(load.indices) if axis in index.vars)


def _is_plain(dot: Dot) -> bool:
    """Whether the shared operand has an axis for the depth, and another for the columns."""
    uses = [index for index in dot.shared.indices if dot.depth in index.vars]
    return len(uses) == 1 and uses[0] is dot.depth


def _is_whole(stage: Stage, dot: Dot) -> bool:
    columns, depth = stage.extents[dot.columns], stage.extents[dot.depth]
    return not (columns % dot.instruction.lanes or depth % dot.instruction.group)


def _dots(sch: Schedule, context: Context) -> list[tuple[Stage, Dot]]:
    return [(x, dot) for x in stages_of(sch.func, context) if (dot := dot_in(x))]


def prepare_dots(sch: Schedule, context: Context) -> None:
    """Pad to whole vectors and groups, and copy the operands that are not as they are needed."""

    def is_reused(stage: Stage, dot: Dot) -> bool:
        rows = stage.count([axis for axis in stage.spatial if axis not in dot.shared.vars])
        wide = stage.extents[dot.columns] * 4 > dot.instruction.lanes
        return _is_plain(dot) and wide and rows >= MIN_ROWS_TO_COPY

    for stage, dot in _dots(sch, context):
        if is_reused(stage, dot) and not _is_whole(stage, dot):
            steps = {dot.columns: dot.instruction.lanes, dot.depth: dot.instruction.group}
            with suppress(ScheduleError):
                block = sch.get_block(stage.name)
                sch.pad_einsum(block, [steps.get(axis.var, 1) for axis in stage.block.axes])
    for stage, dot in _dots(sch, context):
        if (
            is_reused(stage, dot)
            and _is_whole(stage, dot)
            and weight_index(sch, dot.shared) is None
        ):
            with suppress(ScheduleError):
                _copy_shared(sch, stage, dot)
    for stage, dot in _dots(sch, context):
        if dot.row.dtype != dot.instruction.a and _is_ready(sch, stage, dot):
            with sch.attempt():
                _widen_rows(sch, stage, dot)


def _widen_rows(sch: Schedule, stage: Stage, dot: Dot) -> None:
    writers = [x for x in stages_of(sch.func, stage.context) if x.store.buffer is dot.row.buffer]
    if writers and dot.row.buffer not in sch.func.buffers:
        writer = sch.get_block(writers[0].name)
    else:
        writer = sch.cache_read(sch.get_block(stage.name), stage.read_index(dot.row), "global")
    sch.widen(writer, 0, dot.instruction.a)


def _copy_shared(sch: Schedule, stage: Stage, dot: Dot) -> None:
    """The copy has the depth and the columns as its last two axes."""
    copy = sch.cache_read(sch.get_block(stage.name), stage.read_index(dot.shared), GROUPED_SCOPE)
    last = [_place_of(dot.shared, axis) for axis in (dot.depth, dot.columns)]
    order = [place for place in range(len(dot.shared.indices)) if place not in last] + last
    if order != sorted(order):
        sch.transform_layout(copy, ("write", 0), lambda *cell: [cell[place] for place in order])


def _is_ready(sch: Schedule, stage: Stage, dot: Dot) -> bool:
    """Whether the shared operand can be laid out in whole vectors of groups."""
    ours = dot.shared.buffer.scope == GROUPED_SCOPE or weight_index(sch, dot.shared) is not None
    return ours and _is_plain(dot) and _is_whole(stage, dot)


def suits_dot_tiler(sch: Schedule, stage: Stage, loops: Sequence[Loop]) -> bool:
    if not ((dot := dot_in(stage)) and _is_ready(sch, stage, dot)):
        return False
    depth = [loop for loop in loops if loop.static and loop.axes == {dot.depth}]
    return len(depth) == 1 and dot.row.dtype == dot.instruction.a


class DotTiler(ReductionTiler):
    """Counts the depth in groups, and leaves a vector's lanes and a group as the last loops."""

    def __init__(
        self,
        sch: Schedule,
        block: BlockRV,
        stage: Stage,
        loops: Sequence[Loop],
        separable: set[Var],
    ) -> None:
        dot = dot_in(stage)
        assert dot is not None
        self.dot, size = dot, dot.instruction.group
        place = next(at for at, loop in enumerate(loops) if loop.axes == {dot.depth})
        outer, group = sch.split(loops[place].handle, factors=[None, size])
        if later := loops[place + 1 :]:
            sch.reorder(*handles(*later), group)
        groups = replace(loops[place], handle=outer, extent=loops[place].extent // size)
        super().__init__(sch, block, stage, [*loops[:place], groups, *later], separable)
        self.product = replace(self.product, temporaries=dot.instruction.temporaries)

    def tile(self, producers: Sequence[Sequence[Stage]] | None) -> Nest:
        nest = super().tile(producers)
        assert nest.vectorized is not None
        vectors, nest.vectorized = self.sch.split(nest.vectorized, [None, self.stage.lanes])
        nest.unrolled.append(vectors)
        return nest

    def _pack_weights(self, tile: tuple[int, int]) -> int | None:
        """[.., k, .., j]  ->  [j // width, .., k // group, .., j % width * group + k % group]"""
        shared, group = self.dot.shared, self.dot.instruction.group
        weights, width = weight_index(self.sch, shared), tile[1] * self.stage.lanes
        if not pack(self.sch, self.block, self.stage, shared, self.columns, width):
            return None
        others = [index for index in shared.indices if self.dot.columns not in index.vars]
        place = next(at for at, i in enumerate(others) if i is self.dot.depth) - len(others) - 1

        def grouped(*cell: Expr) -> list[Expr]:
            k = cell[place]
            return [*cell[:place], k // group, *cell[place + 1 : -1], cell[-1] * group + k % group]

        self.sch.transform_layout(self.block, ("read", self.stage.read_index(shared)), grouped)
        return weights


def tile_grouping(
    sch: Schedule, stage: Stage, loops: Sequence[Loop], readers: Sequence[Stage], in_task: bool
) -> Nest | None:
    """The nest of a copy that keeps groups together, if `stage` is one."""
    dots = [dot for reader in readers if reader.reads(stage) and (dot := dot_in(reader))]
    if stage.store.buffer.scope != GROUPED_SCOPE or not dots:
        return None
    depth, columns = ([x for x in loops if x.axes == {i}] for i in stage.store.indices[-2:])
    if not (depth and columns):
        return None
    instruction, others = (
        dots[0].instruction,
        [x for x in loops if x not in (depth[-1], columns[-1])],
    )
    groups, group = sch.split(depth[-1].handle, [None, instruction.group])
    vectors, lanes = sch.split(columns[-1].handle, [None, instruction.lanes])
    # Rows that lie along the depth have their groups together already.
    is_gathered = bool(stage.strided_along(next(iter(columns[-1].axes))))
    outer = [*handles(*others), *((vectors, groups) if is_gathered else (groups, vectors))]
    sch.reorder(*outer, lanes, group)
    return Nest(parallel=[] if in_task else outer[:-1], vectorized=group if is_gathered else None)


def tensorize_dots(sch: Schedule, context: Context) -> None:
    """Put the instructions in the place of the last two loops of dot products and their copies."""
    stages = stages_of(sch.func, context)
    for stage, dot in _dots(sch, context):
        if _tensorize(sch, stage, dot.instruction, dot.instruction.name):
            for copy in stages:
                if stage.reads(copy) and copy.store.buffer.scope == GROUPED_SCOPE:
                    _tensorize(sch, copy, dot.instruction, dot.instruction.interleaving)


def _tensorize(sch: Schedule, stage: Stage, instruction: DotProduct, name: str) -> bool:
    block = sch.get_block(stage.name)
    last = own_loops(sch, sch.get_loops(block), block, stage)[-2:]
    if [loop.extent for loop in last] != [instruction.lanes, instruction.group]:
        return False
    try:
        sch.tensorize(last[0].handle, name)
    except ScheduleError:  # an operand is laid out otherwise, and plain vectors must do
        return False
    return True
