"""Walking and rewriting programs. A rewrite that changes nothing returns the same node."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from operator import is_
from typing import Any, TypeVar, overload

from tilewright.tir.expr import (
    TRUE,
    Address,
    Binary,
    Broadcast,
    Buffer,
    Expr,
    Load,
    Ramp,
    Select,
    Var,
)
from tilewright.tir.folding import negate
from tilewright.tir.stmt import (
    Allocate,
    Attr,
    Axis,
    Block,
    Evaluate,
    For,
    If,
    Let,
    Region,
    Seq,
    Stmt,
    Store,
    While,
    guarded,
    seq,
)

_Stmt = TypeVar("_Stmt", bound=Stmt)
Reindex = Callable[[tuple[Expr, ...]], Sequence[Expr]]

_CHILDREN: dict[type, Callable[[Any], tuple[Stmt, ...]]] = {
    **dict.fromkeys((For, While, Let, Allocate, Attr), lambda s: (s.body,)),
    **dict.fromkeys((Store, Evaluate), lambda s: ()),
    Seq: lambda s: s.stmts,
    If: lambda s: (s.body, s.otherwise) if s.otherwise else (s.body,),
    Block: lambda s: (s.init, s.body) if s.init else (s.body,),
}
_WITH_CHILDREN: dict[type, Callable[[Any, Sequence[Stmt]], Stmt]] = {
    **dict.fromkeys((While, Let, Attr), lambda s, new: replace(s, body=new[0])),
    For: lambda s, new: For(s.var, s.extent, new[0], s.kind, s.annotations, s.thread),
    Allocate: lambda s, new: Allocate(s.buffer, new[0]),
    Seq: lambda s, new: seq(new),
    If: lambda s, new: guarded(s.condition, *new),
    Block: lambda s, new: replace(s, body=new[-1], init=new[0] if s.init else None),
}
_EXPRESSIONS: dict[type, Callable[[Any], tuple[Expr, ...]]] = {
    **dict.fromkeys((If, While), lambda s: (s.condition,)),
    **dict.fromkeys((Let, Evaluate), lambda s: (s.value,)),
    For: lambda s: (s.extent,),
    Seq: lambda s: (),
    Store: lambda s: (*s.indices, s.value),
    Allocate: lambda s: s.buffer.shape,
    Attr: lambda s: (s.value,) if isinstance(s.value, Expr) else (),
    Block: lambda s: (s.predicate, *(e for axis in s.axes for e in (axis.extent, axis.value))),
}


def children(stmt: Stmt) -> tuple[Stmt, ...]:
    """The statements directly inside `stmt`, in the order in which they run."""
    return _CHILDREN[type(stmt)](stmt)


def with_children(stmt: Stmt, new: Sequence[Stmt]) -> Stmt:
    """`stmt` around other children."""
    return stmt if all(map(is_, new, children(stmt))) else _WITH_CHILDREN[type(stmt)](stmt, new)


def map_children(stmt: Stmt, change: Callable[[Stmt], Stmt]) -> Stmt:
    return with_children(stmt, [change(child) for child in children(stmt)])


def expressions(stmt: Stmt) -> tuple[Expr, ...]:
    """The expressions that `stmt` itself evaluates, leaving out its children's."""
    return _EXPRESSIONS[type(stmt)](stmt)


def walk(stmt: Stmt) -> Iterator[Stmt]:
    """`stmt` and every statement inside it, in program order."""
    pending = [stmt]
    while pending:
        yield (current := pending.pop())
        pending.extend(reversed(children(current)))


def find_all(stmt: Stmt, kind: type[_Stmt]) -> list[_Stmt]:
    return [found for found in walk(stmt) if isinstance(found, kind)]


def is_straight(stmt: Stmt) -> bool:
    """Whether `stmt` stores, and has no loop, block, allocation or call for effect."""
    kinds = set(map(type, walk(stmt)))
    return Store in kinds and kinds <= {Store, Seq, Let, If}


def subexpressions(expr: Expr) -> Iterator[Expr]:
    """`expr` and each distinct expression inside it, left to right, outermost first."""
    pending, seen = [expr], set()
    while pending:
        if (current := pending.pop()) not in seen:
            seen.add(current)
            yield current
            pending += current.operands[::-1]


@lru_cache(maxsize=256)  # passes ask again at each loop around a store
def selects_in(expr: Expr) -> tuple[Select, ...]:
    return tuple(part for part in subexpressions(expr) if isinstance(part, Select))


def operand_guards(expr: Expr) -> tuple[Expr, ...]:
    """For each operand of `expr`, the condition under which it is evaluated."""
    if isinstance(expr, Select):
        return TRUE, expr.condition, negate(expr.condition)
    if isinstance(expr, Binary) and expr.op in ("and", "or"):
        return TRUE, expr.a if expr.op == "and" else negate(expr.a)
    return (TRUE,) * len(expr.operands)


def rewrite(stmt: Stmt, change: Callable[[Stmt], Stmt]) -> Stmt:
    """Apply `change` to every statement, innermost first."""
    return change(with_children(stmt, [rewrite(child, change) for child in children(stmt)]))


def map_operands(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    operands = [change(operand) for operand in expr.operands]
    return expr if all(map(is_, operands, expr.operands)) else expr.rebuild(operands)


def expr_rewriter(
    change: Callable[[Expr], Expr], within: Callable[[Expr], object] = lambda _: True
) -> Callable[[Expr], Expr]:
    """A function that applies `change` innermost first, skipping what `within` rejects."""
    return _Rewriter(change, within, {}).visit


@dataclass(slots=True)
class _Rewriter:
    """Not a closure: one that calls itself is a cycle, so `done` would wait for the collector."""

    change: Callable[[Expr], Expr]
    within: Callable[[Expr], object]
    done: dict[Expr, Expr]

    def visit(self, expr: Expr) -> Expr:
        if not self.within(expr):
            return expr
        if (result := self.done.get(expr)) is None:
            result = self.done[expr] = self.change(map_operands(expr, self.visit))
        return result


def in_lane(expr: Expr, lane: Var) -> Expr:
    """One lane of an index whose vectors are ramps and broadcasts."""

    def change(part: Expr) -> Expr:
        if isinstance(part, Ramp):
            return part.base + lane * part.stride
        return part.value if isinstance(part, Broadcast) else part

    return expr_rewriter(change)(expr)


def rewrite_expressions(stmt: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    """Apply `change` to every expression in and under `stmt`, innermost first."""
    visit = expr_rewriter(change)
    return rewrite(stmt, lambda inner: map_expressions(inner, visit))


def map_expressions(stmt: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    """Apply `change` to the expressions of `stmt` itself, leaving its children alone."""
    old = expressions(stmt)
    new = [change(expr) for expr in old]
    if isinstance(stmt, Block) and (stmt.reads or stmt.writes):
        reads, writes = _map_regions(stmt.reads, change), _map_regions(stmt.writes, change)
        stmt = replace(stmt, reads=reads, writes=writes)
    if all(map(is_, new, old)):
        return stmt
    match stmt:
        case Store():
            return Store(stmt.buffer, tuple(new[:-1]), new[-1])
        case If():
            return guarded(new[0], stmt.body, stmt.otherwise)
        case For():
            return replace(stmt, extent=new[0])
        case Block():
            triples = zip(stmt.axes, new[1::2], new[2::2], strict=True)
            axes = tuple(Axis(axis.var, extent, axis.kind, at) for axis, extent, at in triples)
            return replace(stmt, predicate=new[0], axes=axes)
        case Allocate(buffer, body):
            resized = Buffer(buffer.name, new, buffer.dtype, buffer.scope)
            return Allocate(resized, redirect(body, buffer, resized))
        case While():
            return While(new[0], stmt.body)
    assert isinstance(stmt, Let | Evaluate | Attr)
    return replace(stmt, value=new[0])


def _map_regions(
    regions: tuple[Region, ...] | None, change: Callable[[Expr], Expr]
) -> tuple[Region, ...] | None:
    return regions and tuple(
        Region(r.buffer, tuple(map(change, r.starts)), tuple(map(change, r.extents)))
        for r in regions
    )


@overload
def substitute(node: Expr, values: Mapping[Var, Expr]) -> Expr: ...
@overload
def substitute(node: Stmt, values: Mapping[Var, Expr]) -> Stmt: ...
def substitute(node: Expr | Stmt, values: Mapping[Var, Expr]) -> Expr | Stmt:
    """Replace uses of variables, all at once."""
    visit = substituter(values)
    if isinstance(node, Expr):
        return visit(node)

    def change(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For | Block) and stmt.annotations:
            annotations = map_annotation(stmt.annotations, visit)
            if annotations is not stmt.annotations:
                stmt = replace(stmt, annotations=annotations)
        return map_expressions(stmt, visit)

    return rewrite(node, change)


def substituter(values: Mapping[Var, Expr]) -> Callable[[Expr], Expr]:
    """`substitute` for many expressions, which does their common parts once."""
    return partial(_substituted, frozenset(values), dict(values.items()))


def _substituted(replaced: frozenset[Var], done: dict[Expr, Expr], expr: Expr) -> Expr:
    if replaced.isdisjoint(expr.vars):
        return expr
    if (result := done.get(expr)) is None:
        operands = [_substituted(replaced, done, operand) for operand in expr.operands]
        result = done[expr] = expr.rebuild(operands)
    return result


def map_annotation(value: Any, change: Callable[[Expr], Expr]) -> Any:
    """Apply `change` to the expressions in an annotation, however deep in lists and dicts."""
    if isinstance(value, Expr):
        return change(value)
    if isinstance(value, dict):
        old = list(value.values())
        new = map_annotation(old, change)
        return value if new is old else dict(zip(value, new, strict=True))
    if isinstance(value, list | tuple):
        items = [map_annotation(item, change) for item in value]
        return value if all(map(is_, items, value)) else items
    return value


def redirect(stmt: Stmt, old: Buffer, new: Buffer, reindex: Reindex = tuple) -> Stmt:
    """Make every access to `old[indices]` go to `new[reindex(indices)]`."""
    return redirect_all(stmt, {old: (new, reindex)})


def redirect_all(stmt: Stmt, moves: Mapping[Buffer, tuple[Buffer, Reindex]]) -> Stmt:
    """`redirect` several buffers in one walk."""
    moved = frozenset(moves)

    def change(expr: Expr) -> Expr:
        if not (isinstance(expr, Load | Address) and expr.buffer in moved):
            return expr
        new, reindex = moves[expr.buffer]
        if isinstance(expr, Load):
            return Load(new, reindex(expr.indices))
        return Address(new, reindex(expr.indices), expr.writable)

    visit = expr_rewriter(change, within=lambda expr: not moved.isdisjoint(expr.buffers))

    def renamed(regions: tuple[Region, ...] | None) -> tuple[Region, ...] | None:
        return regions and tuple(
            replace(r, buffer=moves[r.buffer][0]) if r.buffer in moved else r for r in regions
        )

    def change_stmt(stmt: Stmt) -> Stmt:
        if moved.isdisjoint(used_buffers(stmt)):
            return stmt
        stmt = map_expressions(with_children(stmt, [change_stmt(x) for x in children(stmt)]), visit)
        if isinstance(stmt, Store) and stmt.buffer in moved:
            new, reindex = moves[stmt.buffer]
            return Store(new, tuple(reindex(stmt.indices)), stmt.value)
        if isinstance(stmt, Block) and (
            declared := moved & {r.buffer for r in (*(stmt.reads or ()), *(stmt.writes or ()))}
        ):
            if any(moves[buffer][1] is not tuple for buffer in declared):
                return replace(stmt, reads=None, writes=None)
            return replace(stmt, reads=renamed(stmt.reads), writes=renamed(stmt.writes))
        return stmt

    return change_stmt(stmt)


def used_vars(stmt: Stmt) -> set[Var]:
    """Every variable that an expression in `stmt` mentions."""
    return {var for inner in walk(stmt) for expr in expressions(inner) for var in expr.vars}


def free_vars(stmt: Stmt) -> set[Var]:
    """The variables that `stmt` uses, but does not define."""
    found = used_vars(stmt)
    for inner in walk(stmt):
        if isinstance(inner, For | Let):
            found.discard(inner.var)
        elif isinstance(inner, Block):
            found.difference_update(axis.var for axis in inner.axes)
    return found


def used_buffers(stmt: Stmt) -> frozenset[Buffer]:
    """Every buffer that `stmt` reads or writes, or declares that it does."""
    if (used := getattr(stmt, "used", None)) is None:
        parts = [used_buffers(child) for child in children(stmt)]
        parts += (expr.buffers for expr in expressions(stmt))
        if isinstance(stmt, Store):
            parts.append(frozenset([stmt.buffer]))
        elif isinstance(stmt, Block):
            for region in (*(stmt.reads or ()), *(stmt.writes or ())):
                parts.append(frozenset([region.buffer]))
                parts += (e.buffers for e in (*region.starts, *region.extents))
        parts = [part for part in parts if part]
        used = stmt.used = parts[0] if len(parts) == 1 else frozenset().union(*parts)
    return used
