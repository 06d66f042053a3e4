"""Pools."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.graph.ir import Value, apply
from tilewright.ops import reduction, window
from tilewright.ops.sizes import simplify
from tilewright.ops.window import Window
from tilewright.relay_import.arithmetic import reduce_max
from tilewright.relay_import.converters.convolutions import windows_of, with_channels_last
from tilewright.relay_import.registry import converts
from tilewright.tir.expr import ZERO, Expr
from tilewright.tir.intrinsics import ceildiv, maximum, minimum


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
    windows = windows_of(x, kernel_shape, strides, dilations, pads, auto_pad)
    windows = _rounded_up(x, windows) if ceil_mode else windows
    return with_channels_last(x, lambda x: apply(window.max_pool, x, windows=windows))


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
    windows = windows_of(x, kernel_shape, strides, dilations, pads, auto_pad)
    counted = tuple((w.before, w.after) if count_include_pad else (ZERO, ZERO) for w in windows)
    attrs = {"windows": _rounded_up(x, windows) if ceil_mode else windows, "counted": counted}
    return with_channels_last(x, lambda x: apply(window.average_pool, x, **attrs))


converts("GlobalAveragePool")(lambda x: apply(reduction.mean, x, axes=tuple(range(2, x.ndim))))
converts("GlobalMaxPool")(lambda x: reduce_max(x, axes=tuple(range(2, x.ndim))))
