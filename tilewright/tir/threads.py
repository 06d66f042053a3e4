"""Loops that are bound to a GPU's blocks and threads, and the calls that only threads can make."""

from collections.abc import Sequence
from typing import TypeGuard

from tilewright.tir.expr import Call, Expr
from tilewright.tir.stmt import AxisKind, Block, Evaluate, For, Stmt
from tilewright.tir.visit import expressions, find_all, walk

BLOCK, THREAD = "blockIdx", "threadIdx"
THREAD_AXES = ("threadIdx.z", "threadIdx.y", "threadIdx.x")  # from the slowest to vary
SHARED = "shared"  # the scope of memory that the threads of one block all see
WARP = 32  # the threads that make one `mma` together

_BARRIER = Call("barrier", (), "int32")


def is_bound(stmt: Stmt, level: str | tuple[str, ...] = (BLOCK, THREAD)) -> TypeGuard[For]:
    return isinstance(stmt, For) and stmt.thread.startswith(level)


def barrier() -> Evaluate:
    """Wait for all threads of the block. Each then sees what the others have written."""
    return Evaluate(_BARRIER)


def is_barrier(stmt: Stmt) -> bool:
    return isinstance(stmt, Evaluate) and stmt.value is _BARRIER


def has_barrier(stmt: Stmt) -> bool:
    return any(map(is_barrier, walk(stmt)))


def mma(a: Sequence[Expr], b: Sequence[Expr], c: Sequence[Expr]) -> Expr:
    """A warp's `c + a @ b` on tensor cores, of which each thread gives and gets its own cells.

    `schedule/tensor_cores.py` says which those are.
    """
    return Call("mma", (*a, *b, *c), "float32x4")


def has_mma(stmt: Stmt) -> bool:
    values = (expr for inner in walk(stmt) for expr in expressions(inner))
    return any(isinstance(value, Call) and value.op == "mma" for value in values)


def reducing_along(loop: For) -> list[Block]:
    """The blocks under `loop` for which it is a reduction loop."""
    return [
        block
        for block in find_all(loop.body, Block)
        if any(a.kind is AxisKind.REDUCE and loop.var in a.value.vars for a in block.axes)
    ]
