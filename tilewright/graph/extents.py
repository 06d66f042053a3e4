"""Giving a kernel sizes of its own, so that it does not depend on how the model spells them."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from tilewright import te
from tilewright.te import Extern, Stage, Tensor
from tilewright.tir.expr import Buffer, Expr, Load, Var
from tilewright.tir.facts import is_index
from tilewright.tir.linear import Linear, linear, sort_key
from tilewright.tir.stmt import Stmt
from tilewright.tir.visit import expr_rewriter, free_vars, map_expressions, map_operands, rewrite


def name_extents(parameters: Sequence[Tensor]) -> tuple[list[Tensor], dict[Var, Expr]]:
    """Give the parameters' compound extents variables. Also says what every size stands for.

    Extents that differ by a number share one, as a padded length does with the length, so that
    the kernel can still prove its indices to be in range.
    """
    extents = dict.fromkeys(extent for p in parameters for extent in p.shape if extent.vars)
    families: dict[frozenset[tuple[Expr, int]], Expr] = {}
    for extent in sorted(extents, key=lambda extent: bool(extent.operands)):
        families.setdefault(frozenset(linear(extent).terms.items()), extent)
    compound = [extent for extent in families.values() if extent.operands]
    meanings = {Var(f"n{place}"): extent for place, extent in enumerate(compound)}
    rename = _renamer(meanings)

    new: dict[Buffer, Tensor] = {}
    used: set[Var] = set()
    relink = expr_rewriter(lambda e: Load(new[e.buffer], e.indices) if isinstance(e, Load) else e)
    for tensor in te.in_order(parameters):
        shape = list(map(rename, tensor.shape))
        used.update(*(extent.vars for extent in shape))
        if isinstance(tensor, Extern):
            new[tensor] = renamed = _renamed_extern(tensor, shape, new, rename)
            used.update(free_vars(renamed.body))
            continue
        if old := tensor.stage:
            reduced = {axis: rename(extent) for axis, extent in old.reduce_axes.items()}
            value = relink(rename(old.value) if meanings else old.value)
            used.update(value.vars.difference(old.axes, reduced))
            used.update(*(extent.vars for extent in reduced.values()))
            old = Stage(old.axes, value, old.op, reduced, old.tag, old.annotations)
        new[tensor] = Tensor(tensor.name, shape, tensor.dtype, old)
    sizes = {size: meanings.get(size, size) for size in sorted(used, key=sort_key)}
    return [new[parameter] for parameter in parameters], sizes


def _renamer(meanings: Mapping[Var, Expr]) -> Callable[[Expr], Expr]:
    """What writes a name in each sum whose sizes are just those of its meaning."""
    forms = {name: linear(extent) for name, extent in meanings.items()}
    sizes = frozenset().union(*(extent.vars for extent in meanings.values()))

    @cache
    def rename(expr: Expr) -> Expr:
        if expr.vars.isdisjoint(sizes):
            return expr
        if is_index(expr):
            own, rest = linear(expr).partition(lambda atom, _: atom.vars <= sizes)
            for name, form in forms.items():
                for sign in (1, -1):
                    if own.terms == (form * sign).terms:
                        others = map_operands(rest.expr(), rename)
                        change = Linear({name: 1}, -form.const) * sign + own.const
                        return (linear(others) + change).expr()
        return map_operands(expr, rename)

    return rename


def _renamed_extern(
    old: Extern, shape: list[Expr], new: Mapping[Buffer, Tensor], rename: Callable[[Expr], Expr]
) -> Extern:
    def write(result: Tensor) -> Stmt:
        return rewrite(
            old.body_on({**new, old: result}), lambda stmt: map_expressions(stmt, rename)
        )

    return Extern(old.name, shape, old.dtype, write, old.attrs)
