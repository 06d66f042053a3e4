"""Shorthands with which converters compose operators."""

from functools import partial

from tilewright.graph import algebra
from tilewright.graph.ir import apply
from tilewright.ops import elementwise as ew
from tilewright.ops import reduction

exp, log, sqrt, tanh, absolute = (
    partial(apply, ew.FUNCTIONS[name]) for name in ("exp", "log", "sqrt", "tanh", "abs")
)
add, subtract, multiply, divide = (
    partial(apply, op) for op in (ew.add, ew.subtract, ew.multiply, ew.divide)
)
square = partial(apply, ew.repeated_product, count=2)
reduce_sum, reduce_max = partial(apply, reduction.reduce_sum), partial(apply, reduction.reduce_max)
converted = algebra.converted
