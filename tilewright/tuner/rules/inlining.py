"""Deciding what a kernel's stages are: blocks for loose loops, and which to inline."""

from contextlib import suppress

from tilewright.errors import ScheduleError
from tilewright.schedule import Schedule
from tilewright.tir import Select
from tilewright.tuner.rules.nest import choose
from tilewright.tuner.rules.reductions import shared_operand
from tilewright.tuner.stages import Context, Stage, stages_of

MAX_RECOMPUTING = 3  # times the cost of keeping a stage's cells, past which it is never inlined


def find_blocks(sch: Schedule, context: Context) -> None:
    """Stores that share arithmetic stay together, unless they could then not be vectorized."""
    trial = sch.copy()
    try:
        trial.infer_blocks()
    except ScheduleError:  # it has its blocks
        return
    joint = [stage for stage in stages_of(trial.func, context) if len(stage.stores) > 1]
    scalar = any(x.last_axis is None or x.strided_along(x.last_axis) for x in joint)
    costs = {True: 1.3 if scalar else 1, False: 1.15}
    sch.infer_blocks(together=not joint or choose(sch, costs, "together"))


def inline_maps(sch: Schedule, context: Context) -> None:
    """Compute a temporary where it is read: always if that is once, and else maybe."""
    stages = stages_of(sch.func, context)
    for name in [stage.name for stage in reversed(stages)]:
        stage = next(stage for stage in stages if stage.name == name)
        readers = [other for other in stages if other.reads(stage)]
        if stage.store.buffer in sch.func.buffers or not _could_inline(stage, readers):
            continue
        reads = sum(len(x.reads(stage)) * x.count(list(x.extents)) for x in readers)
        uses, each = reads / stage.count(stage.spatial), stage.operations + len(stage.loads) / 2
        cost = uses * each / (each + 1.5 + uses / 2)
        costs = {True: 0.9 if uses <= 1 else max(cost**0.25, 1.05), False: 1}
        if cost < MAX_RECOMPUTING and choose(sch, costs, stage.knob("inline")):
            with sch.attempt():
                sch.compute_inline(sch.get_block(name))
                stages = stages_of(sch.func, context)


def _could_inline(stage: Stage, readers: list[Stage]) -> bool:
    """Not what pads, transposes or chooses among formulas: that is there to spare its readers."""
    if stage.reduced or stage.ordered or len(stage.stores) > 1 or not readers:
        return False
    gathers = stage.last_axis is not None and stage.strided_along(stage.last_axis)
    selects = isinstance(stage.store.value, Select) or any(x.selectors for x in (stage, *readers))
    return not (gathers or selects or any(reader.is_product for reader in readers))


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
