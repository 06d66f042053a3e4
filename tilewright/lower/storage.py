"""Making temporary buffers as short-lived and as small as their use allows."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from tilewright.lower.simplify import descend
from tilewright.target import Target
from tilewright.tir import (
    Allocate,
    Analyzer,
    Block,
    Buffer,
    Const,
    Expr,
    For,
    If,
    LoopKind,
    PrimFunc,
    Ramp,
    Seq,
    Stmt,
)
from tilewright.tir.access import Access, accesses, accesses_by_buffer, assumes_dense
from tilewright.tir.dependence import unshared_buffers
from tilewright.tir.expr import ZERO
from tilewright.tir.intrinsics import product
from tilewright.tir.keys import DIM_ALIGN
from tilewright.tir.linear import linear
from tilewright.tir.regions import bounding_box
from tilewright.tir.stmt import pack, seq
from tilewright.tir.visit import Reindex, expressions, redirect_all, used_buffers

MOST_ROUNDED = 1 << 16  # an extent that varies is rounded up to its bound, unless that is greater


def sink_allocations(func: PrimFunc, target: Target) -> Stmt:
    """Move each allocation into the loops whose iterations share none of its cells."""

    def visit(stmt: Stmt, analyzer: Analyzer) -> Stmt:
        if not isinstance(stmt, Allocate):
            return descend(stmt, analyzer, visit)
        buffers, body = _group(stmt)
        return _allocate(buffers[::-1], visit(body, analyzer), analyzer)

    return visit(func.body, Analyzer.of(func))


def _group(first: Allocate) -> tuple[list[Buffer], Stmt]:
    """Directly nested allocations, which one walk of their body can serve, and that body.

    One whose shape reads memory is left in the body, since it may use the others.
    """
    buffers, body = [first.buffer], first.body
    while isinstance(body, Allocate) and not any(extent.buffers for extent in body.buffer.shape):
        buffers.append(body.buffer)
        body = body.body
    return buffers, body


def _allocate(buffers: Sequence[Buffer], body: Stmt, analyzer: Analyzer) -> Stmt:
    if isinstance(body, Seq):
        places = {buffer: place for place, buffer in enumerate(buffers)}
        wanted = frozenset(buffers)
        uses = [sorted(wanted & used_buffers(stmt), key=places.__getitem__) for stmt in body.stmts]
        users = Counter(buffer for used in uses for buffer in used)
        sinking = [buffer for buffer in buffers if users[buffer] == 1]
        owns = ([buffer for buffer in used if users[buffer] == 1] for used in uses)
        body = seq(
            _allocate(own, stmt, analyzer) if own else stmt
            for own, stmt in zip(owns, body.stmts, strict=True)
        )
    elif sinking := _passing(buffers, body, analyzer):
        body = descend(body, analyzer, partial(_allocate, sinking))
    sunk = set(sinking)
    return pack([buffer for buffer in buffers if buffer not in sunk], [body])


def _passing(buffers: Sequence[Buffer], stmt: Stmt, analyzer: Analyzer) -> list[Buffer]:
    """Those of `buffers` that may be allocated inside `stmt` instead of around it."""
    unread = [x for x in buffers if not any(x in expr.buffers for expr in expressions(stmt))]
    if isinstance(stmt, For) and stmt.kind is not LoopKind.VECTORIZED:
        return unshared_buffers(stmt, unread, analyzer)
    passable = isinstance(stmt, Allocate) or (isinstance(stmt, If) and not stmt.otherwise)
    return unread if passable else []


def compact_buffers(func: PrimFunc, target: Target) -> Stmt:
    """Shrink each allocation to the box that its body touches."""

    def visit(stmt: Stmt, analyzer: Analyzer) -> Stmt:
        if not isinstance(stmt, Allocate):
            return descend(stmt, analyzer, visit)
        buffers, body = _group(stmt)
        moves = {
            buffer: _compact(buffer, touches, body, analyzer)
            for buffer, touches in accesses_by_buffer(body, buffers).items()
            if touches
        }
        body = visit(redirect_all(body, moves), analyzer)
        return pack([new for new, _ in moves.values()], [body])

    return visit(func.body, Analyzer.of(func))


def _compact(
    old: Buffer, touches: list[Access], body: Stmt, analyzer: Analyzer
) -> tuple[Buffer, Reindex]:
    box = bounding_box(touches, analyzer)
    starts, shape = [], []
    for start, extent, whole in zip(box.starts, box.extents, old.shape, strict=True):
        most = analyzer.bounds(extent)[1]
        if most <= (whole.value if isinstance(whole, Const) else MOST_ROUNDED):
            extent = Const(int(max(most, 1)))
        fits = isinstance(extent, Const) and not isinstance(whole, Const)
        smaller = fits or analyzer.proves(extent < whole)
        starts.append(start if smaller else ZERO)
        shape.append(extent if smaller else whole)
    writers = dict.fromkeys(access.block for access in touches if access.writes and access.block)
    escapes = any(access.indices is None for access in touches)
    for block in () if escapes and assumes_dense(body, old) else writers:
        _align(shape, old, block)
    return Buffer(old.name, shape, old.dtype, old.scope), lambda at: [*map(_from, at, starts)]


def _from(index: Expr, start: Expr) -> Expr:
    if isinstance(index, Ramp):
        return index.rebuild([_from(index.base, start), index.stride])
    return index if start is ZERO else (linear(index) - linear(start)).expr()


def _align(shape: list[Expr], buffer: Buffer, block: Block) -> None:
    """Widen `shape` until the strides that `block` asks for leave the remainders that it names."""
    requests = block.annotations.get(DIM_ALIGN, ())
    written = list(dict.fromkeys(a.buffer for a in accesses(block) if a.writes)) if requests else []
    for place, axis, factor, offset in sorted(requests, key=lambda request: -request[1]):
        stride = product(shape[axis + 1 :])
        if written[place : place + 1] != [buffer] or axis + 1 >= len(shape):
            continue
        if axis + 2 == len(shape):
            shape[-1] = stride + (offset - stride) % factor
        elif isinstance(stride, Const):
            row = int(product(shape[axis + 2 :]))
            fitting = (n for n in range(factor) if (stride.value + n * row - offset) % factor == 0)
            shape[axis + 1] += next(fitting, 0)
