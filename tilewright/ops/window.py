"""Convolutions and pools, on tensors laid out as [batch, position..., channel]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul

import numpy as np

from tilewright import te
from tilewright.errors import ModelError
from tilewright.ops.movement import Pads, padded_cell, padded_shape, transpose
from tilewright.ops.operator import KEEP, Kind, operator, stage
from tilewright.ops.reduction import narrowed, widened
from tilewright.ops.sizes import Shape, agree, expect, simplify, static
from tilewright.te import ReduceAxis, Tensor
from tilewright.tir.expr import ONE, Const, Expr
from tilewright.tir.folding import select
from tilewright.tir.intrinsics import all_of, ceildiv, lowest, maximum, minimum

DEEP, BORDER_SHARE = 64, 0.06  # the channels, and the share of taps, from which skipping pays


@dataclass(frozen=True, slots=True)
class Window:
    """How a window slides along one axis, which has a border of `before` and `after` cells."""

    size: int
    stride: int
    dilation: int
    before: Expr
    after: Expr

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def position(self, place: Expr, tap: Expr) -> Expr:
        return place * self.stride + tap * self.dilation

    def count(self, extent: Expr) -> Expr:
        """In how many places the window fits."""
        room = extent + self.before + self.after - self.span
        expect(room >= 0, f"a window of {self.span} cells does not fit an extent of {{}}", extent)
        return simplify(room // self.stride + 1)


def position_names(rank: int) -> list[str]:
    return list("zyx"[-rank:]) if rank <= 3 else [f"x{axis}" for axis in range(rank)]


def _in_planes(
    name: str,
    shape: Sequence[Expr],
    cell: Callable[..., Expr | te.Reduce],
    axes: Sequence[str],
    channels: int,
    tag: str = "",
) -> Tensor:
    """A stage that keeps its last `channels` axes in memory right after its first, as a view."""
    rank = len(shape)
    order = [0, *range(rank - channels, rank), *range(1, rank - channels)]
    back = [order.index(axis) for axis in range(rank)]
    stored = stage(
        name,
        [shape[i] for i in order],
        lambda *at: cell(*(at[i] for i in back)),
        [axes[i] for i in order],
        tag,
    )
    return transpose(stored, perm=back) if channels else stored


def bordered(x: Tensor, borders: Pads, fill: Expr, planar: bool = False) -> Tensor:
    """`x` in memory, with a border around its positions."""
    pads = [(0, 0), *borders, (0, 0)]
    shape = padded_shape(x, pads)
    if shape == x.shape and (x.stage is None or x.stage.tag == KEEP or planar):
        return x
    name, axes = "copy" if shape == x.shape else "pad", ["n", *position_names(x.ndim - 2), "c"]
    return _in_planes(
        name, shape, lambda *at: padded_cell(x, pads, fill, at), axes, int(planar), KEEP
    )


class Slide:
    """Windows on a padded tensor: `taps` run through one window, and `places` count them."""

    def __init__(
        self,
        x: Tensor,
        windows: Sequence[Window],
        fill: Expr,
        *,
        streams: bool,
        planar: bool = False,
    ) -> None:
        """`streams` says that each channel has windows of its own."""
        self.windows = windows
        if streams and x.stage and not planar:  # so that the border can be left to the window
            x = bordered(x, [(0, 0)] * len(windows), fill)
        self.padded = bordered(
            x, [(window.before, window.after) for window in windows], fill, planar
        )
        self.places: Shape = tuple(map(Window.count, windows, x.shape[1:-1]))
        self.names = position_names(len(windows))
        self.taps: list[ReduceAxis] = [
            te.reduce_axis((0, window.size), f"k{name}")
            for window, name in zip(windows, self.names, strict=True)
        ]

    def position(self, place: Sequence[Expr]) -> list[Expr]:
        return list(map(Window.position, self.windows, place, self.taps))

    def cell(self, batch: Expr, place: Sequence[Expr], channel: Expr) -> Expr:
        return widened(self.padded[(batch, *self.position(place), channel)])


def _in_image(x: Tensor, slide: Slide, place: Sequence[Expr], inputs: Expr) -> Expr:
    """Whether a tap's row is not all border, where enough rows are for a test to pay."""
    tests: list[Expr] = []
    for w, index, tap, extent, count in zip(
        slide.windows[:-1], place, slide.taps, x.shape[1:], slide.places, strict=False
    ):
        if (sizes := static([w.before, extent, count, inputs])) is not None:
            before, rows, places, depth = sizes
            at = np.add.outer(np.arange(places) * w.stride, np.arange(w.size) * w.dilation) - before
            if depth >= DEEP and np.mean((at < 0) | (at >= rows)) >= BORDER_SHARE:
                row = w.position(index, tap) - before
                tests += [row >= 0, row < rows]
    return all_of(tests)


@operator(Kind.CONTRACTION)
def conv(
    x: Tensor, weights: Tensor, *, windows: Sequence[Window], groups: int, planar: bool = False
) -> Tensor:
    """`weights` are laid out as [tap..., input channel of a group, output channel].

    With `planar`, the work is laid out one channel after another, so that vectors run along a row.
    """
    *_, inputs, channels = weights.shape
    if x.dtype != weights.dtype:
        raise ModelError(f"cannot convolve {x.dtype} with {weights.dtype}")
    agree(x.shape[-1], simplify(inputs * groups), "the weights do not fit the input's channels")
    expect(channels % groups == 0, f"{{}} output channels do not make {groups} groups", channels)
    outputs = simplify(channels // groups)
    slide = Slide(
        x, windows, Const(0, x.dtype), streams=inputs is ONE and outputs is ONE, planar=planar
    )
    c = te.reduce_axis((0, inputs), "c")

    def cell(n: Expr, *at: Expr) -> te.Reduce:
        *place, g, k = at
        weight = widened(weights[(*slide.taps, c, g * outputs + k)])
        term = slide.cell(n, place, g * inputs + c) * weight
        return te.sum(select(_in_image(x, slide, place, inputs), term, 0), [*slide.taps, c])

    leading: Shape = (x.shape[0], *slide.places)
    axes = ["n", *slide.names, "g", "k"]
    sums = _in_planes("conv", (*leading, Const(groups), outputs), cell, axes, 2 * planar)
    return stage(
        "ungroup",
        (*leading, channels),
        lambda *at: sums[(*at[:-1], at[-1] // outputs, at[-1] % outputs)].astype(x.dtype),
    )


@operator(Kind.CONTRACTION)
def narrow_conv(x: Tensor, weights: Tensor, *, windows: Sequence[Window], groups: int) -> Tensor:
    """`conv`, for groups that are narrower than a vector.

    Each output channel gets a copy of its group's inputs, so that a vector can span the groups.
    """
    *_, inputs, channels = weights.shape
    outputs, zero = simplify(channels // groups), Const(0, x.dtype)
    x = bordered(x, [(0, 0)] * len(windows), zero)  # so that each cell is computed once
    slide, c = Slide(x, windows, zero, streams=True), te.reduce_axis((0, inputs), "c")
    pads: Pads = [(0, 0), *((window.before, window.after) for window in windows), (0, 0)]

    def copied(*at: Expr) -> Expr:
        *row, member, column, k = at
        return padded_cell(x, pads, zero, (*row, column, k // outputs * inputs + member))

    *rows, width, _ = slide.padded.shape
    axes = ["n", *slide.names[:-1], "c", slide.names[-1], "k"]
    copies = stage("copies", (*rows, inputs, width, channels), copied, axes, KEEP)

    def cell(n: Expr, *at: Expr) -> te.Reduce:
        (*row, column), k = slide.position(at[:-1]), at[-1]
        term = widened(copies[(n, *row, c, column, k)]) * widened(weights[(*slide.taps, c, k)])
        return te.sum(term, [*slide.taps, c])

    sums = stage("conv", (x.shape[0], *slide.places, channels), cell, ["n", *slide.names, "k"])
    return narrowed(sums, x.dtype)


def _pool(
    name: str, op: str, x: Tensor, windows: Sequence[Window], fill: Expr, planar: bool
) -> Tensor:
    slide = Slide(x, windows, fill, streams=True, planar=planar)
    return _in_planes(
        name,
        (x.shape[0], *slide.places, x.shape[-1]),
        lambda n, *at: te.reduce(op, slide.cell(n, at[:-1], at[-1]), slide.taps),
        ["n", *slide.names, "c"],
        int(planar),
    )


@operator(Kind.CONTRACTION)
def max_pool(x: Tensor, *, windows: Sequence[Window], planar: bool = False) -> Tensor:
    return narrowed(_pool("max_pool", "max", x, windows, lowest(x.dtype), planar), x.dtype)


@operator(Kind.CONTRACTION)
def average_pool(
    x: Tensor, *, windows: Sequence[Window], counted: Pads, planar: bool = False
) -> Tensor:
    """The mean of each window's cells that lie in `x`, or in the `counted` part of its border."""
    sums = _pool("sum_pool", "+", x, windows, Const(0, x.dtype), planar)

    def taps_counted(axis: int, index: Expr) -> Expr:
        window, (before, after) = windows[axis], counted[axis]
        origin = window.before - index * window.stride  # where `x` starts, seen from the window
        end = ceildiv(origin + x.shape[axis + 1] + after, window.dilation)
        count = minimum(end, window.size) - maximum(ceildiv(origin - before, window.dilation), 0)
        return maximum(count, ONE).astype(sums.dtype)

    def cell(*at: Expr) -> Expr:
        counts = (taps_counted(axis, index) for axis, index in enumerate(at[1:-1]))
        return (sums[at] / reduce(mul, counts)).astype(x.dtype)

    return stage("average", sums.shape, cell)
