"""Moving shared and local buffers into the blocks and threads that their scopes speak of."""

from tilewright.errors import ProgramError
from tilewright.lower.nests import nests
from tilewright.lower.registers import REGISTERS, promote_accumulators
from tilewright.target import Target
from tilewright.tir import Allocate, Attr, Buffer, For, If, PrimFunc, Seq, Stmt, Store
from tilewright.tir.dependence import touches
from tilewright.tir.threads import BLOCK, SHARED, THREAD, has_barrier, is_bound
from tilewright.tir.visit import children, expressions, map_children, redirect, rewrite


def place_by_scope(func: PrimFunc, target: Target) -> Stmt:
    """S = alloc(scope="shared"); for b in blocks: use(S)   ->   for b in blocks: S = alloc(...)

    Scripts often allocate everything at the top. Iterations of a bound loop pass nothing to each
    other, so each may as well have a buffer of its own.
    """
    for allocate, loops in nests(func.body, Allocate):
        in_thread = any(is_bound(loop, THREAD) for loop in loops)
        if in_thread and allocate.buffer.scope == SHARED and has_barrier(allocate.body):
            raise ProgramError(
                f"{allocate.buffer.name} is allocated inside a thread loop, so each thread has "
                "its own; to exchange cells across a barrier, allocate it outside"
            )

    def change(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Allocate) and stmt.buffer.scope in (SHARED, "local"):
            return _sunk(stmt.buffer, stmt.body) or stmt
        return stmt

    return rewrite(func.body, change)


def promote_far_accumulators(func: PrimFunc, target: Target) -> Stmt:
    """As for a CPU, except that the buffers which a thread has to itself are registers already."""

    def visit(stmt: Stmt, in_thread: bool) -> Stmt:
        if in_thread and isinstance(stmt, Allocate) and (old := stmt.buffer).scope != SHARED:
            new = Buffer(old.name, old.shape, old.dtype, REGISTERS)
            stmt = Allocate(new, redirect(stmt.body, old, new))
        return map_children(stmt, lambda child: visit(child, in_thread or is_bound(stmt, THREAD)))

    return promote_accumulators(func.with_body(visit(func.body, False)), target)


def _sunk(buffer: Buffer, stmt: Stmt) -> Stmt | None:
    """`stmt` with the allocation inside its bound loops, if one holds all uses."""
    users = [child for child in children(stmt) if touches(child, buffer)]
    if len(users) != 1 or any(buffer in expr.buffers for expr in expressions(stmt)):
        return None
    if isinstance(stmt, For) and is_bound(stmt):
        if buffer.scope == SHARED and not (is_bound(stmt, BLOCK) or _is_fetched(buffer, stmt)):
            return None
        inner = _sunk(buffer, stmt.body) or Allocate(buffer, stmt.body)
    elif isinstance(stmt, Seq | Allocate | If | Attr) and (moved := _sunk(buffer, users[0])):
        inner = moved
    else:
        return None
    return map_children(stmt, lambda child: inner if child is users[0] else child)


def _is_fetched(buffer: Buffer, loop: For) -> bool:
    """Whether every iteration fills `buffer` in loops that are bound to its own axis again."""
    stores = [loops for store, loops in nests(loop.body, Store) if store.buffer is buffer]
    again = all(any(inner.thread == loop.thread for inner in loops) for loops in stores)
    return again and not has_barrier(loop)
