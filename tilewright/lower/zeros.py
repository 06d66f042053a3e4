"""Skipping the terms of a sum that are zero by their position."""

from tilewright.lower.guards import movable
from tilewright.target import Target
from tilewright.tir import Binary, Const, If, Load, PrimFunc, Select, Stmt, Store
from tilewright.tir.intrinsics import conjuncts
from tilewright.tir.visit import rewrite


def skip_zero_terms(func: PrimFunc, target: Target) -> Stmt:
    """C[i] += (x if k <= i else 0)   ->   if k <= i: C[i] += x

    As a guard, the condition shortens loops and skips whole tiles. A sum may keep the sign of a
    negative zero that adding zero would have cleared, as it may under any reordering.
    """

    def change(stmt: Stmt) -> Stmt:
        match stmt:
            case Store(
                buffer, cell, Binary("+", Load() as total, Select(operands=(test, term, Const(0))))
            ) if total is Load(buffer, cell) and all(map(movable, conjuncts(test))):
                return If(test, Store(buffer, cell, total + term))
        return stmt

    return rewrite(func.body, change)
