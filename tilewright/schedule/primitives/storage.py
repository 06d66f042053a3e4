"""How an intermediate buffer is kept in memory."""

from dataclasses import replace
from typing import NamedTuple

from tilewright.schedule.allocation import without_allocations
from tilewright.schedule.copies import require_scope
from tilewright.schedule.excerpt import namer
from tilewright.schedule.handles import BlockRV
from tilewright.schedule.moves import require_served
from tilewright.schedule.primitives.layout import with_buffer
from tilewright.schedule.primitives.lookup import (
    BufferRef,
    operand,
    operand_place,
    require_intermediate,
)
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.site import find_allocation, find_loop
from tilewright.schedule.stages import (
    Stage,
    as_stage,
    constraints,
    require_final_inputs,
    require_private_outputs,
)
from tilewright.schedule.state import State, primitive
from tilewright.tir import dtypes
from tilewright.tir.access import accesses, assumes_dense
from tilewright.tir.dependence import buffers_used
from tilewright.tir.expr import ZERO, Buffer, Cast, Const, Expr, Load, Var
from tilewright.tir.folding import cast
from tilewright.tir.footprint import Footprint, only_bounds_above
from tilewright.tir.intrinsics import all_of
from tilewright.tir.keys import DIM_ALIGN
from tilewright.tir.linear import stride_along
from tilewright.tir.stmt import Block, PrimFunc, Stmt, Store
from tilewright.tir.visit import find_all, redirect, rewrite, rewrite_expressions, substitute

_INTEGERS = dtypes.SIGNED | dtypes.UNSIGNED


class Slide(NamedTuple):
    """Each step of `loop` moves a tile of `size` along one axis, by less than its size."""

    loop: Var
    axis: int
    overlap: int
    size: Expr


@primitive
def set_scope(
    sch: State, block: BlockRV | str, buffer_index: int | BufferRef, storage_scope: str
) -> None:
    """Keep a buffer that the block writes in another kind of memory.

    B = alloc_buffer(shape)   ->   B_shared = alloc_buffer(shape, scope="shared")
    """
    site = sch.block(block)
    place = (
        ("write", buffer_index)
        if isinstance(buffer_index, int)
        else operand_place(site.node, buffer_index)
    )
    sch.record(buffer_index=place[1] if place[0] == "write" else place)
    sch.show_users(old := operand(sch, site.node, *place))
    require_scope(storage_scope)
    keeps_name = storage_scope == old.scope or old in sch.excerpt.func.buffers
    name = old.name if keeps_name else f"{old.name}_{storage_scope}"
    sch.commit(
        with_buffer(sch.excerpt.func, old, Buffer(name, old.shape, old.dtype, storage_scope))
    )


@primitive
def widen(sch: State, block: BlockRV | str, buffer_index: int | str, dtype: str) -> None:
    """Keep the integers that the block writes in a dtype that holds them all.

    B[i] = x; y = int32(B[i])   ->   B_int16[i] = int16(x); y = int32(B_int16[i])
    """
    site = sch.block(block)
    old = operand(sch, site.node, "write", buffer_index)
    require_intermediate(site, old)
    ranges = [dtypes.integer_range(t) for t in (old.dtype, dtype) if t in _INTEGERS]
    if len(ranges) < 2 or ranges[0][0] < ranges[1][0] or ranges[0][1] > ranges[1][1]:
        raise Refusal(
            "{dtype} is not an integer type that holds every value of {buffer}",
            hint="choose a wider one, for a buffer of integers",
            dtype=dtype,
            buffer=old,
        )
    if any(access.indices is None for access in accesses(sch.excerpt.func.body, old)):
        raise Refusal(
            "a call is given the address of {buffer}, and relies on its dtype",
            hint="widen before tensorize",
            buffer=old,
        )
    new = Buffer(namer(sch.excerpt)(f"{old.name}_{dtype}"), old.shape, dtype, old.scope)

    def narrowed(expr: Expr) -> Expr:
        match expr:
            case Load(buffer, indices) if buffer is old:
                return cast(Load(new, indices), old.dtype)
            case Cast(value=Cast(value=Load() as load) as inner) if load.buffer is new:
                if dtypes.scalar(inner.dtype) == old.dtype:
                    return cast(load, expr.dtype)
        return expr

    def widened(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Store) and stmt.buffer is old:
            return replace(stmt, value=cast(stmt.value, dtype))
        return stmt

    body = rewrite(rewrite_expressions(sch.excerpt.func.body, narrowed), widened)
    sch.commit(with_buffer(sch.excerpt.func.with_body(body), old, new))


def aligned_buffers(func: PrimFunc) -> set[Buffer]:
    """Those whose rows lowering may pad."""
    blocks = (block for block in find_all(func.body, Block) if DIM_ALIGN in block.annotations)
    return {buffer for block in blocks for buffer in buffers_used(block)[1]}


@primitive
def storage_align(
    sch: State, block: BlockRV | str, buffer_index: int | str, axis: int, factor: int, offset: int
) -> None:
    """Have lowering pad an intermediate buffer, so that `stride[axis] % factor == offset`.

        block: B[i, j] = ...   ->   block with {"buffer_dim_align": [[0, axis, factor, offset]]}

    A stride that is not a power of two keeps the rows of a tile out of each other's cache sets.
    """
    site = sch.block(block)
    buffer = operand(sch, site.node, "write", buffer_index)
    require_intermediate(site, buffer)
    escapes = [a.block for a in accesses(sch.excerpt.func.body, buffer) if a.indices is None]
    if any(assumes_dense(user or sch.excerpt.func.body, buffer) for user in escapes):
        raise Refusal(
            "a call is given the address of {buffer} without its strides, so its rows cannot move",
            hint="pass the strides to the call, or align a cache of the buffer",
            buffer=buffer,
        )
    axis, rank = sch.integer(axis, "the axis"), len(buffer.shape)
    if not -rank <= axis < rank:
        raise Refusal(
            "{buffer} has no axis {axis}",
            hint="choose one below {rank}",
            buffer=buffer,
            axis=axis,
            rank=rank,
        )
    factor = sch.integer(factor, "the factor", least=1)
    key = [list(buffers_used(site.node)[1]).index(buffer), axis % rank]
    others = [entry for entry in site.node.annotations.get(DIM_ALIGN, ()) if list(entry[:2]) != key]
    entries = [*others, [*key, factor, sch.integer(offset, "the offset") % factor]]
    sch.commit(
        site.replaced(replace(site.node, annotations={**site.node.annotations, DIM_ALIGN: entries}))
    )


@primitive
def rolling_buffer(sch: State, block: BlockRV | str, write_buffer_index: int | str) -> None:
    """Stop a producer from recomputing the overlap between its tiles, and keep it in a ring.

        for o in range(n):                      for o in range(n):
            for x in range(6):             ->       for x in range(6):
                B[o * 4 + x] = ...                      if o == 0 or x >= 2: B[(o*4+x) % 6] = ...
            use(B[o * 4 : o * 4 + 6])               use(B[(o * 4 : o * 4 + 6) % 6])

    The block must have been moved under its consumers with `compute_at`. The ring runs along the
    axis whose loop is outermost, and that loop must stay serial.
    """
    stage = as_stage(sch.block(block))
    buffer = operand(sch, stage.block, "write", write_buffer_index)
    require_private_outputs(stage)
    depth = stage.site.own_nest().depth
    require_served(stage, depth)
    tile = stage.instances(depth)
    slides = _slides(stage, tile, buffer)
    main, size = slides[0].loop, slides[0].size
    loop = find_loop(sch.excerpt.func, main)
    allocation = find_allocation(sch.excerpt.func, buffer)
    assert allocation is not None
    found = accesses(allocation.node.body, buffer)
    point = [axis.var for axis in stage.block.axes]
    inside, conditions = stage.site.controls(loop.depth)
    limits = [*conditions, *stage.site.analyzer().undecided(_residue(tile, point))]
    sliding = {slide.loop for slide in slides}
    if (
        len(found) != len(accesses(stage.site.path[depth - 1], buffer))
        or any(access.indices is None for access in found)
        or any(each.extent.vars & sliding for each in inside)
        or not all(only_bounds_above(c, var, loop.analyzer()) for c in limits for var in sliding)
    ):
        raise Refusal(
            "the tiles of {block} are not all alike, or {buffer} is used elsewhere",
            hint="apply rolling_buffer directly after compute_at",
            block=stage.block,
            buffer=buffer,
        )
    require_final_inputs(loop, [loop.node], stage.block, stage.inputs)

    is_new = [
        (var < 1) | (stage.block.axes[place].value - _start(tile, place) >= overlap)
        for var, place, overlap, _ in slides
    ]
    predicate = stage.block.predicate & stage.site.analyzer().simplify(all_of(is_new))
    assert isinstance(stage.block.body, Store)
    along = stage.block.body.indices.index(point[slides[0].axis])

    def with_axis(cell: tuple[Expr, ...], value: Expr) -> tuple[Expr, ...]:
        return (*cell[:along], value, *cell[along + 1 :])

    ring = Buffer(buffer.name, with_axis(buffer.shape, size), buffer.dtype, buffer.scope)
    func = without_allocations(
        stage.site.replaced(replace(stage.block, predicate=predicate)), [buffer]
    )
    loop = find_loop(func, main)
    rolled = redirect(loop.node, buffer, ring, lambda cell: with_axis(cell, cell[along] % size))
    sch.commit(loop.replaced(rolled, allocating=[ring]), suspects=[ring])


def _start(tile: Footprint, place: int) -> Expr:
    return substitute(tile.indices[place], dict.fromkeys(tile.loops, ZERO))


def _residue(tile: Footprint, point: list[Var]) -> list[Expr]:
    """The tile's conditions, in terms of the axes."""
    return (constraints(tile, point) or [])[2 * len(point) :]


def _slides(stage: Stage, tile: Footprint, buffer: Buffer) -> list[Slide]:
    """The axes along which tiles overlap, that of the outermost loop first."""
    store, found = stage.block.body, []
    shared = [loop.node.var for loop in stage.site.own_nest().loops()]
    plain = isinstance(store, Store) and all(isinstance(index, Var) for index in store.indices)
    for place, side in enumerate(tile.sides() or () if plain else ()):
        start = _start(tile, place)
        movers = [var for var in shared if var in start.vars]
        if side is None or not movers or not isinstance(size := tile.loops[side], Const):
            continue
        stride = stride_along(start, movers[-1])
        elsewhere = (*tile.indices[:place], *tile.indices[place + 1 :], *tile.loops.values())
        if (
            stride is not None
            and not stride.terms
            and 0 < stride.const < size.value
            and not any(movers[-1] in expr.vars for expr in elsewhere)
        ):
            found.append(Slide(movers[-1], place, size.value - stride.const, size))
    if not found:
        raise Refusal(
            "the tiles of {buffer} that {block} computes do not overlap by a fixed amount",
            hint="first compute_at the block under a loop of a stencil that reads it",
            block=stage.block,
            buffer=buffer,
        )
    return sorted(found, key=lambda slide: shared.index(slide.loop))
