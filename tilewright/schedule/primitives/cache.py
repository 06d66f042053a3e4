"""Staging a buffer through a copy."""

from collections.abc import Callable, Iterator, Sequence

from tilewright.schedule.handles import BlockRV
from tilewright.schedule.nests import copy_block, enclosing_box, over, reach
from tilewright.schedule.primitives.lookup import operand
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.site import Site, find_allocation, find_block, unused_name
from tilewright.schedule.state import State, primitive
from tilewright.tir.access import Access, accesses
from tilewright.tir.analyzer import Analyzer
from tilewright.tir.dependence import (
    buffers_used,
    covers,
    is_covered,
    self_contained,
    touches,
    written_cells,
)
from tilewright.tir.expr import Buffer
from tilewright.tir.footprint import Footprint
from tilewright.tir.stmt import Allocate, Block, PrimFunc, Seq, Stmt, seq
from tilewright.tir.visit import map_children, redirect


def new_cache(func: PrimFunc, buffer: Buffer, scope: str, name: str = "") -> Buffer:
    """A buffer like `buffer` in another scope. The block that fills it takes the same name."""
    require_scope(scope)
    name = unused_name(func, name or f"{buffer.name}_{scope}")
    return Buffer(name, buffer.shape, buffer.dtype, scope)


def require_scope(scope: str) -> None:
    if not isinstance(scope, str) or not scope:
        raise Refusal(
            "{scope} is not the name of a storage scope",
            hint='use, for example, "global" or "local"',
            scope=repr(scope),
        )


def outermost(site: Site[Block], buffer: Buffer, wanted: Callable[[Stmt], bool]) -> Site[Stmt]:
    """The outermost `wanted` statement around a block, within its scope and the buffer's life."""
    allocation = find_allocation(site.func, buffer)
    if site.depth == 0:
        raise Refusal("{block} is the whole function", hint="choose a block in it", block=site.node)
    start = max(site.scope_depth, allocation.depth if allocation else -1) + 1
    depths = (d for d in range(start, site.depth) if not isinstance(site.path[d], Seq | Allocate))
    return site.ancestor(next((d for d in depths if wanted(site.path[d])), site.depth))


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


def regions_read(reads: Sequence[Access], analyzer: Analyzer) -> Iterator[Footprint]:
    """Sets of cells that hold all that `reads` load: a box, and then the exact set if known."""
    shape = reads[0].buffer.shape
    spans = [
        [reach(read.indices[axis] if read.indices else None, read, analyzer) for read in reads]
        for axis in range(len(shape))
    ]
    yield enclosing_box(spans, shape, analyzer)
    for read in reads:
        exact = written_cells(read, 0, analyzer)
        if exact and all(
            other is read
            or (other.indices and exact.holds(other.indices, analyzer, other.inside(analyzer)))
            for other in reads
        ):
            yield exact


def copies_written_cells(func: PrimFunc, copy: str, buffer: Buffer) -> bool:
    """Whether the block called `copy` reads only cells of `buffer` that hold values."""
    if (allocation := find_allocation(func, buffer)) is None:
        return True
    found = accesses(allocation.node.body, buffer)
    read = next(access for access in found if access.stmt is find_block(func, copy).node.body)
    return is_covered(found, read, allocation.analyzer())


def staged_reads(
    reads: Sequence[Access], analyzer: Analyzer, copy: Block, build: Callable[[Stmt], PrimFunc]
) -> PrimFunc:
    """The function that `build` makes around a nest which runs `copy` for the cells read."""
    buffer = next(iter(buffers_used(copy)[0]))
    for attempt, cells in enumerate(regions_read(reads, analyzer)):
        func = build(over(cells, copy, unit_loops=True))
        if attempt or copies_written_cells(func, copy.name, buffer):
            return func
    raise Refusal(
        "a copy of the part of {buffer} that is read might take in cells that nothing has written",
        hint="make the cache before moving or cutting up the producer of {buffer}",
        buffer=buffer,
    )


@primitive
def cache_read(
    sch: State,
    block: BlockRV | str,
    read_buffer_index: int,
    storage_scope: str,
    consumer_blocks: Sequence[BlockRV | str] | None = None,
) -> BlockRV:
    """Copy a buffer that the block reads, and read the copy instead. Returns the copying block.

        C[i] = f(A[i])   ->   A_local[i] = A[i]; C[i] = f(A_local[i])

    The copy is made as far out as the buffer's writers allow. Every block that sees the same
    contents reads it, or only `consumer_blocks` if they are given.
    """
    site = sch.block(block)
    buffer = operand(sch, site.node, "read", read_buffer_index)
    if buffer in buffers_used(site.node)[1]:
        raise Refusal(
            "{block} also writes {buffer}, so a copy would go stale",
            hint="use cache_inplace",
            block=site.node,
            buffer=buffer,
        )
    cache = new_cache(sch.func, buffer, storage_scope)
    top = outermost(site, buffer, lambda stmt: buffer not in buffers_used(stmt)[1])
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
        lambda copy: parent.replaced(seq([*stmts[:first], copy, *stmts[first:]]), [cache]),
    )
    sch.commit(func, suspects=[buffer])
    return sch.block_handle(cache.name)


def cells_written(top: Site[Stmt], block: Block, buffer: Buffer) -> Footprint:
    """Exactly the cells of `buffer` that the statement at `top` writes."""
    analyzer = top.analyzer()
    writes = [access for access in accesses(top.node, buffer) if access.writes]
    for main in reversed(writes):
        cells = None if main.zeros else written_cells(main, 0, analyzer)
        if cells and all(other is main or covers(main, other, analyzer) for other in writes):
            return cells
    raise Refusal(
        "which cells of {buffer} are written by {block} depends on data, or has no one description",
        hint="use cache_inplace, which first copies the old contents",
        block=block,
        buffer=buffer,
    )


def writing_nest(site: Site[Block], buffer: Buffer) -> Site[Stmt]:
    """The outermost statement around a block in which nothing else uses the buffer's values."""

    def is_private(stmt: Stmt) -> bool:
        blocks = {access.block: None for access in accesses(stmt, buffer)}
        return all(block and buffer in buffers_used(block)[1] for block in blocks)

    top = outermost(site, buffer, is_private)
    if not self_contained(top.node, buffer, top.analyzer()):
        raise Refusal(
            "{block} updates values that {buffer} held before, which a fresh cache would lack",
            hint="use cache_inplace, or cache_write before decompose_reduction",
            block=site.node,
            buffer=buffer,
        )
    return top


@primitive
def cache_write(
    sch: State,
    block: BlockRV | str,
    write_buffer_index: int,
    storage_scope: str,
    consumer_blocks: Sequence[BlockRV | str] | None = None,
) -> BlockRV:
    """Have the block write a new buffer, and copy that to the old one. Returns the copying block.

        C[i] = f(A[i])   ->   C_local[i] = f(A[i]); C[i] = C_local[i]

    Exactly the cells that were written are copied. `consumer_blocks` read the new buffer.
    """
    site = sch.block(block)
    buffer = operand(sch, site.node, "write", write_buffer_index)
    cache = new_cache(sch.func, buffer, storage_scope)
    top = writing_nest(site, buffer)
    cells = cells_written(top, site.node, buffer)
    copy = over(cells, copy_block(cache.name, cache, buffer), unit_loops=True)
    parent, stmts, _, end = _run_around(top, buffer)
    here = stmts.index(top.node)
    chosen = _chosen(sch, consumer_blocks)
    later = _redirect_blocks(stmts[here + 1 : end], chosen, buffer, cache)
    stmts[here:end] = [redirect(top.node, buffer, cache), copy, *later]
    if chosen and not self_contained(seq(stmts), cache, top.analyzer()):
        raise Refusal(
            "a consumer may read cells of {buffer} that {block} does not write here",
            hint="leave it out of consumer_blocks",
            block=site.node,
            buffer=buffer,
        )
    sch.commit(parent.replaced(seq(stmts), allocating=[cache]))
    return sch.block_handle(cache.name)
