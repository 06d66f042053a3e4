"""Which cells a statement touches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from tilewright.tir.analyzer import Analyzer
from tilewright.tir.dtypes import HANDLE
from tilewright.tir.expr import (
    OUTSIDE_WORLD,
    TRUE,
    Address,
    Buffer,
    Call,
    Expr,
    Load,
    Var,
)
from tilewright.tir.folding import negate
from tilewright.tir.stmt import AxisKind, Block, For, If, Let, Stmt, Store, While
from tilewright.tir.visit import (
    children,
    expressions,
    find_all,
    operand_guards,
    subexpressions,
    substituter,
    used_buffers,
    walk,
)

_Wanted = frozenset[Buffer] | None  # the buffers that a search is for, or None for all


@dataclass(slots=True, eq=False)
class Access:
    """One load or store, seen from the statement that was searched.

    Block axes and local bindings inside that statement are replaced by their values.
    """

    buffer: Buffer
    indices: tuple[Expr, ...] | None  # None if an address escapes, so that any cell may be meant
    writes: bool
    loops: tuple[For, ...]  # those around it, outermost first
    conditions: tuple[Expr, ...]  # it happens only where all of these hold
    block: Block | None  # the innermost one around it
    stmt: Stmt  # the statement that makes it
    zeros: tuple[Expr, ...] = ()  # in an init: it also happens only where all of these are 0

    def inside(self, analyzer: Analyzer) -> Analyzer:
        """What is known where the access happens, given what is known outside its loops."""
        analyzer = analyzer.inside(self.loops)
        for condition in self.conditions:
            analyzer = analyzer.assume(condition)
        return analyzer


def accesses(stmt: Stmt, buffer: Buffer | None = None) -> list[Access]:
    """The loads and stores of `stmt` in program order: those of `buffer`, if one is given."""
    return _accesses(stmt, frozenset([buffer]) if buffer else None)


def accesses_by_buffer(stmt: Stmt, buffers: Sequence[Buffer]) -> dict[Buffer, list[Access]]:
    """The `accesses` of each of these buffers, found in one walk."""
    found: dict[Buffer, list[Access]] = {buffer: [] for buffer in buffers}
    for access in _accesses(stmt, frozenset(buffers)):
        found[access.buffer].append(access)
    return found


def _accesses(
    stmt: Stmt, wanted: _Wanted, loops: tuple[For, ...] = (), conditions: tuple[Expr, ...] = ()
) -> list[Access]:
    if wanted is not None and wanted.isdisjoint(used_buffers(stmt)):
        return []
    if isinstance(stmt, Block | Let | Store):
        return [
            Access(
                a.buffer, a.indices, a.writes, loops + a.loops, conditions + a.conditions,
                a.block, a.stmt, a.zeros,
            )
            for a in _resolved_accesses(stmt, wanted)
        ]  # fmt: skip
    found = _loads(stmt, wanted, loops, conditions)
    if isinstance(stmt, If | While):
        inside = _accesses(stmt.body, wanted, loops, (*conditions, stmt.condition))
        if isinstance(stmt, If) and stmt.otherwise:
            otherwise = (*conditions, negate(stmt.condition))
            inside += _accesses(stmt.otherwise, wanted, loops, otherwise)
        if _stored_either_way(stmt) is not None:  # that cell is certain to be written, last
            stores = [a for a in inside if a.writes and a.indices is not None]
            inside = [a for a in inside if a not in stores]
            inside += (replace(a, conditions=conditions) for a in stores)
        return found + inside
    inner = (*loops, stmt) if isinstance(stmt, For) else loops
    for child in children(stmt):
        found += _accesses(child, wanted, inner, conditions)
    return found


def written_buffers(stmt: Stmt) -> set[Buffer]:
    """The buffers that `stmt` may write. On unrolled code this is far quicker than `accesses`."""
    found = {store.buffer for store in find_all(stmt, Store)}
    for expr in (expr for inner in walk(stmt) for expr in expressions(inner)):
        if expr.dtype == HANDLE or OUTSIDE_WORLD in expr.buffers:
            found |= {
                x.buffer for x in subexpressions(expr) if isinstance(x, Address) and x.writable
            }
    return found


def assumes_dense(stmt: Stmt, buffer: Buffer) -> bool:
    """Whether `stmt` hands out the buffer's address, but never its strides."""
    parts = [part for s in walk(stmt) for e in expressions(s) for part in subexpressions(e)]
    addresses = [part for part in parts if isinstance(part, Address) and part.buffer is buffer]
    strides = [part for part in parts if isinstance(part, Call) and part.op == "stride"]
    return bool(addresses) and not any(buffer in stride.buffers for stride in strides)


def _stored_either_way(stmt: Stmt | None) -> Load | None:
    """The cell that `stmt` stores to, if each of its branches is one store to the same."""
    if isinstance(stmt, If):
        cell = _stored_either_way(stmt.otherwise)
        return cell if cell is not None and cell is _stored_either_way(stmt.body) else None
    return stmt.cell if isinstance(stmt, Store) else None


@lru_cache(maxsize=512)  # a schedule step leaves most blocks as they were
def _resolved_accesses(stmt: Block | Let | Store, wanted: _Wanted) -> list[Access]:
    found = _loads(stmt, wanted, (), ())
    if isinstance(stmt, Store):
        if wanted is None or stmt.buffer in wanted:
            found.append(Access(stmt.buffer, stmt.indices, True, (), (), None, stmt))
        return found
    if isinstance(stmt, Let):
        return found + _seen_outside(_accesses(stmt.body, wanted), {stmt.var: stmt.value})
    guard = () if stmt.predicate is TRUE else (stmt.predicate,)
    zeros = tuple(axis.value for axis in stmt.axes if axis.kind is AxisKind.REDUCE)
    values = {axis.var: axis.value for axis in stmt.axes}
    for part, first in ((stmt.init, zeros), (stmt.body, ())):
        for access in _seen_outside(_accesses(part, wanted), values) if part else ():
            access.conditions, access.zeros = guard + access.conditions, first + access.zeros
            access.block = access.block or stmt
            found.append(access)
    return found


def _seen_outside(fresh: list[Access], values: Mapping[Var, Expr]) -> list[Access]:
    """Replace variables by their values, in accesses that nobody else holds yet."""
    resolve = substituter(values)
    for access in fresh:
        access.indices = access.indices and tuple(map(resolve, access.indices))
        access.conditions = tuple(map(resolve, access.conditions))
        access.zeros = tuple(map(resolve, access.zeros))
        access.loops = tuple(
            replace(loop, extent=resolve(loop.extent)) if loop.extent.vars else loop
            for loop in access.loops
        )
    return fresh


def _loads(
    stmt: Stmt, wanted: _Wanted, loops: tuple[For, ...], conditions: tuple[Expr, ...]
) -> list[Access]:
    """The accesses made by the expressions of `stmt` itself."""
    found: list[Access] = []
    seen: set[Expr] = set()
    for expr in expressions(stmt):
        for cell, guards in _cells(expr, wanted, conditions, seen) if expr.buffers else ():
            indices = cell.indices if isinstance(cell, Load) else None
            found.append(Access(cell.buffer, indices, False, loops, guards, None, stmt))
            if isinstance(cell, Address) and cell.writable:
                found.append(Access(cell.buffer, None, True, loops, guards, None, stmt))
    return found


def _cells(
    expr: Expr, wanted: _Wanted, guards: tuple[Expr, ...], seen: set[Expr]
) -> list[tuple[Load | Address, tuple[Expr, ...]]]:
    """The loads and addresses in `expr`, each with the conditions under which it is evaluated."""
    if expr in seen or (wanted is not None and wanted.isdisjoint(expr.buffers)):
        return []
    seen.add(expr)
    found = []
    for operand, guard in zip(expr.operands, operand_guards(expr), strict=True):
        if operand.buffers and guard is TRUE:
            found += _cells(operand, wanted, guards, seen)
        elif operand.buffers:
            found += _cells(operand, wanted, (*guards, guard), set(seen))
    if isinstance(expr, Load | Address) and (wanted is None or expr.buffer in wanted):
        found.append((expr, guards))
    return found
