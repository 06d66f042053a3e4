"""Replacing a buffer by the expression that defines it."""

from collections.abc import Callable
from dataclasses import replace

from tilewright.schedule.allocation import hoisted, settled, without_allocations
from tilewright.schedule.following import pulled, readers_of
from tilewright.schedule.handles import BlockRV
from tilewright.schedule.moves import require_same_scope, require_served, siblings, stranded
from tilewright.schedule.nests import over
from tilewright.schedule.primitives.lookup import producers
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.site import Site, find_allocation, find_block
from tilewright.schedule.stages import (
    Stage,
    as_stage,
    require_final_inputs,
    require_private_outputs,
    with_axes,
)
from tilewright.schedule.state import State, primitive
from tilewright.tir.access import accesses
from tilewright.tir.analyzer import Analyzer
from tilewright.tir.dependence import accumulation, touches
from tilewright.tir.expr import Buffer, Expr, Load, Var
from tilewright.tir.folding import binary, cast
from tilewright.tir.footprint import Footprint
from tilewright.tir.intrinsics import all_of
from tilewright.tir.solve import solve, solved_vars
from tilewright.tir.stmt import NOTHING, Block, Let, PrimFunc, Stmt, Store, guarded, seq
from tilewright.tir.visit import children, expr_rewriter, map_children, map_expressions, substitute


def only_store(stage: Stage) -> Store:
    """The block's one store, with any local bindings written out."""
    body, block = stage.block.body, stage.block
    while isinstance(body, Let):
        body = substitute(body.body, {body.var: body.value})
    scalar = isinstance(body, Store) and body.value.dtype == body.buffer.dtype
    if not (isinstance(body, Store) and scalar) or block.init or stage.ordered_axes:
        raise Refusal(
            "{block} is not a single store of one cell, with only spatial axes",
            hint="use compute_at or reverse_compute_at to bring the blocks together",
            block=block,
        )
    return body


def definition(stage: Stage) -> Callable[[Load], Expr]:
    """The expression that the stage stores in a given cell."""
    store, axes = only_store(stage), [axis.var for axis in stage.block.axes]
    cell = [Var("cell") for _ in store.indices]
    left = with_axes(stage.site.analyzer(), stage.block)
    right = left.bind_all(zip(cell, store.buffer.shape, strict=True))
    values = solved_vars(
        solve(zip(store.indices, cell, strict=True), axes, left, right) or {}, axes, left
    )
    if any(var in store.value.vars and var not in values for var in axes):
        raise Refusal(
            "the axes of {block} cannot be worked out from the cell of {buffer} that it writes",
            hint="use compute_at instead",
            block=stage.block,
            buffer=store.buffer,
        )
    value, plain = substitute(store.value, values), Analyzer()

    def at(load: Load) -> Expr:
        placed = cast(substitute(value, dict(zip(cell, load.indices, strict=True))), load.dtype)
        return placed if all(isinstance(i, Var) for i in store.indices) else plain.simplify(placed)

    return at


def replace_loads(stmt: Stmt, buffer: Buffer, value: Callable[[Load], Expr]) -> Stmt:
    """Put `value(load)` in place of each load of `buffer`."""
    change = expr_rewriter(
        lambda expr: value(expr) if isinstance(expr, Load) and expr.buffer is buffer else expr,
        within=lambda expr: buffer in expr.buffers,
    )

    def visit(inner: Stmt) -> Stmt:
        if not touches(inner, buffer):
            return inner
        inner = map_children(inner, visit)
        if isinstance(inner, Block):
            inner = replace(inner, reads=None, writes=None)
        return map_expressions(inner, change)

    return visit(stmt)


@primitive
def compute_inline(sch: State, block: BlockRV | str) -> None:
    """Compute a block's value wherever it is read, and drop its buffer.

    B[i] = A[i] * 2; C[i] = B[i] + 1   ->   C[i] = A[i] * 2 + 1
    """
    stage = as_stage(sch.block(block))
    value = definition(stage)
    require_private_outputs(stage)
    (buffer,) = stage.outputs
    allocation = find_allocation(sch.excerpt.func, buffer)
    assert allocation is not None
    found = accesses(allocation.node.body, buffer)
    if not found[0].writes or any(access.indices is None for access in found):
        raise Refusal(
            "{buffer} is read before {block}, or through its address",
            hint="use compute_at instead",
            block=stage.block,
            buffer=buffer,
        )
    depth = stage.site.own_nest().depth
    if len(found) > 1:
        around, passed = siblings(stage.site, _last_user(allocation, buffer))
        require_served(stage, depth := around.depth)
        require_final_inputs(around, passed, stage.block, stage.inputs)
    left_behind = stranded(stage, depth - 1, [buffer])
    func = hoisted(sch.excerpt.func, left_behind)
    func = find_block(func, stage.block.name).replaced(NOTHING)
    if allocation := find_allocation(func, buffer):
        func = allocation.replaced(replace_loads(allocation.node.body, buffer, value))
    sch.commit(settled(func, left_behind), suspects=stage.inputs)


def _last_user(site: Site[Stmt], buffer: Buffer) -> Site[Stmt]:
    while users := [child for child in children(site.node) if touches(child, buffer)]:
        site = site.child(users[-1])
    return site


@primitive
def reverse_compute_inline(sch: State, block: BlockRV | str) -> None:
    """Fold a block into its producer, which then stores the block's result instead.

        B[i] = A[i] * 2; C[i] = B[i] + 1   ->   C[i] = A[i] * 2 + 1, in the loops of B

    The block must be the only reader of that buffer, and use each of its cells at most once.
    """
    stage = as_stage(sch.block(block))
    only_store(stage)
    if not (candidates := producers(stage.site)):
        raise Refusal(
            "{block} has no producer to be folded into",
            hint="use compute_inline to fold it into its consumers",
            block=stage.block,
        )
    producer = as_stage(sch.block(candidates[-1].name))
    first = only_store(producer)

    def combine(store: Store) -> Block:
        return replace(
            producer.block, body=replace_loads(store, first.buffer, lambda _: first.value)
        )

    sch.commit(_folded(stage, producer, first, combine), [*stage.inputs, *stage.outputs])


@primitive
def fuse_reduction_epilogue(
    sch: State, reduction_block: BlockRV | str, epilogue_block: BlockRV | str
) -> None:
    """Accumulate straight into the output of an elementwise block that follows a reduction.

        init: C[i] = 0; C[i] += A[i, k]
        D[i] = C[i] + bias[i]             ->   init: D[i] = 0 + bias[i]; D[i] += A[i, k]

    An epilogue that only adds to a sum goes into the init, as here. Any other is applied after the
    last term, which needs the reduction's loops in their original order.
    """
    producer, stage = as_stage(sch.block(reduction_block)), as_stage(sch.block(epilogue_block))
    block, last = producer.block, only_store(stage)
    init, update, step = block.init, block.body, accumulation(block.body)
    if not (
        isinstance(init, Store)
        and isinstance(update, Store)
        and step
        and stage.repeatable
        and init.buffer[init.indices] is update.buffer[update.indices]
        and last.buffer.dtype == update.buffer.dtype
        and producer.reduces_within(producer.reduction_depth())
    ):
        raise Refusal(
            "{block} is not one accumulation with an init, or {epilogue} cannot hold its results",
            hint="use reverse_compute_at instead",
            block=block,
            epilogue=stage.block,
        )

    def combine(store: Store) -> Block:
        cell = store.buffer[store.indices]
        finish = replace_loads(store, update.buffer, lambda _: cell)
        start, add = init.value, replace(store, value=binary(step[0], cell, step[1]))
        if (extra := accumulation(finish)) and extra[0] == step[0]:
            return replace(
                block, init=replace(store, value=binary(step[0], start, extra[1])), body=add
            )
        top, axes = producer.reduction_depth(), producer.ordered_axes
        if not (producer.reduces_fully(top) and producer.in_axis_order(top)):
            raise Refusal(
                "the last term of {block} may not be the last that its loops reach",
                hint="fuse the epilogue before rearranging the reduction's loops",
                block=block,
            )
        is_last = all_of(binary("==", axis.var, axis.extent - 1) for axis in axes)
        return replace(
            block, init=replace(store, value=start), body=seq([add, guarded(is_last, finish)])
        )

    sch.commit(_folded(stage, producer, update, combine), [*stage.inputs, *stage.outputs])


def _folded(
    stage: Stage, producer: Stage, first: Store, combine: Callable[[Store], Block]
) -> PrimFunc:
    """The function with `stage` computed by the block of `producer`, whose store is `first`.

    `combine` makes that block from the stage's store, given in terms of the producer's axes.
    """
    buffer, func = first.buffer, stage.site.func
    require_same_scope(stage.site, producer.site)
    require_private_outputs(producer)
    allocation = find_allocation(func, buffer)
    assert allocation is not None
    around, _ = siblings(producer.site, stage.site)
    own = len(accesses(stage.block, buffer)) + len(accesses(producer.block, buffer))
    alone = buffer in stage.inputs and own == len(accesses(allocation.node.body, buffer))
    analyzer = with_axes(producer.site.analyzer(), producer.block)
    cell = Footprint({}, first.indices, ())
    if not alone or (point := readers_of(stage, around.depth, buffer, cell, analyzer)).loops:
        raise Refusal(
            "{block} is not the only reader of {buffer}, or reads a cell of it more than once",
            hint="compute_inline {producer} instead",
            block=stage.block,
            producer=producer.block,
            buffer=buffer,
        )
    left_behind = stranded(stage, around.depth - 1, [buffer])

    def with_producer_as(new: Stmt) -> PrimFunc:
        rest = find_block(hoisted(func, left_behind), stage.block.name).replaced(NOTHING)
        return find_block(rest, producer.block.name).replaced(new)

    # Folding is right where running the stage just after each instance of the producer would be.
    pulled(
        stage,
        producer.site,
        lambda nest: with_producer_as(seq([producer.block, over(nest, stage.block, False)])),
    )
    axes = dict(zip((axis.var for axis in stage.block.axes), point.indices, strict=True))
    store = substitute(only_store(stage), axes)
    assert isinstance(store, Store)
    bindings = {axis.var: axis.value for axis in producer.block.axes}
    guards = [producer.block.predicate, *(substitute(c, bindings) for c in point.conditions)]
    predicate = all_of(producer.site.analyzer().undecided(guards))
    merged = replace(combine(store), predicate=predicate, reads=None, writes=None)
    return settled(without_allocations(with_producer_as(merged), [buffer]), left_behind)
