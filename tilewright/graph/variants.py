"""Which other algorithms suit a kernel's convolution or pool. Each makes a variant."""

from collections.abc import Iterator, Sequence

from tilewright.graph.ir import Value, apply
from tilewright.ops import movement, window, winograd
from tilewright.ops.operator import Kind
from tilewright.ops.sizes import simplify, static
from tilewright.tir.expr import ONE, TRUE

PLANAR_WIDTH = 8
WIDE_GROUP = 8  # channels


def rivals(nodes: list[Value]) -> Iterator[tuple[str, dict[Value, Value]]]:
    """The variants beside `direct`, by name, with what each swaps."""
    for value in nodes:
        for tile in winograd_tiles(value):
            yield f"winograd{tile}", {value: _as_winograd(value, tile)}
    for value in filter(_has_narrow_groups, nodes):
        yield "narrow", {value: apply(window.narrow_conv, *value.inputs, **value.attrs)}
    for value in nodes:
        if value.op and _suits_planes(value, nodes):
            yield "planar", {value: apply(value.op, *value.inputs, **value.attrs, planar=True)}


def _suits_planes(value: Value, nodes: list[Value]) -> bool:
    """Whether a window may gain by keeping channels first, as its input or output has them."""
    if value.op in (window.max_pool, window.average_pool):  # whose rows must make plain vectors
        short = simplify(value.shape[-2] < PLANAR_WIDTH) is TRUE
        if short or value.attrs["windows"][-1].stride > 2:
            return False
    elif value.op is not window.conv or all(extent is ONE for extent in value.shape[1:-1]):
        return False
    alone = sum(node.kind is Kind.CONTRACTION for node in nodes) == 1
    return alone and any(node.op is movement.transpose for node in nodes)


def _group_widths(conv: Value) -> Sequence[int] | None:
    """The input and output channels of each group, if there are several groups of a fixed width."""
    groups, channels = conv.attrs["groups"], static(conv.inputs[1].shape[-2:])
    return (channels[0], channels[1] // groups) if groups > 1 and channels else None


def _has_narrow_groups(value: Value) -> bool:
    widths = _group_widths(value) if value.op is window.conv else None
    return widths is not None and widths != (1, 1) and 0 < widths[1] < WIDE_GROUP


def winograd_tiles(value: Value) -> Sequence[int]:
    """The sizes of tile in which Winograd's algorithm can compute `value`."""
    if value.op is not window.conv or value.dtype != "float32" or not value.inputs[1].is_constant:
        return ()
    if (widths := _group_widths(value)) and widths[0] < WIDE_GROUP:
        return ()  # its products are too short to pay for the transforms
    size = value.attrs["windows"][-1].size
    last = [(w.size, w.stride, w.dilation) for w in value.attrs["windows"][-2:]]
    return winograd.TILES.get(size, ()) if last == [(size, 1, 1)] * 2 else ()


def _as_winograd(conv: Value, tile: int) -> Value:
    x, weights = conv.inputs
    *deeper, size, _, inputs, outputs = weights.shape
    transformed = Value(
        f"winograd{tile}",
        (size + tile - 1, size + tile - 1, *deeper, inputs, outputs),
        weights.dtype,
        load=lambda: winograd.transform_weights(weights.array, tile),
    )
    return apply(winograd.winograd_conv, x, transformed, **conv.attrs, tile=tile)
