"""Giving every reduction an axis along which it can be vectorized."""

from contextlib import suppress

from tilewright.errors import ScheduleError
from tilewright.schedule import Schedule
from tilewright.tir import Select
from tilewright.tuner.nest import choose, own_loops
from tilewright.tuner.packing import COPY_SCOPE, weight_index
from tilewright.tuner.reductions import shared_operand
from tilewright.tuner.stages import Context, Stage, stages_of

MIN_ROWS_TO_COPY = 4  # a copy of an operand pays only if this many rows read it
CHAINS = 4  # independent sums that hide the latency of one


def prepare_reductions(sch: Schedule, context: Context) -> None:
    """Copy an operand, cache the result, or keep a partial result for each lane."""
    for stage in stages_of(sch.func, context):
        if not stage.reduced:
            continue
        with suppress(ScheduleError):  # it is a reduction in name only, and keeps its loops
            if not _make_columns_adjacent(sch, stage):
                _reduce_across_lanes(sch, stage)
            elif stage.store.buffer in sch.func.buffers:
                sch.cache_write(sch.get_block(stage.name), 0, "local")


def inline_borders(sch: Schedule, context: Context) -> None:
    """Pad on the fly where a copy would cost as much as the work: for loads of whole vectors."""
    stages = stages_of(sch.func, context)
    for stage in stages:
        readers = [other for other in stages if other.reads(stage)]
        if not isinstance(value := stage.store.value, Select) or len(readers) != 1:
            continue
        (reader,), axis = readers, stage.last_axis
        wide = all(reader.last_axis in load.vars for load in reader.reads(stage))
        if not (reader.reduced and wide and axis is not None) or stage.strided_along(axis):
            continue
        reused = shared_operand(reader) in set(reader.reads(stage))
        masked = axis in value.operands[0].vars
        if (
            len(stage.loads) == 1
            and not reused
            and choose(sch, {True: 1.1 if masked else 1, False: 1.05}, stage.knob("inline"))
        ):
            with suppress(ScheduleError):
                sch.compute_inline(sch.get_block(stage.name))


def _make_columns_adjacent(sch: Schedule, stage: Stage) -> bool:
    """Try to let vectors run along the result's rows, by repacking or copying an operand."""
    axis, shared = stage.last_axis, shared_operand(stage)
    along_depth = not stage.strided_along(stage.reduced[-1])
    deep = along_depth and stage.extents[stage.reduced[-1]] >= stage.lanes
    if axis is None or (deep and stage.extents[axis] * 4 <= stage.lanes):
        return False
    strided = stage.strided_along(axis)
    if any(load is not shared for load in strided):
        return not along_depth
    if shared is None or weight_index(sch, shared) is not None:
        return True
    rows = stage.count([other for other in stage.spatial if other not in shared.vars])
    alone = sum(load.buffer is shared.buffer for load in stage.loads) == 1
    if rows < MIN_ROWS_TO_COPY or not alone or shared.buffer not in sch.func.buffers:
        return not (strided and along_depth)
    scattered = stage.context.bytes_of(shared.buffer) > stage.context.target.l1_bytes
    far_apart = stage.extents[axis] > 4 * stage.lanes and rows > 16
    staged = any(load.buffer not in sch.func.buffers for load in stage.loads)
    if strided or (
        not staged
        and choose(
            sch, {True: 1 if scattered and far_apart else 1.1, False: 1.05}, stage.knob("copy")
        )
    ):
        copy = sch.cache_read(sch.get_block(stage.name), stage.read_index(shared), COPY_SCOPE)
        if strided:
            place = next(i for i, index in enumerate(shared.indices) if axis in index.vars)
            sch.transform_layout(
                copy, ("write", 0), lambda *i: [*i[:place], *i[place + 1 :], i[place]]
            )
    return True


def _reduce_across_lanes(sch: Schedule, stage: Stage) -> None:
    """Give each lane a partial result of its own, along the innermost reduction loop."""
    block = sch.get_block(stage.name)
    loops = own_loops(sch, sch.get_loops(block), block, stage)
    last = next((loop for loop in reversed(loops) if stage.reduced[-1] in loop.axes), None)
    if last is None or (last.static and last.extent < stage.lanes):
        return
    # Short rows hide the latency by going several at once. Long ones would overflow the cache so.
    long = last.extent >= CHAINS * stage.lanes * (4 if stage.count(stage.spatial) >= CHAINS else 1)
    _, lanes = sch.split(
        last.handle, factors=[None, stage.lanes * (CHAINS if long and last.static else 1)]
    )
    sch.rfactor(lanes, factor_axis=len(stage.store.indices))
