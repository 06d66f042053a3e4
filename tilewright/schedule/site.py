"""A statement together with its place in a function."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, TypeVar, cast

from tilewright.schedule.refusal import Refusal
from tilewright.tir.analyzer import Analyzer
from tilewright.tir.expr import Buffer, Expr, Var
from tilewright.tir.folding import negate
from tilewright.tir.stmt import (
    NOTHING,
    Allocate,
    Attr,
    Block,
    For,
    If,
    PrimFunc,
    Seq,
    Stmt,
    Store,
    pack,
    unpack,
)
from tilewright.tir.visit import children, with_children

Node_co = TypeVar("Node_co", bound=Stmt, covariant=True)
Key = Var | str | Buffer  # a loop's variable, a block's name, or what an allocation allocates
Place = tuple[Stmt, "Place | None"]  # a statement, and the place of the one around it


@dataclass(slots=True, eq=False)
class Site(Generic[Node_co]):
    """`path` runs from the body of `func` down to the statement."""

    func: PrimFunc
    path: tuple[Stmt, ...]

    @property
    def node(self) -> Node_co:
        return cast(Node_co, self.path[-1])

    @property
    def depth(self) -> int:
        return len(self.path) - 1

    def ancestor(self, depth: int) -> Site[Any]:
        return Site(self.func, self.path[: depth + 1])

    def child(self, stmt: Stmt) -> Site[Any]:
        return Site(self.func, (*self.path, stmt))

    def encloses(self, other: Site[Stmt]) -> bool:
        """Whether `other` is this statement, or is inside it."""
        return other.depth >= self.depth and other.path[self.depth] is self.node

    def common_depth(self, other: Site[Stmt]) -> int:
        """The depth of the innermost statement that encloses both."""
        return sum(a is b for a, b in zip(self.path, other.path, strict=False)) - 1

    @property
    def scope_depth(self) -> int:
        """The depth of the innermost block around the statement, or -1."""
        return max((d for d, s in enumerate(self.path[:-1]) if isinstance(s, Block)), default=-1)

    @property
    def scope(self) -> Site[Stmt]:
        """The innermost block around the statement, or else the function's body."""
        return self.ancestor(max(self.scope_depth, 0))

    def loops(self) -> list[Site[For]]:
        """The loops around the statement within its scope, outermost first."""
        depths = range(self.scope_depth + 1, self.depth)
        return [self.ancestor(depth) for depth in depths if isinstance(self.path[depth], For)]

    def own_nest(self) -> Site[Stmt]:
        """The outermost loop that holds nothing but the statement, or else the statement."""
        depth = self.depth
        while depth > 0 and isinstance(self.path[depth - 1], For):
            depth -= 1
        return self.ancestor(depth)

    def analyzer(self) -> Analyzer:
        """What is known just outside the statement."""
        extents: list[tuple[Var, Expr]] = []
        conditions = []
        for depth, stmt in enumerate(self.path[:-1]):
            if isinstance(stmt, For):
                extents.append((stmt.var, stmt.extent))
            elif isinstance(stmt, Block):
                extents += [(axis.var, axis.extent) for axis in stmt.axes]
            elif isinstance(stmt, If):
                conditions.append(self._branch_condition(stmt, depth))
        analyzer = _on_entry(self.func.params).bind_all(extents)
        for condition in conditions:
            analyzer = analyzer.assume(condition)
        return analyzer

    def _branch_condition(self, stmt: If, depth: int) -> Expr:
        return stmt.condition if self.path[depth + 1] is stmt.body else negate(stmt.condition)

    def controls(self, depth: int) -> tuple[list[For], list[Expr]]:
        """The loops and conditions that decide when the statement runs, from `depth` down."""
        loops, conditions = [], []
        for level, stmt in enumerate(self.path[depth:-1], depth):
            if isinstance(stmt, For) and not stmt.extent.buffers:
                loops.append(stmt)
            elif isinstance(stmt, If) and not stmt.condition.buffers:
                conditions.append(self._branch_condition(stmt, level))
            elif not isinstance(stmt, Seq | Allocate | Attr):
                raise Refusal(
                    "{stmt} is inside another block, a local binding or control flow that depends "
                    "on data",
                    hint="choose a loop inside that construct",
                    stmt=self.node,
                )
        return loops, conditions

    def rebuilt(self, depth: int, new: Stmt) -> Stmt:
        """The enclosing statement at `depth`, with `new` here."""
        return Site(self.func, self.path[depth:]).replaced(new).body

    def replaced(self, new: Stmt, allocating: Iterable[Buffer] = ()) -> PrimFunc:
        """The function with `new` here. Loops that this leaves empty go.

        The buffers in `allocating` are allocated by the innermost loop or block around `new`.
        """
        old: Stmt = self.node
        for parent in reversed(self.path[:-1]):
            if allocating and isinstance(parent, For | Block):
                new, allocating = with_allocations(new, allocating), ()
            if new is not NOTHING or not isinstance(parent, For | Allocate):
                new = with_children(parent, [new if c is old else c for c in children(parent)])
            old = parent
        body = with_allocations(new, allocating)
        return PrimFunc(self.func.params, body, self.func.attrs, self.func.name)


@lru_cache(maxsize=16)
def _on_entry(params: tuple[Buffer | Var, ...]) -> Analyzer:
    return Analyzer.of(PrimFunc(params, NOTHING))


@lru_cache(maxsize=8)
def places(body: Stmt) -> dict[Key, Place]:
    """Where every loop, block and allocation is, in program order."""
    found: dict[Key, Place] = {}
    pending: list[Place] = [(body, None)]
    while pending:
        stmt, _ = place = pending.pop()
        if isinstance(stmt, For):
            found[stmt.var] = place
            pending.append((stmt.body, place))
        elif isinstance(stmt, Allocate):
            found[stmt.buffer] = place
            pending.append((stmt.body, place))
        elif not isinstance(stmt, Store):
            if isinstance(stmt, Block):
                found[stmt.name] = place
            pending += [(child, place) for child in reversed(children(stmt))]
    return found


def find(func: PrimFunc, key: Key) -> Site[Any]:
    path = []
    place: Place | None = places(func.body)[key]
    while place:
        stmt, place = place
        path.append(stmt)
    return Site(func, tuple(reversed(path)))


def find_loop(func: PrimFunc, var: Var) -> Site[For]:
    return find(func, var)


def find_block(func: PrimFunc, name: str) -> Site[Block]:
    return find(func, name)


def find_allocation(func: PrimFunc, buffer: Buffer) -> Site[Allocate] | None:
    """None for a parameter."""
    return find(func, buffer) if buffer in places(func.body) else None


def blocks_under(stmt: Stmt) -> list[Block]:
    """The outermost blocks inside a statement, in program order."""
    found, pending = [], list(reversed(children(stmt)))
    while pending:
        if isinstance(inner := pending.pop(), Block):
            found.append(inner)
        else:
            pending += reversed(children(inner))
    return found


def with_allocations(body: Stmt, added: Iterable[Buffer]) -> Stmt:
    buffers, stmts = unpack(body)
    return pack([*buffers, *added], stmts)


def position(stmts: Sequence[Stmt], site: Site[Stmt]) -> int:
    """Which of `stmts` encloses the statement at `site`."""
    return next(place for place, stmt in enumerate(stmts) if stmt in site.path)
