"""Floor division and remainder of sums.

Each rule rewrites `divmod(x, d)` for a positive constant `d` or a symbolic one of either sign,
giving the quotient and the remainder, or None if it does not apply.
`x`, `y` and `r` stand for sums; `a`, `c` and `g` for constants.
"""

import math
from collections.abc import Callable

from tilewright.tir.expr import Binary, Const, Expr
from tilewright.tir.facts import Facts, is_index
from tilewright.tir.linear import Linear, constant, factors, linear, monomial

Division = tuple[Linear, Linear]
Rule = Callable[[Facts, Linear, Linear], Division | None]


def divide(facts: Facts, x: Linear, d: Linear) -> Division:
    """`x // d` and `x % d`, in their simplest forms."""
    if d.terms or d.const > 0:  # a divisor of zero would have stopped the program
        for rule in RULES if not d.terms else SYMBOLIC_RULES:
            if (result := rule(facts, x, d)) is not None:
                return result
    return _irreducible("//", x, d), _irreducible("%", x, d)


def _irreducible(op: str, x: Linear, d: Linear) -> Linear:
    return Linear({Binary(op, x.expr(), d.expr()): 1})


def by_constant(atom: Expr, op: str) -> tuple[Linear, int] | None:
    """`(y, c)` if `atom` is `y // c` or `y % c`, as `op` says, for a positive constant `c`."""
    if isinstance(atom, Binary) and atom.op == op and isinstance(atom.b, Const) and is_index(atom):
        return (linear(atom.a), atom.b.value) if atom.b.value > 0 else None
    return None


def _exact_quotient(atom: Expr, coefficient: int, d: Linear) -> Linear | None:
    """One term divided by a divisor of one term, if nothing remains."""
    if not d.terms:
        return None if coefficient % d.const else Linear({atom: coefficient // d.const})
    ((divisor, scale),) = d.terms.items()
    left = factors(atom)
    for factor in factors(divisor):
        places = [place for place, candidate in enumerate(left) if candidate is factor]
        if not places:
            return None
        del left[places[0]]
    if coefficient % scale:
        return None
    return (linear(monomial(left)) if left else constant(1)) * (coefficient // scale)


def whole_multiples(facts: Facts, x: Linear, d: Linear) -> Division | None:
    """(y * d + r) // d  ->  y + r // d        (y * d + r) % d  ->  r % d"""
    if len(d.terms) + bool(d.const) != 1:
        return None
    whole = constant(0 if d.terms else x.const // d.const)
    for atom, coefficient in x.terms.items():
        if (part := _exact_quotient(atom, coefficient, d)) is not None:
            whole += part
    if not whole.terms and not whole.const:
        return None
    quotient, remainder = divide(facts, x - whole * d, d)
    return whole + quotient, remainder


def one_quotient(facts: Facts, x: Linear, d: Linear) -> Division | None:
    """x // d  ->  c        x % d  ->  x - c * d        when c * d <= x < (c + 1) * d"""
    low = facts.bounds(x)[0]
    c = 0 if d.terms or math.isinf(low) else int(low // d.const)
    remainder = x.plus(d, -c)
    exact = not remainder.terms and not remainder.const
    return (constant(c), remainder) if exact or facts.within(remainder, d) else None


def common_factor(facts: Facts, x: Linear, d: Linear) -> Division | None:
    """divmod(y * g + r, c * g)  ->  y // c,  y % c * g + r        when 0 <= r < g"""
    for g in sorted({math.gcd(c, d.const) for c in x.terms.values()} - {1}, reverse=True):
        y = x.multiples_of(g)
        r = x.plus(y, -g)
        low, high = facts.tight_bounds(r)
        if high - low < g and (carry := int(low // g)) == high // g:
            quotient, remainder = divide(facts, y + carry, constant(d.const // g))
            return quotient, remainder * g + r - carry * g
    return None


def nested_remainder(facts: Facts, x: Linear, d: Linear) -> Division | None:
    """y % (a * c) // c  ->  y // c % a        y % (a * c) % c  ->  y % c"""
    if len(x.terms) != 1 or x.const:
        return None
    ((atom, coefficient),) = x.terms.items()
    if coefficient != 1 or not (inner := by_constant(atom, "%")) or inner[1] % d.const:
        return None
    quotient, remainder = divide(facts, inner[0], d)
    return divide(facts, quotient, constant(inner[1] // d.const))[1], remainder


def nested_quotient(facts: Facts, x: Linear, d: Linear) -> Division | None:
    """(y // a + r) // d  ->  (y + r * a) // (a * d)"""
    units = (atom for atom, coefficient in x.terms.items() if coefficient == 1)
    inner = [(atom, parts) for atom in units if (parts := by_constant(atom, "//"))]
    if len(inner) != 1:
        return None
    ((atom, (y, a)),) = inner
    return divide(facts, y.plus(x - linear(atom), a), d * a)[0], _irreducible("%", x, d)


def multiple_of_sum(facts: Facts, x: Linear, d: Linear) -> Division | None:
    """(y * d + r) // d  ->  y        (y * d + r) % d  ->  r        when 0 <= r < d"""
    if len(d.terms) + bool(d.const) == 1:
        return None
    leading = Linear(dict([max(d.terms.items(), key=lambda term: len(factors(term[0])))]))
    y = constant(0)
    for atom, coefficient in x.terms.items():
        y += _exact_quotient(atom, coefficient, leading) or constant(0)
    r = x - y * d
    return (y, r) if (not r.terms and not r.const) or facts.within(r, d) else None


RULES: list[Rule] = [
    whole_multiples,
    one_quotient,
    common_factor,
    nested_remainder,
    nested_quotient,
]
SYMBOLIC_RULES: list[Rule] = [whole_multiples, one_quotient, multiple_of_sum]


def recombine(facts: Facts, total: Linear) -> Linear:
    """y // d * d + y % d  ->  y        y // c % a * c + y % c  ->  y % (a * c)"""
    for atom, scale in total.terms.items():
        if not (isinstance(atom, Binary) and atom.op == "%" and is_index(atom)):
            continue
        if not any(other is not atom and other.vars & atom.a.vars for other in total.terms):
            continue
        y, d = linear(atom.a), linear(atom.b)
        quotient = divide(facts, y, d)[0]
        high = quotient * d * scale
        low = Linear({atom: scale})
        if high.terms and all(total.terms.get(part) == c for part, c in high.terms.items()):
            return recombine(facts, (total - high - low).plus(y, scale))
        for other, other_scale in total.terms.items():
            outer = None if d.terms or other_scale != scale * d.const else by_constant(other, "%")
            if outer and other is not atom and outer[0].same(quotient):
                merged = divide(facts, y, d * outer[1])[1]
                return recombine(
                    facts, (total - low - Linear({other: other_scale})) + merged * scale
                )
    return total
