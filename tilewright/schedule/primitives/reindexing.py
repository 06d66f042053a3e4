"""Caches that are indexed by a block's axes rather than like the buffer that they stand for."""

from collections import Counter
from dataclasses import replace

from tilewright.schedule.copies import (
    outermost,
    read_only,
    reading_nest,
    require_scope,
    with_write_cache,
)
from tilewright.schedule.excerpt import namer, unused_name
from tilewright.schedule.handles import BlockRV
from tilewright.schedule.nests import block_over, over, whole
from tilewright.schedule.primitives.layout import IndexMapLike, require_one_to_one, resolve_map
from tilewright.schedule.primitives.lookup import BufferRef, operand, operand_place
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.site import Site
from tilewright.schedule.stages import as_stage, other_user, unbound, with_axes
from tilewright.schedule.state import State, local_primitive, primitive
from tilewright.tir.access import accesses
from tilewright.tir.coverage import covers, written_cells
from tilewright.tir.dtypes import INDEX
from tilewright.tir.expr import Buffer, Expr, Load
from tilewright.tir.facts import is_index, is_plain_index
from tilewright.tir.index_map import IndexMap
from tilewright.tir.solve import is_one_to_one
from tilewright.tir.stmt import Axis, Block, Store, seq
from tilewright.tir.visit import (
    expr_rewriter,
    map_expressions,
    redirect,
    rewrite,
)


def _pattern(site: Site[Block], buffer: Buffer) -> tuple[tuple[Expr, ...], list[Axis]]:
    """The one cell of `buffer` that an instance of the block uses, and the axes that choose it."""
    as_stage(site)
    block = site.node
    found = accesses(unbound(block), buffer)
    cell = found[0].indices
    if (
        cell is None
        or not all(map(is_index, cell))
        or any(access.indices != cell or access.loops for access in found)
    ):
        raise Refusal(
            "one instance of {block} uses several cells of {buffer}, or one that depends on data",
            hint="use cache_read or cache_write",
            block=block,
            buffer=buffer,
        )
    return cell, [axis for axis in block.axes if any(axis.var in index.vars for index in cell)]


def _stage_by_axes(
    sch: State,
    site: Site[Block],
    buffer: Buffer,
    kind: str,
    layout: IndexMap,
    cache: Buffer,
    name: str,
) -> BlockRV:
    """Have the block use `cache`, where `layout` sends the axes that index `buffer`."""
    block = site.node
    cell, axes = _pattern(site, buffer)
    variables = [axis.var for axis in axes]
    if kind == "read":
        top = reading_nest(site, read_only(block, buffer))
    else:
        top = outermost(site, buffer, lambda stmt: not other_user(stmt, block, [buffer]))
    changed = site.rebuilt(
        top.depth, redirect(block, buffer, cache, lambda _: layout.map_indices(variables))
    )
    # The axes' values are the cell that this statement uses, of a buffer indexed by them alone.
    probe = Buffer("axes", [axis.extent for axis in axes], buffer.dtype)
    uses = accesses(
        site.rebuilt(top.depth, redirect(block, buffer, probe, lambda _: variables)), probe
    )
    main = min(
        (u for u in uses if u.writes or kind == "read"),
        key=lambda u: (any(c.buffers for c in u.conditions), bool(u.zeros), len(u.conditions)),
    )
    points = written_cells(main, 0, top.analyzer())
    facts = with_axes(site.analyzer(), block)
    if (
        points is None
        or not all(use is main or covers(main, use, top.analyzer()) for use in uses)
        or (kind == "write" and not is_one_to_one(cell, variables, facts))
    ):
        raise Refusal(
            "the instances in which {block} uses {buffer} cannot be listed, or share cells",
            hint="use cache_read or cache_write",
            block=block,
            buffer=buffer,
        )

    old, new = buffer[cell], cache[layout.map_indices(variables)]
    target, source = (new, old) if kind == "read" else (old, new)
    transfer = Store(target.buffer, target.indices, source)
    copy = over(
        points, block_over(name, {a.var: a.extent for a in axes}, transfer), unit_loops=True
    )
    if kind == "read":
        func = top.replaced(seq([copy, changed]), allocating=[cache])
    else:
        func = with_write_cache(top, seq([changed, copy]), top.node, buffer, cache)
    sch.commit(func, suspects=[buffer, cache])
    return sch.block_handle(name)


@primitive
def reindex(sch: State, block: BlockRV | str, buffer: BufferRef) -> BlockRV:
    """Stage a buffer through one that the block indexes by its axes alone, in their order.

        C[i] += A[i + r]   ->   A_reindex[i, r] = A[i + r]; C[i] += A_reindex[i, r]

    `buffer` is `("read", index)`, `("write", index)` or a name. Returns the copying block.
    """
    site = sch.block(block)
    sch.record(buffer=(place := operand_place(site.node, buffer)))
    old = operand(sch, site.node, *place)
    _, axes = _pattern(site, old)
    variables = tuple(axis.var for axis in axes)
    name = unused_name(sch.excerpt, f"{old.name}_reindex")
    cache = Buffer(name, [axis.extent for axis in axes], old.dtype, old.scope)
    name = unused_name(sch.excerpt, f"{name}_reindex") if place[0] == "read" else name
    return _stage_by_axes(sch, site, old, place[0], IndexMap(variables, variables), cache, name)


def _reindex_cache(
    sch: State,
    block: BlockRV | str,
    kind: str,
    index: int | str,
    scope: str,
    index_map: IndexMapLike,
) -> BlockRV:
    site = sch.block(block)
    buffer = operand(sch, site.node, kind, index)
    require_scope(scope)
    _, axes = _pattern(site, buffer)
    given, shape = resolve_map(sch, index_map, [axis.extent for axis in site.node.axes])
    outputs = given.map_indices([axis.var for axis in site.node.axes])
    layout = IndexMap(tuple(axis.var for axis in axes), outputs)
    if not all(output.vars <= set(layout.inputs) for output in outputs):
        raise Refusal(
            "the index map uses an axis of {block} that its access to {buffer} does not",
            hint="use only {names}",
            block=site.node,
            buffer=buffer,
            names=list(layout.inputs),
        )
    require_one_to_one(layout, [axis.extent for axis in axes], site.node)
    cache = Buffer(unused_name(sch.excerpt, f"{buffer.name}_{scope}"), shape, buffer.dtype, scope)
    return _stage_by_axes(sch, site, buffer, kind, layout, cache, cache.name)


@primitive
def reindex_cache_read(
    sch: State,
    block: BlockRV | str,
    read_buffer_index: int | str,
    storage_scope: str,
    index_map: IndexMapLike,
) -> BlockRV:
    """Like `cache_read` for this block alone, with the cache indexed by a map of the block's axes.

        C[i] += A[i, k]   ->   A_local[k, i] = A[i, k]; C[i] += A_local[k, i]

    That is the map `lambda i, k: (k, i)`.
    """
    return _reindex_cache(sch, block, "read", read_buffer_index, storage_scope, index_map)


@primitive
def reindex_cache_write(
    sch: State,
    block: BlockRV | str,
    write_buffer_index: int | str,
    storage_scope: str,
    index_map: IndexMapLike,
) -> BlockRV:
    """Like `cache_write`, with the cache indexed by a map of the block's axes.

        C[i, j] = f(i, j)   ->   C_local[j, i] = f(i, j); C[i, j] = C_local[j, i]

    That is the map `lambda i, j: (j, i)`.
    """
    return _reindex_cache(sch, block, "write", write_buffer_index, storage_scope, index_map)


@local_primitive
def cache_index(
    sch: State, block: BlockRV | str, storage_scope: str, cse_thresh: int = 0
) -> list[BlockRV]:
    """Tabulate the indices that a block computes for its loads. Returns the tables' blocks.

        C[i] = A[i // 3 + 1]   ->   index_0[i] = i // 3 + 1; C[i] = A[index_0[i]]

    An index is tabulated if it is arithmetic on the axes, and occurs at least `cse_thresh` times.
    """
    stage = as_stage(sch.block(block))
    require_scope(storage_scope)
    old, least = stage.block, sch.integer(cse_thresh, "cse_thresh", least=0)
    extents = {axis.var: axis.extent for axis in old.axes}
    reads = [a for a in accesses(unbound(old)) if a.buffer in stage.inputs]
    counts = Counter(index for read in reads for index in read.indices or ())
    name = namer(sch.excerpt)
    tables: dict[Expr, Load] = {}
    nests = []
    for index, count in counts.items():
        if (
            count >= least
            and index.operands
            and index.vars <= extents.keys()
            and is_plain_index(index)
        ):
            used = [var for var in extents if var in index.vars]
            table = Buffer(
                name(f"index_{len(tables)}"), map(extents.__getitem__, used), INDEX, storage_scope
            )
            tables[index] = table[used]
            fill = block_over(
                table.name, {var: extents[var] for var in used}, Store(table, (*used,), index)
            )
            nests.append(over(whole(table.shape), fill, unit_loops=True))

    def look_up(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.buffer in stage.inputs:
            return expr.rebuild([tables.get(index, index) for index in expr.indices])
        return expr

    change = expr_rewriter(look_up)
    new = rewrite(replace(old, reads=None, writes=None), lambda s: map_expressions(s, change))
    top = next(iter(stage.site.loops()), stage.site)
    buffers = [table.buffer for table in tables.values()]
    func = top.replaced(seq([*nests, stage.site.rebuilt(top.depth, new)]), allocating=buffers)
    sch.commit(func, suspects=stage.inputs)
    return [sch.block_handle(buffer.name) for buffer in buffers]
