"""Finding the kernels in a function, and putting each in the form that a launch runs."""

from dataclasses import replace
from itertools import groupby

from tilewright.errors import ProgramError
from tilewright.lower.gpu.barriers import with_barriers
from tilewright.lower.gpu.placement import place_buffers
from tilewright.lower.gpu.teams import Team
from tilewright.lower.simplify import descend, simplify_stmt
from tilewright.target import Target
from tilewright.tir import (
    Address,
    Allocate,
    Analyzer,
    Attr,
    Call,
    Const,
    For,
    If,
    Let,
    LoopKind,
    PrimFunc,
    Seq,
    Stmt,
    Var,
)
from tilewright.tir.expr import ONE
from tilewright.tir.intrinsics import ceildiv
from tilewright.tir.kernels import is_for_the_host, launches
from tilewright.tir.stmt import NOTHING, guarded, seq
from tilewright.tir.threads import BLOCK, THREAD, is_bound
from tilewright.tir.visit import expressions, subexpressions, substitute, walk, with_children

PARALLEL_THREADS = 64  # in each block of a loop that is merely parallel


def map_threads(func: PrimFunc, target: Target) -> Stmt:
    """Make a kernel of each nest of bound loops. What has none becomes a kernel of one thread.

    The host keeps what lies around the kernels, as far as it can run that without reading memory.
    """

    def visit(stmt: Stmt, analyzer: Analyzer) -> Stmt:
        if isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL and not stmt.extent.buffers:
            stmt = _spread(stmt)
        if stmt is NOTHING or is_for_the_host(stmt):
            return stmt
        if is_bound(stmt) or not launches(stmt) or any(e.buffers for e in expressions(stmt)):
            return _kernel(stmt, analyzer)
        if isinstance(stmt, Seq):
            runs = [(on_host, list(run)) for on_host, run in groupby(stmt.stmts, launches)]
            parts = (part for on_host, run in runs for part in (run if on_host else [seq(run)]))
            return seq(visit(part, analyzer) for part in parts)
        if isinstance(stmt, Allocate | Attr | For | If):
            return descend(stmt, analyzer, visit)
        return _kernel(stmt, analyzer)

    return visit(func.body, Analyzer.of(func))


def _require_no_calls(kernel: Stmt) -> None:
    for stmt in walk(kernel):
        for part in (part for expr in expressions(stmt) for part in subexpressions(expr)):
            if isinstance(part, Call) and part.op in ("extern", "kernel"):
                raise ProgramError(f"a GPU kernel cannot call the function {part.text}")
            if isinstance(part, Address):
                raise ProgramError(f"a GPU kernel cannot take the address of {part.buffer.name}")


def _spread(loop: For) -> For:
    """for i in parallel(n): S   ->   for b in blocks: for t in threads: if b * 64 + t < n: S"""
    blocks, threads = (Var(f"{loop.var.name}_{level}") for level in ("block", "thread"))
    if any(map(is_bound, walk(loop))):
        return replace(loop, kind=LoopKind.THREAD_BINDING, thread=f"{BLOCK}.x")
    at = blocks * PARALLEL_THREADS + threads
    body = guarded(at < loop.extent, substitute(loop.body, {loop.var: at}))
    inner = For(threads, Const(PARALLEL_THREADS), body, LoopKind.THREAD_BINDING, {}, f"{THREAD}.x")
    count = ceildiv(loop.extent, PARALLEL_THREADS)
    return For(blocks, count, inner, LoopKind.THREAD_BINDING, {}, f"{BLOCK}.x")


def _kernel(stmt: Stmt, analyzer: Analyzer) -> Stmt:
    _require_no_calls(stmt)
    grid: list[For] = []
    body = _without_grid(stmt, grid, frozenset())
    grid = grid or [For(Var("block"), ONE, body, LoopKind.THREAD_BINDING, {}, f"{BLOCK}.x")]
    analyzer = analyzer.inside(grid)

    team = Team(body, analyzer)
    analyzer = analyzer.inside(team.loops)
    body, shared, workspace = place_buffers(team, grid, analyzer)
    body = with_barriers(simplify_stmt(body, analyzer), team, {*shared, *workspace}, analyzer)
    for loop in reversed(team.loops):
        body = replace(loop, body=body)
    for buffer in reversed(shared):
        body = Allocate(buffer, body)
    for loop in reversed(grid):
        body = replace(loop, body=body)
    for buffer in reversed(workspace):
        body = Allocate(buffer, body)
    return body


def _without_grid(stmt: Stmt, grid: list[For], inner: frozenset[Var]) -> Stmt:
    """Move to `grid` the block loops that hold all the work, and whose extents the host knows."""
    if any(expr.buffers for expr in expressions(stmt)):
        return stmt
    if isinstance(stmt, For):
        if not is_bound(stmt) or not inner.isdisjoint(stmt.extent.vars):
            return stmt
        if is_bound(stmt, BLOCK):
            grid.append(stmt)
            return _without_grid(stmt.body, grid, inner | {stmt.var})
        return replace(stmt, body=_without_grid(stmt.body, grid, inner | {stmt.var}))
    if isinstance(stmt, Let):
        return replace(stmt, body=_without_grid(stmt.body, grid, inner | {stmt.var}))
    if isinstance(stmt, Allocate | Attr) or (isinstance(stmt, If) and not stmt.otherwise):
        return with_children(stmt, [_without_grid(stmt.body, grid, inner)])
    return stmt
