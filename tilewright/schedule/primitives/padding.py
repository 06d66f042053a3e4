"""Padding: taking it out of a block's expression, and adding it to a block's domain."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from tilewright.schedule.excerpt import namer, unused_name
from tilewright.schedule.handles import BlockRV, LoopRV
from tilewright.schedule.moves import preceded, require_own_loop
from tilewright.schedule.nests import block_over, duplicate, over, serial
from tilewright.schedule.primitives.inline import only_store
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.stages import Stage, as_stage, may_stop, other_user, unbound
from tilewright.schedule.state import State, local_primitive
from tilewright.tir.access import accesses
from tilewright.tir.analyzer import Analyzer
from tilewright.tir.coverage import self_contained
from tilewright.tir.dependence import accumulation
from tilewright.tir.expr import (
    DIVISIONS,
    ONE,
    TRUE,
    ZERO,
    Binary,
    Buffer,
    Cast,
    Const,
    Expr,
    Load,
    Select,
    Var,
)
from tilewright.tir.folding import binary, negate, select
from tilewright.tir.footprint import Footprint, extents_of, footprint
from tilewright.tir.intrinsics import all_of, any_of, ceildiv, identity
from tilewright.tir.selection import final_values
from tilewright.tir.stmt import AxisKind, Block, Stmt, Store, seq
from tilewright.tir.visit import expr_rewriter, expressions, subexpressions, substitute, walk


@local_primitive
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
    name = unused_name(sch.excerpt, f"{old.name}_pad_const")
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


@local_primitive
def pad_einsum(sch: State, block: BlockRV | str, padding: Sequence[int]) -> None:
    """Round each axis of a block up to a multiple of its entry in `padding`.

        for i in range(7): C[i] = f(A[i])   ->   for i in range(8): A_pad[i] = A[i] if i < 7 else 0
                                                 for i in range(8): C_pad[i] = f(A_pad[i])
                                                 for i in range(7): C[i] = C_pad[i]

    The new blocks are named after the buffers, with `_pad`. Where zeros would not cancel the extra
    terms of a reduction, those terms are masked. The block may share outer loops with others, if
    its own loops cover its reduction and each axis that grows.
    """
    stage = as_stage(sch.block(block))
    old, top = stage.block, stage.site.own_nest()
    analyzer, name = top.analyzer(), namer(sch.excerpt)
    real = {axis.var: axis.extent for axis in old.axes}
    padded = _rounded_extents(sch, old, padding, analyzer)
    if not (grown := {var for var in real if not analyzer.equal(real[var], padded[var])}):
        return
    store = _plain_store(stage, grown)
    instances = _own_instances(stage, grown)
    output = store.cell
    spatial = [
        axis.var
        for axis in old.axes
        if axis.kind is AxisKind.SPATIAL and padded[axis.var] is not ONE
    ]

    def points(axes: Sequence[Var], sizes: Mapping[Var, Expr]) -> Footprint:
        """What these axes take in the block's own loops, with each grown one run to its size."""
        at = dict(zip(real, instances.indices, strict=True))
        replaced = {at[var] for var in grown}
        loops = {var: n for var, n in instances.loops.items() if var not in replaced}
        for var in (var for var in real if var in grown):
            at[var] = step = Var("ax")
            loops[step] = sizes[var] if var in axes else real[var]
        return footprint(loops, [at.get(var, ZERO) for var in axes], instances.conditions, analyzer)

    stand_ins: dict[Expr, Load] = {}
    before: list[Stmt] = []
    after: list[Stmt] = []
    for cell, conditions in _conditions_by_cell(store).items():
        is_read = TRUE if cell is output else any_of(conditions)
        axes = _axes_of(cell, real, spatial if cell is output else subexpressions(is_read))
        if grown.isdisjoint(axes):
            continue
        buffer = Buffer(
            name(f"{cell.buffer.name}_pad"), [padded.get(v, ONE) for v in axes], cell.dtype
        )
        stand_ins[cell] = buffer[[var if var in real else ZERO for var in axes]]
        if cell is output:
            sizes, copy = real, Store(cell.buffer, cell.indices, buffer[axes])
        else:
            is_real = all_of([*(var < real[var] for var in axes if var in grown), is_read])
            value = select(is_real, cell, Const(0, cell.dtype))
            sizes, copy = padded, Store(buffer, (*axes,), value)
        copier = block_over(buffer.name, {var: sizes.get(var, ONE) for var in axes}, copy)
        (after if cell is output else before).append(over(points(axes, sizes), copier, True))

    extra = [axis.var for axis in stage.ordered_axes if axis.var in grown]
    store = _without_extra_terms(store, {var: real[var] for var in extra})
    new = replace(
        old,
        axes=tuple(replace(axis, extent=padded[axis.var]) for axis in old.axes),
        init=old.init and _with_stand_ins(old.init, output, stand_ins),
        body=_with_stand_ins(store, output, stand_ins),
        reads=None,
        writes=None,
    )
    nest = over(points(list(real), padded), new, unit_loops=True)
    buffers = [cell.buffer for cell in stand_ins.values()]
    sch.commit(top.replaced(seq([*before, nest, *after]), allocating=buffers), stage.outputs)


def _axes_of(cell: Load, axes: Collection[Var], more: Iterable[Expr]) -> list[Var]:
    """The axes of a padded copy. A constant index gets a new one, so that the rank stays."""

    def among(parts: Iterable[Expr]) -> list[Var]:
        return [part for part in parts if isinstance(part, Var) and part in axes]

    found = [
        [Var("unit")] if isinstance(at, Const) else among(subexpressions(at)) for at in cell.indices
    ]
    return list(dict.fromkeys(chain(*found, among(more))))


def _rounded_extents(
    sch: State, block: Block, padding: Sequence[int], analyzer: Analyzer
) -> dict[Var, Expr]:
    if len(padding) != len(block.axes):
        raise Refusal(
            "{block} has {count} axes",
            hint="give one multiple for each",
            block=block,
            count=len(block.axes),
        )
    multiples = (sch.integer(given, "a multiple", least=1) for given in padding)
    return {
        axis.var: analyzer.simplify(ceildiv(axis.extent, multiple) * multiple)
        for axis, multiple in zip(block.axes, multiples, strict=True)
    }


def _conditions_by_cell(store: Store) -> dict[Load, list[Expr]]:
    """Each cell that `store` touches, with the condition of each of its accesses."""
    guards: dict[Load, list[Expr]] = {}
    for access in accesses(store):
        cell = access.buffer[access.indices or ()]
        guards.setdefault(cell, []).append(all_of(access.conditions))
    return guards


def _without_extra_terms(store: Store, extents: Mapping[Var, Expr]) -> Store:
    """Mask a reduction's terms past these extents, unless zeros cancel them."""
    step = accumulation(store)
    if not step or all(step[0] == "+" and _vanishes(step[1], var) for var in extents):
        return store
    op, term = step
    is_real = all_of(var < extent for var, extent in extents.items())
    return replace(
        store, value=binary(op, store.cell, select(is_real, term, identity(op, store.buffer.dtype)))
    )


def _with_stand_ins(stmt: Stmt, output: Load, stand_ins: Mapping[Expr, Load]) -> Stmt:
    assert isinstance(stmt, Store)
    target, change = stand_ins.get(output, output), expr_rewriter(lambda x: stand_ins.get(x, x))
    return Store(target.buffer, target.indices, change(stmt.value))


def _plain_store(stage: Stage, grown: Collection[Var]) -> Store:
    """The block's body as one store, if running it on extra points that read zeros is harmless."""
    block, values = stage.block, final_values(stage.block.body) or {}
    if len(values) == 1:
        ((output, value),) = values.items()
        store = Store(output.buffer, output.indices, value)
        merged = replace(block, body=store)
        found = accesses(unbound(merged))
        parts = [p for s in walk(merged) for e in expressions(s) for p in subexpressions(e)]
        divisions = [part for part in parts if isinstance(part, Binary) and part.op in DIVISIONS]
        if (
            isinstance(block.init, Store | None)
            and stage.outputs == [store.buffer]
            and stage.repeatable
            and (accumulation(store) if stage.ordered_axes else store.buffer not in value.buffers)
            and not may_stop(merged)
            and all(part.b.vars.isdisjoint(grown) for part in divisions if "int" in part.dtype)
            and all(access.indices is not None for access in found)
            and all(access.writes for access in found if access.zeros)
            and all(a.indices == store.indices for a in found if a.buffer is store.buffer)
            and not any(store.buffer in part.buffers for a in found for part in a.conditions)
        ):
            return store
    raise Refusal(
        "{block} is not one store or accumulation that is safe to run on padding",
        hint="move data-dependent indices and integer divisions into a block of their own",
        block=block,
    )


def _own_instances(stage: Stage, grown: Collection[Var]) -> Footprint:
    """What the block's own loops run, which must include all of each axis that grows."""
    top, axes = stage.site.own_nest(), stage.block.axes
    instances, analyzer = stage.instances(top.depth), top.analyzer()
    if not stage.reduces_fully(top.depth) or not all(
        instances.spans(at, axis.extent, analyzer)
        for at, axis in enumerate(axes)
        if axis.var in grown
    ):
        raise Refusal(
            "the loops that {block} has to itself do not cover its reduction and the axes to pad",
            hint="pad the block before scheduling it",
            block=stage.block,
        )
    return instances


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
