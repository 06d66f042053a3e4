"""Where a copy of a buffer can stand, and which cells it must take."""

from collections.abc import Callable, Iterator, Sequence

from tilewright.schedule.excerpt import Excerpt, unused_name
from tilewright.schedule.nests import copy_block, enclosing_box, over, reach
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.site import Site, find_allocation, find_block
from tilewright.schedule.stages import other_user
from tilewright.tir.access import Access, accesses
from tilewright.tir.analyzer import Analyzer
from tilewright.tir.coverage import covers, is_covered, self_contained, written_cells
from tilewright.tir.dependence import buffers_used, buffers_within
from tilewright.tir.expr import Buffer
from tilewright.tir.footprint import Footprint
from tilewright.tir.stmt import Allocate, Block, PrimFunc, Seq, Stmt
from tilewright.tir.visit import redirect


def new_cache(excerpt: Excerpt, buffer: Buffer, scope: str) -> Buffer:
    """A buffer like `buffer` in another scope. The block that fills it takes the same name."""
    require_scope(scope)
    name = unused_name(excerpt, f"{buffer.name}_{scope}")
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


def read_only(stmt: Stmt, buffer: Buffer) -> Buffer:
    if buffer in buffers_within(stmt)[1]:
        raise Refusal(
            "{buffer} is also written there, so a copy would go stale",
            hint="use cache_inplace, or choose an inner loop",
            stmt=stmt,
            buffer=buffer,
        )
    return buffer


def reading_nest(site: Site[Block], buffer: Buffer) -> Site[Stmt]:
    """The outermost statement around a block during which the buffer does not change."""
    return outermost(site, buffer, lambda stmt: buffer not in buffers_within(stmt)[1])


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
    reads: Sequence[Access],
    analyzer: Analyzer,
    copy: Block,
    build: Callable[[Stmt, Footprint], PrimFunc],
) -> PrimFunc:
    """The function that `build` makes from a nest which runs `copy`, and the cells it takes."""
    buffer = next(iter(buffers_used(copy)[0]))
    for attempt, cells in enumerate(regions_read(reads, analyzer)):
        func = build(over(cells, copy, unit_loops=True), cells)
        is_exact = attempt and not any(buffer in buffers_used(r.block or r.stmt)[1] for r in reads)
        if is_exact or copies_written_cells(func, copy.name, buffer):
            return func
    raise Refusal(
        "a copy of the part of {buffer} that is read might take in cells that nothing has written",
        hint="make the cache before moving or cutting up the producer of {buffer}",
        buffer=buffer,
    )


def cells_written(top: Site[Stmt], buffer: Buffer) -> Footprint | None:
    """Exactly the cells of `buffer` that the statement at `top` writes, if they can be told."""
    analyzer = top.analyzer()
    writes = [access for access in accesses(top.node, buffer) if access.writes]
    for main in reversed(writes):
        cells = written_cells(main, 0, analyzer)
        if cells and all(other is main or covers(main, other, analyzer) for other in writes):
            return cells
    return None


def written_through(top: Site[Stmt], block: Block, buffer: Buffer, cache: Buffer) -> list[Stmt]:
    """The statement at `top` writing `cache`, and then the copy to `buffer`."""
    if (cells := cells_written(top, buffer)) is None:
        raise Refusal(
            "which cells of {buffer} are written by {block} depends on data, or is too irregular",
            hint="use cache_inplace, which first copies the old contents",
            block=block,
            buffer=buffer,
        )
    copy = over(cells, copy_block(cache.name, cache, buffer), unit_loops=True)
    return [redirect(top.node, buffer, cache), copy]


def writing_nest(site: Site[Block], buffer: Buffer) -> Site[Stmt]:
    """The outermost statement around a block in which nothing else uses the buffer's values."""

    def is_private(stmt: Stmt) -> bool:
        blocks = {access.block: None for access in accesses(stmt, buffer)}
        return all(block and buffer in buffers_used(block)[1] for block in blocks)

    return outermost(site, buffer, is_private)


def with_write_cache(
    site: Site[Stmt], new: Stmt, writer: Stmt, buffer: Buffer, cache: Buffer
) -> PrimFunc:
    """The function with `new`, in which `writer` writes `cache` instead of `buffer`, at `site`.

    The cache is allocated far enough out to hold every value that is read from it.
    """
    allocation = find_allocation(site.func, buffer)
    limit = max(site.scope_depth, allocation.depth if allocation else -1)
    for depth in range(site.depth, limit, -1):
        holder, rebuilt = site.ancestor(depth), site.rebuilt(depth, new)
        if depth < site.depth and other_user(holder.node, writer, [buffer], writing=True):
            break
        if self_contained(rebuilt, cache, holder.analyzer()):
            return holder.replaced(rebuilt, allocating=[cache])
    raise Refusal(
        "a fresh cache would lack values of {buffer} that are read from it",
        hint="use cache_inplace, or cache_write before decompose_reduction",
        stmt=writer,
        buffer=buffer,
    )
