"""Normalizations."""

from collections.abc import Callable

from tilewright.errors import ModelError
from tilewright.graph.ir import Value, apply, constant, scalar
from tilewright.graph.layout import reshaped, transposed
from tilewright.ops import movement, reduction
from tilewright.ops.sizes import cell_count, simplify
from tilewright.relay_import.arithmetic import (
    add,
    converted,
    divide,
    exp,
    log,
    multiply,
    reduce_max,
    reduce_sum,
    sqrt,
    square,
    subtract,
)
from tilewright.relay_import.converters.movement import flatten
from tilewright.relay_import.files import dtype_of
from tilewright.relay_import.operands import axis_in
from tilewright.relay_import.registry import converts
from tilewright.tir import dtypes
from tilewright.tir.expr import ONE, Const


def _softmax(x: Value) -> Value:
    return apply(reduction.softmax, x, axes=(x.ndim - 1,))


def _log_softmax(x: Value) -> Value:
    shifted = subtract(x, reduce_max(x, axes=(x.ndim - 1,)))
    return subtract(shifted, log(reduce_sum(exp(shifted), axes=(x.ndim - 1,))))


def _register_softmax(name: str, on_rows: Callable[[Value], Value]) -> None:
    @converts(name, since=13)  # along one axis
    def along_axis(x: Value, *, axis: int = -1) -> Value:
        swap, axis = list(range(x.ndim)), axis_in(x.ndim, axis)
        swap[axis], swap[-1] = swap[-1], axis
        return transposed(on_rows(transposed(x, swap)), swap)

    @converts(name)
    def from_axis_on(x: Value, *, axis: int = 1) -> Value:
        if axis_in(x.ndim, axis) == x.ndim - 1:
            return on_rows(x)
        return reshaped(on_rows(flatten(x, axis=axis)), x.shape)


_register_softmax("Softmax", _softmax)
_register_softmax("LogSoftmax", _log_softmax)


def _for_channels(vector: Value, x: Value) -> Value:
    """A value for each channel, shaped to broadcast over `x`."""
    return reshaped(
        converted(vector, x.dtype), (*vector.shape, *[ONE] * (x.ndim - 1 - vector.ndim))
    )


@converts("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # for training
    spatial: int = 1,  # shown by the shapes
    training_mode: int = 0,
) -> Value:
    if training_mode:
        raise ModelError("training is not supported")
    scale, bias, mean, variance = (_for_channels(v, x) for v in (scale, bias, mean, variance))
    factor = divide(scale, sqrt(add(variance, epsilon)))
    return add(multiply(x, factor), subtract(bias, multiply(mean, factor)))


def _normalized(
    x: Value, first: int, epsilon: float, stash_type: int, centred: bool = True
) -> tuple[Value, Value, Value]:
    """`x` with unit variance over its axes from `first` on; and its mean and its deviation."""
    axes = tuple(range(axis_in(x.ndim, first), x.ndim))
    wide = converted(x, dtypes.common(x.dtype, dtype_of(stash_type)))
    mean = apply(reduction.mean, wide, axes=axes)
    wide = subtract(wide, mean) if centred else wide
    deviation = sqrt(add(apply(reduction.mean, square(wide), axes=axes), epsilon))
    return converted(divide(wide, deviation), x.dtype), mean, deviation


@converts("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    unit, mean, deviation = _normalized(x, axis, epsilon, stash_type)
    statistics = [converted(s, dtype_of(stash_type)) for s in (mean, divide(1, deviation))]
    return [add(multiply(unit, scale), bias) if bias else multiply(unit, scale), *statistics]


@converts("RMSNormalization")
@converts("SimplifiedLayerNormalization")
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    unit = _normalized(x, axis, epsilon, stash_type, centred=False)[0]
    return multiply(converted(unit, scale.dtype), scale)


@converts("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    unit = _normalized(x, 2, epsilon, stash_type=1)[0]
    return add(multiply(unit, _for_channels(scale, x)), _for_channels(bias, x))


@converts("GroupNormalization", since=21)
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    groups = reshaped(
        x, (x.shape[0], Const(num_groups), simplify(cell_count(x.shape[1:]) // num_groups))
    )
    unit = reshaped(_normalized(groups, 2, epsilon, stash_type)[0], x.shape)
    return add(multiply(unit, _for_channels(scale, x)), _for_channels(bias, x))


@converts("Dropout", since=12)  # the ratio became an input
def dropout(
    x: Value, ratio: Value | None = None, training: Value | None = None, *, seed: int = 0
) -> list[Value]:
    if training and scalar(training) is not False:
        raise ModelError("training is not supported")
    return [x, apply(movement.expand, constant(True), shape=x.shape)]


converts("Dropout")(lambda x, *, ratio=0.5: x)
