"""Turning the branches that plain loops put around a reduction's steps into terms of it."""

from dataclasses import replace

from tilewright.schedule.nests import duplicate
from tilewright.tir import dtypes
from tilewright.tir.analyzer import Analyzer
from tilewright.tir.dependence import accumulation, buffers_used
from tilewright.tir.expr import Address, Binary, Buffer, Call, Const, Expr, Load
from tilewright.tir.folding import binary, cast, select
from tilewright.tir.intrinsics import is_opaque, neutral
from tilewright.tir.stmt import For, If, Seq, Stmt, Store
from tilewright.tir.visit import rewrite_expressions, subexpressions, substitute


def as_sums(stmt: Stmt, analyzer: Analyzer) -> list[Store] | None:
    """`stmt` as updates that always run, if it does nothing but accumulate.

    if c: S += x         ->   S += select(c, x, 0)
    if x > M: M = x      ->   M = max(M, select(isnan(x), -inf, x))
    """
    if isinstance(stmt, If) and not is_repeatable(stmt.condition):
        return None
    match stmt:
        case Store():
            return [stmt] if accumulation(stmt) else None
        case Seq(stmts):
            parts = [as_sums(part, analyzer) for part in stmts]
            return None if None in parts else [store for part in parts for store in part or ()]
        case If(Binary("<" | "<=", low, high), Store(buffer, _, term) as store, None) if (
            buffer not in term.buffers and {low, high} == {term, store.cell}
        ):
            op = "max" if term is high else "min"
            return as_sums(_updated(store, op, _unless_nan(term, op)), analyzer)
        case If(condition, body, otherwise) if condition.buffers.isdisjoint(buffers_used(stmt)[1]):
            then, other = as_sums(body, analyzer), as_sums(otherwise, analyzer) if otherwise else []
            if then is None or other is None:
                return None
            if all(
                analyzer.is_cell(store.indices, store.buffer.shape) for store in (*then, *other)
            ):
                return _chosen(condition, then, other)
    return None


def _chosen(condition: Expr, then: list[Store], otherwise: list[Store]) -> list[Store]:
    steps = [(store, *step) for store in (*then, *otherwise) if (step := accumulation(store))]
    if len(then) == len(otherwise) == 1:
        (first, op, term), (second, its_op, its_term) = steps
        if (first.buffer, first.indices, op) == (second.buffer, second.indices, its_op):
            return [_updated(first, op, select(condition, term, its_term))]
    stores = []
    for place, (store, op, term) in enumerate(steps):
        nothing = neutral(op, term.dtype)
        terms = (term, nothing) if place < len(then) else (nothing, term)
        stores.append(_updated(store, op, select(condition, *terms)))
    return stores


def _updated(store: Store, op: str, term: Expr) -> Store:
    return replace(store, value=binary(op, store.cell, term))


def as_search(loop: Stmt) -> tuple[list[Buffer], list[Stmt]] | None:
    """An argmax as two reductions, with the temporaries that they need.

    for j in range(n):                      top = max(X[j] for j)
        if X[j] > M: M = X[j]; I = j   ->   at = min(j for j if X[j] == top)
                                            if top > M: M = top; I = at
    """
    match loop:
        case For(body=If(Binary("<" | "<=" as test, low, high), Seq(stmts), None) as branch):
            stores = [x for x in stmts if isinstance(x, Store)]
        case _:
            return None
    best = next((x for x in stores if {low, high} == {x.value, x.cell}), None)
    written = {store.buffer for store in stores}
    if not (best and len(written) == len(stmts)) or any(
        loop.var in index.vars or index.buffers for x in stores for index in x.indices
    ):
        return None
    key, first = best.value, test == "<"
    if dtypes.lanes(key.dtype) > 1 or any(
        not written.isdisjoint(x.value.buffers) or not is_repeatable(x.value) for x in stores
    ):
        return None
    narrow = isinstance(loop.extent, Const) and loop.extent.value < 2**31  # twice as many lanes
    top = Buffer(f"{best.buffer.name}_top", [1], key.dtype)[0]
    at = Buffer(f"{best.buffer.name}_at", [1], "int32" if narrow else dtypes.INDEX)[0]
    none = cast(loop.extent if first else Const(-1), at.dtype)

    def reduction(cell: Load, start: Expr, op: str, term: Expr) -> list[Stmt]:
        init = Store(cell.buffer, cell.indices, start)
        return [init, duplicate(replace(loop, body=_updated(init, op, term)), str)]

    op, place = "max" if key is high else "min", cast(loop.var, at.dtype)
    found = rewrite_expressions(branch, lambda expr: top if expr is key else expr)
    return [top.buffer, at.buffer], [
        *reduction(top, neutral(op, key.dtype), op, _unless_nan(key, op)),
        *reduction(at, none, "min" if first else "max", select(key == top, place, none)),
        If(at != none, substitute(found, {loop.var: cast(at, dtypes.INDEX)})),
    ]


def _unless_nan(term: Expr, op: str) -> Expr:
    floats = dtypes.is_float(term.dtype)
    return select(term == term, term, neutral(op, term.dtype)) if floats else term


def is_repeatable(expr: Expr) -> bool:
    """Whether computing `expr` again, or not at all, changes nothing."""
    parts = subexpressions(expr)
    return not any(isinstance(x, Address) or (isinstance(x, Call) and is_opaque(x)) for x in parts)
