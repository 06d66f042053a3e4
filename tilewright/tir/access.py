"""Which cells a statement touches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.tir.analyzer import Analyzer
from tilewright.tir.expr import TRUE, ZERO, Address, Binary, Buffer, Expr, Load, Select, Var, negate
from tilewright.tir.facts import is_index
from tilewright.tir.linear import Linear, constant
from tilewright.tir.stmt import Block, For, If, Let, Region, Stmt, Store
from tilewright.tir.visit import children, expressions, substitute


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


@dataclass(slots=True)
class _Place:
    loops: tuple[For, ...]
    conditions: tuple[Expr, ...]
    block: Block | None
    values: dict[Var, Expr]

    def resolve(self, expr: Expr) -> Expr:
        return expr if expr.vars.isdisjoint(self.values) else substitute(expr, self.values)

    def under(self, condition: Expr) -> "_Place":
        if condition is TRUE:
            return self
        return _Place(
            self.loops, (*self.conditions, self.resolve(condition)), self.block, self.values
        )

    def access(self, buffer: Buffer, indices: Sequence[Expr] | None, writes: bool) -> Access:
        cell = None if indices is None else tuple(map(self.resolve, indices))
        return Access(buffer, cell, writes, self.loops, self.conditions, self.block)


def accesses(stmt: Stmt, buffer: Buffer | None = None) -> list[Access]:
    """The loads and stores of `stmt` in program order: those of `buffer`, if one is given."""
    found: list[Access] = []

    def read(expr: Expr, place: _Place, seen: set[Expr]) -> None:
        if expr in seen or not (buffer in expr.buffers if buffer else expr.buffers):
            return
        seen.add(expr)
        if isinstance(expr, Select):
            condition, then, otherwise = expr.operands
            read(condition, place, seen)
            read(then, place.under(condition), set(seen))
            read(otherwise, place.under(negate(condition)), set(seen))
            return
        for operand in expr.operands:
            read(operand, place, seen)
        if isinstance(expr, Load) and buffer in (None, expr.buffer):
            found.append(place.access(expr.buffer, expr.indices, writes=False))
        elif isinstance(expr, Address) and buffer in (None, expr.buffer):
            found.append(place.access(expr.buffer, None, writes=False))
            if expr.writable:
                found.append(place.access(expr.buffer, None, writes=True))

    def visit(stmt: Stmt, place: _Place) -> None:
        seen: set[Expr] = set()
        for expr in expressions(stmt):
            if expr.buffers:
                read(expr, place, seen)
        if isinstance(stmt, For):
            extent = place.resolve(stmt.extent)
            loop = stmt if extent is stmt.extent else replace(stmt, extent=extent)
            place = _Place((*place.loops, loop), place.conditions, place.block, place.values)
        elif isinstance(stmt, Store):
            if buffer in (None, stmt.buffer):
                found.append(place.access(stmt.buffer, stmt.indices, writes=True))
        elif isinstance(stmt, Block):
            values = {axis.var: place.resolve(axis.value) for axis in stmt.axes}
            place = replace(place.under(stmt.predicate), block=stmt, values=place.values | values)
        elif isinstance(stmt, Let):
            place = replace(place, values=place.values | {stmt.var: place.resolve(stmt.value)})
        elif isinstance(stmt, If):
            visit(stmt.body, place.under(stmt.condition))
            if stmt.otherwise:
                visit(stmt.otherwise, place.under(negate(stmt.condition)))
            return
        for child in children(stmt):
            visit(child, place)

    visit(stmt, _Place((), (), None, {}))
    return found


Span = tuple[Linear, Linear]  # the first and last value


def span(index: Expr, loops: Mapping[Var, Expr], analyzer: Analyzer) -> Span | None:
    """Bounds on `index` as the variables of `loops` run over their extents, in terms of the rest.

    `analyzer` must know those variables' ranges. None means that no bounds were found.
    """
    if not is_index(index):
        return None
    moving, first = analyzer.form(index).partition(lambda atom, _: not atom.vars.isdisjoint(loops))
    last = first
    for atom, coefficient in moving.terms.items():
        if (ends := _span_of_atom(atom, loops, analyzer)) is None:
            return None
        low, high = ends if coefficient > 0 else ends[::-1]
        first, last = first.plus(low, coefficient), last.plus(high, coefficient)
    return first, last


def _span_of_atom(atom: Expr, loops: Mapping[Var, Expr], analyzer: Analyzer) -> Span | None:
    if isinstance(atom, Var):
        extent = span(loops[atom], loops, analyzer)
        return extent and (constant(0), extent[1] - 1)
    if isinstance(atom, Binary):
        a, b = (span(operand, loops, analyzer) for operand in atom.operands)
        fixed_divisor = b and b[0].same(b[1]) and analyzer.nonnegative(b[0])
        if a and b and (atom.op in ("min", "max") or (atom.op == "//" and fixed_divisor)):
            first, last = (Binary(atom.op, x.expr(), y.expr()) for x, y in zip(a, b, strict=True))
            return analyzer.form(first), analyzer.form(last)
        if a and b and atom.op == "*" and analyzer.nonnegative(a[0]) and analyzer.nonnegative(b[0]):
            return a[0] * b[0], a[1] * b[1]
        if b and atom.op == "%" and fixed_divisor and b[0].terms:
            return constant(0), b[0] - 1
    low, high = analyzer.bounds(atom)
    return (constant(int(low)), constant(int(high))) if isinstance(high - low, int) else None


def bounding_box(touches: Sequence[Access], analyzer: Analyzer) -> Region:
    """A box around accesses to one buffer, over all their loops. It may overhang the buffer.

    `analyzer` holds the facts outside those loops. Conditions are not used to shrink the box.
    """
    buffer = touches[0].buffer
    spans = [list(_spans(access, analyzer)) for access in touches]
    starts, extents = [], []
    for whole, along in zip(buffer.shape, zip(*spans, strict=True), strict=True):
        union = _union(along, analyzer)
        starts.append(union[0].expr() if union else ZERO)
        extents.append((union[1] - union[0] + 1).expr() if union else whole)
    return Region(buffer, tuple(starts), tuple(extents))


def _spans(access: Access, analyzer: Analyzer) -> Iterator[Span | None]:
    loops = {loop.var: loop.extent for loop in access.loops}
    inside = analyzer.bind_all(loops.items())
    for axis in range(len(access.buffer.shape)):
        yield span(access.indices[axis], loops, inside) if access.indices else None


def _union(spans: Sequence[Span | None], analyzer: Analyzer) -> Span | None:
    known = [ends for ends in spans if ends]
    if len(known) < len(spans):
        return None
    first, last = known[0]
    for low, high in known[1:]:
        if not low.same(first):
            first = analyzer.form(Binary("min", first.expr(), low.expr()))
        if not high.same(last):
            last = analyzer.form(Binary("max", last.expr(), high.expr()))
    return first, last
