"""Removing blocks, and deciding which annotations outlive them."""

from dataclasses import replace

from tilewright.errors import ProgramError
from tilewright.lower.context import PassContext
from tilewright.target import Target
from tilewright.tir import (
    Allocate,
    Attr,
    AxisKind,
    Block,
    Expr,
    For,
    Let,
    LoopKind,
    PrimFunc,
    Stmt,
    Var,
)
from tilewright.tir.expr import ONE, ZERO
from tilewright.tir.facts import is_index
from tilewright.tir.intrinsics import all_of
from tilewright.tir.keys import PRAGMA
from tilewright.tir.stmt import Annotations, guarded, seq
from tilewright.tir.visit import map_expressions, rewrite, substitute


def bind_block_axes(func: PrimFunc, target: Target) -> Stmt:
    """Spell out each block's axes, init and predicate. Only annotated blocks remain, as shells."""

    def change(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Let) and is_index(stmt.value) and stmt.var.dtype == stmt.value.dtype:
            return substitute(stmt.body, {stmt.var: stmt.value})
        if isinstance(stmt, Allocate) and not target.gpu:  # there, data cannot decide a size
            return _with_shape_read_once(stmt)
        if not isinstance(stmt, Block):
            return stmt
        body = stmt.body
        if stmt.init:
            first = all_of(axis.var == 0 for axis in stmt.axes if axis.kind is AxisKind.REDUCE)
            body = seq([guarded(first, stmt.init), body])
        if stmt.annotations:  # inside the bindings, since their values may mention the axes
            body = Block(stmt.name, (), body, annotations=stmt.annotations)
        # An axis that is read from memory is read once: the body may overwrite that cell.
        for axis in stmt.axes:
            if axis.value.buffers:
                body = Let(axis.var, axis.value, body)
        body = substitute(
            body, {axis.var: axis.value for axis in stmt.axes if not axis.value.buffers}
        )
        return guarded(stmt.predicate, body)

    return rewrite(func.body, change)


def _with_shape_read_once(allocate: Allocate) -> Stmt:
    """The body may overwrite a cell that gave an extent, and its checks must not see that."""
    loaded = {extent: Var("extent") for extent in allocate.buffer.shape if extent.buffers}
    stmt = map_expressions(allocate, lambda extent: loaded.get(extent, extent))
    for extent, var in loaded.items():
        stmt = Let(var, extent, stmt)
    return stmt


def lower_opaque_block(func: PrimFunc, target: Target) -> Stmt:
    """Drop the blocks' shells, turn pragmas into attributes, and remove bare one-step loops."""
    preserved = PassContext.current().preserved_annotations

    def kept(annotations: Annotations, by_default: bool) -> Annotations:
        return {
            key: value
            for key, value in annotations.items()
            if not key.startswith(PRAGMA)
            and (by_default if preserved is None else key in preserved)
        }

    def change(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Block):
            lowered = carrying(kept(stmt.annotations, by_default=False), stmt.body)
        elif isinstance(stmt, For):
            if stmt.thread.startswith("vthread"):  # virtual threads take turns on a real one
                stmt = replace(stmt, kind=LoopKind.SERIAL, thread="")
            lowered = stmt
            if stmt.annotations:
                lowered = replace(stmt, annotations=kept(stmt.annotations, by_default=True))
            elif stmt.extent is ONE and not stmt.thread:
                lowered = substitute(stmt.body, {stmt.var: ZERO})
        else:
            return stmt
        return _with_pragmas(stmt.annotations, lowered)

    return rewrite(func.body, change)


def carrying(annotations: Annotations, body: Stmt) -> Stmt:
    """`body`, inside a one-step loop if there are annotations for it to carry."""
    return For(Var("unit"), ONE, body, LoopKind.SERIAL, annotations) if annotations else body


def _with_pragmas(annotations: Annotations, body: Stmt) -> Stmt:
    for key in sorted((key for key in annotations if key.startswith(PRAGMA)), reverse=True):
        value = annotations[key]
        if not isinstance(value, Expr | str | int | float):
            raise ProgramError(
                f"the annotation {key} must be a number, a string or an expression, "
                f"not {type(value).__name__}"
            )
        body = Attr(key, value, body)
    return body
