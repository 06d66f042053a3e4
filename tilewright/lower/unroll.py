"""Replacing loops by copies of their bodies."""

import math
from dataclasses import replace
from functools import partial
from typing import TypeGuard

from tilewright.errors import ProgramError
from tilewright.lower.blocks import carrying
from tilewright.lower.guards import peel, upper_limit
from tilewright.lower.simplify import descend
from tilewright.target import Target
from tilewright.tir import (
    Analyzer,
    Attr,
    Binary,
    Broadcast,
    Buffer,
    Const,
    Expr,
    For,
    If,
    LoopKind,
    PrimFunc,
    Ramp,
    Select,
    Stmt,
    Store,
    dtypes,
)
from tilewright.tir.expr import FALSE, TRUE
from tilewright.tir.folding import select
from tilewright.tir.intrinsics import all_of, conjuncts
from tilewright.tir.stmt import NOTHING, guarded, seq
from tilewright.tir.visit import (
    children,
    expr_rewriter,
    find_all,
    map_children,
    rewrite,
    selects_in,
    subexpressions,
    substitute,
)

AUTO_UNROLL = "pragma_auto_unroll_max_step"
MAX_NESTED = 32
MAX_COPIES = 4096  # of one statement; past this, a loop stays a loop


def mark_small_loops(func: PrimFunc, target: Target) -> Stmt:
    """Under `pragma_auto_unroll_max_step`, mark the inner loops of at most that many steps."""

    def visit(stmt: Stmt, limit: int) -> Stmt:
        if isinstance(stmt, Attr) and stmt.key == AUTO_UNROLL:
            if not isinstance(stmt.value, int | Const):
                raise ProgramError(f"the annotation {AUTO_UNROLL} must be an integer")
            limit = int(stmt.value)
        stmt = map_children(stmt, lambda child: visit(child, limit))
        if limit and isinstance(stmt, For) and stmt.kind is LoopKind.SERIAL:
            unrolled = replace(stmt, kind=LoopKind.UNROLLED)
            return unrolled if _steps(unrolled, staying=math.inf) <= limit else stmt
        return stmt

    return visit(func.body, 0)


def _steps(stmt: Stmt, staying: float) -> float:
    """The stores in `stmt` once it is unrolled. A loop that stays counts `staying` times."""
    inside = sum(_steps(child, staying) for child in children(stmt)) + isinstance(stmt, Store)
    if not isinstance(stmt, For) or stmt.kind is LoopKind.VECTORIZED:
        return inside
    if stmt.kind is LoopKind.UNROLLED and isinstance(stmt.extent, Const):
        return float(inside * stmt.extent.value)
    return max(inside, 1) * staying


def tile_steps(loop: For) -> int:
    """The steps of a loop that will become straight-line code, and 0 for any other."""
    straight = loop.kind in (LoopKind.UNROLLED, LoopKind.VECTORIZED)
    return max(loop.extent.value, 0) if straight and isinstance(loop.extent, Const) else 0


def unroll_loops(func: PrimFunc, target: Target) -> Stmt:
    """for i in unroll(2): S(i)   ->   S(0); S(1)

    Once a guard `i < n` fails it fails for good, so its copies nest, and share what they load:

    for i in unroll(2): if i < n: S(i)   ->   if 0 < n: (S(0); if 1 < n: S(1))
    """

    def change(stmt: Stmt) -> Stmt:
        if not (isinstance(stmt, For) and stmt.kind is LoopKind.UNROLLED):
            return stmt
        if not isinstance(stmt.extent, Const) or _steps(stmt, staying=1) > MAX_COPIES:
            return replace(stmt, kind=LoopKind.SERIAL)
        steps = [{stmt.var: Const(i)} for i in range(stmt.extent.value)]
        guards, body = peel(stmt.body)
        if guards and len(steps) <= MAX_NESTED and all(upper_limit(g, stmt.var) for g in guards):
            copies: Stmt = NOTHING
            for step in reversed(steps):
                copies = guarded(
                    substitute(all_of(guards), step), seq([substitute(body, step), copies])
                )
        else:
            copies = seq(substitute(stmt.body, step) for step in steps)
        return carrying(stmt.annotations, copies)

    choosing = {store.buffer for store in find_all(func.body, Store) if selects_in(store.value)}
    return _settle(choosing, rewrite(func.body, change), Analyzer.of(func))


def _settle(choosing: set[Buffer], stmt: Stmt, analyzer: Analyzer) -> Stmt:
    """Decide the guards and the choices that unrolling has made decidable.

    Only the stores to buffers in `choosing` have choices, which saves searching all the copies.
    """
    if isinstance(stmt, If):
        condition = _fold_mask(stmt.condition)
        if isinstance(condition, Const):
            return _settle(choosing, guarded(condition, stmt.body, stmt.otherwise), analyzer)
        stmt = If(condition, stmt.body, stmt.otherwise)
    elif isinstance(stmt, Store):
        if stmt.buffer not in choosing or not any(map(_is_border, subexpressions(stmt.value))):
            return stmt
        settled = expr_rewriter(_fold_border, within=lambda expr: expr.buffers)
        return Store(stmt.buffer, stmt.indices, analyzer.simplify(settled(stmt.value)))
    return descend(stmt, analyzer, partial(_settle, choosing))


def _is_border(expr: Expr) -> TypeGuard[Select]:
    return isinstance(expr, Select) and not expr.condition.buffers


def _fold_border(expr: Expr) -> Expr:
    if _is_border(expr):
        return select(_fold_mask(expr.condition), expr.then, expr.otherwise)
    return expr


def _fold_mask(condition: Expr) -> Expr:
    """Drop the parts of a vector condition that are true in every lane, or in none."""
    parts = [_fold_part(part) for part in conjuncts(condition)]
    return FALSE if FALSE in set(parts) else all_of(part for part in parts if part is not TRUE)


def _fold_part(condition: Expr) -> Expr:
    match condition:
        case Broadcast(value=Const() as value):
            return value
        case Binary("<" | "<=", Ramp() | Broadcast() as a, Ramp() | Broadcast() as b):
            ends = {condition.rebuild(pair) for pair in zip(_ends(a), _ends(b), strict=True)}
            if ends in ({TRUE}, {FALSE}):
                return ends.pop()
    return condition


def _ends(vector: Ramp | Broadcast) -> tuple[Expr, Expr]:
    if isinstance(vector, Broadcast):
        return vector.value, vector.value
    return vector.base, vector.base + vector.stride * (dtypes.lanes(vector.dtype) - 1)
