"""The exact set of points that a loop nest visits, as the plainest nest that visits the same.

Each rewrite here keeps that set. Together they undo splits and fusions, so that a tile comes out
as a box, whatever loops it was cut into.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.tir.analyzer import Analyzer
from tilewright.tir.division import divide
from tilewright.tir.expr import ONE, ZERO, Binary, Const, Expr, Var
from tilewright.tir.facts import is_index, slack
from tilewright.tir.linear import Linear, constant, factors, linear, monomial
from tilewright.tir.solve import solve, solved_vars
from tilewright.tir.stmt import For
from tilewright.tir.visit import substitute


@dataclass(slots=True, eq=False)
class Footprint:
    """The values of `indices` as the `loops` run over their extents, where `conditions` hold."""

    loops: dict[Var, Expr]
    indices: tuple[Expr, ...]
    conditions: tuple[Expr, ...]

    def inside(self, analyzer: Analyzer) -> Analyzer:
        analyzer = analyzer.bind_all(self.loops.items())
        for condition in self.conditions:
            analyzer = analyzer.assume(condition)
        return analyzer

    def substituted(self, loops: dict[Var, Expr], values: Mapping[Var, Expr]) -> "Footprint":
        """The same expressions over other loops."""
        return Footprint(
            {var: substitute(extent, values) for var, extent in loops.items()},
            tuple(substitute(index, values) for index in self.indices),
            tuple(substitute(condition, values) for condition in self.conditions),
        )

    def sides(self) -> list[Var | None] | None:
        """For a box, the loop that steps along each index, or None for one that stays fixed."""
        sides: list[Var | None] = []
        for index in self.indices:
            moving = [(a, c) for a, c in linear(index).terms.items() if a.vars & self.loops.keys()]
            match moving:
                case []:
                    sides.append(None)
                case [(Var() as var, 1)] if var not in set(sides):
                    sides.append(var)
                case _:
                    return None
        return sides if self.loops.keys() <= set(sides) else None

    def spans(self, position: int, extent: Expr, analyzer: Analyzer) -> bool:
        """Whether one index takes every value below `extent`, whatever the others are."""
        index = self.indices[position]
        if not isinstance(index, Var) or index not in self.loops:
            return index is ZERO and extent is ONE
        others = (*self.indices[:position], *self.indices[position + 1 :], *self.conditions)
        return analyzer.equal(self.loops[index], extent) and not any(
            index in other.vars for other in (*others, *self.loops.values())
        )

    def is_whole(self, shape: Sequence[Expr], analyzer: Analyzer) -> bool:
        """Whether this is every point of `shape`."""
        return (
            not self.conditions
            and self.sides() is not None
            and all(self.spans(axis, extent, analyzer) for axis, extent in enumerate(shape))
        )

    def holds(self, point: Sequence[Expr], outside: Analyzer, there: Analyzer) -> bool:
        """Whether `point` is in the set wherever the facts `there` hold."""
        if not all(map(is_index, (*point, *self.indices))):
            return False
        inside = self.inside(outside)
        values = solve(zip(self.indices, point, strict=True), self.loops, inside, there)
        if values is None:
            return False
        witness = dict.fromkeys(self.loops, ZERO) | solved_vars(values, self.loops, inside)
        at = self.substituted(self.loops, witness)
        return (
            all(
                there.within(there.form(witness[var]), there.form(at.loops[var])) for var in witness
            )
            and all(map(there.equal, at.indices, point))
            and not there.undecided(at.conditions)
        )


def extents_of(loops: Iterable[For]) -> dict[Var, Expr]:
    return {loop.var: loop.extent for loop in loops}


def footprint(
    loops: Mapping[Var, Expr],
    indices: Sequence[Expr],
    conditions: Sequence[Expr],
    analyzer: Analyzer,
) -> Footprint:
    """The plainest nest that visits the same points. `analyzer` holds the facts outside `loops`."""
    nest = _simplified(Footprint(dict(loops), tuple(indices), tuple(conditions)), analyzer)
    nest = _with_fixed_extents(nest, analyzer)
    changed = False
    while simpler := (
        _without_unused(nest, analyzer)
        or _tightened(nest, analyzer)
        or _pinned(nest, analyzer)
        or _shifted(nest, analyzer)
        or _merged(nest, analyzer)
        or _unfused(nest, analyzer)
    ):
        nest, changed = simpler, True
    return _simplified(nest, analyzer) if changed else nest


def _simplified(nest: Footprint, analyzer: Analyzer) -> Footprint:
    inside = analyzer.bind_all(nest.loops.items())
    indices = tuple(map(inside.simplify, nest.indices))
    return Footprint(nest.loops, indices, tuple(inside.undecided(nest.conditions)))


def _with_fixed_extents(nest: Footprint, analyzer: Analyzer) -> Footprint:
    """for x in range(f(y))   ->   for x in range(most): if x < f(y)"""
    loops, guards = dict(nest.loops), []
    for var, extent in nest.loops.items():
        if not extent.vars.isdisjoint(loops):
            most = analyzer.bind_all(loops.items()).bounds(extent)[1]
            if isinstance(most, int):
                loops[var] = Const(most)
                guards.append(var < extent)
    return Footprint(loops, nest.indices, (*guards, *nest.conditions))


def _free_loops(nest: Footprint) -> list[Var]:
    """The loops whose extents are tied to no other loop's, either way."""
    tied = {var for extent in nest.loops.values() for var in extent.vars if var in nest.loops}
    return [v for v, extent in nest.loops.items() if v not in tied and tied.isdisjoint(extent.vars)]


def _without(nest: Footprint, gone: Sequence[Var], guards: Iterable[Expr] = ()) -> Footprint:
    """The nest with these loops at their first iterations."""
    loops = {var: extent for var, extent in nest.loops.items() if var not in set(gone)}
    nest = nest.substituted(loops, dict.fromkeys(gone, ZERO))
    return Footprint(nest.loops, nest.indices, (*guards, *nest.conditions))


def _without_unused(nest: Footprint, analyzer: Analyzer) -> Footprint | None:
    """Drop loops that no index uses, if their first iterations pass whenever any does."""
    used = {var for index in nest.indices for var in index.vars}
    unused = [
        var
        for var in _free_loops(nest)
        if var not in used
        and all(only_bounds_above(part, var, analyzer) for part in nest.conditions)
    ]
    if not unused:
        return None
    return _without(nest, unused, analyzer.undecided(nest.loops[var] > 0 for var in unused))


def only_bounds_above(condition: Expr, var: Var, analyzer: Analyzer) -> bool:
    """Whether `condition` holds for `var == 0` if it holds for any `var >= 0`."""
    if var not in condition.vars:
        return True
    room = slack(condition)
    return room is not None and all(
        c < 0 and _grows_from_zero(atom, var, analyzer)
        for atom, c in room.terms.items()
        if var in atom.vars
    )


def _grows_from_zero(atom: Expr, var: Var, analyzer: Analyzer) -> bool:
    """Whether `atom` is least where `var` is 0, as the digits of a fused loop are."""
    if not isinstance(atom, Binary):
        return atom is var
    if atom.op == "*":
        return all(
            part is var or (var not in part.vars and analyzer.nonnegative(linear(part)))
            for part in factors(atom)
        )
    if atom.op not in ("//", "%") or not isinstance(atom.b, Const) or atom.b.value <= 0:
        return False
    inner = linear(atom.a)
    if atom.op == "%" and (inner.const or any(part.vars != {var} for part in inner.terms)):
        return False
    return all(
        c > 0 and _grows_from_zero(a, var, analyzer)
        for a, c in inner.terms.items()
        if var in a.vars
    )


def _tightened(nest: Footprint, analyzer: Analyzer) -> Footprint | None:
    """for x in range(n): if x < m   ->   for x in range(m)        when m <= n"""
    for condition in nest.conditions:
        if (room := slack(condition)) is None:
            continue
        moving, limit = room.partition(lambda atom, _: not atom.vars.isdisjoint(nest.loops))
        match list(moving.terms.items()):
            case [(Var() as var, coefficient)] if coefficient < 0 and var in set(_free_loops(nest)):
                extent = divide(analyzer, limit, constant(-coefficient))[0] + 1
                if analyzer.nonnegative(extent) and analyzer.nonnegative(
                    linear(nest.loops[var]) - extent
                ):
                    rest = tuple(other for other in nest.conditions if other is not condition)
                    tighter = Footprint(nest.loops | {var: extent.expr()}, nest.indices, rest)
                    return _simplified(tighter, analyzer)
    return None


def _pinned(nest: Footprint, analyzer: Analyzer) -> Footprint | None:
    """for x in range(n): if x == c: S(x)   ->   if c < n: S(c)"""
    for condition in nest.conditions:
        match condition:
            case Binary("==", Var() as var, Const() as at) if var in set(_free_loops(nest)):
                loops = {other: n for other, n in nest.loops.items() if other is not var}
                in_range = (at >= 0, at < nest.loops[var])
                guarded = Footprint(loops, nest.indices, (*in_range, *nest.conditions))
                return _simplified(guarded.substituted(loops, {var: at}), analyzer)
    return None


def _shifted(nest: Footprint, analyzer: Analyzer) -> Footprint | None:
    """for x in range(n): if c <= x: S(x)   ->   for x in range(n - c): S(x + c)"""
    for room in filter(None, map(slack, nest.conditions)):
        match list(room.terms.items()):
            case [(Var() as var, 1)] if room.const < 0 and var in set(_free_loops(nest)):
                shorter = nest.loops | {var: (linear(nest.loops[var]) + room.const).expr()}
                return _simplified(nest.substituted(shorter, {var: var - room.const}), analyzer)
    return None


def _sums(nest: Footprint) -> Iterator[Linear]:
    """Every sum in the nest's expressions, at any depth."""
    pending = [*map(linear, nest.indices), *(slack(c) or linear(c) for c in nest.conditions)]
    while pending:
        yield (form := pending.pop())
        for atom in form.terms:
            if atom.operands and _stepping(atom, nest) is None:
                moving = (part for part in atom.operands if not part.vars.isdisjoint(nest.loops))
                pending += map(linear, moving)


def _stepping(atom: Expr, nest: Footprint) -> tuple[Var, Linear] | None:
    """`(x, stride)` if `atom` is a loop's variable times a stride that does not move."""
    if isinstance(atom, Var):
        return (atom, constant(1)) if atom in nest.loops else None
    moving = [part for part in factors(atom) if not part.vars.isdisjoint(nest.loops)]
    if len(moving) != 1 or not isinstance(moving[0], Var):
        return None
    return moving[0], linear(monomial([part for part in factors(atom) if part is not moving[0]]))


def _merged(nest: Footprint, analyzer: Analyzer) -> Footprint | None:
    """x * m + y   ->   y, with a longer range, if they never appear apart and leave no gaps."""
    strides: dict[Var, dict[int, Linear]] = {var: {} for var in _free_loops(nest)}
    for place, form in enumerate(_sums(nest)):
        for atom, coefficient in form.terms.items():
            if (step := _stepping(atom, nest)) and step[0] in strides:
                known = strides[step[0]]
                known[place] = known.get(place, constant(0)).plus(step[1], coefficient)
    pairs = [
        (x, y)
        for x in reversed(strides)
        for y in reversed(strides)
        if x is not y and strides[x] and strides[x].keys() == strides[y].keys()
    ]
    for overlapping in (False, True):
        for x, y in pairs:
            outer, inner = linear(nest.loops[x]), linear(nest.loops[y])
            first = next(iter(strides[x]))
            m = inner
            if overlapping:
                m = constant(strides[x][first].const // (strides[y][first].const or 1))
            if not all(strides[x][at].same(stride * m) for at, stride in strides[y].items()):
                continue
            if analyzer.nonnegative(m) and analyzer.nonnegative(inner - m):
                guards = analyzer.undecided([nest.loops[x] > 0]) if overlapping else []
                longer = nest.loops | {y: ((outer - 1) * m + inner).expr()}
                return _without(Footprint(longer, nest.indices, nest.conditions), [x], guards)
    return None


def _unfused(nest: Footprint, analyzer: Analyzer) -> Footprint | None:
    """f // d, f % d   ->   x, y        when d divides the extent of f"""
    free = set(_free_loops(nest))
    for form in _sums(nest):
        for atom in form.terms:
            match atom:
                case Binary("//" | "%", Var() as f, d) if f in free and not d.vars & set(
                    nest.loops
                ):
                    count, rest = divide(analyzer, linear(nest.loops[f]), linear(d))
                    if rest.terms or rest.const or not analyzer.nonnegative(linear(d)):
                        continue
                    x, y = Var(f.name), Var(f.name)
                    loops: dict[Var, Expr] = {}
                    for var, extent in nest.loops.items():
                        loops |= {x: count.expr(), y: d} if var is f else {var: extent}
                    return _simplified(nest.substituted(loops, {f: x * d + y}), analyzer)
    return None
