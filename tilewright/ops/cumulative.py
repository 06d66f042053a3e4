"""Running sums, products and the like."""

import math
from collections.abc import Callable
from functools import partial

from tilewright import te
from tilewright.ops.operator import Kind, operator
from tilewright.ops.procedure import Code, Script, each, procedure
from tilewright.ops.reduction import widened
from tilewright.script import tir as T
from tilewright.te import Tensor
from tilewright.tir.expr import Const, Expr, binary, select
from tilewright.tir.intrinsics import maths, maximum


def _log_add_exp(a: Expr, b: Expr) -> Expr:
    gap = select(a == b, 0, te.abs(a - b))  # equal infinities have no difference
    return maximum(a, b) + maths("log1p", te.exp(-gap))


# How each combines two values, and the value that it ignores.
_COMBINERS: dict[str, tuple[Callable[[Expr, Expr], Expr], float]] = {
    "sum": (partial(binary, "+"), 0),
    "product": (partial(binary, "*"), 1),
    "log_sum_exp": (_log_add_exp, -math.inf),
}


@T.macro
def _line(
    x: Script, out: Script, combine: Script, start: Script, exclusive: bool, reverse: bool,
    i: Script, j: Script,
) -> None:  # fmt: skip
    total = start
    for step in range(x.shape[1]):
        k = x.shape[1] - 1 - step if reverse else step
        if exclusive:
            out[i, k, j] = total
        total = combine(total, widened(x[i, k, j]))
        if not exclusive:
            out[i, k, j] = total


@operator(Kind.PROCEDURE)
def cumulative(x: Tensor, *, combiner: str, exclusive: bool, reverse: bool) -> Tensor:
    """Combine the cells along the middle one of three axes, in order, keeping each result."""
    combine, neutral = _COMBINERS[combiner]
    start = widened(Const(neutral, x.dtype))

    def code(out: Tensor) -> Code:
        line = partial(_line, x, out, combine, start, exclusive, reverse)
        return each("line", [x.shape[0], x.shape[2]], line)

    return procedure("cumulative", x.shape, x.dtype, code)
