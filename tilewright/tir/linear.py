"""Index expressions as sums: a constant plus integer multiples of atoms.

An atom is whatever is not itself a sum: a variable, a product of atoms, a quotient, a remainder,
a minimum, a load. Sums that are equal term by term give the very same expression.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tilewright.tir import dtypes
from tilewright.tir.expr import Address, Binary, Call, Const, Expr, Load, Var

MAX_DEGREE, MAX_TERMS = 16, 256  # of a product that is multiplied out


class Linear:
    """`const + sum(coefficient * atom)`. No coefficient is zero, and nobody mutates one."""

    __slots__ = ("terms", "const")

    def __init__(self, terms: dict[Expr, int], const: int = 0) -> None:
        self.terms, self.const = terms, const

    def plus(self, other: Linear, scale: int = 1) -> Linear:
        """`self + other * scale`."""
        terms = dict(self.terms) if other.terms else self.terms
        for atom, coefficient in other.terms.items():
            if total := terms.get(atom, 0) + coefficient * scale:
                terms[atom] = total
            else:
                terms.pop(atom, None)
        return Linear(terms, self.const + other.const * scale)

    def __add__(self, other: Linear | int) -> Linear:
        return (
            Linear(self.terms, self.const + other) if isinstance(other, int) else self.plus(other)
        )

    def __sub__(self, other: Linear | int) -> Linear:
        return self + -other if isinstance(other, int) else self.plus(other, -1)

    def __neg__(self) -> Linear:
        return self * -1

    def __mul__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            terms = {atom: c * other for atom, c in self.terms.items()} if other else {}
            return Linear(terms, self.const * other)
        if _too_large(self, other):
            return Linear({Binary("*", self.expr(), other.expr()): 1})
        total = self * other.const
        for right, scale in other.terms.items():
            terms = {monomial(factors(left) + factors(right)): c for left, c in self.terms.items()}
            total = total.plus(Linear(terms), scale).plus(Linear({right: scale}), self.const)
        return total

    def same(self, other: Linear) -> bool:
        return self.const == other.const and self.terms == other.terms

    def partition(self, wanted: Callable[[Expr, int], object]) -> tuple[Linear, Linear]:
        """The terms that are `wanted`, and the rest with the constant."""
        chosen: dict[Expr, int] = {}
        rest: dict[Expr, int] = {}
        for atom, coefficient in self.terms.items():
            (chosen if wanted(atom, coefficient) else rest)[atom] = coefficient
        return Linear(chosen), Linear(rest, self.const)

    def multiples_of(self, g: int) -> Linear:
        """The terms whose coefficients `g` divides, each divided by it."""
        return Linear({atom: c // g for atom, c in self.terms.items() if c % g == 0})

    def expr(self) -> Expr:
        """The canonical expression: added terms from the largest, subtracted ones, the constant."""
        ordered = sorted(self.terms.items(), key=lambda t: (t[1] < 0, -abs(t[1]), sort_key(t[0])))
        const = self.const
        total: Expr | None = None
        if not ordered or ordered[0][1] < 0:
            total, const = Const(const), 0
        for atom, coefficient in ordered:
            term = atom if abs(coefficient) == 1 else Binary("*", atom, Const(abs(coefficient)))
            total = term if total is None else Binary("+" if coefficient > 0 else "-", total, term)
        assert total is not None
        if const:
            total = Binary("+" if const > 0 else "-", total, Const(abs(const)))
        # A constant that wrapped gives a node that other sums share, and this is not its form.
        if not max([abs(self.const), *map(abs, self.terms.values())]) >> 63:
            total.form = self
        return total

    def __repr__(self) -> str:
        return repr(self.expr())


def _too_large(a: Linear, b: Linear) -> bool:
    """Whether a product had better stay one atom. Each squaring doubles the degree."""
    if not (a.terms and b.terms):
        return False
    counts = len(a.terms), len(b.terms)
    degree = sum(max(len(factors(atom)) for atom in side.terms) for side in (a, b))
    return degree > MAX_DEGREE or (min(counts) > 1 and math.prod(counts) > MAX_TERMS)


def constant(value: int) -> Linear:
    return Linear({}, value)


def linear(expr: Expr) -> Linear:
    """An expression with its sums and products of integers multiplied out."""
    if (form := expr.form) is None:
        op = expr.op if isinstance(expr, Binary) else None
        if dtypes.is_float(expr.dtype):
            form = Linear({expr: 1})
        elif isinstance(expr, Const):
            form = constant(expr.value)
        elif op in ("+", "-"):
            form = linear(expr.operands[0]).plus(linear(expr.operands[1]), 1 if op == "+" else -1)
        elif op == "*":
            form = linear(expr.operands[0]) * linear(expr.operands[1])
        else:
            form = Linear({expr: 1})
        expr.form = form
    return form


def factors(atom: Expr) -> list[Expr]:
    if isinstance(atom, Binary) and atom.op == "*":
        return [*factors(atom.a), atom.b]
    return [atom]


def monomial(atoms: list[Expr]) -> Expr:
    """The product of one or more atoms, as an atom."""
    total, *rest = sorted(atoms, key=sort_key)
    for atom in rest:
        total = Binary("*", total, atom)
    return total


def stride_along(index: Expr, var: Var) -> Linear | None:
    """How much `index` grows with each step of `var`, if that is the same at every step."""
    stride = constant(0)
    for atom, coefficient in linear(index).terms.items():
        if var in atom.vars:
            parts = factors(atom)
            others = [part for part in parts if part is not var]
            if len(others) != len(parts) - 1 or any(var in part.vars for part in others):
                return None
            stride = stride.plus(linear(monomial(others)) if others else constant(1), coefficient)
    return stride


def sort_key(expr: Expr) -> tuple[Any, ...]:
    """An order on expressions that, unlike their hashes, is the same in every process."""
    if (key := expr.order) is None:
        if isinstance(expr, Var):
            key = ("", expr.name, expr.serial)
        elif isinstance(expr, Const):
            key = ("Const", expr.dtype, expr.value)
        else:
            label = expr.op if isinstance(expr, Binary | Call) else expr.dtype
            label = expr.buffer.name if isinstance(expr, Load | Address) else label
            key = (type(expr).__name__, label, *map(sort_key, expr.operands))
        expr.order = key
    return key
