"""Keeping channels innermost through a network.

The importer wraps each convolution and pool in two transposes. The one that follows it sinks
through later operators, until it cancels against the one in front of the next.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

from tilewright.graph.ir import Graph, Value, apply, rewrite
from tilewright.ops import movement, neighbourhoods, patterns, sampling
from tilewright.ops.operator import Kind, Operator
from tilewright.ops.sizes import Shape, cell_count
from tilewright.tir.expr import ONE

# Operators that work along one `axis` of their first operand. Any others are tables for that axis.
_ALONG_AN_AXIS = (
    movement.strided_slice,
    movement.extend,
    movement.gather,
    neighbourhoods.nearby_squares,
    patterns.repeat,
    sampling.interpolate,
)


# The values that are known to have their channels last, each with how many axes those take.
_LaidOut: TypeAlias = dict[Value, int]


def channels_last(rank: int, axes: int = 1) -> tuple[int, ...]:
    return (0, *range(1 + axes, rank), *range(1, 1 + axes))


def channels_first(rank: int, axes: int = 1) -> tuple[int, ...]:
    return (0, *range(rank - axes, rank), *range(1, rank - axes))


def transposed(x: Value, perm: Sequence[int]) -> Value:
    """A transpose, merged with one that made `x`."""
    if x.op is movement.transpose and sorted(perm) == list(range(x.ndim)):
        x, perm = x.inputs[0], [x.attrs["perm"][axis] for axis in perm]
    if list(perm) == list(range(x.ndim)):
        return x
    return apply(movement.transpose, x, perm=tuple(perm))


def reshaped(x: Value, shape: Shape) -> Value:
    """A reshape, merged with one that made `x`."""
    if x.op is movement.reshape:
        x = x.inputs[0]
    return x if x.shape == shape else apply(movement.reshape, x, shape=shape)


def along(op: Operator, x: Value, axis: int, **attrs: Any) -> Value:
    """Apply an operator that works along the middle one of three axes to any axis of `x`."""
    outer, inner = x.shape[:axis], x.shape[axis + 1 :]
    lines = apply(op, reshaped(x, (cell_count(outer), x.shape[axis], cell_count(inner))), **attrs)
    return reshaped(lines, (*outer, lines.shape[1], *inner))


def _sink(value: Value, laid_out: _LaidOut) -> Value | None:
    """f(transpose(x), y)  ->  transpose(f(x, inverse_transpose(y))), if `x` is `laid_out`"""
    op, inputs, attrs, rank = value.op, value.inputs, dict(value.attrs), value.ndim
    assert op is not None
    if op is movement.transpose and inputs[0].op is op:
        return transposed(inputs[0], attrs["perm"])
    if op is movement.reshape:
        return _regrouped(value, laid_out)
    sinking = [
        x
        for x in inputs
        if x.op is movement.transpose
        and x.inputs[0] in laid_out
        and x.attrs["perm"] == channels_first(rank, laid_out[x.inputs[0]])
    ]
    if not sinking:
        return None
    tables: Sequence[Value] = ()
    axes = laid_out[sinking[0].inputs[0]]
    place, order = channels_first(rank, axes), channels_last(rank, axes)  # of each axis, once sunk
    if op.kind is Kind.ELEMENTWISE:
        if all(x.shape != value.shape for x in sinking):
            return None
    elif op.kind is Kind.REDUCTION:
        attrs["axes"] = tuple(sorted(place[axis] for axis in attrs["axes"]))
    elif op is movement.concat:
        attrs["axis"] = place[attrs["axis"]]
    elif op in _ALONG_AN_AXIS and inputs[0] in sinking and inputs[0].ndim == rank:
        attrs["axis"], inputs, tables = place[attrs["axis"]], inputs[:1], inputs[1:]
    elif op is movement.pad:
        attrs["pads"] = tuple(attrs["pads"][axis] for axis in order)
    else:
        return None

    def moved(x: Value) -> Value:
        whole = (*[ONE] * (rank - x.ndim), *x.shape)
        return transposed(reshaped(x, whole) if x.ndim < rank else x, order)

    sunk = apply(op, *(moved(x) if x.shape else x for x in inputs), *tables, **attrs)
    laid_out[sunk] = axes
    return transposed(sunk, place)


def _regrouped(value: Value, laid_out: _LaidOut) -> Value | None:
    """Sink through a reshape that only splits or joins channels, as a shuffle of them does."""
    (restored,) = value.inputs
    if restored.op is not movement.transpose or (x := restored.inputs[0]) not in laid_out:
        return None
    kept = x.ndim - laid_out[x]  # the batch and the positions
    first, *channels = restored.attrs["perm"][: 1 + laid_out[x]]
    axes = value.ndim - kept
    if axes < 1 or first != 0 or restored.attrs["perm"][1 + len(channels) :] != (*range(1, kept),):
        return None
    shape = tuple(value.shape[axis] for axis in channels_last(value.ndim, axes))
    if shape[:kept] != x.shape[:kept] or cell_count(shape[1:kept]) is ONE:
        return None
    sunk = reshaped(transposed(x, (*range(kept), *channels)), shape)
    laid_out[sunk] = axes
    return transposed(sunk, channels_first(value.ndim, axes))


def _tokens_as_image(value: Value) -> Value | None:
    """reshape(transpose([n, y * x, c]))  ->  [n, y, x, c], as where attention meets convolutions"""
    if value.op is not movement.reshape or value.ndim < 4:
        return None
    (lines,) = value.inputs
    if lines.attrs.get("perm") != channels_first(3) or lines.shape[:2] != value.shape[:2]:
        return None
    return reshaped(lines.inputs[0], tuple(value.shape[axis] for axis in channels_last(value.ndim)))


def sink_transposes(graph: Graph) -> Graph:
    laid_out: _LaidOut = {}

    def rule(value: Value, _: Counter[Value]) -> Value | None:
        if image := _tokens_as_image(value):
            laid_out[image] = 1
            return transposed(image, channels_first(value.ndim))
        keeps_last = value.attrs.get("perm", [-1])[-1] == value.ndim - 1
        keeps = keeps_last or value.op in (movement.reshape, patterns.span)
        follows = (keeps or value.kind is Kind.ELEMENTWISE) and any(
            x in laid_out for x in value.inputs
        )
        if follows or "windows" in value.attrs:
            laid_out.setdefault(value, 1)
        return _sink(value, laid_out)

    return rewrite(graph, rule)


def _to_reshape(value: Value, _: Counter[Value]) -> Value | None:
    if value.op is movement.transpose:
        order = [axis for axis in value.attrs["perm"] if value.inputs[0].shape[axis] is not ONE]
        if order != sorted(order):
            return None
    elif value.op is not movement.reshape or value.inputs[0].op is not movement.reshape:
        return None
    return reshaped(value.inputs[0], value.shape)


def merge_reshapes(graph: Graph) -> Graph:
    """Make one reshape of a run of reshapes and of transposes that move only unit axes."""
    return rewrite(graph, _to_reshape)
