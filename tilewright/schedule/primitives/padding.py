"""Padding: taking it out of a block's expression, and adding it to a block's domain."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.schedule.handles import BlockRV, LoopRV
from tilewright.schedule.moves import preceded, require_own_loop
from tilewright.schedule.nests import duplicate, over, serial, spatial_block, whole
from tilewright.schedule.primitives.inline import only_store
from tilewright.schedule.primitives.reduction import identity
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.site import namer, unused_name
from tilewright.schedule.stages import as_stage, may_stop, other_user, unbound
from tilewright.schedule.state import State, primitive
from tilewright.tir.access import accesses
from tilewright.tir.dependence import accumulation, self_contained
from tilewright.tir.expr import (
    Binary,
    Buffer,
    Cast,
    Const,
    Expr,
    Load,
    Select,
    Var,
    binary,
    negate,
    select,
)
from tilewright.tir.footprint import extents_of, footprint
from tilewright.tir.intrinsics import all_of, ceildiv
from tilewright.tir.stmt import Block, Stmt, Store, seq
from tilewright.tir.visit import expr_rewriter, rewrite, subexpressions, substitute


@primitive
def decompose_padding(sch: State, block: BlockRV | str, loop: LoopRV) -> BlockRV:
    """Write the padding value everywhere just before `loop`, and then only the interior.

        for i in range(10):                              for i in range(10): B[i] = 0
            B[i] = A[i - 1] if 1 <= i < 9 else 0   ->    for i in range(8): B[i + 1] = A[i]

    Returns the block that writes the padding, whose name ends in `_pad_const`.
    """
    stage, target = as_stage(sch.block(block)), sch.loop(loop)
    old, store = stage.block, only_store(stage)
    require_own_loop(stage.site, target)
    is_select = isinstance(store.value, Select)
    inside, value, padding = store.value.operands if is_select else (store.value,) * 3
    if padding.buffers:
        inside, value, padding = negate(inside), padding, value
    if not is_select or inside.buffers or padding.buffers or not stage.repeatable:
        raise Refusal(
            "{block} does not choose between a value and a constant by its position",
            hint="write it as T.if_then_else(condition on the axes, value, constant)",
            block=old,
        )
    if other_user(target.node, old, stage.outputs, writing=True) or not self_contained(
        target.node, store.buffer, target.analyzer()
    ):
        raise Refusal(
            "within {loop}, other blocks write {buffer} or read its earlier contents",
            hint="choose an inner loop",
            loop=target.node,
            buffer=store.buffer,
        )
    name = unused_name(sch.func, f"{old.name}_pad_const")
    loops, conditions = stage.site.controls(target.depth)
    fill = replace(old, body=replace(store, value=padding), reads=None, writes=None)
    fill = replace(fill, predicate=all_of([*conditions, old.predicate]))
    first = duplicate(serial(extents_of(loops), fill), lambda _: name)

    top = stage.site.ancestor(max(target.depth, stage.site.own_nest().depth))
    own = extents_of(stage.site.controls(top.depth)[0])
    bindings = {axis.var: axis.value for axis in old.axes}
    guards = [old.predicate, substitute(inside, bindings)]
    points = footprint(own, list(bindings.values()), guards, top.analyzer())
    interior = replace(old, body=replace(store, value=value), reads=None, writes=None)
    func, _ = preceded(
        stage, target, first, top.depth, over(points, interior, len(own) == len(old.axes))
    )
    sch.commit(func, suspects=stage.outputs)
    return sch.block_handle(name)


@primitive
def pad_einsum(sch: State, block: BlockRV | str, padding: Sequence[int]) -> None:
    """Round each axis of a block up to a multiple of its entry in `padding`.

        for i in range(7): C[i] = f(A[i])   ->   for i in range(8): A_pad[i] = A[i] if i < 7 else 0
                                                 for i in range(8): C_pad[i] = f(A_pad[i])
                                                 for i in range(7): C[i] = C_pad[i]

    The new blocks are named after the buffers, with `_pad`. Where zeros would not cancel the extra
    terms of a reduction, those terms are masked.
    """
    stage = as_stage(sch.block(block))
    old, store, top = stage.block, stage.block.body, stage.site.own_nest()
    multiples = [sch.integer(multiple, "a multiple", least=1) for multiple in padding]
    if len(multiples) != len(old.axes):
        raise Refusal(
            "{block} has {count} axes",
            hint="give one multiple for each",
            block=old,
            count=len(old.axes),
        )
    analyzer, name = top.analyzer(), namer(sch.func)
    real = {axis.var: axis.extent for axis in old.axes}
    padded = {
        axis.var: analyzer.simplify(ceildiv(axis.extent, multiple) * multiple)
        for axis, multiple in zip(old.axes, multiples, strict=True)
    }
    if not (grown := {var for var in real if not analyzer.equal(real[var], padded[var])}):
        return
    step = accumulation(store)
    found = accesses(unbound(old))
    if not (
        isinstance(store, Store)
        and stage.repeatable
        and stage.is_plain_nest()
        and (step or not stage.ordered_axes)
        and not may_stop(old)
        and all(
            a.indices is not None
            and not a.conditions
            and not a.loops
            and not (a.zeros and not a.writes)
            for a in found
        )
        and all(a.indices == store.indices for a in found if a.buffer is store.buffer)
        and len(stage.outputs) == 1
    ):
        raise Refusal(
            "{block} is not one unconditional store or accumulation in loops of its own",
            hint="pad the block before scheduling it",
            block=old,
        )
    stand_ins: dict[Expr, Load] = {}
    before: list[Stmt] = []
    after: list[Stmt] = []

    def stand_in(cell: Load) -> None:
        axes = list(
            dict.fromkeys(v for v in subexpressions(cell) if isinstance(v, Var) and v in real)
        )
        buffer = Buffer(name(f"{cell.buffer.name}_pad"), [padded[v] for v in axes], cell.dtype)
        stand_ins[cell] = buffer[axes]
        is_real = all_of(var < real[var] for var in axes if var in grown)
        if cell.buffer is store.buffer:
            sizes, copy = [real[v] for v in axes], Store(cell.buffer, cell.indices, buffer[axes])
        else:
            sizes, copy = (
                list(buffer.shape),
                Store(buffer, (*axes,), select(is_real, cell, Const(0, cell.dtype))),
            )
        made = spatial_block(
            buffer.name, sizes, lambda at: substitute(copy, dict(zip(axes, at, strict=True)))
        )
        reached = analyzer.undecided(real[var] > 0 for var in real if var not in set(axes))
        (after if cell.buffer is store.buffer else before).append(
            over(whole(sizes, reached), made, True)
        )

    for cell in dict.fromkeys(access.buffer[access.indices or ()] for access in found):
        if cell.vars & grown:
            stand_in(cell)
    extra = [axis.var for axis in stage.ordered_axes if axis.var in grown]
    if step and not all(step[0] == "+" and _vanishes(step[1], var) for var in extra):
        is_real = all_of(var < real[var] for var in extra)
        term = select(is_real, step[1], identity(step[0], store.buffer.dtype))
        old = replace(
            old, body=replace(store, value=binary(step[0], store.buffer[store.indices], term))
        )
    change = expr_rewriter(lambda expr: stand_ins.get(expr, expr))

    def use_stand_ins(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Store):
            return stmt
        target = stand_ins.get(cell := stmt.buffer[stmt.indices], cell)
        return Store(target.buffer, target.indices, change(stmt.value))

    axes = tuple(replace(axis, extent=padded[axis.var]) for axis in old.axes)
    new = rewrite(replace(old, axes=axes, reads=None, writes=None), use_stand_ins)
    assert isinstance(new, Block)
    nest = over(whole(list(padded.values())), new, unit_loops=True)
    buffers = [cell.buffer for cell in stand_ins.values()]
    sch.commit(top.replaced(seq([*before, nest, *after]), allocating=buffers), stage.outputs)


def _vanishes(term: Expr, axis: Var) -> bool:
    """Whether `term` is zero where the loads that depend on `axis` are, even beside infinities."""
    match term:
        case Binary("*", a, Const() as scale) | Binary("*", Const() as scale, a):
            return math.isfinite(scale.value) and _vanishes(a, axis)
        case Binary("*" | "+" | "-", a, b):
            return _vanishes(a, axis) and _vanishes(b, axis)
        case Cast():
            return _vanishes(term.value, axis)
    return isinstance(term, Load) and axis in term.vars
