"""Cutting a loop into consecutive loops, and joining consecutive loops into one."""

from collections.abc import Sequence

from tilewright.schedule.excerpt import namer
from tilewright.schedule.handles import LoopRV
from tilewright.schedule.nests import copied, duplicate, rebind, serial, wrapped
from tilewright.schedule.primitives.loops import require_plain, sizes_of
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.site import position
from tilewright.schedule.state import State, local_primitive, primitive
from tilewright.tir.analyzer import Analyzer
from tilewright.tir.dependence import Overlaps, contended, known_accesses
from tilewright.tir.expr import OUTSIDE_WORLD, TRUE, Buffer, Const, Expr, Var
from tilewright.tir.folding import as_index
from tilewright.tir.footprint import extents_of
from tilewright.tir.stmt import For, Seq, Stmt, seq
from tilewright.tir.visit import substitute


@local_primitive
def loop_partition(
    sch: State, loop: LoopRV, factors: Sequence[int | Expr | None], preserve_unit_iters: bool = True
) -> list[LoopRV]:
    """Cut a loop into consecutive loops of the given lengths, each with its own copy of the body.

        for i in range(10): S(i)   ->   for i0 in range(2): S(i0)
                                        for i1 in range(8): S(i1 + 2)

    One length may be None; otherwise a last loop takes any iterations that are left. The copies of
    a block "B" are called "B_i0", "B_i1" and so on.
    """
    site = sch.loop(loop)
    old, analyzer = site.node, site.analyzer()
    require_plain(old)
    sizes = sizes_of(sch, factors)
    left = analyzer.form(old.extent) - sum(size for size in sizes if size)
    if not analyzer.nonnegative(left):
        raise Refusal(
            "the lengths {sizes} may add up to more than the {extent} iterations of {loop}",
            hint="choose shorter pieces, or split the loop",
            sizes=sizes,
            extent=old.extent,
            loop=old,
        )
    if None not in sizes and (left.terms or left.const):
        sizes.append(None)
    name, start = namer(sch.excerpt), as_index(0)

    def piece(number: int, extent: Expr, start: Expr) -> For:
        var = Var(f"{old.var.name}{number}")
        body = duplicate(old.body, lambda block: name(f"{block}_{var.name}"))
        return For(
            var, extent, rebind(body, {old.var: var + start}, TRUE, analyzer.bind(var, extent))
        )

    pieces = []
    for number, size in enumerate(sizes):
        pieces.append(piece(number, Const(size) if size else left.expr(), start))
        start += pieces[-1].extent
    sch.commit(site.replaced(seq(pieces)))
    return [sch.loop_handle(each.var) for each in pieces]


@primitive
def merge(sch: State, *loops: LoopRV) -> LoopRV:
    """Run the bodies of loops with equal extents in one serial loop.

        for i in range(n): S(i)        for i in range(n):
        for j in range(n): T(j)   ->       S(i); T(i)

    The loops around them that they do not share are merged too. A later body must not need a
    cell that an earlier body reaches only in a later iteration.
    """
    sites = list({site.node: site for site in map(sch.loop, loops)}.values())
    shared = sites[0].ancestor(min(sites[0].common_depth(s) for s in sites)) if sites else None
    if shared is None or not isinstance(shared.node, Seq):
        raise Refusal(
            "these are not two or more loops that follow one another",
            hint="choose loops of different nests, in the same block",
        )
    stmts = list(shared.node.stmts)
    sites.sort(key=lambda site: position(stmts, site))
    chains = [site.path[shared.depth + 1 :] for site in sites]
    analyzer = shared.analyzer()
    merged: list[For] = []
    bodies = []
    for site, chain in zip(sites, chains, strict=True):
        nest = [stmt for stmt in chain if isinstance(stmt, For)]
        for each in nest:
            require_plain(each)
        merged = merged or copied(nest, {}, "_m")
        values: dict[Var, Expr] = {a.var: b.var for a, b in zip(nest, merged, strict=False)}
        extents = zip((substitute(each.extent, values) for each in nest), merged, strict=True)
        if not len(chain) == len(nest) == len(merged) or not all(
            analyzer.equal(extent, each.extent) for extent, each in extents
        ):
            raise Refusal(
                "{loop} and {first} are not the ends of perfect nests with equal extents",
                hint="split or fuse them to the same shape first",
                loop=site.node,
                first=sites[0].node,
            )
        bodies.append(rebind(site.node.body, values))
    places = [position(stmts, site) for site in sites]
    for number, body in enumerate(bodies):
        earlier, later = wrapped(merged, seq(bodies[:number])), wrapped(merged, body)
        for buffer in contended(earlier, later):
            if not _may_interleave(earlier, later, buffer, merged, analyzer):
                raise Refusal(
                    "{loop} would use cells of {buffer} before an earlier loop has done with them",
                    hint="use compute_at or reverse_compute_at, which work out what a tile needs",
                    loop=sites[number].node,
                    buffer=buffer,
                )
    stmts[_meeting_place(stmts, places, sites[-1].node)] = serial(extents_of(merged), seq(bodies))
    old = {chain[0] for chain in chains}
    sch.commit(shared.replaced(seq(stmt for stmt in stmts if stmt not in old)))
    return sch.loop_handle(merged[-1].var)


def _meeting_place(stmts: Sequence[Stmt], places: Sequence[int], loop: For) -> int:
    """The first of `places` to which the statements at the others can move."""
    for meeting in places:
        if not any(
            contended(stmts[place], stmts[passed])
            for place in places
            for passed in range(min(place, meeting), max(place, meeting))
            if passed not in places
        ):
            return meeting
    raise Refusal(
        "the statements between {loop} and the others must stay between them",
        hint="merge those too, or move them first",
        loop=loop,
    )


def _may_interleave(
    earlier: Stmt, later: Stmt, buffer: Buffer, loops: Sequence[For], analyzer: Analyzer
) -> bool:
    overlaps = Overlaps(analyzer)
    return buffer is not OUTSIDE_WORLD and all(
        overlaps.never_later(a, b, [loop.var for loop in loops])
        for a in known_accesses(earlier, buffer)
        for b in known_accesses(later, buffer)
        if a.writes or b.writes
    )
