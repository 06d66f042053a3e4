"""Where a buffer is allocated.

A buffer that a loop allocates is private to each iteration, so it carries no dependence and takes
little room. Moving an allocation outward never changes a program's meaning. Moving it into a loop
is right if each iteration reads only cells that it has written itself.
"""

from collections.abc import Iterable

from tilewright.schedule.refusal import Refusal
from tilewright.schedule.site import Site, find_allocation, find_block, find_loop, with_allocations
from tilewright.tir.coverage import self_contained
from tilewright.tir.dependence import touches
from tilewright.tir.expr import Buffer
from tilewright.tir.stmt import Allocate, Block, For, Let, PrimFunc, Seq, Stmt
from tilewright.tir.visit import children


def require_movable(site: Site[Allocate], depth: int) -> None:
    """Refuse if the buffer's shape depends on a variable bound at `depth` or below."""
    bound = {stmt.var for stmt in site.path[depth:] if isinstance(stmt, For | Let)}
    if any(extent.vars & bound for extent in site.node.buffer.shape):
        raise Refusal(
            "the shape of {buffer} depends on a loop that its allocation would have to leave",
            hint="give {buffer} a fixed shape",
            buffer=site.node.buffer,
        )


def without_allocations(func: PrimFunc, buffers: Iterable[Buffer]) -> PrimFunc:
    for buffer in buffers:
        if site := find_allocation(func, buffer):
            require_movable(site, site.scope_depth + 1)
            func = site.replaced(site.node.body)
    return func


def hoisted(func: PrimFunc, buffers: Iterable[Buffer]) -> PrimFunc:
    """Allocate these buffers at the top of their scopes, where any block there can use them."""
    for buffer in buffers:
        site = find_allocation(func, buffer)
        if site and not all(isinstance(s, Allocate) for s in site.path[site.scope_depth + 1 :]):
            func = _at_top(site)
    return func


def _at_top(site: Site[Allocate]) -> PrimFunc:
    func = without_allocations(site.func, [site.node.buffer])
    top = Site[Stmt](func, (func.body,))
    if site.scope_depth >= 0:
        scope = site.path[site.scope_depth]
        assert isinstance(scope, Block)
        block = find_block(func, scope.name)
        in_init = site.path[site.scope_depth + 1] is scope.init
        top = block.child(children(block.node)[0 if in_init else -1])
    return top.replaced(with_allocations(top.node, [site.node.buffer]))


def settled(func: PrimFunc, buffers: Iterable[Buffer]) -> PrimFunc:
    """Move these allocations, which enclose every use, as far into loops as is right."""
    for buffer in buffers:
        if (site := find_allocation(func, buffer)) is None:
            continue
        if not touches(site.node.body, buffer):
            func = site.replaced(site.node.body)
            continue
        for loop in reversed(_loops_around_uses(site)):
            body = loop.child(loop.node.body)
            if self_contained(body.node, buffer, body.analyzer()):
                lifted = site.replaced(site.node.body)
                loop = find_loop(lifted, loop.node.var)
                func = loop.child(loop.node.body).replaced(loop.node.body, allocating=[buffer])
                break
    return func


def _loops_around_uses(allocation: Site[Allocate]) -> list[Site[For]]:
    buffer, loops = allocation.node.buffer, []
    site: Site[Stmt] = allocation
    while isinstance(site.node, For | Seq | Allocate):
        users = [child for child in children(site.node) if touches(child, buffer)]
        if len(users) != 1 or (isinstance(site.node, For) and site.node.extent.buffers):
            break
        if isinstance(site.node, For):
            loops.append(site.ancestor(site.depth))
        site = site.child(users[0])
    return loops
