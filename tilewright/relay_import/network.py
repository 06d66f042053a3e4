"""Converters of the layers of neural networks: products, convolutions, pools and norms."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.errors import ModelError
from tilewright.graph.ir import Value, apply, constant, scalar
from tilewright.graph.layout import channels_first, channels_last, reshaped, transposed
from tilewright.ops import movement, product, reduction, window
from tilewright.ops.sizes import cell_count, expect, simplify, static
from tilewright.ops.window import Window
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
from tilewright.relay_import.files import dtype_of
from tilewright.relay_import.movement import flatten
from tilewright.relay_import.registry import axis_in, converts
from tilewright.tir import dtypes
from tilewright.tir.expr import ONE, ZERO, Const, Expr
from tilewright.tir.intrinsics import ceildiv, maximum, minimum


@converts("MatMul")
def matmul(a: Value, b: Value) -> Value:
    left = reshaped(a, (ONE, *a.shape)) if a.ndim == 1 else a
    right = reshaped(b, (*b.shape, ONE)) if b.ndim == 1 else b
    result = apply(product.matmul, left, right)
    *batch, rows, columns = result.shape
    return reshaped(result, (*batch, *[rows][: a.ndim - 1], *[columns][: b.ndim - 1]))


@converts("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if b.ndim != 2 or (transA and a.ndim != 2):
        raise ModelError("the second operand, and one that is transposed, must be a matrix")

    def scaled(x: Value, factor: float) -> Value:
        if factor == 1:
            return x
        exact = x if dtypes.is_float(x.dtype) else converted(x, "float64")
        return converted(multiply(exact, factor), x.dtype)

    a, b = transposed(a, (1, 0)) if transA else a, transposed(b, (1, 0)) if transB else b
    result = scaled(matmul(a, b), alpha)
    return add(result, scaled(c, beta)) if c and beta else result


def _windows(
    x: Value,
    sizes: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
) -> tuple[Window, ...]:
    rank = x.ndim - 2
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0, 0] * rank
    if {len(sizes), len(strides), len(dilations), len(pads) / 2} != {rank} or rank < 1:
        raise ModelError(f"the window's attributes do not fit an input of rank {x.ndim}")
    if min(*sizes, *strides, *dilations) < 1 or min(pads) < 0:
        raise ModelError("sizes, strides and dilations must be positive, and pads not negative")
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ModelError(f"unknown auto_pad {auto_pad!r}")
    windows = []
    for axis, extent in enumerate(x.shape[2:]):
        bare = Window(sizes[axis], strides[axis], dilations[axis], ZERO, ZERO)
        if auto_pad == "NOTSET":
            bare = replace(bare, before=Const(pads[axis]), after=Const(pads[rank + axis]))
        elif auto_pad != "VALID":
            total = maximum(
                (ceildiv(extent, bare.stride) - 1) * bare.stride + bare.span - extent, 0
            )
            before = simplify((total + int(auto_pad == "SAME_LOWER")) // 2)
            bare = replace(bare, before=before, after=simplify(total - before))
        windows.append(bare)
    return tuple(windows)


def _with_channels_last(x: Value, layer: Callable[[Value], Value]) -> Value:
    return transposed(layer(transposed(x, channels_last(x.ndim))), channels_first(x.ndim))


@converts("Conv")
def conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    if not (sizes := static(weights.shape[2:]) or tuple(kernel_shape)):
        raise ModelError("the weights must have a kernel of a fixed size")
    for size, extent in zip(kernel_shape or sizes, weights.shape[2:], strict=True):
        expect(extent == size, f"the weights {{}} do not fit a kernel of {size}", weights.shape)
    if group < 1:
        raise ModelError(f"there cannot be {group} groups")
    windows = _windows(x, sizes, strides, dilations, pads, auto_pad)
    taps_first = transposed(weights, (*range(2, weights.ndim), 1, 0))

    def layer(x: Value) -> Value:
        sums = apply(window.conv, x, taps_first, windows=windows, groups=group)
        return add(sums, bias) if bias else sums

    return _with_channels_last(x, layer)


def _rounded_up(x: Value, windows: Sequence[Window]) -> tuple[Window, ...]:
    """With room for a last, partial window, if that starts before the input ends."""

    def widened(w: Window, extent: Expr) -> Window:
        last = ceildiv(extent + w.before + w.after - w.span, w.stride)
        last = minimum(last, (extent + w.before - 1) // w.stride)
        return replace(w, after=simplify(maximum(last * w.stride + w.span - extent - w.before, 0)))

    return tuple(map(widened, windows, x.shape[2:]))


@converts("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,  # of the indices, which are not computed
    strides: Sequence[int] = (),
) -> Value:
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad)
    windows = _rounded_up(x, windows) if ceil_mode else windows
    return _with_channels_last(x, lambda x: apply(window.max_pool, x, windows=windows))


@converts("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad)
    counted = tuple((w.before, w.after) if count_include_pad else (ZERO, ZERO) for w in windows)
    attrs = {"windows": _rounded_up(x, windows) if ceil_mode else windows, "counted": counted}
    return _with_channels_last(x, lambda x: apply(window.average_pool, x, **attrs))


converts("GlobalAveragePool")(lambda x: apply(reduction.mean, x, axes=tuple(range(2, x.ndim))))
converts("GlobalMaxPool")(lambda x: reduce_max(x, axes=tuple(range(2, x.ndim))))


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
