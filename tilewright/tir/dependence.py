"""Which iterations of a loop nest touch the same cells, and so must keep their order.

Every answer errs on one side: "independent" is proved, and its opposite means only that no proof
was found. Each `analyzer` holds the facts outside the statement examined.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from tilewright.tir.access import Access, accesses, accesses_by_buffer
from tilewright.tir.analyzer import Analyzer
from tilewright.tir.division import divide
from tilewright.tir.expr import OUTSIDE_WORLD, ZERO, Address, Binary, Buffer, Call, Expr, Load, Var
from tilewright.tir.facts import is_index
from tilewright.tir.folding import binary
from tilewright.tir.intrinsics import is_opaque
from tilewright.tir.keys import TENSORIZED
from tilewright.tir.linear import Linear, linear
from tilewright.tir.selection import final_values, selection
from tilewright.tir.solve import agreeing, solve
from tilewright.tir.stmt import Allocate, Block, Evaluate, For, Stmt, Store, seq
from tilewright.tir.visit import children, expressions, rewrite, subexpressions

COMMUTATIVE = frozenset({"+", "*", "min", "max", "and", "or", "&", "|", "^"})

Buffers = dict[Buffer, None]  # a set, in order of first use


@lru_cache(maxsize=2048)
def _uses(stmt: Stmt) -> tuple[Buffers, Buffers, Buffers]:
    """The buffers that `stmt` reads, those that it writes, and those that it allocates."""
    if isinstance(stmt, For) and not stmt.extent.buffers:
        return _uses(stmt.body)
    reads: Buffers = {}
    writes: Buffers = {stmt.buffer: None} if isinstance(stmt, Store) else {}
    allocated: Buffers = {stmt.buffer: None} if isinstance(stmt, Allocate) else {}
    for expr in expressions(stmt):
        for part in subexpressions(expr) if expr.buffers or not isinstance(stmt, Block) else ():
            if isinstance(part, Load | Address):
                reads[part.buffer] = None
            if isinstance(part, Address) and part.writable:
                writes[part.buffer] = None
            elif isinstance(part, Call) and is_opaque(part):
                writes[OUTSIDE_WORLD] = None
    for child in children(stmt):
        for total, more in zip((reads, writes, allocated), _uses(child), strict=True):
            total.update(more)
    if isinstance(stmt, Block) and TENSORIZED in stmt.annotations:
        writes.pop(OUTSIDE_WORLD, None)
    return reads, writes, allocated


def buffers_within(stmt: Stmt) -> tuple[Buffers, Buffers]:
    """The buffers that `stmt` reads, and those that it writes."""
    return _uses(stmt)[:2]


def buffers_used(stmt: Stmt) -> tuple[Buffers, Buffers]:
    """Like `buffers_within`, but without the buffers that `stmt` allocates for itself."""
    reads, writes, allocated = _uses(stmt)
    if not allocated:
        return reads, writes
    return (
        {buffer: None for buffer in reads if buffer not in allocated},
        {buffer: None for buffer in writes if buffer not in allocated},
    )


def touches(stmt: Stmt, buffer: Buffer) -> bool:
    reads, writes, _ = _uses(stmt)
    return buffer in reads or buffer in writes


def contended(first: Stmt, second: Stmt) -> list[Buffer]:
    """The buffers that both statements use, and at least one writes."""
    written = buffers_used(first)[1] | buffers_used(second)[1]
    return [buffer for buffer in written if touches(first, buffer) and touches(second, buffer)]


class Overlaps:
    """Compares accesses that were found in one statement."""

    def __init__(self, analyzer: Analyzer) -> None:
        self._outside = analyzer
        self._inside: dict[tuple[object, ...], Analyzer] = {}

    def facts(self, access: Access) -> Analyzer:
        key = (access.loops, access.conditions)
        if (found := self._inside.get(key)) is None:
            found = self._inside[key] = access.inside(self._outside)
        return found

    def shared(self, a: Access, b: Access, wanted: Sequence[Var]) -> set[Expr]:
        """What is equal whenever `a` and `b` touch one cell: some of `wanted`, and other atoms."""
        same: set[Expr] = set()
        for first, second in ((a, b), (b, a)):
            left, right = self.facts(first), self.facts(second)
            same.update(v for v in wanted if left.bounds(v)[1] == right.bounds(v)[1] == 0)
            if first.indices is None or second.indices is None or same.issuperset(wanted):
                break
            pairs = zip(first.indices, second.indices, strict=True)
            values = solve(pairs, [loop.var for loop in first.loops], left, right)
            if values is None:
                return set(wanted)  # they never meet
            same |= agreeing(values)
            if a is b:
                break
        return same

    def same_iteration(self, a: Access, b: Access, loops: Sequence[Var]) -> bool:
        """Whether `a` and `b` touch one cell only within one iteration of all these loops."""
        return self.shared(a, b, loops).issuperset(loops)

    def never_later(self, a: Access, b: Access, loops: Sequence[Var]) -> bool:
        """Whether, if they touch one cell, `a` is in no later iteration of the nest than `b`."""
        same = self.shared(a, b, loops)
        if same.issuperset(loops) or a.indices is None or b.indices is None:
            return same.issuperset(loops)
        pairs, facts = zip(a.indices, b.indices, strict=True), self.facts(b)
        values = solve(pairs, [loop.var for loop in a.loops], self.facts(a), facts) or {}
        for var in (var for var in loops if var not in same):
            if var not in values or not facts.nonnegative(lead := linear(var) - values[var]):
                return False
            if facts.nonnegative(lead - 1):  # the loops inside no longer matter
                break
        return True


def known_accesses(stmt: Stmt, buffer: Buffer, writers_only: bool = False) -> list[Access]:
    """Like `accesses`, but a tensor intrinsic touches the regions that it was matched to.

    It counts as reading each cell of a region that it writes, and so may leave some as they were.
    With `writers_only`, an intrinsic that only reads the buffer is taken as it is.
    """

    def is_known(access: Access) -> bool:
        if writers_only and not access.writes:
            return True
        return access.indices is not None and all(map(is_index, access.indices))

    def declared(inner: Stmt) -> Stmt:
        if not isinstance(inner, Block) or TENSORIZED not in inner.annotations or not inner.writes:
            return inner
        return inner if all(map(is_known, accesses(inner, buffer))) else _as_declared(inner)

    found = accesses(stmt, buffer)
    return found if all(map(is_known, found)) else accesses(rewrite(stmt, declared), buffer)


@lru_cache(maxsize=256)  # callers recognize an access by its statement
def _as_declared(stmt: Block) -> Block:
    written = stmt.writes or ()
    parts = []
    for region in (*(stmt.reads or ()), *written):
        steps = [Var("step") for _ in region.starts]
        cell = region.buffer[[at + step for at, step in zip(region.starts, steps, strict=True)]]
        part: Stmt = Store(cell.buffer, cell.indices, cell) if region in written else Evaluate(cell)
        for step, extent in zip(steps, region.extents, strict=True):
            part = For(step, extent, part)
        parts.append(part)
    return replace(stmt, body=seq(parts))


def conflicts(found: Iterable[Access]) -> Iterator[tuple[Access, Access]]:
    """The pairs of accesses of which at least one writes, an access with itself included."""
    distinct: dict[tuple[object, ...], Access] = {}
    for access in found:
        key = (access.indices, access.loops, access.conditions)
        if access.writes or key not in distinct:
            distinct[key] = access
    listed = list(distinct.values())
    for place, a in enumerate(listed):
        yield from ((a, b) for b in listed[place:] if a.writes or b.writes)


def unshared_buffers(loop: For, buffers: Sequence[Buffer], analyzer: Analyzer) -> list[Buffer]:
    """Those of `buffers` of which no cell is touched by two different iterations of `loop`."""
    overlaps, unshared = Overlaps(analyzer), []
    for buffer, found in accesses_by_buffer(loop, buffers).items():
        for access in found:
            access.writes = True
        if all(overlaps.same_iteration(a, b, [loop.var]) for a, b in conflicts(found)):
            unshared.append(buffer)
    return unshared


def carried_by(loop: For, analyzer: Analyzer, among: Container[Buffer]) -> Buffer | None:
    """One of these buffers through which an iteration of `loop` may affect another, if any."""
    overlaps = Overlaps(analyzer)
    for buffer in filter(among.__contains__, buffers_used(loop)[1]):
        pairs = conflicts(known_accesses(loop, buffer))
        if buffer is OUTSIDE_WORLD or not all(
            overlaps.same_iteration(a, b, [loop.var]) for a, b in pairs
        ):
            return buffer
    return None


def accumulation(stmt: Stmt) -> tuple[str, Expr] | None:
    """`(op, term)` if `stmt` is `B[i] = B[i] op term`, whose runs may come in any order."""
    if not (isinstance(stmt, Store) and isinstance(stmt.value, Binary)):
        return None
    if any(stmt.buffer in index.buffers for index in stmt.indices):
        return None
    cell, value = stmt.cell, stmt.value
    if value.op == "-" and value.a is cell:
        value = Binary("+", cell, -value.b)
    term = _other_operands(value, value.op, cell) if value.op in COMMUTATIVE else None
    return None if term is None or stmt.buffer in term.buffers else (value.op, term)


@lru_cache(maxsize=64)
def accumulations(block: Block) -> dict[Load, tuple[str, Expr]]:
    """`(op, term)` by cell, if the block's body only accumulates, each cell apart from the rest."""
    values = final_values(block.body) or {}
    steps = {c: accumulation(Store(c.buffer, c.indices, value)) for c, value in values.items()}
    written = {cell.buffer for cell in values}
    found = {c: step for c, step in steps.items() if step and written.isdisjoint(step[1].buffers)}
    return found if len(found) == len(values) else {}


def commutes(block: Block) -> bool:
    """Whether straight-line code combines terms in a way that their order does not affect."""
    return choice.commutes if (choice := selection(block)) else bool(accumulations(block))


@lru_cache(maxsize=256)  # so that a part which is shared is searched once
def _other_operands(value: Expr, op: str, cell: Load) -> Expr | None:
    if not (isinstance(value, Binary) and value.op == op):
        return None
    for side, other in ((value.a, value.b), (value.b, value.a)):
        if side is cell:
            return other
        if (rest := _other_operands(side, op, cell)) is not None:
            return binary(op, rest, other)
    return None


def blocks_reordering(nest: For, order: Sequence[Var], analyzer: Analyzer) -> Buffer | None:
    """A buffer whose contents may change if the outer loops of `nest` run in this order."""
    overlaps = Overlaps(analyzer)
    for buffer in buffers_used(nest)[1]:
        found = known_accesses(nest, buffer)
        if buffer is OUTSIDE_WORLD:
            return buffer
        old = [loop.var for loop in found[0].loops[: len(order)]]
        commuting = _commuting(found, order, overlaps)
        others = [access for access in found if access not in commuting]
        pairs = [(a, b) for a in commuting for b in others if a.writes or b.writes]
        for a, b in (*conflicts(others), *pairs):
            same = overlaps.shared(a, b, order)
            if [v for v in old if v not in same] != [v for v in order if v not in same]:
                return buffer
    return None


def _commuting(found: Sequence[Access], loops: Sequence[Var], overlaps: Overlaps) -> set[Access]:
    """Accesses that may pass each other: those of one accumulation or selection, and its init."""
    stores = [a for a in found if isinstance(a.stmt, Store) and a.stmt.buffer is a.buffer]
    updates: dict[Access, str | Block] = {
        a: step[0] for a in stores if not a.zeros and (step := accumulation(a.stmt))
    }
    for access in () if updates else found:
        block = None if access.zeros else access.block
        if block and access.buffer in _uses(block.body)[1] and commutes(block):
            updates[access] = block
    if len(set(updates.values())) != 1:
        return set()
    inits = [a for a in found if a.zeros and a.writes]
    if all(runs_first(a, b, loops, overlaps) for a in inits for b in updates if b.writes):
        return {*updates, *inits}
    return set(updates)


def runs_first(init: Access, update: Access, loops: Sequence[Var], overlaps: Overlaps) -> bool:
    """Whether `init` comes before every `update` of its cell, in any order of `loops`."""
    facts = overlaps.facts(init)
    sizes = {var for loop in init.loops for var in loop.extent.vars}
    unknowns = {var for value in init.zeros for var in value.vars} - sizes
    values = solve(((value, ZERO) for value in init.zeros), unknowns, facts, facts) or {}
    least = {a for a, value in values.items() if not value.terms and not value.const}
    least = {atom for atom in least if overlaps.facts(update).bounds(atom)[0] >= 0}

    def is_least(form: Linear) -> bool:
        if all(atom in least and c > 0 for atom, c in form.terms.items()):
            return True
        return any(
            linear(atom.a).same(form) and is_least(divide(facts, form, linear(atom.b))[0])
            for atom in least
            if isinstance(atom, Binary) and atom.op == "%" and atom.b.vars.isdisjoint(loops)
        )

    least |= overlaps.shared(init, update, [var for var in loops if var not in least])
    return all(is_least(linear(var)) for var in loops)
