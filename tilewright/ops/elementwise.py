"""Operators that compute each cell from the operands' cells at the same place."""

import math
from collections.abc import Callable
from functools import partial

from tilewright import te
from tilewright.errors import ModelError
from tilewright.ops.operator import Kind, Operator, stage
from tilewright.ops.sizes import broadcast_indices, broadcast_shape
from tilewright.te import Tensor
from tilewright.tir import dtypes
from tilewright.tir.expr import Const, Expr, binary, negate, select
from tilewright.tir.intrinsics import MATHS, maths, maximum, minimum


def elementwise(name: str, cell: Callable[..., Expr], alike: slice = slice(None)) -> Operator:
    """The operator that applies `cell` at each place. The operands in `alike` share a dtype."""

    def define(*operands: Tensor, **attrs: object) -> Tensor:
        if len(found := {operand.dtype for operand in operands[alike]}) > 1:
            raise ModelError(f"the operands of {name} mix {' and '.join(sorted(found))}")
        return stage(
            name,
            broadcast_shape(*(operand.shape for operand in operands)),
            lambda *at: cell(*(x[broadcast_indices(x.shape, at)] for x in operands), **attrs),
        )

    return Operator(name, Kind.ELEMENTWISE, define)


def _divide(a: Expr, b: Expr) -> Expr:
    return a / b if dtypes.is_float(a.dtype) else binary("truncdiv", a, b)


def _power(base: Expr, exponent: Expr) -> Expr:
    if dtypes.is_float(base.dtype):
        return maths("pow", base, exponent.astype(base.dtype))
    return maths("pow", base.astype("float64"), exponent.astype("float64")).astype(base.dtype)


def _repeated_product(x: Expr, *, count: int) -> Expr:
    return x if count == 1 else _repeated_product(x, count=count - 1) * x


def _cast(x: Expr, *, dtype: str) -> Expr:
    return x != Const(0, x.dtype) if dtype == dtypes.BOOL else x.astype(dtype)


def _sign(x: Expr) -> Expr:
    return select(x > 0, Const(1, x.dtype), select(x < 0, Const(-1, x.dtype), x))


def _gelu(x: Expr, *, approximate: bool) -> Expr:
    if approximate:
        return x * 0.5 * (te.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (te.erf(x * math.sqrt(0.5)) + 1)


def _hard_sigmoid(x: Expr, *, alpha: float, beta: float) -> Expr:
    return minimum(maximum(x * alpha + beta, 0), 1)


def _softplus(x: Expr) -> Expr:
    return maximum(x, 0) + maths("log1p", te.exp(-te.abs(x)))  # exp cannot overflow


copy = elementwise("copy", lambda x: x)
cast = elementwise("cast", _cast)
where = elementwise("where", select, alike=slice(1, None))

add = elementwise("add", partial(binary, "+"))
subtract = elementwise("subtract", partial(binary, "-"))
multiply = elementwise("multiply", partial(binary, "*"))
divide = elementwise("divide", _divide)  # integers round toward zero
floor_mod = elementwise("floor_mod", partial(binary, "%"))
trunc_mod = elementwise("trunc_mod", partial(binary, "truncmod"))
smaller = elementwise("min", minimum)
larger = elementwise("max", maximum)
power = elementwise("power", _power, alike=slice(1))
repeated_product = elementwise("power", _repeated_product)
negative = elementwise("negative", lambda x: -x)
reciprocal = elementwise("reciprocal", lambda x: _divide(Const(1, x.dtype), x))
sign = elementwise("sign", _sign)
FUNCTIONS = {op: elementwise(op, partial(maths, op)) for op, arity in MATHS.items() if arity == 1}

equal = elementwise("equal", partial(binary, "=="))
less = elementwise("less", partial(binary, "<"))
less_equal = elementwise("less_equal", partial(binary, "<="))
is_nan = elementwise("is_nan", te.isnan)
logical_not = elementwise("not", negate)
bit_and = elementwise("and", partial(binary, "&"))
bit_or = elementwise("or", partial(binary, "|"))
bit_xor = elementwise("xor", partial(binary, "^"))
bit_not = elementwise("not", lambda x: ~x)

relu = elementwise("relu", lambda x: maximum(x, 0))
leaky_relu = elementwise("leaky_relu", lambda x, slope: select(x < 0, x * slope, x))
elu = elementwise("elu", lambda x, alpha: select(x < 0, (te.exp(x) - 1) * alpha, x))
sigmoid = elementwise("sigmoid", te.sigmoid)
hard_sigmoid = elementwise("hard_sigmoid", _hard_sigmoid)
softplus = elementwise("softplus", _softplus)
gelu = elementwise("gelu", _gelu)
