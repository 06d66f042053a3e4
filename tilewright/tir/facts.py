"""What is known about integers at one point of a program, and what follows from it.

Index arithmetic is taken not to overflow 64 bits. `lower/overflow.py` hides whatever may.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from tilewright.tir import dtypes
from tilewright.tir.dtypes import INDEX
from tilewright.tir.expr import DIVISIONS, Binary, Cast, Const, Expr, Select, Var
from tilewright.tir.intrinsics import conjuncts
from tilewright.tir.linear import Linear, constant, linear
from tilewright.tir.stmt import Axis, For
from tilewright.tir.visit import subexpressions

Bounds = tuple[float, float]  # inclusive; exact integers, or infinite
UNBOUNDED: Bounds = (-math.inf, math.inf)
PROOF_DEPTH = 3  # how many facts one proof may chain


def is_index(expr: Expr) -> bool:
    """Whether `expr` is index arithmetic. Values from memory are not: they may change, or wrap."""
    return expr.dtype == INDEX and not expr.buffers


def is_plain_index(expr: Expr) -> bool:
    """Whether `expr` is only operators on variables and constants, and cannot stop the program."""

    def is_safe(part: Expr) -> bool:
        if isinstance(part, Binary) and part.op in DIVISIONS:
            return isinstance(part.b, Const) and part.b.value > 0
        return isinstance(part, Binary | Var | Const)

    return is_index(expr) and all(map(is_safe, subexpressions(expr)))


def slack(comparison: Expr) -> Linear | None:
    """For an inequality of indices, the sum that is non-negative exactly where it holds."""
    if not (isinstance(comparison, Binary) and comparison.op in ("<", "<=")):
        return None
    if not (is_index(comparison.a) and is_index(comparison.b)):
        return None
    return linear(comparison.b) - linear(comparison.a) - int(comparison.op == "<")


class Facts:
    """Constant bounds on atoms, and sums known to be non-negative. Adding a fact makes a copy."""

    def __init__(
        self, ranges: dict[Expr, Bounds] | None = None, known: tuple[Linear, ...] = ()
    ) -> None:
        self._ranges = ranges or {}
        self._known = known
        self._atom_bounds: dict[Expr, Bounds] = {}

    def with_sizes(self, sizes: Iterable[Var]) -> Self:
        """Also know that these variables are not negative."""
        return type(self)({**dict.fromkeys(sizes, (0, math.inf)), **self._ranges}, self._known)

    def bind(self, var: Var, extent: Expr) -> Self:
        """Also know that `var` lies in `range(extent)`."""
        return self.bind_all([(var, extent)])

    def inside(self, loops: Iterable[For | Axis]) -> Self:
        """Also know the ranges of these loops, or of these axes of a block."""
        return self.bind_all((loop.var, loop.extent) for loop in loops)

    def bind_all(self, extents: Iterable[tuple[Var, Expr]]) -> Self:
        facts = type(self)(dict(self._ranges), self._known)
        for var, extent in extents:
            if isinstance(extent, Const):
                facts._ranges[var] = (0, max(extent.value - 1, 0))
            elif is_index(extent):
                facts._ranges[var] = (0, max(facts.bounds(extent)[1] - 1, 0))
                facts._known += (linear(extent) - linear(var) - 1,)
            else:
                facts._ranges[var] = (0, math.inf)
        return facts

    def assume(self, condition: Expr) -> Self:
        """Also know that `condition` holds. Only comparisons of indices are remembered."""
        facts = self
        for part in conjuncts(condition):
            if (room := slack(part)) is not None:
                facts = facts._with_nonnegative(room)
            elif isinstance(part, Binary) and is_index(part.a) and is_index(part.b):
                difference = linear(part.a) - linear(part.b)
                for side in (difference, -difference):
                    if part.op == "==":
                        facts = facts._with_nonnegative(side)
                    elif part.op == "!=" and facts.nonnegative(side):
                        facts = facts._with_nonnegative(side - 1)
        return facts

    def _with_nonnegative(self, form: Linear) -> Self:
        ranges = dict(self._ranges)
        # Simplified indices do not mention loops of one iteration, and must still match this fact.
        form = Linear({a: c for a, c in form.terms.items() if ranges.get(a) != (0, 0)}, form.const)
        for atom, coefficient in form.terms.items():
            rest = self.bounds(form.plus(Linear({atom: coefficient}), -1))[1]
            if rest != math.inf:
                low, high = self._bounds_of_atom(atom)
                if coefficient > 0:
                    low = max(low, -(rest // coefficient))
                else:
                    high = min(high, rest // -coefficient)
                if low <= high:  # otherwise this code never runs
                    ranges[atom] = (low, high)
        return type(self)(ranges, (*self._known, form) if len(form.terms) > 1 else self._known)

    def bounds(self, value: Expr | Linear) -> Bounds:
        """Constants between which an integer value lies."""
        form = value if isinstance(value, Linear) else linear(value)
        low: float = form.const
        high: float = form.const
        for atom, coefficient in form.terms.items():
            least, most = self._ranges.get(atom) or self._bounds_of_atom(atom)
            if coefficient < 0:
                least, most = most, least
            low += coefficient * least
            high += coefficient * most
        return low, high

    def tight_bounds(self, form: Linear) -> Bounds:
        """Like `bounds`, but also using facts about parts of the sum, as a split's guard is."""
        if not self._known or len(form.terms) < 2:
            return self.bounds(form)
        return -self._greatest(-form), self._greatest(form)

    def _greatest(self, form: Linear) -> float:
        best = self.bounds(form)[1]
        for fact in self._known if len(form.terms) > 1 else ():
            atom, weight = next(iter(fact.terms.items()))
            scale = -form.terms.get(atom, 0) // weight
            if scale > 0 and all(form.terms.get(a) == -c * scale for a, c in fact.terms.items()):
                best = min(best, self._greatest(form.plus(fact, scale)))
        return best

    def _bounds_of_atom(self, atom: Expr) -> Bounds:
        if (found := self._ranges.get(atom) or self._atom_bounds.get(atom)) is None:
            found = self._atom_bounds[atom] = self._derive_bounds(atom)
        return found

    def _derive_bounds(self, atom: Expr) -> Bounds:
        if isinstance(atom, Cast) and not dtypes.is_float(source := atom.value.dtype):
            narrow = dtypes.bits(source) < 64
            return dtypes.integer_range(source) if narrow else UNBOUNDED
        if isinstance(atom, Select) and is_index(atom):
            (a, b), (c, d) = map(self.bounds, atom.operands[1:])
            return min(a, c), max(b, d)
        if not isinstance(atom, Binary):
            return UNBOUNDED
        (a, b), (c, d) = (
            self.tight_bounds(linear(x)) if is_index(x) else UNBOUNDED for x in atom.operands
        )
        match atom.op:
            case "*":
                corners = [x * y if x and y else 0 for x in (a, b) for y in (c, d)]
                return min(corners), max(corners)
            case "//" if c >= 0 and d > 0:  # a divisor of zero stops the program
                corners = [_floordiv(x, y) for x in (a, b) for y in (max(c, 1), d)]
                return min(corners), max(corners)
            case "%" if c >= 0 and d > 0:
                return 0, min(d - 1, b) if a >= 0 else d - 1
            case "min":
                return min(a, c), min(b, d)
            case "max":
                return max(a, c), max(b, d)
        return UNBOUNDED

    def nonnegative(self, form: Linear, depth: int = PROOF_DEPTH) -> bool:
        """Whether `form >= 0` can be proved, by cancelling its atoms against what is known."""
        low, high = self.bounds(form)
        if low >= 0:
            return True
        if high < 0 or depth == 0:
            return False
        if depth == PROOF_DEPTH and self._known and self._greatest(-form) <= 0:
            return True
        tried = set()  # a fact often cancels several atoms at once
        for atom, coefficient in form.terms.items():
            if isinstance(atom, Binary) and atom.op == ("min" if coefficient > 0 else "max"):
                rest = form.plus(Linear({atom: coefficient}), -1)
                sides = (rest.plus(linear(side), coefficient) for side in atom.operands)
                if is_index(atom) and all(self.nonnegative(side, depth - 1) for side in sides):
                    return True
            for fact in self._facts_about(atom):
                weight = fact.terms.get(atom, 0)
                if weight * coefficient > 0 and (fact, abs(weight), abs(coefficient)) not in tried:
                    tried.add((fact, abs(weight), abs(coefficient)))
                    # weight * form > -weight is enough, since form is an integer.
                    scaled = form * abs(weight) + (abs(weight) - 1)
                    if self.nonnegative(scaled.plus(fact, -abs(coefficient)), depth - 1):
                        return True
        return False

    def _facts_about(self, atom: Expr) -> Iterator[Linear]:
        """Non-negative sums: those assumed, and those that follow from what `atom` means."""
        yield from self._known
        if not (isinstance(atom, Binary) and is_index(atom)):
            return
        itself, a, b = linear(atom), linear(atom.a), linear(atom.b)
        if atom.op == "//" and not b.terms and b.const > 0:
            yield (remainder := a.plus(itself, -b.const))
            yield constant(b.const - 1) - remainder
        elif atom.op == "%" and self.bounds(b)[0] >= 0:
            yield b - itself - 1
        elif atom.op == "min":
            yield from (a - itself, b - itself)
        elif atom.op == "max":
            yield from (itself - a, itself - b)
        elif atom.op == "*":
            for factor, other in ((atom.a, b), (atom.b, a)):
                if self.bounds(other)[0] >= 0:
                    yield from (fact * other for fact in self._known if factor in fact.terms)
        if atom.op == "//" and b.terms and self.bounds(a)[0] >= 0 and self.bounds(b)[0] >= 0:
            yield a - itself

    def within(self, form: Linear, extent: Linear) -> bool:
        """Whether `0 <= form < extent` can be proved."""
        return self.nonnegative(form) and self.nonnegative(extent - form - 1)

    def is_cell(self, indices: Sequence[Expr], shape: Sequence[Expr]) -> bool:
        """Whether each of `indices` can be proved to lie within its extent."""
        pairs = zip(indices, shape, strict=True)
        return all(is_index(at) and self.within(linear(at), linear(extent)) for at, extent in pairs)


def _floordiv(x: float, y: float) -> float:
    if math.isinf(x):
        return x
    return (0 if x >= 0 else -1) if math.isinf(y) else x // y
