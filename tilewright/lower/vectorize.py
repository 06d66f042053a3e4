"""Turning vectorized loops into operations on the target's vectors."""

from dataclasses import replace

from tilewright.lower.blocks import carrying
from tilewright.target import Target
from tilewright.tir import (
    Address,
    Allocate,
    Call,
    Const,
    Expr,
    For,
    If,
    Let,
    LoopKind,
    PrimFunc,
    Ramp,
    Stmt,
    Store,
    Var,
    While,
    dtypes,
)
from tilewright.tir.access import accesses
from tilewright.tir.expr import ONE, ZERO
from tilewright.tir.folding import cast
from tilewright.tir.intrinsics import (
    LANEWISE,
    all_of,
    ceildiv,
    conjuncts,
)
from tilewright.tir.linear import stride_along
from tilewright.tir.stmt import guarded
from tilewright.tir.visit import (
    expressions,
    map_annotation,
    map_children,
    map_expressions,
    rewrite,
    subexpressions,
    substitute,
    used_vars,
    walk,
)

MAX_UNROLLED_VECTORS = 8


def fit_vectors(func: PrimFunc, target: Target) -> Stmt:
    """Cut each vectorized loop into vectors that fit a register, the last one masked.

    for i in vectorized(n): S(i)   ->   for j in range(ceil(n / 8)):
                                            for v in vectorized(8): if j * 8 + v < n: S(j * 8 + v)
    """

    def change(loop: Stmt) -> Stmt:
        if not (isinstance(loop, For) and loop.kind is LoopKind.VECTORIZED):
            return loop
        if not _has_vector_form(loop):
            return replace(loop, kind=LoopKind.SERIAL)
        lanes = target.vector_bytes // _widest_cell(loop)
        if isinstance(loop.extent, Const) and loop.extent.value <= lanes:
            lanes = 1 << (loop.extent.value - 1).bit_length()
            if loop.extent.value in (0, lanes):
                return loop
        count = ceildiv(loop.extent, lanes)
        outer, lane = Var(f"{loop.var.name}_vector"), Var(f"{loop.var.name}_lane")
        position = lane if count is ONE else outer * lanes + lane
        body = substitute(loop.body, {loop.var: position})
        if loop.extent % lanes is not ZERO:
            body = guarded(position < loop.extent, body)
        few = isinstance(count, Const) and count.value <= MAX_UNROLLED_VECTORS
        vector = For(lane, Const(lanes), body, LoopKind.VECTORIZED, loop.annotations)
        kind = LoopKind.UNROLLED if few else LoopKind.SERIAL
        return vector if count is ONE else For(outer, count, vector, kind)

    return rewrite(func.body, change)


def _widest_cell(loop: For) -> int:
    """In bytes. An index that is looked up once for all lanes, as a row's is, takes no vector."""
    sizes = (
        dtypes.itemsize(access.buffer.dtype)
        for access in accesses(loop.body)
        if access.buffer.dtype != dtypes.INDEX
        or access.writes
        or access.indices is None
        or any(loop.var in index.vars for index in access.indices)
    )
    return max(sizes, default=8)


def _has_vector_form(loop: For) -> bool:
    """Whether all lanes can go through the body together."""
    varying = {loop.var}

    def uniform(expr: Expr) -> Expr:
        return expr if varying.isdisjoint(expr.vars) else ZERO

    for stmt in walk(loop.body):
        if isinstance(stmt, Allocate | While):
            return False
        if isinstance(stmt, Let) and not varying.isdisjoint(stmt.value.vars):
            varying.add(stmt.var)
        if isinstance(stmt, For) and (
            stmt.kind not in (LoopKind.SERIAL, LoopKind.UNROLLED)
            or not varying.isdisjoint(stmt.extent.vars)
            or map_annotation(stmt.annotations, uniform) is not stmt.annotations
        ):
            return False
        if isinstance(stmt, Store) and all(varying.isdisjoint(i.vars) for i in stmt.indices):
            return False
        for expr in expressions(stmt):
            for part in subexpressions(expr):
                opaque = isinstance(part, Call) and part.op not in LANEWISE
                if opaque or isinstance(part, Address) or dtypes.lanes(part.dtype) > 1:
                    return False
    return True


def vectorize_loops(func: PrimFunc, target: Target) -> Stmt:
    """for i in vectorized(8): B[i] = A[i] * c   ->   B[0:8] = A[0:8] * broadcast(c, 8)"""

    def change(loop: Stmt) -> Stmt:
        if not (isinstance(loop, For) and loop.kind is LoopKind.VECTORIZED):
            return loop
        if not isinstance(loop.extent, Const) or loop.extent.value < 2:
            return replace(loop, kind=LoopKind.SERIAL)
        return carrying(loop.annotations, _Widener(loop.var, loop.extent.value, {}).stmt(loop.body))

    return rewrite(func.body, change)


class _Widener:
    """Rewrites what depends on a loop's variable to hold a value for each of its lanes."""

    def __init__(self, var: Var, lanes: int, wide_locals: dict[Var, Var]) -> None:
        self.var, self.lanes, self.locals = var, lanes, wide_locals
        self.varying = {var, *wide_locals}
        self.widened = dict[Expr, Expr](wide_locals.items())

    def stmt(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, Let) and not self.varying.isdisjoint(stmt.value.vars):
            wide = Var(stmt.var.name, dtypes.with_lanes(stmt.var.dtype, self.lanes))
            # Another copy of this statement, as in a split branch, binds the same variable.
            inner = _Widener(self.var, self.lanes, self.locals | {stmt.var: wide})
            return Let(wide, self.expr(stmt.value), inner.stmt(stmt.body))
        if isinstance(stmt, Store):
            indices = tuple(map(self.expr, stmt.indices))
            if all(index.dtype == dtypes.INDEX for index in indices):
                # Its guards have pinned the lane down, so every lane that runs names this cell.
                indices = (*indices[:-1], self.vector(indices[-1]))
            return Store(stmt.buffer, indices, self.vector(stmt.value))
        if isinstance(stmt, If) and (first := self._first_lane_only(stmt)) is not None:
            return guarded(first, stmt.body)
        if isinstance(stmt, If):
            return If(
                self.expr(stmt.condition),
                self.stmt(stmt.body),
                stmt.otherwise and self.stmt(stmt.otherwise),
            )
        return map_children(map_expressions(stmt, self.expr), self.stmt)

    def _first_lane_only(self, stmt: If) -> Expr | None:
        """The rest of a guard that lets only lane 0 through, to a body that is thus scalar."""
        parts = conjuncts(stmt.condition)
        rest = all_of(part for part in parts if part is not (self.var < 1))
        scalar = self.varying.isdisjoint(used_vars(stmt.body) | rest.vars)
        return rest if scalar and not stmt.otherwise and (self.var < 1) in set(parts) else None

    def vector(self, expr: Expr) -> Expr:
        return cast(self.expr(expr), dtypes.with_lanes(expr.dtype, self.lanes))

    def expr(self, expr: Expr) -> Expr:
        if self.varying.isdisjoint(expr.vars):
            return expr
        if (wide := self.widened.get(expr)) is None:
            wide = self.widened[expr] = self._widen(expr)
        return wide

    def _widen(self, expr: Expr) -> Expr:
        if expr.dtype == dtypes.INDEX and self.varying & expr.vars == {self.var}:
            stride = stride_along(expr, self.var)
            if stride is not None:
                return Ramp(substitute(expr, {self.var: ZERO}), stride.expr(), self.lanes)
        if isinstance(expr, Call):
            operands = [self.vector(operand) for operand in expr.operands]
            return Call(expr.op, operands, dtypes.with_lanes(expr.dtype, self.lanes), expr.text)
        return expr.rebuild([self.expr(operand) for operand in expr.operands])
