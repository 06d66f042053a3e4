"""Simplifying and proving, with the facts that hold at one point of a program."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tilewright.tir.division import Division, divide, recombine
from tilewright.tir.expr import COMPARISONS, FALSE, TRUE, Binary, Const, Expr, Select, Var
from tilewright.tir.facts import Bounds, Facts, is_index, slack
from tilewright.tir.folding import binary, negate, select
from tilewright.tir.intrinsics import all_of, conjuncts
from tilewright.tir.linear import Linear, constant, linear, sort_key
from tilewright.tir.stmt import PrimFunc
from tilewright.tir.visit import map_operands


class Analyzer(Facts):
    """Rewrites index arithmetic to a canonical form. Arithmetic on data is left as written."""

    def __init__(
        self, ranges: dict[Expr, Bounds] | None = None, known: tuple[Linear, ...] = ()
    ) -> None:
        super().__init__(ranges, known)
        self._simplified: dict[Expr, Expr] = {}
        self._forms: dict[Expr, Linear] = {}
        self._divisions: dict[tuple[Expr, Expr], Division] = {}

    @classmethod
    def of(cls, func: PrimFunc) -> Analyzer:
        """What is known on entry to a function: that its buffers' extents are not negative."""
        extents = [extent for buffer in func.buffers for extent in buffer.shape]
        known = cls().with_sizes(extent for extent in extents if isinstance(extent, Var))
        return known.assume(all_of(extent >= 0 for extent in extents if extent.operands))

    def simplify(self, expr: Expr) -> Expr:
        if isinstance(expr, Const):
            return expr
        if (result := self._simplified.get(expr)) is None:
            result = self.form(expr).expr() if is_index(expr) else self._simplify_node(expr)
            self._simplified[expr] = result
        return result

    def proves(self, condition: Expr) -> bool:
        return self.simplify(condition) is TRUE

    def equal(self, a: Expr, b: Expr) -> bool:
        """Whether two indices can be proved equal."""
        return a is b or self.proves(binary("==", a, b))

    def undecided(self, conditions: Iterable[Expr]) -> list[Expr]:
        """The conjuncts that may fail. Unlike `simplify`, this keeps every term of an inequality,
        so that the guard of a split still shows the index that it bounds."""
        kept: dict[Expr, None] = {}
        for part in (part for condition in conditions for part in conjuncts(condition)):
            if slack(part) is None:
                kept.update(dict.fromkeys(conjuncts(self.simplify(part))))
                continue
            assert isinstance(part, Binary)
            room = self.form(Binary("-", part.b, part.a)) - int(part.op == "<")
            if not self.nonnegative(room):
                kept[at_least_zero(room)] = None
        return list(kept)

    def form(self, index: Expr) -> Linear:
        """An index as a sum of simplified atoms."""
        if (known := self._forms.get(index)) is not None:
            return known
        written = linear(index)
        total = written
        remainders = False
        for atom, coefficient in written.terms.items():
            if (simpler := self._simplify_atom(atom)) is not None:
                total = total.plus(simpler - linear(atom), coefficient)
            remainders = remainders or bool(atom.operands)
        if remainders and len(total.terms) > 1:
            total = recombine(self, total)
        self._forms[index] = total
        return total

    def _simplify_atom(self, atom: Expr) -> Linear | None:
        low, high = self._bounds_of_atom(atom)
        if low == high:
            return constant(int(low))
        if not atom.operands:
            return None
        if not (isinstance(atom, Binary) and is_index(atom)):
            return linear(self._simplify_node(atom))
        a, b = self.form(atom.a), self.form(atom.b)
        match atom.op:
            case "*":
                return a * b
            case "//" | "%":
                if (both := self._divisions.get((atom.a, atom.b))) is None:
                    both = self._divisions[atom.a, atom.b] = divide(self, a, b)
                return both[atom.op == "%"]
            case "truncdiv" | "truncmod" if self.nonnegative(a) and self.nonnegative(b):
                return divide(self, a, b)[atom.op == "truncmod"]
            case "min" | "max":
                if self.nonnegative(b - a):
                    return a if atom.op == "min" else b
                if self.nonnegative(a - b):
                    return b if atom.op == "min" else a
                return linear(Binary(atom.op, *sorted((a.expr(), b.expr()), key=sort_key)))
        return linear(binary(atom.op, a.expr(), b.expr()))

    def _simplify_node(self, expr: Expr) -> Expr:
        if isinstance(expr, Select):
            condition, then, otherwise = expr.operands
            condition = self.simplify(condition)
            then = self.assume(condition).simplify(then)
            otherwise = self.assume(negate(condition)).simplify(otherwise)
            return then if then is otherwise else select(condition, then, otherwise)
        if isinstance(expr, Binary):
            if expr.op in COMPARISONS and is_index(expr.a) and is_index(expr.b):
                difference = self.form(Binary("-", expr.b, expr.a))
                if expr.op in ("<", "<="):
                    return self._inequality(difference - int(expr.op == "<"))
                equality = self._equality(difference)
                return equality if expr.op == "==" else negate(equality)
            if expr.op == "and":
                first = self.simplify(expr.a)
                return binary("and", first, self.assume(first).simplify(expr.b))
        return map_operands(expr, self.simplify)

    def _inequality(self, room: Linear) -> Expr:
        """The condition `room >= 0`."""
        if self.nonnegative(room):
            return TRUE
        if self.nonnegative(-room - 1):
            return FALSE
        # y * g + r >= 0  ->  y >= 0, when 0 <= r < g
        for g in sorted({abs(c) for c in room.terms.values()} - {1}, reverse=True):
            y = room.multiples_of(g)
            low, high = self.bounds(room.plus(y, -g))
            if high - low < g and low // g == high // g:
                room = y + int(low // g)
                break
        return at_least_zero(room)

    def _equality(self, difference: Linear) -> Expr:
        """The condition `difference == 0`."""
        step = math.gcd(*difference.terms.values())
        if (step and difference.const % step) or any(
            self.nonnegative(side - 1) for side in (difference, -difference)
        ):
            return FALSE
        if self.nonnegative(difference) and self.nonnegative(-difference):
            return TRUE
        if difference.terms[min(difference.terms, key=sort_key)] < 0:
            difference = -difference
        left, right = _sides(difference)
        return binary("==", left.expr(), (right - difference.const).expr())


def at_least_zero(room: Linear) -> Expr:
    """The condition `room >= 0`, with no negative term on either side."""
    larger, smaller = _sides(room)
    if smaller.terms:
        return binary("<", smaller.expr(), (larger + room.const + 1).expr())
    return binary("<=", Const(-room.const), larger.expr())


def _sides(form: Linear) -> tuple[Linear, Linear]:
    """The added terms and the subtracted ones, without the constant."""
    added, rest = form.partition(lambda _, coefficient: coefficient > 0)
    return added, -Linear(rest.terms)
