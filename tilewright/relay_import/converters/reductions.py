"""Reductions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from tilewright.graph.ir import Value, apply
from tilewright.graph.layout import reshaped
from tilewright.ops import elementwise as ew
from tilewright.ops import reduction
from tilewright.relay_import.arithmetic import (
    absolute,
    add,
    converted,
    exp,
    log,
    reduce_max,
    reduce_sum,
    sqrt,
    square,
    subtract,
)
from tilewright.relay_import.converters.elementwise import is_inf
from tilewright.relay_import.operands import axes_in, integers_of
from tilewright.relay_import.registry import converts
from tilewright.tir import dtypes

Reducer: TypeAlias = Callable[..., Value]  # takes a value, and `axes` by keyword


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
