"""Fetching a buffer's next piece while the present one is in use."""

import math
from dataclasses import replace

from tilewright.errors import ProgramError
from tilewright.lower.simplify import descend
from tilewright.target import Target
from tilewright.tir import (
    Address,
    Analyzer,
    Buffer,
    Const,
    Evaluate,
    Expr,
    For,
    LoopKind,
    PrimFunc,
    Stmt,
    dtypes,
)
from tilewright.tir.access import accesses, bounding_box
from tilewright.tir.expr import ZERO
from tilewright.tir.intrinsics import call_llvm, flat_index, product
from tilewright.tir.stmt import seq
from tilewright.tir.visit import rewrite

PREFETCH = "software_prefetch"
CACHE_LINE = 64
MAX_LINES = 8  # for each step of the innermost loop
_INTO_L2 = tuple(Const(flag, "int32") for flag in (0, 2, 1))  # read; locality; data


def insert_prefetches(func: PrimFunc, target: Target) -> Stmt:
    """A loop annotated with a parameter's place fetches what follows the part that it reads.

    Many tiles read one panel of weights. Hardware prefetching would ask for the next panel only
    when its first tile needs it, faster than memory can answer. This spreads it over all tiles.
    """

    def visit(stmt: Stmt, analyzer: Analyzer) -> Stmt:
        if isinstance(stmt, For) and PREFETCH in stmt.annotations:
            place = stmt.annotations[PREFETCH]
            if not isinstance(place, int | Const) or not 0 <= int(place) < len(func.buffers):
                raise ProgramError(f"the annotation {PREFETCH} must be a buffer parameter's place")
            inside = analyzer.bind(stmt.var, stmt.extent)
            stmt = replace(stmt, body=_spread(stmt.body, func.buffers[int(place)], inside))
        return descend(stmt, analyzer, visit)

    return visit(func.body, Analyzer.of(func))


def _spread(body: Stmt, buffer: Buffer, analyzer: Analyzer) -> Stmt:
    reads = accesses(body, buffer)
    loops = [loop for read in reads[:1] for loop in read.loops if loop.kind is LoopKind.SERIAL]
    if not loops:
        return body
    box = bounding_box(reads, analyzer)
    inside = analyzer.bind_all((loop.var, loop.extent) for loop in loops)
    cells, *counts = (
        inside.bounds(e)[1] for e in (product(box.extents), *(x.extent for x in loops))
    )
    if math.isinf(cells * math.prod(counts)):
        return body
    pace = math.ceil(cells / math.prod(counts))
    step = flat_index([loop.var for loop in loops], [Const(count) for count in counts])
    ahead = flat_index(box.starts, buffer.shape) + int(cells) + step * pace
    line = CACHE_LINE // dtypes.itemsize(buffer.dtype)
    fetches = [_fetch(buffer, ahead + offset) for offset in range(0, pace, line)[:MAX_LINES]]

    def change(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and stmt.var is loops[-1].var:
            return replace(stmt, body=seq([*fetches, stmt.body]))
        return stmt

    return rewrite(body, change)


def _fetch(buffer: Buffer, position: Expr) -> Stmt:
    """A prefetch cannot fault, so `position` may lie past the end."""
    cell = Address(buffer, [*[ZERO] * (len(buffer.shape) - 1), position], writable=False)
    return Evaluate(call_llvm("int32", "llvm.prefetch", cell, *_INTO_L2))
