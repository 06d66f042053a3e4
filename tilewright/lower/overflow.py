"""Keeping index arithmetic that may wrap away from the proofs, which take integers to be exact.

Sums and products come out the same however they are rearranged, wrapped or not. So it matters only
where one is compared, divided or chosen, or becomes an index or an extent. There it must be known
to be small, or else it is hidden: passed through uint64, which no proof looks into.

A value's *reach* is a bound on its magnitude: a polynomial in the magnitudes of variables.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

from tilewright.lower.bounds import wrapped_check
from tilewright.lower.simplify import descend
from tilewright.runtime.abi import MOST_EXTENT
from tilewright.target import Target
from tilewright.tir import (
    Allocate,
    Analyzer,
    Binary,
    Buffer,
    Cast,
    Const,
    Expr,
    For,
    If,
    Let,
    Load,
    LoopKind,
    PrimFunc,
    Select,
    Stmt,
    Store,
    Var,
    dtypes,
)
from tilewright.tir.dtypes import INDEX
from tilewright.tir.expr import COMPARISONS, DIVISIONS
from tilewright.tir.facts import is_index
from tilewright.tir.folding import binary, cast
from tilewright.tir.intrinsics import maximum, minimum
from tilewright.tir.kernels import launches
from tilewright.tir.linear import Linear, constant, factors, linear
from tilewright.tir.stmt import demand, seq
from tilewright.tir.visit import expr_rewriter, expressions, find_all, map_expressions

ANY = constant(1 << 63)  # the reach of a value that may have wrapped
ROOM = 1 << 58  # what is under this is small: later passes may add a few such values
STEEP = 1 << 30  # a variable with a greater factor is being hashed, and is expected to wrap
LONGEST = 1 << 52  # no loop lives to count this far, and no memory has as many cells
COPIES = 3  # how many scopes within each other may get a second copy


def guard_overflow(func: PrimFunc, target: Target) -> Stmt:
    """S(k)  ->  if k is small: S(k) else: S(k), with the arithmetic on k hidden

    `k` is a scalar parameter or a local value. If no loop gains, only the hidden form stays.
    """
    if target.architecture == "vulkan":  # its integers stop the run if they outgrow 32 bits
        return func.body
    extents = dict.fromkeys(extent for buffer in func.buffers for extent in buffer.shape)
    sizes = {size for extent in extents for size in extent.vars}
    guard = _Guard(sizes, on_gpu=target.gpu is not None)
    for extent in extents:
        if not guard.is_small(extent):
            guard.needs += Linear({extent: STEEP})  # the array may have its wrapped value
    scalars = [var for var in func.variables if var not in sizes]
    body = guard.scope(scalars, func.body, Analyzer.of(func), 0 if target.gpu else COPIES)
    _, unknown = guard.needs.partition(lambda x, c: x in extents and c * MOST_EXTENT <= ROOM)
    if not unknown.terms:
        return body
    return seq([demand(_fits(unknown), "an index would overflow at these sizes"), body])


class _Guard:
    def __init__(self, sizes: set[Var], on_gpu: bool) -> None:
        self.needs = constant(0)  # a reach for all that has been taken to be small
        self._on_gpu = on_gpu
        self._bound: dict[Expr, Linear] = {x: linear(x) for x in (cast(v, INDEX) for v in sizes)}
        self._reaches: dict[Expr, Linear] = {}
        self._hidden = 0  # a count of what loops can no longer be analyzed by

    def scope(self, variables: Sequence[Var], body: Stmt, facts: Analyzer, copies: int) -> Stmt:
        """`body`, in which `variables` may have any values."""
        atoms = [
            cast(var, INDEX) for var in variables if var.dtype in dtypes.SIGNED | dtypes.UNSIGNED
        ]
        if not (atoms and copies and find_all(body, For)):
            return self._stmt(body, facts, copies)
        before = self._hidden
        general = self._stmt(body, facts, 0)
        if self._hidden == before:
            return general
        with self._binding({atom: linear(atom) for atom in atoms}):
            usual = self._stmt(body, facts, copies - 1)
        own, self.needs = self.needs.partition(lambda x, _: not x.vars.isdisjoint(variables))
        return If(_fits(own), usual, general) if own.terms else usual

    def _stmt(self, stmt: Stmt, facts: Analyzer, copies: int) -> Stmt:
        change = expr_rewriter(lambda expr: self._expr(expr, facts))
        if isinstance(stmt, Let):
            lets = []
            while isinstance(stmt, Let):
                lets.append(replace(stmt, value=change(stmt.value)))
                stmt = stmt.body
            body = self.scope([let.var for let in lets], stmt, facts, copies)
            return reduce(lambda inner, let: replace(let, body=inner), reversed(lets), body)
        # A GPU's host, which allocates and launches, works with Python's integers: none wraps.
        on_host = self._on_gpu and not any(expr.buffers for expr in expressions(stmt))
        if not (on_host and (isinstance(stmt, Allocate) or launches(stmt))):
            stmt = map_expressions(stmt, change)
            if isinstance(stmt, For) and stmt.kind is LoopKind.SERIAL and stmt.extent.buffers:
                stmt = map_expressions(stmt, self._operand)  # no pass computes with this extent
            elif isinstance(stmt, For | Allocate):
                stmt = map_expressions(stmt, self._extent)
        if isinstance(stmt, Store):
            return Store(stmt.buffer, self._cell(stmt.buffer, stmt.indices, facts), stmt.value)
        counters: dict[Expr, Linear] = {}
        if isinstance(stmt, For):
            reach = self._reach(stmt.extent)
            counters[stmt.var] = constant(LONGEST) if reach is ANY else reach
            copies = 0 if stmt.kind is LoopKind.VECTORIZED else copies  # lanes would run both
        with self._binding(counters):
            return descend(stmt, facts, lambda child, inner: self._stmt(child, inner, copies))

    @contextmanager
    def _binding(self, reaches: dict[Expr, Linear]) -> Iterator[None]:
        outer = self._bound, self._reaches
        self._bound, self._reaches = self._bound | reaches, {}
        yield
        self._bound, self._reaches = outer

    def _expr(self, expr: Expr, facts: Analyzer) -> Expr:
        match expr:
            case Load(buffer, indices):
                return Load(buffer, self._cell(buffer, indices, facts))
            case Binary(op, a, b) if op in COMPARISONS and is_index(a) and is_index(b):
                if not (self.is_small(a) and self.is_small(b)):
                    self._hidden += 1
                    return binary(op, _in_order(a), _in_order(b))
            case Binary(op, a, b) if is_index(expr) and op in (*DIVISIONS, "min", "max"):
                return binary(op, self._operand(a), self._operand(b))
            case Select() if is_index(expr):
                return Select(expr.condition, *map(self._operand, expr.operands[1:]))
        return expr

    def _operand(self, value: Expr) -> Expr:
        if isinstance(value, Const) or self.is_small(value):
            return value
        self._hidden += 1
        return cast(cast(value, "uint64"), INDEX)

    def _extent(self, extent: Expr) -> Expr:
        if self.is_small(extent):
            return extent
        match extent:  # a limit that it has stays in view, since temporaries are sized by it
            case Binary("min", value, Const(most)) | Binary("min", Const(most), value):
                return minimum(maximum(value, 0), min(most, LONGEST))
        return minimum(maximum(self._operand(extent), 0), LONGEST)

    def _cell(self, buffer: Buffer, indices: Sequence[Expr], facts: Analyzer) -> tuple[Expr, ...]:
        def checked(index: Expr, extent: Expr) -> Expr:
            if not is_index(index) or self.is_small(index) or facts.is_cell([index], [extent]):
                return index
            return wrapped_check(index, extent, buffer)

        return tuple(map(checked, indices, buffer.shape))

    def is_small(self, value: Expr) -> bool:
        """Whether `value` is small as long as `needs` is, which grows to make it so."""
        if (reach := self._reach(value)) is not ANY:
            self.needs = _larger(self.needs, reach)
        return reach is not ANY

    def _reach(self, value: Expr) -> Linear:
        if (total := self._reaches.get(value)) is None:
            form = linear(value)
            total = constant(abs(form.const))
            for atom, coefficient in form.terms.items():
                term = constant(abs(coefficient))
                for factor in factors(atom):
                    term = _capped(term * self._reach_of_atom(factor))
                total += term
            total = self._reaches[value] = _capped(total)
        return total

    def _reach_of_atom(self, atom: Expr) -> Linear:
        match atom:
            case _ if atom in self._bound:
                return self._bound[atom]
            case Cast(value=value) if not dtypes.is_float(value.dtype):
                return constant(1 << dtypes.bits(value.dtype))
            case Binary("//" | "truncdiv" | ">>", a, _) | Binary("%" | "truncmod", _, a):
                return self._reach(a)
            case Binary("min" | "max", a, b) | Select(operands=(_, a, b)):
                return _larger(self._reach(a), self._reach(b))
            case Binary("&", _, Const(mask)) | Binary("&", Const(mask), _) if mask >= 0:
                return constant(mask)
            case Binary("&" | "|" | "^", a, b):
                return (self._reach(a) + self._reach(b)) * 2
            case Binary("<<", a, Const(count)) if 0 <= count < 64:
                return self._reach(a) * (1 << int(count))
            case Const() | Binary("+" | "-"):  # a factor of a product that was not multiplied out
                return self._reach(atom)
        return ANY


def _capped(reach: Linear) -> Linear:
    return ANY if reach.const > ROOM or any(c > STEEP for c in reach.terms.values()) else reach


def _larger(a: Linear, b: Linear) -> Linear:
    terms = {atom: max(c, a.terms.get(atom, 0)) for atom, c in b.terms.items()}
    return Linear(a.terms | terms, max(a.const, b.const))


def _in_order(value: Expr) -> Expr:
    """A uint64 that compares with others as `value` does."""
    return cast(value, "uint64") ^ Const(1 << 63, "uint64")


def _fits(reach: Linear) -> Expr:
    """The test that a reach is small, in floating point, which cannot wrap."""

    def magnitude(value: Expr) -> Expr:
        if isinstance(value, Binary) and value.op in ("+", "-", "*"):
            return binary("*" if value.op == "*" else "+", *map(magnitude, value.operands))
        return maximum(rough := cast(value, "float64"), -rough)

    terms = (magnitude(atom) * c if c > 1 else magnitude(atom) for atom, c in reach.terms.items())
    return reduce(lambda a, b: a + b, terms) < ROOM
