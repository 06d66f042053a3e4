"""Taking reductions apart."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

from tilewright.schedule.excerpt import namer, unused_name
from tilewright.schedule.folds import fold_of
from tilewright.schedule.handles import BlockRV, LoopRV
from tilewright.schedule.moves import preceded, require_own_loop
from tilewright.schedule.nests import copied, wrapped
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.site import Site, blocks_under, find_block
from tilewright.schedule.stages import Stage, as_stage, other_user
from tilewright.schedule.state import State, local_primitive
from tilewright.tir.coverage import self_contained
from tilewright.tir.dependence import buffers_used
from tilewright.tir.expr import ONE, ZERO, Buffer, Expr, Load, Var
from tilewright.tir.folding import binary
from tilewright.tir.footprint import only_bounds_above
from tilewright.tir.intrinsics import all_of, conjuncts, maximum
from tilewright.tir.keys import TENSORIZED
from tilewright.tir.selection import assigned
from tilewright.tir.stmt import Axis, AxisKind, Block, For, Stmt, seq
from tilewright.tir.visit import substitute


@local_primitive
def decompose_reduction(sch: State, block: BlockRV | str, loop: LoopRV) -> BlockRV:
    """Move a block's init into a block of its own, just before `loop`. Returns the new block.

        for i, k in grid(m, n):                 for i in range(m): C[i] = 0
            init: C[i] = 0                 ->   for i, k in grid(m, n): C[i] += A[i, k]
            C[i] += A[i, k]

    No reduction loop may be outside `loop`. The blocks are named with `_init` and `_update`.
    """
    stage, target = as_stage(sch.block(block)), sch.loop(loop)
    old = stage.block
    require_own_loop(stage.site, target)
    name, update = (unused_name(sch.excerpt, f"{old.name}_{part}") for part in ("init", "update"))
    first = init_nest(stage, target, name)
    rest = replace(old, name=update, init=None)
    if TENSORIZED not in old.annotations:  # it now reads its output, which it has not declared
        rest = replace(rest, reads=None, writes=None)
    sch.rename_block(old.name, update)
    sch.commit(*preceded(stage, target, first, stage.site.depth, rest))
    return sch.block_handle(name)


def init_nest(stage: Stage, target: Site[For], name: str) -> Stmt:
    """Loops that run, in a block of that name, every init that `target` runs."""
    old, init = stage.block, stage.block.init
    if init is None:
        raise Refusal("{block} has no init", hint="choose a reduction that has one", block=old)
    loops, conditions = stage.site.controls(target.depth)
    analyzer = target.analyzer()
    reducing = {var for axis in stage.ordered_axes for var in axis.value.vars}
    for outer in target.loops():
        if outer.node.var in reducing and outer.node.extent is not ONE:
            raise Refusal(
                "{loop} is inside {outer}, along which {block} reduces, so sums would restart",
                hint="choose {outer} or a loop outside it",
                loop=target.node,
                outer=outer.node,
                block=old,
            )
    _require_init_can_lead(stage, target, init)

    spatial = [axis for axis in old.axes if axis.kind is not AxisKind.REDUCE]
    starts = [axis.value for axis in old.axes if axis.kind is AxisKind.REDUCE]
    kept = {var for axis in spatial for var in axis.value.vars} & {loop.var for loop in loops}
    if any(value.vars & kept for value in starts):  # a reduction loop is fused with a spatial one
        kept |= reducing
    values: dict[Var, Expr] = {loop.var: ZERO for loop in loops}
    nest = copied([loop for loop in loops if loop.var in kept], values, "_init")
    guards = [*conditions, old.predicate, *(binary("==", value, 0) for value in starts)]
    guards += [loop.extent > 0 for loop in loops if loop.var not in kept]
    inside = analyzer.inside(nest)
    predicate = all_of(inside.undecided(substitute(guard, values) for guard in guards))
    axes = [Axis(Var(a.var.name), a.extent, a.kind, substitute(a.value, values)) for a in spatial]
    renamed = {a.var: ZERO for a in old.axes} | {
        a.var: b.var for a, b in zip(spatial, axes, strict=True)
    }
    notes = {key: note for key, note in old.annotations.items() if key != TENSORIZED}
    first = Block(name, tuple(axes), substitute(init, renamed), None, predicate, notes)

    return wrapped(nest, first)


def _require_init_can_lead(stage: Stage, target: Site[For], init: Stmt) -> None:
    """Refuse unless every init may run before all else in `target`."""
    loop, block = target.node, stage.block
    changed = [
        b
        for b in buffers_used(init)[0]
        if b not in stage.outputs and other_user(loop, block, [b], True)
    ]
    shared = other_user(loop, block, stage.outputs)
    if (
        changed
        or other_user(loop, block, stage.outputs, writing=True)
        or not (stage.starts_at_origin() and stage.runs_once(target.depth))
        or any(axis.kind in (AxisKind.SCAN, AxisKind.OPAQUE) for axis in block.axes)
        or (shared and not all(self_contained(loop, b, target.analyzer()) for b in stage.outputs))
    ):
        raise Refusal(
            "within {loop}, the init of {block} runs twice for a cell, or depends on other blocks",
            hint="choose an inner loop",
            loop=loop,
            block=block,
        )


@local_primitive
def rfactor(sch: State, loop: LoopRV, factor_axis: int) -> BlockRV:
    """Give each iteration of a reduction loop a partial result, which makes that loop spatial.

        for j, k in grid(m, n):            for j, k in grid(m, n): S_rf[k] += A[j, k]
            S[()] += A[j, k]          ->   for k in range(n): S[()] += S_rf[k]

    The partial results get a new axis at position `factor_axis`. Returns the block that computes
    them, which keeps the loops. Sums and products of floats are rounded in another order.

    The block may have several accumulators, or be an argmax or argmin. If the order of its terms
    matters, for ties or for NaN, `loop` must be its outermost reduction loop.
    """
    target = sch.loop(loop)
    chosen = target.node.var
    stage = _sole_reduction(target)
    old, fold = stage.block, fold_of(stage.block)
    output = fold.cells[0]
    top = stage.site.ancestor(min(stage.reduction_depth(), stage.site.own_nest().depth))
    loops, conditions = stage.site.controls(top.depth)
    conditions += conjuncts(old.predicate)
    reducing = {var for axis in stage.ordered_axes for var in axis.value.vars}
    others = [each for each in loops if each.var in reducing and each.var is not chosen]
    _require_factorable(stage, top, fold.cells, [target.node, *others], conditions)
    outer = [each for each in loops[: loops.index(target.node)] if each in others]
    if not fold.commutes:
        _require_outermost(old, outer)
    place = _factor_place(sch.integer(factor_axis, "factor_axis"), output)

    def with_part(cell: Sequence[Expr], part: Expr) -> tuple[Expr, ...]:
        return (*cell[:place], part, *cell[place:])

    count = top.analyzer().simplify(maximum(target.node.extent, 0))
    name, new_name = unused_name(sch.excerpt, f"{old.name}_rf"), namer(sch.excerpt)
    spatial = [axis for axis in old.axes if axis.kind is AxisKind.SPATIAL]

    part = Axis(Var(f"v{chosen.name}"), target.node.extent, AxisKind.SPATIAL, chosen)
    inner = [Axis(Var(f"v{o.var.name}"), o.extent, AxisKind.REDUCE, o.var) for o in others]
    by_axis = {a.value: a.var for a in (part, *inner) if isinstance(a.value, Var)}
    bindings = {a.var: substitute(a.value, by_axis) for a in stage.ordered_axes}
    terms = [substitute(term, bindings) for term in fold.terms]
    origin = {axis.var: ZERO for axis in inner}
    starts = fold.start([substitute(term, origin) for term in terms]) if inner else terms
    parts = [
        Buffer(new_name(f"{like.name}_rf"), with_part(like.shape, count), value.dtype)
        for value, like in zip(starts, cycle(cell.buffer for cell in fold.cells))
    ]
    cells = [buffer[with_part(output.indices, part.var)] for buffer in parts]
    body = assigned(cells, fold.step(cells, terms) if inner else terms)
    init = assigned(cells, starts) if inner else None
    # Each reduce axis gives its place to those of its loops, which later steps' loops then follow.
    placed = [
        [a] if a in spatial else [x for x in inner if x.value in a.value.vars] for a in old.axes
    ]
    in_place = dict.fromkeys(axis for axes in placed for axis in axes)
    partial = Block(name, (part, *in_place), body, init, old.predicate, old.annotations)

    values: dict[Var, Expr] = {other.var: ZERO for other in others}
    nest = copied([each for each in loops if each not in others], values)
    guards = [*conditions, *(other.extent > 0 for other in others)]
    inside = top.analyzer().inside(nest)
    predicate = all_of(inside.undecided(substitute(guard, values) for guard in guards))
    total = Axis(Var(part.var.name), part.extent, AxisKind.REDUCE, values[chosen])
    axes = [Axis(Var(a.var.name), a.extent, a.kind, substitute(a.value, values)) for a in spatial]
    renamed = {a.var: ZERO for a in old.axes} | {
        a.var: b.var for a, b in zip(spatial, axes, strict=True)
    }
    at = [substitute(index, renamed) for index in output.indices]
    cells = [cell.buffer[at] for cell in fold.cells]
    body = assigned(cells, fold.join(cells, [buffer[with_part(at, total.var)] for buffer in parts]))
    start = old.init and substitute(old.init, renamed)
    combined = Block(old.name, (total, *axes), body, start, predicate, old.annotations)

    first = stage.site.rebuilt(top.depth, partial)
    sch.commit(top.replaced(seq([first, wrapped(nest, combined)]), allocating=parts))
    return sch.block_handle(name)


def _sole_reduction(target: Site[For]) -> Stage:
    blocks = [
        block
        for block in blocks_under(target.node)
        if any(a.kind is AxisKind.REDUCE and target.node.var in a.value.vars for a in block.axes)
    ]
    if len(blocks) != 1:
        raise Refusal(
            "{loop} is not the reduction loop of exactly one block",
            hint="choose a loop that is bound to a reduce axis",
            loop=target.node,
        )
    return as_stage(find_block(target.func, blocks[0].name))


def _require_outermost(block: Block, outer: Sequence[For]) -> None:
    if any(each.extent is not ONE for each in outer):
        raise Refusal(
            "the terms of {block} would change order, which decides ties and what a NaN does",
            hint="choose {outer}, or break ties by the index and replace only on a true comparison",
            block=block,
            outer=outer[0],
        )


def _factor_place(place: int, output: Load) -> int:
    """Where the new axis goes among those of `output`. A negative place counts from the end."""
    if not -len(output.indices) - 1 <= place <= len(output.indices):
        raise Refusal(
            "factor_axis {place} is out of range for {buffer}",
            hint="choose a position from 0 to {rank}",
            place=place,
            buffer=output.buffer,
            rank=len(output.indices),
        )
    return place % (len(output.indices) + 1)


def _require_factorable(
    stage: Stage,
    top: Site[Stmt],
    cells: Sequence[Load],
    reducing: Sequence[For],
    conditions: Sequence[Expr],
) -> None:
    block, analyzer = stage.block, stage.site.analyzer()
    variables = {loop.var for loop in reducing}
    every = {loop.node.var for loop in stage.site.loops()}
    spatial = [axis.value for axis in block.axes if axis.kind is AxisKind.SPATIAL]
    ordered = {axis.var for axis in stage.ordered_axes}
    if (
        any(value.vars & variables for value in spatial)
        or any(index.vars & ordered for index in cells[0].indices)
        or any(loop.extent.vars & every for loop in reducing)
        or any(loop.extent.vars & variables for loop in stage.site.controls(top.depth)[0])
        or not all(
            only_bounds_above(c, loop.var, analyzer) for c in conditions for loop in reducing[1:]
        )
    ):
        raise Refusal(
            "the reduction loops of {block} are fused with spatial ones, or depend on other loops",
            hint="rfactor before fusing",
            block=block,
        )
    read_by_init = buffers_used(block.init)[0] if block.init else {}
    if (
        not (stage.reduces_within(top.depth) and stage.runs_once(top.depth))
        or any(other_user(top.node, block, [b], writing=True) for b in read_by_init)
        or any(axis.kind is not AxisKind.REDUCE for axis in stage.ordered_axes)
        or len(stage.outputs) > len(cells)
    ):
        raise Refusal(
            "the reduction in {block} is repeated, or interleaved with blocks that it affects",
            hint="rfactor before moving other blocks under its loops",
            block=block,
        )
