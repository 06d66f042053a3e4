"""Building expressions from Python numbers and mixed dtypes, with constants folded on the way.

The classes in `expr.py` make exactly the node that is asked for. These functions are what the
operators `+`, `<` and the rest call, and what a pass normally uses.
"""

import numbers
import operator
from collections.abc import Callable

import numpy as np

from tilewright.errors import ProgramError
from tilewright.tir import dtypes
from tilewright.tir.dtypes import BOOL, INDEX
from tilewright.tir.expr import (
    COMPARISONS,
    DIVISIONS,
    FALSE,
    TRUE,
    Binary,
    Broadcast,
    Cast,
    Const,
    Expr,
    ExprLike,
    Select,
)


def as_expr(value: ExprLike, beside: str | None = None) -> Expr:
    """An expression for `value`. A Python number takes the dtype `beside`, if that can hold it."""
    if isinstance(value, Expr):
        return value
    if type(value) is int and beside in (None, INDEX) and -(1 << 63) <= value < 1 << 63:
        return Const(value)  # by far the commonest
    if isinstance(value, bool | np.bool_):
        return TRUE if value else FALSE
    if not isinstance(value, numbers.Real):
        raise ProgramError(f"expected a number or an expression, not {value!r}")
    if beside and dtypes.is_float(beside):
        return Const(float(value), dtypes.scalar(beside))
    if not isinstance(value, int | np.integer):
        return Const(float(value), "float32")
    if beside and dtypes.is_integer(beside):
        least, most = dtypes.integer_range(beside)
        if least <= value <= most:
            return Const(int(value), dtypes.scalar(beside))
    if not -(1 << 63) <= value < 1 << 63:
        raise ProgramError(f"{value} does not fit in {INDEX}; give it a dtype that can hold it")
    return Const(int(value))


def as_index(value: ExprLike) -> Expr:
    index = as_expr(value)
    if index.dtype != INDEX and dtypes.is_float(index.dtype):
        raise ProgramError(f"an index or extent must be an integer, but `{index}` is {index.dtype}")
    return cast(index, INDEX)


def cast(value: ExprLike, dtype: str) -> Expr:
    """Convert each lane of `value`; a vector `dtype` also broadcasts a scalar."""
    expr = as_expr(value, dtype if not isinstance(value, float) or dtypes.is_float(dtype) else None)
    if expr.dtype == dtype:
        return expr
    target, lanes = dtypes.parse(dtype)
    if (source := dtypes.scalar(expr.dtype)) != target:
        for stored, other in ((source, target), (target, source)):
            if stored in dtypes.STORAGE and other != dtypes.computed_as(stored):
                return cast(cast(expr, dtypes.computed_as(stored)), dtype)
    if isinstance(expr, Const) and ("float" in target or "float" not in source):
        expr = Const(expr.value, target)
    elif source != target:
        expr = Cast(expr, dtypes.like(expr.dtype, target))
    if lanes == 1 or expr.dtype == dtype:
        return expr
    if dtypes.lanes(expr.dtype) > 1:
        raise ProgramError(f"cannot mix {expr.dtype} with {dtype}: their lanes differ")
    return Broadcast(expr, lanes)


def unify(a: ExprLike, b: ExprLike) -> tuple[Expr, Expr]:
    """Both operands in the dtype where they meet."""
    first = a if isinstance(a, Expr) else as_expr(a, b.dtype if isinstance(b, Expr) else None)
    second = b if isinstance(b, Expr) else as_expr(b, first.dtype)
    if first.dtype == second.dtype:
        return first, second
    lanes = max(dtypes.lanes(first.dtype), dtypes.lanes(second.dtype))
    dtype = dtypes.with_lanes(dtypes.common(first.dtype, second.dtype), lanes)
    return cast(first, dtype), cast(second, dtype)


INTEGER_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv,
    "%": operator.mod, "min": min, "max": max, "&": operator.and_, "|": operator.or_,
    "^": operator.xor, "==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le,
    "truncdiv": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "truncmod": lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
}  # fmt: skip
_ON_BOOLS = {"&": "and", "|": "or", "min": "and", "max": "or", "*": "and", "+": "or", "^": "!="}


def binary(op: str, a: ExprLike, b: ExprLike) -> Expr:
    """`a op b`, with dtypes unified and integer constants folded."""
    if not (isinstance(a, Expr) and isinstance(b, Expr) and a.dtype == b.dtype):
        a, b = unify(a, b)
    if a.dtype != INDEX:
        if dtypes.is_float(a.dtype):
            if op in ("&", "|", "^", "<<", ">>", "and", "or"):
                raise ProgramError(f"`{op}` does not apply to {a.dtype}")
            return Binary(op, a, b)
        if dtypes.scalar(a.dtype) == BOOL:
            return _logical(_ON_BOOLS.get(op, op), a, b)
        if dtypes.is_storage(a.dtype):
            return binary(op, cast(a, dtypes.computed_as(a.dtype)), b)
    if op == "/":
        raise ProgramError("`/` does not apply to integers; use `//`, or cast to a float")
    if op in ("and", "or"):
        return _logical(op, cast(a, BOOL), cast(b, BOOL))
    if isinstance(b, Const):
        if isinstance(a, Const) and op in INTEGER_OPERATORS and (b.value or op not in DIVISIONS):
            value = INTEGER_OPERATORS[op](a.value, b.value)
            return Const(value, BOOL if op in COMPARISONS else a.dtype)
        if (b.value == 0 and op in ("+", "-")) or (b.value == 1 and op in ("*", "//")):
            return a
    elif isinstance(a, Const) and ((a.value == 0 and op == "+") or (a.value == 1 and op == "*")):
        return b
    return Binary(op, a, b)


def _logical(op: str, a: Expr, b: Expr) -> Expr:
    if op in COMPARISONS:
        if isinstance(a, Const) and isinstance(b, Const):
            return Const(INTEGER_OPERATORS[op](a.value, b.value), BOOL)
        return Binary(op, a, b)
    if op not in ("and", "or"):
        raise ProgramError(f"`{op}` does not apply to bool; cast to an integer first")
    neutral, decisive = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
    if a is decisive or b is decisive:
        return decisive
    return b if a is neutral else a if b is neutral or a is b else Binary(op, a, b)


def negate(condition: ExprLike) -> Expr:
    """`not condition`, pushed into comparisons of integers."""
    match cast(condition, BOOL):
        case Binary("and" | "or" as op, a, b):
            return binary("or" if op == "and" else "and", negate(a), negate(b))
        case Binary("==" | "!=" as op, a, b):
            return Binary("!=" if op == "==" else "==", a, b)
        case Binary("<" | "<=" as op, a, b) if not dtypes.is_float(a.dtype):
            return Binary("<=" if op == "<" else "<", b, a)
        case other:
            return binary("==", other, FALSE)


def select(condition: ExprLike, then: ExprLike, otherwise: ExprLike) -> Expr:
    """`then if condition else otherwise`."""
    condition = cast(condition, BOOL)
    then, otherwise = unify(then, otherwise)
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    dtype = dtypes.with_lanes(then.dtype, max(map(dtypes.lanes, (condition.dtype, then.dtype))))
    return Select(condition, cast(then, dtype), cast(otherwise, dtype))
