"""Handing a kernel's thread loops to the threads of one block.

A loop may be bound to an axis that a loop around it has already, as a cooperative fetch is. In
the program's meaning, each outer iteration then runs all of it, on buffers of its own. If those
get the same contents in every outer iteration, the threads keep one copy and share the work.
"""

import math
from dataclasses import dataclass, replace

from tilewright.errors import ProgramError
from tilewright.tir import (
    Allocate,
    Analyzer,
    Buffer,
    Const,
    For,
    Let,
    LoopKind,
    Stmt,
    Store,
    Var,
)
from tilewright.tir.dependence import buffers_used
from tilewright.tir.intrinsics import ceildiv
from tilewright.tir.stmt import NOTHING, guarded
from tilewright.tir.threads import SHARED, THREAD, THREAD_AXES, has_barrier, has_mma, is_bound
from tilewright.tir.visit import children, expressions, map_children, substitute


@dataclass
class _Fork:
    """A loop that has an axis's threads. Only buffers in `uniform` are alike in all of them."""

    threads: int
    uniform: set[Buffer]


class Team:
    """`body` has every thread loop of one axis over one variable, that of its loop in `loops`."""

    def __init__(self, body: Stmt, analyzer: Analyzer) -> None:
        self._ids = {axis: Var("t" + axis[-1]) for axis in THREAD_AXES}
        self._sizes = dict.fromkeys(THREAD_AXES, 1)
        self._analyzer = analyzer
        self.merged: dict[Buffer, set[str]] = {}  # the axes whose iterations keep one copy
        self.body = self._visit(body, {})
        used = [axis for axis in THREAD_AXES if self._sizes[axis] > 1]
        self.loops = [self._loop(axis, self._sizes[axis], NOTHING) for axis in used]
        self.axes = {loop.thread: loop for loop in self.loops}

    def _loop(self, axis: str, extent: int, body: Stmt) -> For:
        return For(self._ids[axis], Const(extent), body, LoopKind.THREAD_BINDING, {}, axis)

    def _visit(self, stmt: Stmt, forks: dict[str, _Fork]) -> Stmt:
        if isinstance(stmt, Allocate) and stmt.buffer.scope == SHARED:
            for axis, fork in forks.items():
                if stmt.buffer in fork.uniform:
                    self.merged.setdefault(stmt.buffer, set()).add(axis)
        if is_bound(stmt, THREAD) and stmt.thread not in THREAD_AXES:
            raise ProgramError(f"{stmt.thread} is not a thread axis")
        if not isinstance(stmt, For):
            return map_children(stmt, lambda child: self._visit(child, forks))
        if stmt.thread in THREAD_AXES:
            if stmt.thread not in forks:
                return self._fork(stmt, forks)
            if shared := self._shared_out(stmt, forks):
                return shared
            if stmt.thread == THREAD_AXES[-1] and has_mma(stmt):
                raise ProgramError(f"a tensor core intrinsic needs {stmt.thread} to itself")
        if stmt.kind in (LoopKind.THREAD_BINDING, LoopKind.PARALLEL):
            stmt = replace(stmt, kind=LoopKind.SERIAL, thread="")
        return replace(stmt, body=self._visit(stmt.body, forks))

    def _fork(self, loop: For, forks: dict[str, _Fork]) -> Stmt:
        axis, most = loop.thread, self._analyzer.bounds(loop.extent)[1]
        if math.isinf(most) or loop.extent.buffers:
            raise ProgramError(
                f"loop {loop.var.name} is bound to {axis}, so its extent needs a constant limit, "
                f"which `{loop.extent}` does not have; split it first"
            )
        threads = max(int(most), 1)
        if threads == 1:
            only = substitute(loop.body, {loop.var: Const(0)})
            return self._visit(guarded(loop.extent > 0, only), forks)
        self._sizes[axis] = max(self._sizes[axis], threads)
        fork = _Fork(threads, _uniform_buffers(loop) if loop.extent is Const(threads) else set())
        body = substitute(guarded(loop.var < loop.extent, loop.body), {loop.var: self._ids[axis]})
        return self._loop(axis, threads, self._visit(body, {**forks, axis: fork}))

    def _shared_out(self, loop: For, forks: dict[str, _Fork]) -> Stmt | None:
        """`loop` in as many rounds as the threads around it need, if they can share it."""
        axis, fork, written = loop.thread, forks[loop.thread], buffers_used(loop)[1].keys()
        if fork.threads == 1 or not isinstance(loop.extent, Const):
            return None
        if not written or not written <= fork.uniform or has_mma(loop) or has_barrier(loop):
            return None
        for buffer in written:
            self.merged.setdefault(buffer, set()).add(axis)
        step, rounds = Var(f"{loop.var.name}_round"), ceildiv(loop.extent, fork.threads)
        at = self._ids[axis] + (step * fork.threads if rounds is not Const(1) else 0)
        body = guarded(at < loop.extent, substitute(loop.body, {loop.var: at}))
        body = self._visit(body, {**forks, axis: _Fork(1, set())})
        body = self._loop(axis, fork.threads, body)
        return For(step, rounds, body) if step in at.vars else body


def _uniform_buffers(loop: For) -> set[Buffer]:
    """The buffers that `loop` allocates, and fills alike in every iteration."""
    varying: set[Var | Buffer] = {loop.var, *buffers_used(loop)[1]}
    allocated: set[Buffer] = set()

    def spread(stmt: Stmt, decided: bool) -> None:
        """`decided` says that whether `stmt` runs, or how often, varies."""
        varies = not all(varying.isdisjoint(e.vars | e.buffers) for e in expressions(stmt))
        if isinstance(stmt, Allocate):
            allocated.add(stmt.buffer)
        if isinstance(stmt, Allocate | Store) and (varies or decided):
            varying.add(stmt.buffer)
        elif isinstance(stmt, Let) and varies:
            varying.add(stmt.var)
        for child in children(stmt):
            spread(child, decided or (varies and not isinstance(stmt, Let | Allocate)))

    known = 0
    while known < len(varying):
        known = len(varying)
        spread(loop.body, False)
    return allocated - varying
