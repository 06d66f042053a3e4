"""Giving full tiles a copy of the code that has no guards."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeGuard

from tilewright.lower.guards import movable
from tilewright.lower.simplify import descend, simplify_stmt
from tilewright.lower.unroll import tile_steps
from tilewright.target import Target
from tilewright.tir import (
    Allocate,
    Analyzer,
    Const,
    Expr,
    For,
    If,
    Let,
    LoopKind,
    PrimFunc,
    Stmt,
    Store,
    Var,
)
from tilewright.tir.facts import slack
from tilewright.tir.folding import negate
from tilewright.tir.intrinsics import all_of, conjuncts
from tilewright.tir.regions import span
from tilewright.tir.stmt import guarded, parts_of, seq
from tilewright.tir.visit import children, find_all, rewrite, selects_in

MAX_NESTING = 3  # each separation may double the code


@dataclass(slots=True)
class _Guard:
    """A guard inside a tile, and the test that shows it to hold throughout the tile."""

    test: Expr
    border: bool  # it chooses a value, as padding does, rather than skipping work
    uniform: bool  # it is the same throughout the tile


def separate_tiles(func: PrimFunc, target: Target) -> Stmt:
    """Test once for each tile of unrolled and vector loops whether its guards all hold.

    for i in unroll(6): if j + i < n: S   ->   if j + 5 < n: for i in unroll(6): S
                                               else: (the loop as it was)

    Where sizes are constant, the `else` pins `j` down, so the tail's guards fold away too.
    """
    sizes = {*func.sizes, *func.params}

    def visit(stmt: Stmt, analyzer: Analyzer, budget: int, settled: frozenset[Expr]) -> Stmt:
        if _has_unguarded_core(stmt):
            parts = parts_of(stmt.body)
            return Allocate(
                stmt.buffer, seq(visit(x, analyzer, min(budget, 1), settled) for x in parts)
            )
        if budget == 0 or not (guards := list(_guards(stmt, analyzer, {}, frozenset()))):
            return stmt
        # A test of sizes alone would copy the whole function, for a loop of less than one tile.
        decided = [g for g in guards if g and g.test not in settled and not g.test.vars <= sizes]
        parallel = isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL
        if not decided or parallel or isinstance(stmt, Allocate | If):
            return descend(
                stmt, analyzer, lambda child, facts: visit(child, facts, budget, settled)
            )
        tails = list(dict.fromkeys(guard.test for guard in decided if not guard.border))
        # Take the test that settles the most others, as the last vector's does for a row.
        tails.sort(key=lambda test: -sum(map(analyzer.assume(test).proves, tails)))
        # Of the borders that cross a tile, most fold away once it is unrolled.
        borders = [guard for guard in decided if guard.uniform] or decided
        tests = tails[:1] or list(dict.fromkeys(guard.test for guard in borders))
        before, middle, after = _narrow(stmt, analyzer, tests)

        def version(condition: Expr, budget: int) -> Stmt:
            facts = analyzer.assume(condition)
            body = simplify_stmt(_pinned(middle, condition, facts), facts)
            return visit(body, facts, budget, settled.union(tests))

        full = all_of(tests)
        ragged = version(negate(full), budget - 1 if tails else 0)
        before, after = (visit(part, analyzer, budget, settled) for part in (before, after))
        return seq([before, guarded(full, version(full, budget - 1), ragged), after])

    return visit(func.body, Analyzer.of(func), MAX_NESTING, frozenset())


def _has_unguarded_core(stmt: Stmt) -> TypeGuard[Allocate]:
    """Whether a temporary is filled and emptied under guards, and worked on under none.

    Its two ends are then separated one by one, so that the work between them is not copied.
    """
    if not isinstance(stmt, Allocate) or len(parts := parts_of(stmt.body)) < 3:
        return False
    places = [place for place, part in enumerate(parts) if find_all(part, If)]
    return len(places) == 2 and places[1] - places[0] > 1


def _pinned(stmt: Stmt, condition: Expr, analyzer: Analyzer) -> Stmt:
    """If `condition` can only just hold, as for a last tile, put its sum's value in the guards."""
    room = slack(condition)
    if room is None or not room.terms or not analyzer.nonnegative(-room):
        return stmt
    atom, weight = next(iter(room.terms.items()))

    def known(guard: Expr) -> Expr:
        form = slack(guard)
        scale = form.terms.get(atom, 0) // weight if form else 0
        if form and scale and all(form.terms.get(a) == c * scale for a, c in room.terms.items()):
            return form.plus(room, -scale).expr() >= 0
        return guard

    def change(inner: Stmt) -> Stmt:
        if isinstance(inner, If):
            return guarded(
                all_of(map(known, conjuncts(inner.condition))), inner.body, inner.otherwise
            )
        return inner

    return rewrite(stmt, change)


def _narrow(stmt: Stmt, analyzer: Analyzer, tests: list[Expr]) -> tuple[Stmt, Stmt, Stmt]:
    """`stmt` in three parts, of which only the middle one depends on `tests`."""
    parts = parts_of(stmt)
    wanted = set(tests)
    places = [
        place
        for place, part in enumerate(parts)
        if len(parts) == 1
        or any(guard and guard.test in wanted for guard in _guards(part, analyzer, {}, frozenset()))
    ]
    first, end = places[0], places[-1] + 1
    return seq(parts[:first]), seq(parts[first:end]), seq(parts[end:])


def _guards(
    stmt: Stmt, analyzer: Analyzer, tile: dict[Var, Expr], unknown: frozenset[Var]
) -> Iterator[_Guard | None]:
    """The guards in `stmt`; None for those that wait on a variable bound inside it."""
    conditions: list[Expr] = []
    if _has_unguarded_core(stmt):
        yield None
        return
    if isinstance(stmt, For):
        if tile_steps(stmt):
            tile = {**tile, stmt.var: stmt.extent}
        else:
            unknown |= {stmt.var}
    elif isinstance(stmt, If) and not stmt.otherwise:
        conditions = [stmt.condition]
    elif isinstance(stmt, Store) and tile:
        conditions = [select.condition for select in selects_in(stmt.value)]
    elif isinstance(stmt, Let):
        unknown |= {stmt.var}
    for part in (part for condition in conditions for part in conjuncts(condition)):
        if not tile or not movable(part) or part.vars <= tile.keys():
            continue
        if not unknown.isdisjoint(part.vars):
            yield None
        elif (test := _throughout(part, tile, analyzer)) is not None:
            yield _Guard(test, isinstance(stmt, Store), part.vars.isdisjoint(tile))
    for child in children(stmt):
        yield from _guards(child, analyzer, tile, unknown)


def _throughout(condition: Expr, tile: dict[Var, Expr], analyzer: Analyzer) -> Expr | None:
    """A test that `condition` holds in the whole tile, unless its outcome is known already."""
    room = slack(condition)
    assert room is not None
    ends = span(room.expr(), tile, analyzer.bind_all(tile.items()))
    test = ends and analyzer.simplify(ends[0].expr() >= 0)
    return None if isinstance(test, Const) else test
