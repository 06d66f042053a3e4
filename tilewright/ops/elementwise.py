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
from tilewright.tir.expr import Const, Expr, ExprLike
from tilewright.tir.folding import as_expr, binary, negate, select
from tilewright.tir.intrinsics import (
    MATHS,
    all_of,
    any_of,
    maths,
    maximum,
    minimum,
    polynomial,
    reinterpret,
)

# A fit of P such that 1 / P(x)^16 is the normal distribution's share above x, to within 1e-6.
_NORMAL_TAIL = (
    1.0442737, 0.052077726, 0.022056567, 0.0034788614,
    -2.9364566e-05, 9.250466e-05, -6.1750943e-06, 1.2658678e-06,
)  # fmt: skip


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
        x, y = (each.astype(dtypes.common(base.dtype, "float32")) for each in (base, exponent))
        if dtypes.is_float(exponent.dtype):
            return maths("pow", x, y).astype(base.dtype)
        size = maths("pow", te.abs(x), y)  # as a float, a large exponent is never odd
        return select(exponent & 1 == 1, maths("copysign", size, x), size).astype(base.dtype)
    if dtypes.is_float(exponent.dtype):
        return maths("pow", base.astype("float64"), exponent.astype("float64")).astype(base.dtype)
    # From 64 on only 0, 1 and -1 do not overflow, and their powers hang on the lowest bit alone.
    count = select(all_of([exponent >= 0, exponent < 64]), exponent, (exponent & 1) + 62)
    result, square = as_expr(1, base.dtype), base
    for bit in range(6):
        result, square = select(count >> bit & 1 == 1, result * square, result), square * square
    return select(any_of([exponent >= 0, base == 1, base + 1 == 0]), result, Const(0, base.dtype))


def _half_power(x: Expr) -> Expr:
    """A square root, but for the signs that a power gives to -0 and to minus infinity."""
    return te.abs(select(x == -math.inf, x, te.sqrt(x)))


def _floor_mod(a: Expr, b: Expr) -> Expr:
    """The result has the sign of `b`, even when it is zero."""
    return maths("copysign", a % b, b) if dtypes.is_float(a.dtype) else a % b


def _repeated_product(x: Expr, *, count: int) -> Expr:
    return x if count == 1 else _repeated_product(x, count=count - 1) * x


def _cast(x: Expr, *, dtype: str) -> Expr:
    return x != Const(0, x.dtype) if dtype == dtypes.BOOL else x.astype(dtype)


def _sign(x: Expr) -> Expr:
    return select(x > 0, Const(1, x.dtype), select(x < 0, Const(-1, x.dtype), te.abs(x)))


def _gelu(x: Expr, *, approximate: bool) -> Expr:
    """Written so that the small results of negative cells do not come from a cancellation."""
    if approximate:
        return x / (te.exp((x + x * x * x * 0.044715) * -math.sqrt(8 / math.pi)) + 1)
    if x.dtype == "float64":
        return x * 0.5 * (te.erf(x * math.sqrt(0.5)) + 1)
    power = polynomial(te.abs(x), _NORMAL_TAIL)
    for _ in range(4):
        power = power * power
    return x * select(x < 0, 1 / power, 1 - 1 / power)


def leaky_relu_of(x: Expr, slope: ExprLike) -> Expr:
    return select(x < 0, x * slope, x)


def elu_of(x: Expr, alpha: ExprLike) -> Expr:
    return select(x < 0, (te.exp(x) - 1) * alpha, x)


def hard_sigmoid_of(x: Expr, alpha: float, beta: float) -> Expr:
    return minimum(maximum(x * alpha + beta, 0), 1)


def softplus_of(x: Expr) -> Expr:
    return maximum(x, 0) + maths("log1p", te.exp(-te.abs(x)))  # exp cannot overflow


copy = elementwise("copy", lambda x: x)
cast = elementwise("cast", _cast)
where = elementwise("where", select, alike=slice(1, None))

add = elementwise("add", partial(binary, "+"))
# The same sum, in a form that takes no product into one instruction with it.
add_rounded = elementwise("add", lambda a, b: a - -b)
subtract = elementwise("subtract", partial(binary, "-"))
multiply = elementwise("multiply", partial(binary, "*"))
divide = elementwise("divide", _divide)  # integers round toward zero
floor_mod = elementwise("floor_mod", _floor_mod)
trunc_mod = elementwise("trunc_mod", partial(binary, "truncmod"))
smaller = elementwise("min", minimum)
larger = elementwise("max", maximum)
power = elementwise("power", _power, alike=slice(1))
half_power = elementwise("power", _half_power)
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
shift_left = elementwise("shift", partial(binary, "<<"))
shift_right = elementwise("shift", partial(binary, ">>"))
bit_cast = elementwise("bit_cast", lambda x, *, dtype: reinterpret(x, dtype))

relu = elementwise("relu", lambda x: maximum(x, 0))
leaky_relu = elementwise("leaky_relu", leaky_relu_of)
elu = elementwise("elu", elu_of)
sigmoid = elementwise("sigmoid", te.sigmoid)
hard_sigmoid = elementwise("hard_sigmoid", hard_sigmoid_of)
softplus = elementwise("softplus", softplus_of)
gelu = elementwise("gelu", _gelu)
