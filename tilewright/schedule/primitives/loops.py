"""Splitting, fusing and reordering loops."""

import math
from collections.abc import Sequence
from itertools import pairwise

from tilewright.schedule.allocation import require_movable
from tilewright.schedule.handles import BlockRV, LoopRV
from tilewright.schedule.nests import rebind, serial, wrapped
from tilewright.schedule.races import CONCURRENT
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.site import Site
from tilewright.schedule.state import State, local_primitive
from tilewright.tir.dependence import blocks_reordering, buffers_used
from tilewright.tir.expr import ONE, TRUE, ZERO, Buffer, Const, Expr, Var
from tilewright.tir.intrinsics import ceildiv, cell_at, flat_index, maximum, product
from tilewright.tir.linear import linear
from tilewright.tir.stmt import Allocate, For, LoopKind


def require_plain(loop: For) -> None:
    """Refuse to replace a loop that has something which the new loops could not keep."""
    if loop.annotations or loop.kind is LoopKind.THREAD_BINDING:
        raise Refusal(
            "{loop} is annotated or bound to a thread, and the new loops would lose that",
            hint="annotate or bind the loops afterwards",
            loop=loop,
        )
    _require_fixed_extent(loop)


def _require_fixed_extent(loop: For) -> None:
    if loop.extent.buffers:
        raise Refusal(
            "the extent of {loop} is read from memory, which its body may change",
            hint="bind the extent to a local variable first",
            loop=loop,
        )


def sizes_of(sch: State, factors: Sequence[int | Expr | None]) -> list[int | None]:
    """Positive factors, of which at most one is left out."""
    given = sch.value(factors)
    if not isinstance(given, list) or not given or sum(size is None for size in given) > 1:
        raise Refusal(
            "{factors} is not a list of factors with at most one None",
            hint="write, for example, factors=[None, 8]",
            factors=given,
        )
    return [size if size is None else sch.integer(size, "a factor", least=1) for size in given]


@local_primitive
def split(
    sch: State,
    loop: LoopRV,
    factors: Sequence[int | Expr | None],
    preserve_unit_iters: bool = True,
    disable_predication: bool = False,
) -> list[LoopRV]:
    """Cut a loop into nested serial loops. One factor may be None, to be worked out.

        for i in range(10): S(i)   ->   for i_0, i_1 in grid(3, 4):
                                            if i_0 * 4 + i_1 < 10: S(i_0 * 4 + i_1)

    The guard becomes the predicate of each block inside. It is left out if it always holds, and
    only then, whatever `disable_predication` says.
    """
    site = sch.loop(loop)
    old, analyzer = site.node, site.analyzer()
    require_plain(old)
    sizes = sizes_of(sch, factors)
    given = math.prod(size for size in sizes if size)
    missing = analyzer.simplify(ceildiv(old.extent, given))
    extents = [Const(size) if size else missing for size in sizes]
    spare = linear(product(extents)) - analyzer.form(old.extent)
    if None not in sizes and not analyzer.nonnegative(spare):
        raise Refusal(
            "the factors multiply to {given}, but {loop} has {extent} iterations",
            hint="put None in place of one factor",
            given=given,
            extent=old.extent,
            loop=old,
        )
    loops = {Var(f"{old.var.name}_{level}"): extent for level, extent in enumerate(extents)}
    digits = [v if preserve_unit_iters or n is not ONE else ZERO for v, n in loops.items()]
    value = linear(flat_index(digits, extents)).expr()
    guard = TRUE if analyzer.nonnegative(-spare) else value < old.extent
    sch.commit(site.replaced(serial(loops, rebind(old.body, {old.var: value}, guard))))
    return [sch.loop_handle(var) for var in loops]


def _chain(sites: Sequence[Site[For]]) -> tuple[Site[For], list[For], list[Buffer]]:
    """The outermost of some nested loops, all the loops down to the innermost, and the buffers
    that are allocated between them."""
    ordered = sorted(sites, key=lambda site: site.depth)
    for outer, inner in pairwise(ordered):
        between = inner.path[outer.depth : -1]
        if outer.node is inner.node:
            raise Refusal("{loop} is given twice", hint="name each loop once", loop=outer.node)
        if not outer.encloses(inner) or not all(isinstance(s, For | Allocate) for s in between):
            raise Refusal(
                "{inner} is not the only thing inside {outer}",
                hint="arrange the loops first, and move other blocks under them afterwards",
                outer=outer.node,
                inner=inner.node,
            )
    top, bottom = ordered[0], ordered[-1]
    loops, buffers = [], []
    for depth, stmt in enumerate(bottom.path[top.depth :], top.depth):
        if isinstance(stmt, For):
            _require_fixed_extent(stmt)
            loops.append(stmt)
        elif isinstance(stmt, Allocate):
            require_movable(bottom.ancestor(depth), top.depth)
            buffers.append(stmt.buffer)
    return top, loops, buffers


def _refuse_dependent_extent(loop: For, others: Sequence[For]) -> None:
    for other in others:
        if other.var in loop.extent.vars:
            raise Refusal(
                "the extent of {loop} depends on {other}",
                hint="give {loop} a fixed extent and guard its blocks with T.where",
                loop=loop,
                other=other,
            )


@local_primitive
def fuse(sch: State, *loops: LoopRV, preserve_unit_iters: bool = True) -> LoopRV:
    """Join directly nested loops, given from the outermost, into one serial loop.

    for i, j in grid(3, 4): S(i, j)   ->   for f in range(12): S(f // 4, f % 4)
    """
    if not loops:
        raise Refusal("there are no loops to fuse", hint="pass one or more")
    sites = [sch.loop(loop) for loop in loops]
    top, chain, buffers = _chain(sites)
    if chain != [site.node for site in sites]:
        raise Refusal(
            "the loops from {outer} to {inner} are not all given, in order",
            hint="reorder them first, or pass every one from the outermost",
            outer=chain[0],
            inner=chain[-1],
        )
    for loop in chain:
        require_plain(loop)
        _refuse_dependent_extent(loop, chain)
    analyzer = top.analyzer()
    extents = [analyzer.simplify(maximum(loop.extent, 0)) for loop in chain]
    name = "_".join(loop.var.name for loop in chain)[:64]  # or each split and fuse would double it
    fused, total = Var(f"{name}_fused"), product(extents)
    cell = cell_at(fused, [ONE if extent is ZERO else extent for extent in extents])
    values = {loop.var: index for loop, index in zip(chain, cell, strict=True)}
    body = rebind(chain[-1].body, values, analyzer=analyzer.bind(fused, total))
    sch.commit(top.replaced(For(fused, analyzer.simplify(total), body), allocating=buffers))
    return sch.loop_handle(fused)


@local_primitive
def reorder(sch: State, *ordered_loops: LoopRV) -> None:
    """Put nested loops in the given order. Loops between them stay where they are.

        for i, j, k in grid(a, b, c): S   ->   for k, j, i in grid(c, b, a): S

    Iterations that touch the same cell must keep their order, unless they only accumulate.
    """
    sites = [sch.loop(loop) for loop in ordered_loops]
    if len(sites) < 2:
        return
    top, chain, buffers = _chain(sites)
    given = [site.node for site in sites]
    incoming = iter(given)
    order = [next(incoming) if loop in given else loop for loop in chain]
    for place, loop in enumerate(order):
        _refuse_dependent_extent(loop, order[place:])
    body = chain[-1].body
    nest = wrapped(chain, body) if buffers else top.node
    assert isinstance(nest, For)
    if buffer := blocks_reordering(nest, [loop.var for loop in order], top.analyzer()):
        raise Refusal(
            "iterations of {outer} to {inner} that touch one cell of {buffer} would change order",
            hint="keep the loops that carry {buffer} in their present order",
            outer=chain[0],
            inner=chain[-1],
            buffer=buffer,
        )
    concurrent = any(loop.kind in CONCURRENT for loop in chain)
    func = top.replaced(wrapped(order, body), allocating=buffers)
    sch.commit(func, suspects=buffers_used(nest)[1] if concurrent else ())


@local_primitive
def add_unit_loop(sch: State, block_or_loop: BlockRV | LoopRV) -> LoopRV:
    """Put a loop of one iteration around a block or a loop.

    S   ->   for u in range(1): S
    """
    site = sch.block_or_loop(block_or_loop)
    if site.depth == 0 and not isinstance(site.node, For):
        raise Refusal("{block} is the whole function", hint="choose a block in it", block=site.node)
    sch.commit(site.replaced(For(var := Var("u"), ONE, site.node)))
    return sch.loop_handle(var)
