"""Index arithmetic against Python's integers, negative values included."""

import itertools
import operator
import random

import pytest

from tilewright.tir import Analyzer, Binary, Const, Select, Var
from tilewright.tir.division import RULES, SYMBOLIC_RULES, recombine
from tilewright.tir.folding import binary, negate, select
from tilewright.tir.footprint import footprint
from tilewright.tir.linear import linear, stride_along
from tilewright.tir.regions import span
from tilewright.tir.solve import solve

x, y, r, n = map(Var, "xyrn")
OPERATORS = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv,
    "%": operator.mod, "min": min, "max": max, "<": operator.lt, "<=": operator.le,
    "==": operator.eq, "!=": operator.ne, "and": operator.and_, "or": operator.or_,
    "truncdiv": lambda a, b: int(a / b), "truncmod": lambda a, b: a - int(a / b) * b,
}  # fmt: skip


def value(expr, point):
    if isinstance(expr, Binary):
        return OPERATORS[expr.op](value(expr.a, point), value(expr.b, point))
    if isinstance(expr, Select):
        return value(expr.operands[1 if value(expr.operands[0], point) else 2], point)
    return expr.value if isinstance(expr, Const) else point[expr]


def domain(ranges, *conditions):
    """The facts about some variables, and every point at which they hold."""
    facts = Analyzer()
    for var, values in ranges.items():
        facts = facts.assume((var >= values.start) & (var < values.stop))
    for condition in conditions:
        facts = facts.assume(condition)
    points = (dict(zip(ranges, at, strict=True)) for at in itertools.product(*ranges.values()))
    return facts, [point for point in points if all(value(c, point) for c in conditions)]


WIDE, SIZES = range(-13, 14), range(1, 5)
EXAMPLES = {  # for each rule: dividend, divisor, ranges, conditions
    "whole_multiples": [
        (x * 12 + y - 9, Const(4), {x: WIDE, y: WIDE}),
        (x * n * 2 + y, n, {x: WIDE, y: WIDE, n: SIZES}),
    ],
    "one_quotient": [
        (r, Const(5), {r: range(-10, -5)}),
        (r, n, {r: range(4), n: SIZES}, r < n),
    ],
    "common_factor": [
        (x * 4 + r, Const(12), {x: WIDE, r: range(4)}),
        (x * 4 + r, Const(8), {x: WIDE, r: range(-4, 0)}),
        (x * 4 + y * 3 + r, Const(8), {x: WIDE, y: range(2), r: range(3)}, y * 3 + r < 4),
    ],
    "nested_remainder": [(x % 12, Const(4), {x: WIDE})],
    "nested_quotient": [
        (x // 3 + 1, Const(2), {x: WIDE}),
        (x // 3 + r * 5, Const(2), {x: WIDE, r: range(-2, 3)}),
    ],
    "multiple_of_sum": [(x * (n + 2) + r, n + 2, {x: WIDE, r: range(3), n: SIZES})],
}


@pytest.mark.parametrize(
    "rule", dict.fromkeys([*RULES, *SYMBOLIC_RULES]), ids=lambda rule: rule.__name__
)
def test_each_division_rule_fires_and_agrees_with_divmod(rule):
    for dividend, divisor, ranges, *conditions in EXAMPLES[rule.__name__]:
        facts, points = domain(ranges, *conditions)
        quotient, remainder = rule(facts, linear(dividend), linear(divisor))
        for point in points:
            expected = divmod(value(dividend, point), value(divisor, point))
            assert (value(quotient.expr(), point), value(remainder.expr(), point)) == expected


@pytest.mark.parametrize(
    ("written", "simplest"),
    [
        (x // 4 * 4 + x % 4, x),
        (x // n * n * 3 + x % n * 3, x * 3),
        (x // 4 % 3 * 4 + x % 4, x % 12),
    ],
)
def test_digits_recombine(written, simplest):
    facts, points = domain({x: WIDE, n: SIZES})
    assert recombine(facts, linear(written)).expr() is simplest
    assert all(value(written, point) == value(simplest, point) for point in points)


def random_index(rng, depth):
    if depth == 0 or rng.random() < 0.1:
        return rng.choice([x, y, r, x, y, r, n, Const(rng.randint(-6, 9))])
    a, b = random_index(rng, depth - 1), random_index(rng, depth - 1)
    divisor = rng.choice([2, 3, 4, 4, 6, 8, 12, -3, n, n + 1])
    match rng.randrange(12):
        case 0 | 1 | 2:
            return a * rng.choice([1, 2, 3, 4, 8, -4, n]) + b
        case 3:
            return rng.choice([a - b, a * b])
        case 4 | 5 | 6 | 7:
            return binary(rng.choice(["//", "//", "%", "%", "truncdiv", "truncmod"]), a, divisor)
        case 8:
            return a // divisor * divisor + rng.choice([a, b]) % divisor
        case 9:
            return select(random_condition(rng, depth - 1), a, b)
    return binary(rng.choice(["min", "max"]), a, b)


def random_condition(rng, depth):
    condition = binary(
        rng.choice(["<", "<", "<=", "==", "!="]),
        random_index(rng, depth),
        random_index(rng, depth // 2),
    )
    if rng.random() < 0.2:
        return binary(rng.choice(["and", "or"]), condition, negate(random_condition(rng, 1)))
    return condition


def random_domain(rng):
    starts = {var: rng.choice([0, 0, 0, -3, 2]) for var in (x, y, r)}
    ranges = {var: range(start, start + rng.randint(1, 5)) for var, start in starts.items()}
    conditions = [random_condition(rng, 1) for _ in range(rng.choice([0, 0, 1, 2]))]
    return domain(ranges | {n: range(1, 4)}, *conditions)


@pytest.mark.parametrize("seed", range(4))
def test_simplification_bounds_and_proofs_hold_at_every_point(seed):
    rng, decided = random.Random(seed), 0
    for _ in range(300):
        facts, points = random_domain(rng)
        index, condition = random_index(rng, 3), random_condition(rng, 2)
        simpler, plainer = facts.simplify(index), facts.simplify(condition)
        low, high = facts.tight_bounds(facts.form(index))
        proved, left = facts.nonnegative(linear(index)), facts.undecided([condition])
        decided += isinstance(plainer, Const)
        for point in rng.sample(points, min(len(points), 40)):
            assert low <= value(index, point) == value(simpler, point) <= high, (index, point)
            assert not proved or value(index, point) >= 0, (index, point)
            holds = value(condition, point)
            assert holds == value(plainer, point) == all(value(part, point) for part in left)
    assert decided > 50


def test_a_span_holds_every_value_of_its_loops():
    rng, found = random.Random(0), 0
    for _ in range(600):
        loops = {x: Const(rng.randint(1, 4)), y: rng.choice([Const(3), n, x + 1])}
        facts, points = domain({r: range(-2, 3), n: range(1, 4)})
        index = random_index(rng, 3)
        if ends := span(index, loops, facts.bind_all(loops.items())):
            found += 1
            for point in points:
                first, last = (value(end.expr(), point) for end in ends)
                assert all(first <= value(index, at) <= last for at in run(loops, point)), index
    assert found > 400


def run(loops, point):
    """Every iteration of a nest, as the values of all variables."""
    points = [point]
    for var, extent in loops.items():
        points = [at | {var: step} for at in points for step in range(value(extent, at))]
    return points


def random_nest(rng):
    """Loops, and indices like those that splitting and fusing leave."""
    loops = {var: rng.choice([*map(Const, (1, 2, 3, 4, 6)), n]) for var in (x, y, Var("z"))}
    parts, conditions = list(loops), []
    for _ in range(rng.randint(1, 3)):
        rng.shuffle(parts)
        size = rng.choice([1, 2, 3, 4, n, loops.get(parts[-1], 2)])
        if len(parts) > 1 and rng.random() < 0.6:
            parts[-2:] = [parts[-2] * size + parts[-1] + rng.choice([0, 0, 0, -1, r])]
        else:
            parts[-1:] = [parts[-1] // size, parts[-1] % size]
        if rng.random() < 0.4:
            conditions.append(
                rng.choice(
                    [parts[-1] < rng.randint(1, 7), parts[-1] >= 1, parts[-1] == 2, parts[-1] < n]
                )
            )
    return loops, parts[: rng.choice([2, 3, 6])], conditions


def visited(loops, indices, conditions, point):
    passing = (at for at in run(loops, point) if all(value(c, at) for c in conditions))
    return {tuple(value(index, at) for index in indices) for at in passing}


def test_a_footprint_visits_the_same_points():
    rng, boxes = random.Random(0), 0
    facts, points = domain({r: range(-1, 1), n: range(1, 4)})
    for _ in range(600):
        nest = random_nest(rng)
        plain = footprint(*nest, facts)
        boxes += plain.sides() is not None
        for point in points:
            assert visited(plain.loops, plain.indices, plain.conditions, point) == visited(
                *nest, point
            ), nest
    assert boxes > 150


def test_a_solution_holds_wherever_the_equations_do():
    rng, solved = random.Random(0), 0
    facts, points = domain({r: range(-1, 1), n: range(1, 4)})
    for _ in range(500):
        loops, indices, conditions = random_nest(rng)
        others = [index + rng.choice([0, 0, 0, 1, -2]) for index in indices]
        left = right = facts.bind_all(loops.items())
        for condition in conditions:
            left = left.assume(condition)
        values = solve(zip(indices, others, strict=True), loops, left, right)
        solved += bool(values)
        cells = {}
        for b in run(loops, point := rng.choice(points)):
            cells.setdefault(tuple(value(index, b) for index in others), []).append(b)
        for a in (at for at in run(loops, point) if all(value(c, at) for c in conditions)):
            for b in cells.get(tuple(value(index, a) for index in indices), ()):
                assert values is not None, (indices, others)
                assert all(value(atom, a) == value(v.expr(), b) for atom, v in values.items())
    assert solved > 250


def test_arithmetic_on_floats_has_no_stride():
    i = Var("i")
    assert stride_along(i.astype("float32") * 2.0, i) is None


def test_a_sum_that_wraps_does_not_change_what_its_node_means():
    zero = linear((x + 2**62) * 4 - x * 4).expr()
    assert zero is Const(0)
    assert linear(zero).const == 0
