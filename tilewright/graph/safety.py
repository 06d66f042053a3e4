"""What tells whether a rewrite that is right for real numbers is also right for floats."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from tilewright.graph.ir import Graph, Value, scalar
from tilewright.ops import elementwise
from tilewright.ops.elementwise import FUNCTIONS, add, divide, subtract
from tilewright.ops.operator import Kind
from tilewright.ops.quantize import quantize
from tilewright.runtime.arrays import Array
from tilewright.tir import dtypes

ORDINARY = 2.0**40  # the product of two numbers this far from 1 is still far from float32's ends
NORMAL = float(np.finfo("float32").tiny)
DWARFS = 2**10  # in float32, the rounding of a number this many times another is 6e-5 of that one
SLAB_CELLS = 1 << 16  # few enough to stay in the cache through several passes
ROUNDED_LATER = "rounded"  # the name of an output that may be rounded beyond its graph

_ROUNDINGS = (
    *(FUNCTIONS[name] for name in ("floor", "ceil", "round", "trunc")),
    elementwise.sign, elementwise.floor_mod, elementwise.trunc_mod,
)  # fmt: skip
_PLAIN = (
    add, subtract, divide, elementwise.multiply, elementwise.negative, elementwise.smaller,
    elementwise.larger, elementwise.relu, elementwise.where, elementwise.cast, FUNCTIONS["abs"],
)  # fmt: skip
_SHOW_SIGNS = (elementwise.reciprocal, elementwise.power, elementwise.bit_cast)
_FORGET_SIGNS = (elementwise.relu, elementwise.sigmoid, FUNCTIONS["exp"], FUNCTIONS["abs"])


class Span(NamedTuple):
    """The magnitudes of some float32 cells: the least but for zeros, and the most, or else NaN."""

    least: float
    most: float

    @classmethod
    def of(cls, array: Array) -> Self:
        """It reads the cells once, in the order in which they lie."""
        ends = np.array([0xFFFFFFFF, 0], "uint32")
        flags = ["external_loop", "buffered", "zerosize_ok"]
        for slab in np.nditer(array.view("uint32"), flags, buffersize=SLAB_CELLS):  # type: ignore[arg-type]
            bits = np.bitwise_and(slab, 0x7FFFFFFF)  # without signs, floats sort as their bits
            ends[1] = max(ends[1], bits.max())
            bits -= 1  # which sends zeros to the far end
            ends[0] = min(ends[0], bits.min())
        ends[:1] += 1
        least, most = ends.view("float32").tolist()
        return cls(least or np.inf, most)

    def times(self, other: Self) -> Self:
        return type(self)(self.least * other.least, self.most * other.most)

    def is_ordinary(self) -> bool:
        return self.most == 0 or 1 / ORDINARY <= self.most <= ORDINARY

    def can_scale(self, factors: Self) -> bool:
        """Whether these weights stay ordinary, and none of them loses digits or becomes zero."""
        scaled = self.times(factors)
        return scaled.least >= NORMAL and all(x.is_ordinary() for x in (self, factors, scaled))

    def hides_rounding(self, magnitude: float) -> bool:
        """Whether the error of rounding to a number of this magnitude is slight beside these."""
        return magnitude <= self.most * DWARFS < np.inf


def jumps(value: Value) -> bool:
    """Whether the last bit of an operand can change the result by far more than that.

    Adding a large number is a way to round. Quantizing does not count: a model that does it allows
    for a code that is off by one.
    """
    if value.op in (add, subtract) and dtypes.is_float(value.dtype):
        return any(abs(scalar(x) or 0) > DWARFS for x in value.inputs)
    discrete = value.kind is Kind.ELEMENTWISE and not dtypes.is_float(value.dtype)
    return value.op in _ROUNDINGS or (discrete and value.op is not quantize)


def _before(
    graph: Graph, is_end: Callable[[Value], bool], passes_on: Callable[[Value], bool]
) -> set[Value]:
    found = {value for name, value in graph.outputs if name == ROUNDED_LATER}
    for value in reversed(graph.values()):
        if (value in found and passes_on(value)) or is_end(value):
            found.update(x for x in value.inputs if dtypes.is_float(x.dtype))
    return found


def before_jumps(graph: Graph) -> set[Value]:
    """The floats that are later rounded or compared, with no product or convolution between."""
    return _before(graph, jumps, lambda x: x.kind is not Kind.CONTRACTION)


def just_before_roundings(graph: Graph) -> set[Value]:
    """The floats that are later rounded, after only moves and plain arithmetic."""
    return _before(
        graph,
        lambda x: x.dtype != dtypes.BOOL and jumps(x),
        lambda x: x.op in _PLAIN or x.kind in (Kind.PERMUTATION, Kind.VIEW),
    )


def rounds_across_bodies(graph: Graph) -> bool:
    """Whether a float that has entered or left a body is then rounded or compared."""
    graphs = graph.with_bodies()
    crossed = {x for body in graphs[1:] for x in body.inputs}
    crossed.update(x for each in graphs for action in each.actions for x in action.results)
    return bool(crossed) and any(not crossed.isdisjoint(before_jumps(each)) for each in graphs)


def shows_zero_sign(value: Value) -> bool:
    """Whether the sign of a zero in an operand can decide more than the sign of a zero."""
    return value.op in _SHOW_SIGNS or (value.op is divide and not value.inputs[1].is_constant)


def _forgets_zero_sign(value: Value) -> bool:
    if value.op is add:  # -0 + 0 is 0
        return any(
            x.is_constant and not np.signbit((a := x.array)[a == 0]).any() for x in value.inputs
        )
    is_sum = value.kind is Kind.CONTRACTION and value.inputs[1:]
    return bool(is_sum) or value.op in _FORGET_SIGNS or not dtypes.is_float(value.dtype)


def with_telling_zeros(graph: Graph) -> set[Value]:
    """The values in which the sign of a zero may reach an output, or that of an infinity."""
    found = {value for _, value in graph.outputs}
    for value in reversed(graph.values()):
        if shows_zero_sign(value):
            found.update(
                value.inputs[1:] if value.op is divide and value not in found else value.inputs
            )
        elif value in found and not _forgets_zero_sign(value):
            found.update(value.inputs)
    return found
