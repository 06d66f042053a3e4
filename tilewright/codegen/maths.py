"""`exp`, `erf` and `tanh` of float32 as plain arithmetic, which vectorizes.

The coefficients are minimax fits of relative error. Each result is within 5e-7 of the true
value, relatively, and keeps NaN, the infinities and the sign of zero.
"""

import math
from collections.abc import Callable, Sequence

from tilewright.target import Target
from tilewright.tir import Const, Expr, dtypes
from tilewright.tir.expr import cast, select
from tilewright.tir.intrinsics import call_llvm, maths, minimum, reinterpret

_EXP = (1.0, 1.0, 0.49999994, 0.16666521, 0.04166839, 0.008368736, 0.0013814559)
_LN2_HIGH = 0.693359375  # has few enough bits that its multiples are exact
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_EXP_IS_ZERO, _EXP_IS_INFINITE = -104.0, 89.0

_ERF = (
    (1.1283791, 0.1904074, 0.05274885, 0.0037656582, 0.00028488392, 2.0500834e-06),
    (1.0, 0.5020769, 0.1141095, 0.014969299, 0.001162546, 3.8091737e-05),
)
_TANH = (
    (1.0, 0.13381024, 0.0034955868, 2.060906e-05, 1.33546365e-08),
    (1.0, 0.4671434, 0.025876977, 0.00032856327, 7.7765475e-07),
)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total: Expr = Const(coefficients[-1], "float32")
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def exp(x: Expr, target: Target) -> Expr:
    """2^n * e^r, where n is the integer nearest x / ln 2."""
    # Underflowing on the way to zero is slow on some CPUs, and masked softmax rows do it a lot.
    vanishes = x < _EXP_IS_ZERO
    x = minimum(select(vanishes, 0.0, x), _EXP_IS_INFINITE)
    shifted = x * (1 / math.log(2)) + _ROUNDER
    n = shifted - _ROUNDER
    r = n * (_LN2_HIGH - math.log(2)) + (n * -_LN2_HIGH + x)
    power = _polynomial(r, _EXP)
    if "avx512f" in target.features and x.dtype == "float32x16":
        every_lane, usual_rounding = Const(-1, "int16"), Const(4, "int32")
        operands = power, n, power, every_lane, usual_rounding
        return select(
            vanishes, 0.0, call_llvm(x.dtype, "llvm.x86.avx512.mask.scalef.ps.512", *operands)
        )
    # 2^n is applied in two halves, since it may lie outside float32 while the result does not.
    integer = dtypes.with_lanes("int32", dtypes.lanes(x.dtype))
    biased = reinterpret(shifted, integer) - (0x4B400000 - 2 * 127)
    half = biased >> 1
    first, second = (reinterpret(part << 23, x.dtype) for part in (half, biased - half))
    return select(vanishes, 0.0, power * first * second)


def _saturating(x: Expr, fit: tuple[Sequence[float], Sequence[float]], limit: float) -> Expr:
    """An odd function that is x * P(x^2) / Q(x^2) up to `limit`, and 1 from there on."""
    square = x * x
    ratio = x * _polynomial(square, fit[0]) / _polynomial(square, fit[1])
    size = select(square >= limit**2, 1.0, minimum(maths("abs", ratio), 1.0))
    return maths("copysign", size, x)


_INLINE: dict[str, Callable[[Expr, Target], Expr]] = {
    "exp": exp,
    "erf": lambda x, _: _saturating(x, _ERF, 3.92),
    "tanh": lambda x, _: _saturating(x, _TANH, 9.0),
}


def inline_form(op: str, operands: Sequence[Expr], target: Target) -> Expr | None:
    """The same function in simpler terms, if it has such a form at this dtype."""
    dtype = operands[0].dtype
    if dtypes.bits(dtype) == 16:
        return cast(maths(op, *(cast(x, "float32") for x in operands)), dtype)
    if op in _INLINE and dtypes.bits(dtype) == 32:
        return _INLINE[op](operands[0], target)
    return None
