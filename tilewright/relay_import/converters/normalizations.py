"""Normalizations."""

from collections.abc import Callable, Sequence

from tilewright.errors import ModelError
from tilewright.graph.ir import Value, apply
from tilewright.graph.layout import reshaped, transposed
from tilewright.graph.safety import DWARFS
from tilewright.ops import elementwise as ew
from tilewright.ops import neighbourhoods, reduction
from tilewright.ops.sizes import cell_count, simplify
from tilewright.relay_import.arithmetic import (
    absolute,
    add,
    converted,
    divide,
    in_full_precision,
    indices,
    multiply,
    reduce_sum,
    sqrt,
    square,
    subtract,
    widened,
)
from tilewright.relay_import.converters.movement import flatten
from tilewright.relay_import.files import dtype_of
from tilewright.relay_import.operands import axes_in, axis_in
from tilewright.relay_import.registry import converts
from tilewright.relay_import.shaping import lengthened, per_group
from tilewright.tir import dtypes
from tilewright.tir.expr import ONE, TRUE, Const
from tilewright.tir.intrinsics import maximum

FEW_CELLS = 16  # after an axis: too few to fill the vectors, which then run along the axis


def softmax(x: Value, axis: int) -> Value:
    if simplify(cell_count(x.shape[axis + 1 :]) < FEW_CELLS) is not TRUE:
        return apply(reduction.softmax, x, axes=(axis,))
    swap = list(range(x.ndim))
    swap[axis], swap[-1] = swap[-1], axis
    return transposed(apply(reduction.softmax, transposed(x, swap), axes=(x.ndim - 1,)), swap)


def log_softmax(x: Value, axis: int) -> Value:
    return apply(reduction.log_softmax, x, axes=(axis,))


def hardmax(x: Value, axis: int) -> Value:
    cells = lengthened(x, axis, maximum(x.shape[axis], 1))  # an empty axis has no largest
    first = apply(reduction.arg_extreme, cells, axes=(axis,), extreme="max", last=False)
    places = indices(x.shape[axis], trailing=x.ndim - 1 - axis)
    return converted(apply(ew.equal, places, first), x.dtype)


def _register_softmax(name: str, along: Callable[[Value, int], Value]) -> None:
    @converts(name, since=13)
    def along_axis(x: Value, *, axis: int = -1) -> Value:
        return along(x, axis_in(x.ndim, axis))

    @converts(name)
    def from_axis_on(x: Value, *, axis: int = 1) -> Value:
        if axis_in(x.ndim, axis) == x.ndim - 1:
            return along(x, x.ndim - 1)
        return reshaped(along(flatten(x, axis=axis), 1), x.shape)


_register_softmax("Softmax", softmax)
_register_softmax("LogSoftmax", log_softmax)
_register_softmax("Hardmax", hardmax)


def _for_channels(vector: Value, x: Value) -> Value:
    """A value for each channel, shaped to broadcast over `x`."""
    return reshaped(
        converted(vector, x.dtype), (*vector.shape, *[ONE] * (x.ndim - 1 - vector.ndim))
    )


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the variance."""
    mean = apply(reduction.mean, x, axes=tuple(axes))
    return mean, apply(reduction.mean, square(subtract(x, mean)), axes=tuple(axes))


def _is_near_zero(mean: Value, variance: Value, epsilon: float) -> bool:
    """Whether the mean is few enough deviations away to be subtracted last, with the bias."""
    if not (mean.is_constant and variance.is_constant and mean.shape == variance.shape):
        return False
    centre, spread = (x.array.astype("float64") for x in (mean, variance))
    return bool(((centre / DWARFS) ** 2 <= spread + epsilon).all())


@converts("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    outputs: int,
    opset: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,  # shown by the shapes
    training_mode: int = 0,
) -> list[Value]:
    if opset < 14 and outputs > 1:
        raise ModelError("the outputs for training are supported from opset 14")
    wide, running = widened(x), []
    scale, bias, centre, spread = (_for_channels(v, wide) for v in (scale, bias, mean, variance))
    if training_mode:
        centre, spread = _moments(wide, (0, *range(2, x.ndim)))
        for old, new in ((mean, centre), (variance, spread)):
            fresh = multiply(reshaped(new, old.shape), 1 - momentum)
            kept = multiply(converted(old, wide.dtype), momentum)
            running.append(converted(add(kept, fresh), old.dtype))
    factor = divide(scale, sqrt(add(spread, epsilon)))
    if training_mode or not _is_near_zero(mean, variance, epsilon):
        y = add(multiply(subtract(wide, centre), factor), bias)
    else:
        y = add(multiply(wide, factor), subtract(bias, multiply(centre, factor)))
    return [converted(y, x.dtype), *running]


def normalized(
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
    unit, mean, deviation = normalized(x, axis, epsilon, stash_type)
    statistics = [converted(s, dtype_of(stash_type)) for s in (mean, divide(1, deviation))]
    return [add(multiply(unit, scale), bias) if bias else multiply(unit, scale), *statistics]


@converts("RMSNormalization")
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    unit = normalized(x, axis, epsilon, stash_type, centred=False)[0]
    return multiply(converted(unit, scale.dtype), scale)


@converts("InstanceNormalization")
@in_full_precision
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    unit = normalized(x, 2, epsilon, stash_type=1)[0]
    return add(multiply(unit, _for_channels(scale, x)), _for_channels(bias, x))


@converts("GroupNormalization", since=18)
@in_full_precision
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    opset: int,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    cells = cell_count([per_group(x.shape[1], num_groups), *x.shape[2:]])
    groups = reshaped(x, (x.shape[0], Const(num_groups), cells))
    unit = normalized(groups, 2, epsilon, stash_type)[0]
    if opset >= 21:  # before, a group had one scale
        unit = reshaped(unit, x.shape)
    scaled = add(multiply(unit, _for_channels(scale, unit)), _for_channels(bias, unit))
    return reshaped(scaled, x.shape)


@converts("MeanVarianceNormalization", since=9)
@in_full_precision
def mean_variance_norm(
    x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    mean, variance = _moments(x, axes_in(x.ndim, axes or range(x.ndim)))
    return divide(subtract(x, mean), add(sqrt(variance), epsilon))


@converts("LpNormalization")
@in_full_precision
def lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise ModelError(f"the order must be 1 or 2, not {p}")
    total = reduce_sum(absolute(x) if p == 1 else square(x), axes=(axis_in(x.ndim, axis),))
    norm = total if p == 1 else sqrt(total)
    return divide(x, apply(ew.where, apply(ew.equal, norm, 0), 1, norm))


@converts("LRN")
@in_full_precision
def local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    if size < 1:
        raise ModelError(f"a neighbourhood cannot have {size} channels")
    squares = apply(neighbourhoods.nearby_squares, x, axis=axis_in(x.ndim, 1), size=size)
    return multiply(x, apply(ew.power, add(multiply(squares, alpha / size), bias), -beta))
