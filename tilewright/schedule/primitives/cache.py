"""Staging a buffer through a copy."""

from collections.abc import Sequence

from tilewright.schedule.copies import (
    cells_written,
    new_cache,
    outermost,
    read_only,
    reading_nest,
    staged_reads,
    with_write_cache,
    writing_nest,
    written_through,
)
from tilewright.schedule.excerpt import unused_name
from tilewright.schedule.handles import BlockRV, LoopRV
from tilewright.schedule.moves import require_own_loop
from tilewright.schedule.nests import copy_block, over
from tilewright.schedule.primitives.inline import replace_loads
from tilewright.schedule.primitives.lookup import operand
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.site import Site
from tilewright.schedule.stages import other_user
from tilewright.schedule.state import State, primitive
from tilewright.tir.access import accesses
from tilewright.tir.dependence import buffers_used, touches
from tilewright.tir.expr import Buffer
from tilewright.tir.footprint import Footprint
from tilewright.tir.stmt import Block, For, PrimFunc, Seq, Stmt, Store, seq
from tilewright.tir.visit import map_children, redirect


def _run_around(site: Site[Stmt], buffer: Buffer) -> tuple[Site[Stmt], list[Stmt], int, int]:
    """The sequence that a statement is in, and its stretch in which no other writes `buffer`."""
    parent = site.ancestor(site.depth - 1) if site.depth else site
    if not isinstance(parent.node, Seq):
        return site, [site.node], 0, 1
    stmts = list(parent.node.stmts)
    here = stmts.index(site.node)
    writers = [at for at, stmt in enumerate(stmts) if buffer in buffers_used(stmt)[1]]
    start = max((at + 1 for at in writers if at < here), default=0)
    return parent, stmts, start, min((at for at in writers if at > here), default=len(stmts))


def _redirect_blocks(
    stmts: Sequence[Stmt], blocks: Sequence[Block], buffer: Buffer, cache: Buffer
) -> list[Stmt]:
    """Have `blocks`, which must all be among `stmts`, use the cache."""
    missing = list(blocks)

    def visit(stmt: Stmt) -> Stmt:
        if stmt in missing and buffer not in buffers_used(stmt)[1]:
            missing.remove(stmt)
            return redirect(stmt, buffer, cache)
        return map_children(stmt, visit)

    changed = [visit(stmt) for stmt in stmts]
    if missing:
        raise Refusal(
            "{block} does not see the same contents of {buffer} as the cache holds",
            hint="leave it out of consumer_blocks",
            block=missing[0],
            buffer=buffer,
        )
    return changed


def _chosen(sch: State, blocks: Sequence[BlockRV | str] | None) -> list[Block]:
    return list(dict.fromkeys(sch.block(block).node for block in blocks or ()))


@primitive
def cache_read(
    sch: State,
    block: BlockRV | str,
    read_buffer_index: int | str,
    storage_scope: str,
    consumer_blocks: Sequence[BlockRV | str] | None = None,
) -> BlockRV:
    """Copy a buffer that the block reads, and read the copy instead. Returns the copying block.

        C[i] = f(A[i])   ->   A_local[i] = A[i]; C[i] = f(A_local[i])

    The copy is made as far out as the buffer's writers allow. Every block that sees the same
    contents reads it, or only `consumer_blocks` if they are given.
    """
    buffer = operand(sch, sch.block(block).node, "read", read_buffer_index)
    sch.show_users(buffer)
    site, cache = sch.block(block), new_cache(sch.excerpt, buffer, storage_scope)
    if buffer in buffers_used(site.node)[1] and not consumer_blocks:
        return _read_through(sch, site, site, buffer, cache)
    top = reading_nest(site, read_only(site.node, buffer))
    parent, stmts, start, end = _run_around(top, buffer)
    if chosen := _chosen(sch, consumer_blocks):
        stmts[start:end] = _redirect_blocks(stmts[start:end], chosen, buffer, cache)
    else:
        stmts[start:end] = [redirect(stmt, buffer, cache) for stmt in stmts[start:end]]
    if not (reads := accesses(seq(stmts), cache)):
        raise Refusal(
            "none of the consumer blocks reads {buffer}", hint="list one that does", buffer=buffer
        )
    first = next(at for at, stmt in enumerate(stmts) if touches(stmt, cache))
    func = staged_reads(
        reads,
        top.analyzer(),
        copy_block(cache.name, buffer, cache),
        lambda copy, _: parent.replaced(seq([*stmts[:first], copy, *stmts[first:]]), [cache]),
    )
    sch.commit(func, suspects=[buffer])
    return sch.block_handle(cache.name)


@primitive
def cache_write(
    sch: State,
    block: BlockRV | str,
    write_buffer_index: int | str,
    storage_scope: str,
    consumer_blocks: Sequence[BlockRV | str] | None = None,
) -> BlockRV:
    """Have the block write a new buffer, and copy that to the old one. Returns the copying block.

        C[i] = f(A[i])   ->   C_local[i] = f(A[i]); C[i] = C_local[i]

    Exactly the cells that were written are copied. `consumer_blocks` read the new buffer.
    """
    site = sch.block(block)
    buffer = operand(sch, site.node, "write", write_buffer_index)
    cache = new_cache(sch.excerpt, buffer, storage_scope)
    top = writing_nest(site, buffer)
    parent, stmts, _, end = _run_around(top, buffer)
    here = stmts.index(top.node)
    chosen = _chosen(sch, consumer_blocks)
    later = _redirect_blocks(stmts[here + 1 : end], chosen, buffer, cache)
    stmts[here:end] = [*written_through(top, site.node, buffer, cache), *later]
    func = with_write_cache(parent, seq(stmts), top.node, buffer, cache)
    sch.commit(func, suspects=[buffer, cache])
    return sch.block_handle(cache.name)


@primitive
def cache_inplace(
    sch: State, block: BlockRV | str, read_buffer_index: int | str, storage_scope: str
) -> list[BlockRV]:
    """Have a block that updates a buffer work on a copy. Returns the blocks that copy in and out.

    A[i] += x   ->   A_local[i] = A[i]; A_local[i] += x; A[i] = A_local[i]
    """
    site = sch.block(block)
    buffer = operand(sch, site.node, "read", read_buffer_index)
    if buffer not in buffers_used(site.node)[1]:
        raise Refusal(
            "{block} does not write {buffer}", hint="use cache_read", block=site.node, buffer=buffer
        )
    cache = new_cache(sch.excerpt, buffer, storage_scope)
    back = unused_name(sch.excerpt, cache.name, [cache.name])
    top = outermost(site, buffer, lambda stmt: not other_user(stmt, site.node, [buffer]))
    found, analyzer = accesses(top.node, buffer), top.analyzer()
    if written := cells_written(top, buffer):
        found = [access for access in found if not access.writes]

    def build(first: Stmt, taken: Footprint) -> PrimFunc:
        # If it is not known which cells are written, all that were taken go back.
        last = over(written or taken, copy_block(back, cache, buffer), unit_loops=True)
        return top.replaced(seq([first, redirect(top.node, buffer, cache), last]), [cache])

    func = staged_reads(found, analyzer, copy_block(cache.name, buffer, cache), build)
    sch.commit(func, suspects=[buffer])
    return [sch.block_handle(cache.name), sch.block_handle(back)]


def _statement_under(loop: Site[For], site: Site[Block], buffer: Buffer) -> Site[Stmt]:
    """The statement of a loop's body that holds a block."""
    require_own_loop(site, loop)
    return outermost(site, buffer, lambda stmt: stmt not in loop.path)


@primitive
def read_at(
    sch: State, loop: LoopRV, block: BlockRV | str, read_buffer_index: int | str, storage_scope: str
) -> BlockRV:
    """Copy, in each iteration of `loop`, what the block reads of a buffer. Returns the copy.

    for i: C[i] = f(A[i, :])   ->   for i: A_local[i, :] = A[i, :]; C[i] = f(A_local[i, :])
    """
    site = sch.block(block)
    buffer = operand(sch, site.node, "read", read_buffer_index)
    top = _statement_under(sch.loop(loop), site, buffer)
    return _read_through(sch, site, top, buffer, new_cache(sch.excerpt, buffer, storage_scope))


def _read_through(
    sch: State, site: Site[Block], top: Site[Stmt], buffer: Buffer, cache: Buffer
) -> BlockRV:
    """Copy what a block reads just before the statement at `top`, for that block alone."""
    block = site.node
    if top.node is block and isinstance(block.body, Store) and not block.init:
        # One store reads before it writes, so it may update the buffer that it has a copy of.
        reader = replace_loads(block, buffer, lambda load: cache[load.indices])
    else:
        reader = site.rebuilt(top.depth, redirect(block, read_only(top.node, buffer), cache))
    func = staged_reads(
        accesses(reader, cache),
        top.analyzer(),
        copy_block(cache.name, buffer, cache),
        lambda copy, _: top.replaced(seq([copy, reader]), [cache]),
    )
    sch.commit(func, suspects=[buffer])
    return sch.block_handle(cache.name)


@primitive
def write_at(
    sch: State,
    loop: LoopRV,
    block: BlockRV | str,
    write_buffer_index: int | str,
    storage_scope: str,
) -> BlockRV:
    """Have the block write a new buffer, which each iteration of `loop` copies to the old one.

    for i: C[i, :] = f(i)   ->   for i: C_local[i, :] = f(i); C[i, :] = C_local[i, :]
    """
    site = sch.block(block)
    buffer = operand(sch, site.node, "write", write_buffer_index)
    top = _statement_under(sch.loop(loop), site, buffer)
    cache = new_cache(sch.excerpt, buffer, storage_scope)
    new = seq(written_through(top, site.node, buffer, cache))
    sch.commit(with_write_cache(top, new, top.node, buffer, cache), suspects=[buffer, cache])
    return sch.block_handle(cache.name)
