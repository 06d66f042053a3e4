"""Turning a dilated convolution into a plain one, so that it can use Winograd's algorithm.

With a dilation of d, the cells whose places are equal modulo d form a *phase*: a smaller image,
which is convolved apart from the others. The phases become part of the batch.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from tilewright.graph.ir import Graph, Value, apply, constant, rewrite
from tilewright.graph.layout import reshaped, transposed
from tilewright.ops import movement, patterns, window
from tilewright.ops.sizes import simplify, static
from tilewright.tir.expr import ZERO, Const

LEAST_CHANNELS = 32  # on both sides; with fewer, moving the cells costs what the algorithm saves
MOST_WASTE = 2  # the cells of whole 4x4 tiles in every phase, over those that are wanted


def _in_phases(value: Value, _: Counter[Value]) -> Value | None:
    if value.op is not window.conv or value.dtype != "float32" or value.attrs["groups"] > 1:
        return None
    (x, weights), windows = value.inputs, value.attrs["windows"]
    if [(w.size, w.stride) for w in windows] != [(3, 1)] * 2 or not weights.is_constant:
        return None
    if (sizes := static([*value.shape[1:], x.shape[-1]])) is None:
        return None
    (height, width, outputs, inputs), (a, b) = sizes, (w.dilation for w in windows)
    tiled = (height + -height % (4 * a)) * (width + -width % (4 * b))
    if a * b == 1 or min(inputs, outputs) < LEAST_CHANNELS or tiled > MOST_WASTE * height * width:
        return None
    batch, rows, columns = x.shape[0], -(-height // a), -(-width // b)
    spare = [rows * a - height, columns * b - width]
    borders = [(w.before, w.after + more) for w, more in zip(windows, spare, strict=True)]
    x = apply(
        movement.pad,
        x,
        constant(np.zeros((), x.dtype)),
        pads=((ZERO, ZERO), *borders, (ZERO, ZERO)),
    )
    x = reshaped(x, (batch, *map(Const, (rows + 2, a, columns + 2, b, inputs))))
    x = transposed(x, (0, 2, 4, 1, 3, 5))
    x = reshaped(x, (simplify(batch * a * b), *x.shape[3:]))
    plain = tuple(replace(w, dilation=1, before=ZERO, after=ZERO) for w in windows)
    y = apply(window.conv, x, weights, windows=plain, groups=1)
    y = transposed(reshaped(y, (batch, Const(a), Const(b), *y.shape[1:])), (0, 3, 1, 4, 2, 5))
    y = reshaped(y, (batch, *map(Const, (rows * a, columns * b, outputs))))
    for axis in (1, 2):
        if y.shape[axis] is not value.shape[axis]:
            y = apply(patterns.span, y, axis=axis, start=ZERO, count=value.shape[axis])
    return y


def split_phases(graph: Graph) -> Graph:
    return rewrite(graph, _in_phases)
