"""Keeping a reduction's accumulators in registers."""

import math
from collections.abc import Iterator, Sequence

from tilewright.lower.simplify import descend
from tilewright.target import Target
from tilewright.tir import (
    Allocate,
    Analyzer,
    Buffer,
    Const,
    Expr,
    For,
    Let,
    LoopKind,
    PrimFunc,
    Stmt,
    Store,
    Var,
    While,
)
from tilewright.tir.access import Access, accesses
from tilewright.tir.expr import ZERO
from tilewright.tir.facts import is_index
from tilewright.tir.intrinsics import all_of, conjuncts
from tilewright.tir.linear import linear
from tilewright.tir.stmt import guarded, seq
from tilewright.tir.visit import find_all, redirect, substitute, walk

MAX_CELLS = 1024  # twice the largest register file


def promote_accumulators(func: PrimFunc, target: Target) -> Stmt:
    """Give the cells that a loop updates at every step a small buffer of their own.

    for k: for i in unroll(6): C[j + i] += ...   ->   R[:] = C[j : j + 6]
                                                      for k: for i in unroll(6): R[i] += ...
                                                      C[j : j + 6] = R[:]

    Once unrolled, `R` has only constant indices, which is what LLVM needs to hold it in registers.
    """
    in_registers: set[Buffer] = set()

    def visit(stmt: Stmt, analyzer: Analyzer) -> Stmt:
        if isinstance(stmt, Allocate) and _has_constant_indices(stmt):
            in_registers.add(stmt.buffer)
        if isinstance(stmt, For) and stmt.kind is LoopKind.SERIAL:
            for buffer in dict.fromkeys(_accumulated(stmt)):
                if buffer not in in_registers and (promoted := _promote(stmt, buffer, analyzer)):
                    return visit(promoted, analyzer)
        return descend(stmt, analyzer, visit)

    return visit(func.body, Analyzer.of(func))


def _in_tile(loop: For) -> bool:
    return loop.kind in (LoopKind.UNROLLED, LoopKind.VECTORIZED) and isinstance(loop.extent, Const)


def _has_constant_indices(allocate: Allocate) -> bool:
    for access in accesses(allocate.body, allocate.buffer):
        tile = {loop.var for loop in access.loops if _in_tile(loop)}
        if access.indices is None or not all(
            is_index(i) and i.vars <= tile for i in access.indices
        ):
            return False
    return True


def _accumulated(loop: For) -> Iterator[Buffer]:
    for store in find_all(loop.body, Store):
        if store.buffer in store.value.buffers and not any(
            loop.var in i.vars for i in store.indices
        ):
            yield store.buffer


def _promote(loop: For, buffer: Buffer, analyzer: Analyzer) -> Stmt | None:
    touches = accesses(loop, buffer)
    cell = touches[0].indices
    if cell is None or not all(map(is_index, cell)) or any(a.indices != cell for a in touches):
        return None
    moving = {var for index in cell for var in index.vars}
    tile = [inner for inner in touches[0].loops if inner.var in moving]
    if not all(map(_in_tile, tile)) or not _one_cell_each(cell, tile):
        return None
    if math.prod(int(inner.extent) for inner in tile) > MAX_CELLS:  # type: ignore[call-overload]
        return None
    if any(_hides_cells(stmt, buffer) for stmt in walk(loop)):
        return None
    touched = _first_step(touches, tile, analyzer)
    if touched is None:
        return None
    registers = Buffer(f"{buffer.name}_registers", [t.extent for t in tile], buffer.dtype, "local")
    slot = tuple(inner.var for inner in tile)
    fill = _over(tile, guarded(touched, Store(registers, slot, buffer[cell])))
    drain = _over(tile, guarded(touched, Store(buffer, cell, registers[slot])))
    return Allocate(
        registers, seq([fill, redirect(loop, buffer, registers, lambda _: slot), drain])
    )


def _hides_cells(stmt: Stmt, buffer: Buffer) -> bool:
    """Whether `stmt` makes it unsafe to tell from indices and guards which cells are touched."""
    if isinstance(stmt, For):
        return stmt.kind is LoopKind.PARALLEL
    return isinstance(stmt, While | Let) or (isinstance(stmt, Allocate) and stmt.buffer is buffer)


def _one_cell_each(cell: Sequence[Expr], tile: Sequence[For]) -> bool:
    """Whether the tile's variables are the digits of the indices, so that no two steps meet."""
    extents = {loop.var: int(loop.extent) for loop in tile}  # type: ignore[call-overload]
    for index in cell:
        digits = linear(index).partition(lambda atom, _: not atom.vars.isdisjoint(extents))[0]
        reach = 0
        for atom, stride in sorted(digits.terms.items(), key=lambda term: abs(term[1])):
            if not isinstance(atom, Var) or abs(stride) <= reach:
                return False
            reach += abs(stride) * (extents[atom] - 1)
    return True


def _first_step(touches: list[Access], tile: list[For], analyzer: Analyzer) -> Expr | None:
    """The condition that the loop's first step writes a cell, if no other cell is ever touched."""
    write = next(access for access in reversed(touches) if access.writes)
    first = {loop.var: ZERO for loop in write.loops if loop not in tile}
    parts = [part for condition in write.conditions for part in conjuncts(condition)]
    parts += [loop.extent > 0 for loop in write.loops]
    if any(part.buffers for part in parts):
        return None
    condition = analyzer.bind_all((loop.var, loop.extent) for loop in tile).simplify(
        substitute(all_of(parts), first)
    )
    for access in touches if conjuncts(condition) else ():
        facts = analyzer.bind_all((loop.var, loop.extent) for loop in access.loops)
        if not facts.assume(all_of(access.conditions)).proves(condition):
            return None
    return condition


def _over(tile: Sequence[For], body: Stmt) -> Stmt:
    """`body` inside fresh copies of the tile's loops."""
    fresh = {loop.var: Var(loop.var.name) for loop in tile}
    body = substitute(body, fresh)
    for loop in reversed(tile):
        body = For(fresh[loop.var], loop.extent, body, loop.kind)
    return body
