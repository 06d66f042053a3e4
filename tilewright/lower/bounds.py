"""Keeping every access inside its buffer: by proof where possible, else by a check."""

from tilewright.lower.simplify import descend
from tilewright.target import Target
from tilewright.tir import (
    Analyzer,
    Binary,
    Broadcast,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    PrimFunc,
    Ramp,
    Stmt,
    Store,
    Var,
    dtypes,
)
from tilewright.tir.intrinsics import all_of, maximum, require
from tilewright.tir.visit import in_lane, map_expressions, operand_guards


def check_bounds(func: PrimFunc, target: Target) -> Stmt:
    """A[i]  ->  A[require(i, 0 <= i < n)], unless that is known to hold."""

    def visit(stmt: Stmt, analyzer: Analyzer) -> Stmt:
        done: dict[Expr, Expr] = {}
        stmt = map_expressions(stmt, lambda expr: _checked(expr, analyzer, done))
        if isinstance(stmt, Store):
            return Store(
                stmt.buffer, _checked_cell(stmt.buffer, stmt.indices, analyzer), stmt.value
            )
        return descend(stmt, analyzer, visit)

    return visit(func.body, Analyzer.of(func))


def _checked(expr: Expr, analyzer: Analyzer, done: dict[Expr, Expr]) -> Expr:
    if not expr.buffers:
        return expr
    if expr in done:
        return done[expr]

    def under(condition: Expr, side: Expr) -> Expr:
        if side.buffers and (informed := analyzer.assume(condition)) is not analyzer:
            return _checked(side, informed, {})
        return _checked(side, analyzer, done)

    result = expr.rebuild(list(map(under, operand_guards(expr), expr.operands)))
    if isinstance(result, Load):
        result = Load(result.buffer, _checked_cell(result.buffer, result.indices, analyzer))
    done[expr] = result
    return result


def _checked_cell(
    buffer: Buffer, indices: tuple[Expr, ...], analyzer: Analyzer
) -> tuple[Expr, ...]:
    def checked(index: Expr, extent: Expr) -> Expr:
        index = _shifted_ramp(index)
        if _lanes_inside(index, extent, analyzer) or _has_wrapped_check(index, extent, analyzer):
            return index
        return _demanding(index, analyzer.simplify(all_of([index >= 0, index < extent])), buffer)

    return tuple(map(checked, indices, buffer.shape))


def _demanding(index: Expr, inside: Expr, buffer: Buffer) -> Expr:
    return require(index, inside, f"an index is out of range for {buffer.name}")


def wrapped_check(index: Expr, extent: Expr, buffer: Buffer) -> Expr:
    """`index`, with a check that no pass rearranges, and that so holds even if the index wraps."""
    return _demanding(index, _unsigned_below(index, extent), buffer)


def _unsigned_below(index: Expr, extent: Expr) -> Expr:
    return index.astype("uint64") < maximum(extent, 0).astype("uint64")


def _has_wrapped_check(index: Expr, extent: Expr, analyzer: Analyzer) -> bool:
    match index:
        case Call("require", (value, Binary("<", Cast()) as inside)):
            return analyzer.simplify(inside) is analyzer.simplify(_unsigned_below(value, extent))
    return False


def _shifted_ramp(index: Expr) -> Expr:
    """A slice of a window is a slice: broadcast(a) + ramp(b, stride)  ->  ramp(a + b, stride)"""
    match index:
        case Binary("+", Broadcast(value=offset), Ramp() as ramp) | Binary(
            "+", Ramp() as ramp, Broadcast(value=offset)
        ):
            base, stride = ramp.operands
            return Ramp(offset + base, stride, dtypes.lanes(ramp.dtype))
    return index


def _lanes_inside(index: Expr, extent: Expr, analyzer: Analyzer) -> bool:
    if (lanes := dtypes.lanes(index.dtype)) > 1 and not index.buffers:
        lane = Var("lane")
        analyzer = analyzer.bind(lane, Const(lanes))
        index = analyzer.simplify(in_lane(index, lane))
    return analyzer.is_cell([index], [extent])
