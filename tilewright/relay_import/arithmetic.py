"""Converters of elementwise operators and reductions."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from tilewright.graph.ir import Value, apply, constant, scalar
from tilewright.graph.layout import reshaped
from tilewright.ops import elementwise as ew
from tilewright.ops import reduction
from tilewright.ops.operator import Operator
from tilewright.relay_import.files import dtype_of
from tilewright.relay_import.registry import axes_in, axis_in, converts, integers_of
from tilewright.tir import dtypes

Reducer: TypeAlias = Callable[..., Value]  # takes a value, and `axes` by keyword

_FUNCTIONS = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Round Sin Sinh"
UNARY = {name: ew.FUNCTIONS[name.lower()] for name in f"{_FUNCTIONS} Sqrt Tan Tanh".split()} | {
    "BitwiseNot": ew.bit_not, "IsNaN": ew.is_nan, "Neg": ew.negative, "Not": ew.logical_not,
    "Reciprocal": ew.reciprocal, "Relu": ew.relu, "Sigmoid": ew.sigmoid, "Sign": ew.sign,
    "Softplus": ew.softplus,
}  # fmt: skip
BINARY = {
    "Add": ew.add, "Sub": ew.subtract, "Mul": ew.multiply, "Div": ew.divide, "Equal": ew.equal,
    "Less": ew.less, "LessOrEqual": ew.less_equal, "And": ew.bit_and, "Or": ew.bit_or,
    "Xor": ew.bit_xor, "BitwiseAnd": ew.bit_and, "BitwiseOr": ew.bit_or, "BitwiseXor": ew.bit_xor,
    "PRelu": ew.leaky_relu,
}  # fmt: skip

exp, log, sqrt, tanh, absolute = (
    partial(apply, ew.FUNCTIONS[name]) for name in ("exp", "log", "sqrt", "tanh", "abs")
)
add, subtract, multiply, divide = (
    partial(apply, op) for op in (ew.add, ew.subtract, ew.multiply, ew.divide)
)
square = partial(apply, ew.repeated_product, count=2)
reduce_sum, reduce_max = partial(apply, reduction.reduce_sum), partial(apply, reduction.reduce_max)


def _unary(op: Operator) -> Callable[[Value], Value]:
    return lambda x: apply(op, x)


def _binary(op: Operator) -> Callable[[Value, Value], Value]:
    return lambda a, b: apply(op, a, b)


def _variadic(op: Operator) -> Callable[..., Value]:
    return lambda *operands: reduce(_binary(op), operands)


for _table, _converter in (
    (UNARY, _unary),
    (BINARY, _binary),
    ({"Sum": ew.add, "Min": ew.smaller, "Max": ew.larger}, _variadic),
):
    for _name, _op in _table.items():
        converts(_name)(_converter(_op))

converts("Greater")(lambda a, b: apply(ew.less, b, a))
converts("GreaterOrEqual")(lambda a, b: apply(ew.less_equal, b, a))
converts("Where")(lambda condition, a, b: apply(ew.where, condition, a, b))
converts("Mean")(lambda *operands: divide(reduce(add, operands), len(operands)))
converts("Softsign")(lambda x: divide(x, add(absolute(x), 1)))
converts("Mish")(lambda x: multiply(x, tanh(apply(ew.softplus, x))))
converts("HardSwish")(lambda x: multiply(x, apply(ew.hard_sigmoid, x, alpha=1 / 6, beta=0.5)))
converts("LeakyRelu")(lambda x, *, alpha=0.01: apply(ew.leaky_relu, x, alpha))
converts("Elu")(lambda x, *, alpha=1.0: apply(ew.elu, x, alpha))
converts("Swish")(lambda x, *, alpha=1.0: multiply(x, apply(ew.sigmoid, multiply(x, alpha))))


@converts("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return apply(ew.hard_sigmoid, x, alpha=alpha, beta=beta)


@converts("Selu")
def selu(
    x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return multiply(apply(ew.elu, x, alpha), gamma)


@converts("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return apply(ew.gelu, x, approximate=approximate == "tanh")


@converts("Pow")
def power(base: Value, exponent: Value) -> Value:
    if scalar(exponent) in (1, 2, 3, 4) and exponent.ndim <= base.ndim:
        return apply(ew.repeated_product, base, count=int(scalar(exponent)))
    return apply(ew.power, base, exponent)


@converts("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return apply(ew.trunc_mod if fmod else ew.floor_mod, a, b)


@converts("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    # Nothing equals NaN, so that stands for an infinity that is not wanted.
    low = apply(ew.equal, x, -math.inf if detect_negative else math.nan)
    return apply(ew.bit_or, low, apply(ew.equal, x, math.inf if detect_positive else math.nan))


@converts("Clip", since=11)  # the bounds became inputs
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = apply(ew.larger, x, low) if low else x
    return apply(ew.smaller, x, high) if high else x


@converts("Clip")
def clip_6(x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    largest = float(np.finfo(x.dtype).max)
    bounds = (-largest if min is None else min, largest if max is None else max)
    return clip(x, *(constant(bound, x.dtype) for bound in bounds))


def converted(x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else apply(ew.cast, x, dtype=dtype)


@converts("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, dtype_of(to))  # the other attributes are for 8-bit floats


@converts("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, like.dtype)


@converts("CumSum")
def cumsum(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    along = axis_in(x.ndim, *integers_of(axis, "the axis"))
    return apply(reduction.cumsum, x, axis=along, exclusive=bool(exclusive), reverse=bool(reverse))


def log_sum_exp(x: Value, *, axes: Sequence[int]) -> Value:
    peak = reduce_max(x, axes=axes)
    if dtypes.is_float(x.dtype):  # an infinite peak, taken from itself, would give NaN
        peak = apply(ew.where, is_inf(peak), 0, peak)
    return converted(add(log(reduce_sum(exp(subtract(x, peak)), axes=axes)), peak), x.dtype)


REDUCERS: dict[str, Reducer] = {
    "ReduceSum": reduce_sum,
    "ReduceMax": reduce_max,
    "ReduceMin": partial(apply, reduction.reduce_min),
    "ReduceProd": partial(apply, reduction.reduce_prod),
    "ReduceMean": partial(apply, reduction.mean),
    "ReduceSumSquare": lambda x, axes: reduce_sum(square(x), axes=axes),
    "ReduceL1": lambda x, axes: reduce_sum(absolute(x), axes=axes),
    "ReduceL2": lambda x, axes: converted(sqrt(reduce_sum(square(x), axes=axes)), x.dtype),
    "ReduceLogSum": lambda x, axes: converted(log(reduce_sum(x, axes=axes)), x.dtype),
    "ReduceLogSumExp": log_sum_exp,
}


def _register_reduction(name: str, reducer: Reducer) -> None:
    def along(x: Value, axes: Sequence[int], keepdims: int) -> Value:
        axes = axes_in(x.ndim, axes)
        result = reducer(x, axes=axes)
        rest = tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes)
        return result if keepdims else reshaped(result, rest)

    @converts(name)
    def with_attribute(x: Value, *, axes: Sequence[int] = (), keepdims: int = 1) -> Value:
        return along(x, axes or range(x.ndim), keepdims)

    @converts(name, since=13 if name == "ReduceSum" else 18)
    def with_input(
        x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        given = integers_of(axes, "the axes") if axes else []
        return along(x, given if given or noop_with_empty_axes else range(x.ndim), keepdims)


for _name, _reducer in REDUCERS.items():
    _register_reduction(_name, _reducer)
