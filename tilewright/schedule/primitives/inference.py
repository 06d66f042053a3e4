"""Finding the blocks of a program that was written as plain loops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from tilewright.schedule.allocation import settled
from tilewright.schedule.branches import as_sums
from tilewright.schedule.excerpt import Excerpt, namer
from tilewright.schedule.fission import distributed, forwarded, is_fixed, is_plain, widest
from tilewright.schedule.handles import BlockRV
from tilewright.schedule.nests import wrapped
from tilewright.schedule.refusal import Refusal
from tilewright.schedule.site import places
from tilewright.schedule.state import State, primitive
from tilewright.tir.access import accesses
from tilewright.tir.analyzer import Analyzer
from tilewright.tir.dependence import accumulation, buffers_used, carried_by, contended, touches
from tilewright.tir.expr import ONE, ZERO, Buffer, Expr, Var
from tilewright.tir.footprint import only_bounds_above
from tilewright.tir.intrinsics import all_of, conjuncts
from tilewright.tir.stmt import (
    Axis,
    AxisKind,
    Block,
    For,
    If,
    PrimFunc,
    Seq,
    Stmt,
    Store,
    While,
    pack,
    seq,
    unpack,
)
from tilewright.tir.visit import (
    children,
    find_all,
    is_straight,
    redirect,
    substitute,
    used_vars,
)


@primitive
def infer_blocks(sch: State, together: bool = True) -> list[BlockRV]:
    """Give each statement loops of its own where that is legal, and make it a block.

        for i in range(m):                      for i, k in grid(m, n):
            s = 0                                   block S:  init: S[i] = 0;  S[i] += A[i, k]
            for k in range(n):             ->   for i in range(m):
                s += A[i, k]                        block B:  B[i] = sqrt(S[i])
            B[i] = sqrt(s)

    Local names are replaced by their values, and a temporary gets a cell for each iteration. A sum
    under an `if`, a running maximum and an argmax become reductions, so that of 0.0 and -0.0 either
    may be the maximum. With `together`, neighbouring stores that share arithmetic stay in one
    block. Blocks that are there already get loops of their own too. Returns the new blocks, named
    after their buffers.
    """
    func, names = _inferred(sch.excerpt.func, bool(together))
    sch.commit(func)
    return [sch.block_handle(name) for name in names]


@lru_cache(maxsize=16)  # every candidate of a kernel starts with this step
def _inferred(func: PrimFunc, together: bool) -> tuple[PrimFunc, list[str]]:
    has_root = isinstance(func.body, Block) and not func.body.axes
    if all(map(_is_settled, children(func.body) if has_root else [func.body])):
        raise Refusal("every statement has a block and loops of its own", hint="skip this step")
    func = func if has_root else func.with_body(Block("root", (), func.body))
    allocated = [key for key in places(func.body) if isinstance(key, Buffer)]
    root, finder = forwarded(settled(func, allocated).body), _Finder(func)
    assert isinstance(root, Block)
    body = finder.sequence(pack(*distributed(root.body, finder.sizes, together)), {})
    return func.with_body(replace(root, body=body)), finder.names


def _is_settled(stmt: Stmt, in_loop: bool = False) -> bool:
    if isinstance(stmt, Block):
        return True
    if isinstance(stmt, Store) or (in_loop and isinstance(stmt, Seq)):
        return False
    return all(_is_settled(child, in_loop or is_plain(stmt)) for child in children(stmt))


@dataclass(eq=False)
class _Nest:
    """A box of loops around straight-line code, which runs where `guards` hold."""

    loops: list[For]
    guards: list[Expr]
    body: Stmt
    kinds: dict[Var, AxisKind] = field(default_factory=dict)
    init: list[Stmt] = field(default_factory=list)

    def along(self, kind: AxisKind) -> dict[Var, Expr]:
        return {loop.var: loop.extent for loop in self.loops if self.kinds[loop.var] is kind}

    @property
    def map(self) -> Store | None:
        """The only store, if each step reads no other cell of its buffer than the one it writes."""
        store = self.body
        if not isinstance(store, Store) or len(self.along(AxisKind.SPATIAL)) < len(self.loops):
            return None
        own = all(access.indices == store.indices for access in accesses(store, store.buffer))
        return store if own else None

    def fills(self, buffer: Buffer) -> bool:
        if not (store := self.map) or store.buffer is not buffer or self.guards:
            return False
        extents = self.along(AxisKind.SPATIAL)
        covered = (extents.pop(index, None) for index in store.indices)  # type: ignore[call-overload]
        whole = all(a is b for a, b in zip(covered, buffer.shape, strict=True))
        return whole and all(other is ONE for other in extents.values())  # or it may never run


class _Finder:
    def __init__(self, func: PrimFunc) -> None:
        self.sizes, self.names = Analyzer.of(func), list[str]()
        self._taken = {"root", *(key for key in places(func.body) if isinstance(key, str))}
        self._buffer_name = namer(Excerpt(func))

    def sequence(self, stmt: Stmt, outer: Mapping[Var, Expr]) -> Stmt:
        """`stmt`, which is inside the loops `outer`, with blocks around its nests."""
        analyzer = self.sizes.bind_all(outer.items())
        buffers, stmts = unpack(stmt)
        buffers += self._separate_versions(stmts, outer, analyzer)
        parts: list[_Nest | Stmt] = []
        for part in (_as_nest(each, outer, analyzer) or each for each in stmts):
            if isinstance(part, _Nest):
                for store in find_all(part.body, Store):
                    _take_init(part, store, parts, analyzer)
            parts.append(part)
        return pack(buffers, [self._statement(part, outer, analyzer) for part in parts])

    def _statement(self, part: _Nest | Stmt, outer: Mapping[Var, Expr], facts: Analyzer) -> Stmt:
        if isinstance(part, _Nest):
            return wrapped(part.loops, self._block(part, outer, facts))
        if isinstance(part, For) and is_plain(part):
            extent = widest(part.extent, outer, facts)
            if extent is not None:
                return replace(part, body=self.sequence(part.body, {**outer, part.var: extent}))
        if isinstance(part, While) or (isinstance(part, For) and part.extent.buffers):
            return replace(part, body=self.sequence(part.body, outer))
        return part

    def _separate_versions(
        self, stmts: list[Stmt], outer: Mapping[Var, Expr], analyzer: Analyzer
    ) -> list[Buffer]:
        """Where an array is filled and later filled again, the earlier values get a temporary."""
        added: list[Buffer] = []
        starts: dict[Buffer, int] = {}
        for place, stmt in enumerate(stmts):
            nest = _as_nest(stmt, outer, analyzer)
            if not (nest and (store := nest.map) and nest.fills(buffer := store.buffer)):
                continue
            if (start := starts.get(buffer)) is not None:
                added.append(
                    old := Buffer(self._buffer_name(buffer.name), buffer.shape, buffer.dtype)
                )
                stmts[start] = _writing(stmts[start], old)
                for between in range(start + 1, place):
                    stmts[between] = redirect(stmts[between], buffer, old)
                stmts[place] = _writing(redirect(stmt, buffer, old), buffer)
            starts[buffer] = place
        return added

    def _block(self, nest: _Nest, outer: Mapping[Var, Expr], analyzer: Analyzer) -> Block:
        init, stores = seq(nest.init), find_all(nest.body, Store)
        used = used_vars(nest.body) | used_vars(init)
        indexing = {var for store in stores for index in store.indices for var in index.vars}
        axes = [
            Axis(Var(f"v{x.name}"), n, AxisKind.SPATIAL if x in indexing else AxisKind.OPAQUE, x)
            for x, n in outer.items()
            if x in used
        ]
        axes += [
            Axis(Var(f"v{x.var.name}"), x.extent, nest.kinds[x.var], x.var) for x in nest.loops
        ]
        values: dict[Var, Expr] = {a.value: a.var for a in axes if isinstance(a.value, Var)}
        stem = stores[0].buffer.name
        names = (f"{stem}_{n}" if n else stem for n in range(len(self._taken) + 1))
        self.names.append(name := next(name for name in names if name not in self._taken))
        self._taken.add(name)
        first = substitute(init, values) if nest.init else None
        return Block(name, tuple(axes), substitute(nest.body, values), first, all_of(nest.guards))


def _writing(stmt: Stmt, new: Buffer) -> Stmt:
    """A nest with one store, which now goes to `new`, while its loads stay as they are."""
    if isinstance(stmt, For):
        return replace(stmt, body=_writing(stmt.body, new))
    assert isinstance(stmt, Store)
    return replace(stmt, buffer=new)


def _as_nest(stmt: Stmt, outer: Mapping[Var, Expr], analyzer: Analyzer) -> _Nest | None:
    """A triangle becomes a box with a guard."""
    nest, extents, inside = _Nest([], [], stmt), dict(outer), analyzer
    while True:
        if isinstance(body := nest.body, For) and is_plain(body):
            if (extent := widest(body.extent, extents, inside)) is None:
                return None
            if extent is not body.extent:
                nest.guards.append(body.var < body.extent)
            nest.loops.append(replace(body, extent=extent))
            extents[body.var], inside = extent, inside.bind(body.var, extent)
        elif isinstance(body, If) and not body.otherwise and is_fixed(body.condition):
            nest.guards.append(body.condition)
        else:
            break
        nest.body = body.body
    if not is_straight(nest.body):
        return None
    stores = find_all(nest.body, Store)
    indexing = {var for store in stores for index in store.indices for var in index.vars}
    sums = all(map(accumulation, nest.body.stmts if isinstance(nest.body, Seq) else [nest.body]))
    for depth, loop in enumerate(nest.loops):
        outside = analyzer.inside(nest.loops[:depth])
        rest = replace(loop, body=wrapped(nest.loops[depth + 1 :], nest.body))
        if not carried_by(rest, outside, buffers_used(nest.body)[1]):
            nest.kinds[loop.var] = AxisKind.SPATIAL
        else:
            reduces = sums and loop.var not in indexing
            nest.kinds[loop.var] = AxisKind.REDUCE if reduces else AxisKind.SCAN
    if sums:
        _keep_first_terms(nest, inside)
    return nest


def _keep_first_terms(nest: _Nest, analyzer: Analyzer) -> None:
    """Move the guards that may skip a sum's first steps, as a border's do, into its terms."""
    depth = nest.along(AxisKind.REDUCE)
    parts = [part for guard in nest.guards for part in conjuncts(guard)]
    sliding = [x for x in parts if not x.vars.isdisjoint(depth)]
    if all(only_bounds_above(guard, var, analyzer) for guard in sliding for var in depth):
        return
    staying = [guard for guard in parts if guard.vars.isdisjoint(depth)]
    if sums := as_sums(If(all_of(sliding), nest.body), analyzer.assume(all_of(staying))):
        nest.guards, nest.body = staying, seq(sums)


def _take_init(nest: _Nest, store: Store, before: list[_Nest | Stmt], analyzer: Analyzer) -> None:
    """If an earlier nest only sets the cells into which `store` sums, make that its init."""

    def whole(part: _Nest | Stmt) -> Stmt:
        return seq([*part.init, part.body]) if isinstance(part, _Nest) else part

    depth, spatial = nest.along(AxisKind.REDUCE), nest.along(AxisKind.SPATIAL)
    if (
        not depth
        or nest.along(AxisKind.SCAN)
        or not all(analyzer.proves(n > 0) for n in depth.values())
    ):
        return
    earlier = next((part for part in reversed(before) if touches(whole(part), store.buffer)), None)
    if not (isinstance(earlier, _Nest) and (first := earlier.map) and first.buffer is store.buffer):
        return
    values = _matching(first.indices, earlier.along(AxisKind.SPATIAL), store.indices, spatial)
    if values is None:
        return
    inside = analyzer.bind_all(spatial.items())
    theirs = inside.undecided(substitute(guard, values) for guard in earlier.guards)
    ours = inside.undecided(substitute(g, dict.fromkeys(depth, ZERO)) for g in nest.guards)
    passed = seq(map(whole, [*before[before.index(earlier) + 1 :], nest]))
    if set(theirs) == set(ours) and contended(first, passed) == [store.buffer]:
        before.remove(earlier)
        nest.init.insert(0, substitute(first, values))


def _matching(
    cell: Sequence[Expr], loops: Mapping[Var, Expr], other: Sequence[Expr], its: Mapping[Var, Expr]
) -> dict[Var, Expr] | None:
    """The renaming of `loops` to `its` under which they run over the same cells, if any."""
    values: dict[Var, Expr] = {}
    for index, their_index in zip(cell, other, strict=True):
        match list(index.vars & loops.keys()), list(their_index.vars & its.keys()):
            case [ours], [theirs] if loops[ours] is its[theirs]:
                values[ours] = theirs
    same = all(substitute(a, values) is b for a, b in zip(cell, other, strict=True))
    return values if same and len(loops) == len(its) == len(set(values.values())) else None
