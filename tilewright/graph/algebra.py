"""Rewrites that save arithmetic, or a pass over memory."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from tilewright.graph.ir import Attributes, Graph, Value, apply, constant, credit, rewrite, scalar
from tilewright.graph.layout import reshaped, transposed
from tilewright.graph.safety import Span, before_jumps, just_before_roundings, with_telling_zeros
from tilewright.ops import elementwise, movement, product, window
from tilewright.ops.elementwise import FUNCTIONS, add, divide, multiply
from tilewright.ops.operator import Kind, Operator
from tilewright.ops.sizes import static
from tilewright.tir.expr import ONE, ZERO, Const


def converted(x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else apply(elementwise.cast, x, dtype=dtype)


def _idle_source(value: Value, _: Counter[Value]) -> Value | None:
    if value.op is movement.pad:
        idle = {width for pair in value.attrs["pads"] for width in pair} <= {ZERO}
    else:
        keeps_order = value.attrs.get("step", 1) == 1
        idle = value.op in (movement.expand, movement.strided_slice, movement.tile) and keeps_order
    return value.inputs[0] if idle and value.shape == value.inputs[0].shape else None


def drop_idle_nodes(graph: Graph) -> Graph:
    """Remove the slices, pads and expansions that give their operand back."""
    return rewrite(graph, _idle_source)


def share_equal_nodes(graph: Graph) -> Graph:
    """Keep one of the nodes that apply the same operator to the same operands."""
    first: dict[Hashable, Value] = {}

    def identity(x: Value) -> Hashable:
        return x if scalar(x) is None else (x.shape, x.dtype, x.array.tobytes())

    def rule(value: Value, _: Counter[Value]) -> Value:
        key = value.op, tuple(map(identity, value.inputs)), Attributes(value.attrs)
        return value if value.op and value.op.varies else first.setdefault(key, value)

    return rewrite(graph, rule)


def per_channel(value: Value) -> tuple[Value, Value] | None:
    """A binary node's operands, if one is a constant that varies only along the last axis."""
    for x, other in (value.inputs, value.inputs[::-1]):
        if other.is_constant and x.shape == value.shape and set(other.shape[:-1]) <= {ONE}:
            return x, reshaped(other, other.shape[-1:])
    return None


class _ChannelFolder:
    """(x @ w + b) * s  ->  x @ (w * s) + b * s        (x @ w + b) + c  ->  x @ w + (b + c)"""

    def __init__(self) -> None:
        self._spans: dict[Value, Span] = {}  # of weights, which are read at most once

    def __call__(self, value: Value, uses: Counter[Value]) -> Value | None:
        if value.op not in (add, multiply) or not (outer := per_channel(value)):
            return None
        (inner, other), bias = outer, None
        if inner.op is add and uses[inner] <= 1 and (biased := per_channel(inner)):
            inner, bias = biased
        if inner.op not in (window.conv, product.matmul) or value.dtype != "float32":
            return None
        if not inner.inputs[1].is_constant:
            return None
        if value.op is add:
            return bias and self._shifted(inner, bias, other)
        return self._scaled(inner, bias, other, value.sources) if uses[inner] <= 1 else None

    def _span(self, weights: Value) -> Span:
        if weights not in self._spans:
            self._spans[weights] = Span.of(weights.array)
        return self._spans[weights]

    def _shifted(self, sums: Value, bias: Value, shift: Value) -> Value | None:
        first, second = bias.array, shift.array
        larger, total = max(Span.of(first).most, Span.of(second).most), _computed(add, bias, shift)
        # Where they cancel, or dwarf the sums, the digits that the first addition drops would show.
        others = self._span(sums.inputs[1]), Span.of(total.array)
        return apply(add, sums, total) if all(x.hides_rounding(larger) for x in others) else None

    def _scaled(
        self, sums: Value, bias: Value | None, factor: Value, sources: tuple[str, ...]
    ) -> Value | None:
        x, weights = sums.inputs
        span, scales = self._span(weights), Span.of(factor.array)
        if not span.can_scale(scales):
            return None
        if bias and not span.hides_rounding(Span.of(bias.array).most):
            return None
        assert sums.op is not None
        self._spans[weights := apply(multiply, weights, factor)] = span.times(scales)
        scaled = credit(apply(sums.op, x, weights, **sums.attrs), sums.sources + sources)
        return apply(add, scaled, _computed(multiply, bias, factor)) if bias else scaled


def _computed(op: Operator, a: Value, b: Value) -> Value:
    """Folded at once, or each link of a long chain would go through all before it."""
    return constant(apply(op, a, b).array, name=op.name)


def _may_flip_zero(value: Value) -> bool:
    """A sum of zero is positive. Times a factor that is not, it may come out negative."""
    pair = per_channel(value) if value.op is multiply else None
    return pair is not None and not (pair[1].array > 0).all()


def fold_channel_arithmetic(graph: Graph) -> Graph:
    """Fold batch normalization, and the like, into the weights and bias in front of it."""
    spared = before_jumps(graph).union(filter(_may_flip_zero, with_telling_zeros(graph)))
    return rewrite(graph, _ChannelFolder(), spared)


def _fold_pad(value: Value, _: Counter[Value]) -> Value | None:
    if value.op is not window.conv:
        return None
    padded, perm = value.inputs[0], range(value.ndim)
    if padded.op is movement.transpose:  # as in front of a network's first layer
        padded, perm = padded.inputs[0], padded.attrs["perm"]
    if padded.op is not movement.pad:
        return None
    (x, fill), pads = padded.inputs, [padded.attrs["pads"][axis] for axis in perm]
    widths = static([width for pair in pads for width in pair])
    if scalar(fill) != 0 or widths is None or min(widths) < 0 or any(widths[:2] + widths[-2:]):
        return None
    windows = tuple(
        replace(w, before=w.before + before, after=w.after + after)
        for w, (before, after) in zip(value.attrs["windows"], pads[1:-1], strict=True)
    )
    operands = transposed(x, perm), value.inputs[1]
    wider = apply(window.conv, *operands, windows=windows, groups=value.attrs["groups"])
    return credit(wider, padded.sources + value.sources)


def fold_pads(graph: Graph) -> Graph:
    """Make a border of zeros part of the convolution that reads it."""
    return rewrite(graph, _fold_pad)


def _drop_idle_taps(value: Value, _: Counter[Value]) -> Value | None:
    if value.op is not window.conv or (extents := static(value.inputs[0].shape[1:-1])) is None:
        return None
    (x, weights), windows = value.inputs, []
    for axis, (w, extent) in enumerate(zip(value.attrs["windows"], extents, strict=True)):
        if (sizes := static([w.before, w.after, value.shape[axis + 1]])) is None:
            return None
        before, after, count = sizes
        travel = (count - 1) * w.stride
        first = max(before - travel, 0) // w.dilation
        past = min(after, travel + w.span - before - extent) - travel
        end = w.size - max(past, 0) // w.dilation
        if first >= end:
            return None
        if end - first < w.size:
            weights = apply(
                movement.strided_slice, weights, axis=axis, start=Const(first), stop=Const(end)
            )
        trimmed = Const(before - first * w.dilation), Const(after - (w.size - end) * w.dilation)
        windows.append(replace(w, size=end - first, before=trimmed[0], after=trimmed[1]))
    original = value.inputs[1]
    if weights is original or not (original.is_constant and np.isfinite(original.array).all()):
        return None
    return apply(window.conv, x, weights, windows=tuple(windows), groups=value.attrs["groups"])


def drop_idle_taps(graph: Graph) -> Graph:
    """On an input smaller than the window, leave out the weights that only ever meet the border."""
    return rewrite(graph, _drop_idle_taps)


def as_product(value: Value) -> Value | None:
    """x / c  ->  x * (1 / c), for a number `c` far from overflow. It may change the last bit."""
    if value.op is not divide or value.dtype != "float32":
        return None
    x, divisor = value.inputs
    if scalar(divisor) is None or not 1e-30 < abs(scalar(divisor)) < 1e30:
        return None
    return credit(apply(multiply, x, apply(elementwise.reciprocal, divisor)), value.sources)


def _avoid_division(value: Value, uses: Counter[Value]) -> Value | None:
    if value.op in (FUNCTIONS["erf"], FUNCTIONS["tanh"]):  # they are inexact, and flatten errors
        quotient = value.inputs[0]
        scaled = as_product(quotient) if uses[quotient] <= 1 else None
        return scaled and apply(value.op, scaled)
    if value.op is not divide:
        return None
    x, divisor = value.inputs
    if divisor.op is FUNCTIONS["sqrt"] and divisor.shape != value.shape:  # 1 / root is finite
        return apply(multiply, x, apply(elementwise.reciprocal, divisor))
    exact = scalar(divisor) is not None and abs(math.frexp(scalar(divisor))[0]) == 0.5
    return as_product(value) if exact else None


def avoid_divisions(graph: Graph) -> Graph:
    """Multiply by a reciprocal that many cells share, where no later rounding hangs on it."""
    return rewrite(graph, _avoid_division, spared=before_jumps(graph))


def _is_product(x: Value) -> bool:
    while x.kind in (Kind.PERMUTATION, Kind.VIEW):
        x = x.inputs[0]
    return x.op in (multiply, elementwise.repeated_product)


def round_products(graph: Graph) -> Graph:
    """Keep `a * b + c` from becoming one instruction, where a later rounding hangs on it."""

    def rule(value: Value, _: Counter[Value]) -> Value:
        return apply(elementwise.add_rounded, *value.inputs)

    values, products = graph.values(), set(filter(_is_product, just_before_roundings(graph)))
    fused = {x for x in values if x.op is add and not products.isdisjoint(x.inputs)}
    return rewrite(graph, rule, spared={*values} - fused) if fused else graph
