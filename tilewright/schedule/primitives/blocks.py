"""Wrapping a tile's loops in a block, which can then be moved or tensorized as one."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.schedule.excerpt import unused_name
from tilewright.schedule.handles import BlockRV, LoopRV
from tilewright.schedule.nests import wrapped
from tilewright.schedule.primitives.reduction import init_nest
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.site import Site, find_block, find_loop
from tilewright.schedule.stages import as_stage
from tilewright.schedule.state import State, local_primitive
from tilewright.tir.analyzer import Analyzer, at_least_zero
from tilewright.tir.division import divide
from tilewright.tir.expr import ONE, Expr, Var
from tilewright.tir.facts import slack
from tilewright.tir.footprint import extents_of
from tilewright.tir.intrinsics import all_of, ceildiv, conjuncts
from tilewright.tir.linear import Linear, constant, linear
from tilewright.tir.regions import span
from tilewright.tir.stmt import Axis, Block, For, Seq, parts_of, seq
from tilewright.tir.visit import substitute


@local_primitive
def blockize(
    sch: State, target: LoopRV | Sequence[BlockRV | str], preserve_unit_iters: bool = True
) -> BlockRV:
    """Make a loop's nest, which holds one block, the body of a new block that counts tiles.

        for o, x in grid(4, 8):                 for o in range(4):
            block(v = o * 8 + x): S(v)     ->       block(v_o = o):
                                                        for x in range(8):
                                                            block(v_i = x): S(v_o * 8 + v_i)

    An init moves to the new block, whose name ends in `_o`. Given a list of neighbouring blocks,
    this wraps their nests in one block without axes.
    """
    if not isinstance(target, LoopRV):
        listed = [target] if isinstance(target, BlockRV | str) else target
        return _group(sch, [sch.block(block) for block in listed])
    top = sch.loop(target)
    loops = [top.node]
    while isinstance(loops[-1].body, For):
        loops.append(loops[-1].body)
    if not isinstance(old := loops[-1].body, Block):
        raise Refusal(
            "{loop} does not hold just one block in a perfect nest",
            hint="choose an inner loop, or decompose_reduction further out",
            loop=top.node,
        )
    as_stage(find_block(sch.excerpt.func, old.name))
    outside, extents = top.analyzer(), extents_of(loops)
    tiles = [_tile_axis(axis, extents, outside, old) for axis in old.axes]
    outer = [axis for axis, _, _ in tiles]
    inner = tuple(axis for _, axis, _ in tiles if axis)
    values = {
        axis.var: (linear(o.var) * step + (linear(i.var) if i else 0)).expr()
        for axis, (o, i, step) in zip(old.axes, tiles, strict=True)
    }
    # A guard that cuts between tiles, and never through one, moves out with the tile's start.
    parts = conjuncts(old.predicate)
    simpler = map(outside.bind_all(extents.items()).simplify, parts)
    parts = [b if b.vars.isdisjoint(extents) else a for a, b in zip(parts, simpler, strict=True)]
    guards = [part for part in parts if part.vars.isdisjoint(extents)]
    guards += [(axis.value >= 0) & (axis.value < axis.extent) for axis in outer]
    within = [_by_tile(part, tiles) for part in parts if not part.vars.isdisjoint(extents)]
    block = substitute(
        replace(old, axes=inner, predicate=all_of(within), reads=None, writes=None), values
    )
    assert isinstance(block, Block)
    name = unused_name(sch.excerpt, f"{old.name}_o")
    predicate = all_of(outside.undecided(guards))
    new = Block(name, tuple(outer), wrapped(loops, block), None, predicate)
    if old.init:
        draft = top.replaced(new)
        stage = as_stage(find_block(draft, old.name))
        init = init_nest(
            stage, find_loop(draft, top.node.var), unused_name(sch.excerpt, f"{old.name}_init")
        )
        new = replace(new, init=init, body=wrapped(loops, replace(block, init=None)))
    sch.commit(top.replaced(new))
    return sch.block_handle(name)


Tile = tuple[Axis, Axis | None, Linear]  # the outer axis, any inner one, and the outer's stride


def _tile_axis(axis: Axis, loops: dict[Var, Expr], outside: Analyzer, block: Block) -> Tile:
    """Take an axis apart into the tile that it is in and its place in the tile."""
    inside = outside.bind_all(loops.items())
    form = (
        linear(axis.value) if _is_separable(linear(axis.value), loops) else inside.form(axis.value)
    )
    moving, fixed = form.partition(lambda atom, _: not atom.vars.isdisjoint(loops))
    outer = Var(f"{axis.var.name}_o")
    if not moving.terms:
        return Axis(outer, axis.extent, axis.kind, fixed.expr()), None, constant(1)
    ends = span(moving.expr(), loops, inside)
    stray = {var for extent in loops.values() for var in extent.vars} & set(loops)
    if (
        ends is None
        or stray
        or not inside.nonnegative(moving)
        or not outside.nonnegative(fixed)
        or not _is_separable(form, loops)
    ):
        raise Refusal(
            "the axis {axis} of {block} is not a tile's start plus a place in the tile",
            hint="blockize before fusing these loops with outer ones, or before compute_at",
            axis=axis.var,
            block=block,
        )
    size = ends[1] + 1
    guarded = inside.assume(block.predicate).tight_bounds(moving)[1]
    if not size.terms and fixed.terms:
        size = constant(int(min(size.const, guarded + 1)))
    inner = Axis(Var(f"{axis.var.name}_i"), size.expr(), axis.kind, moving.expr())
    if not fixed.terms and not fixed.const:
        return Axis(outer, ONE, axis.kind, fixed.expr()), inner, size
    count, rest = divide(outside, fixed, size)
    if rest.terms or rest.const or size.terms:
        return Axis(outer, axis.extent, axis.kind, fixed.expr()), inner, constant(1)
    tiles = outside.simplify(ceildiv(axis.extent, size.expr()))
    return Axis(outer, tiles, axis.kind, count.expr()), inner, size


def _is_separable(form: Linear, loops: dict[Var, Expr]) -> bool:
    """Whether no term has both one of `loops` and another variable."""
    return all(atom.vars <= loops.keys() or atom.vars.isdisjoint(loops) for atom in form.terms)


def _by_tile(condition: Expr, tiles: Sequence[Tile]) -> Expr:
    """An inequality in terms of the outer axes, where it mentions a tile's start."""
    if (room := slack(condition)) is None:
        return condition
    for outer, _, _ in tiles:
        start = linear(outer.value)
        for atom, coefficient in list(start.terms.items())[:1]:
            scale = room.terms.get(atom, 0) // coefficient
            if scale and all(room.terms.get(a) == c * scale for a, c in start.terms.items()):
                room = room.plus(linear(outer.var) - start, scale)
    return at_least_zero(room)


def _group(sch: State, sites: Sequence[Site[Block]]) -> BlockRV:
    nests = [site.own_nest() for site in sites]
    if not nests or sites[0].depth == 0:
        raise Refusal("there are no blocks to wrap", hint="pass blocks that are inside the root")
    parent = nests[0].ancestor(max(nests[0].depth - 1, 0))
    if not isinstance(parent.node, Seq):
        parent = nests[0]
    stmts = list(parts_of(parent.node))
    places = sorted(at for at, stmt in enumerate(stmts) if any(stmt is n.node for n in nests))
    if len(places) != len(nests) or places[-1] - places[0] != len(places) - 1:
        raise Refusal(
            "{block} and the others do not have nests of their own, one right after another",
            hint="list each block between the first and the last once",
            block=sites[0].node,
        )
    name = unused_name(sch.excerpt, f"outer_{'_'.join(site.node.name for site in sites)}_")
    chosen = slice(places[0], places[-1] + 1)
    stmts[chosen] = [Block(name, (), seq(stmts[chosen]))]
    sch.commit(parent.replaced(seq(stmts)))
    return sch.block_handle(name)
