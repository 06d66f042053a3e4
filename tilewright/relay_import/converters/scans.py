"""Running sums and products."""

from tilewright.graph.ir import Value, apply
from tilewright.ops import reduction
from tilewright.relay_import.operands import axis_in, integers_of
from tilewright.relay_import.registry import converts


@converts("CumSum")
def cumsum(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    along = axis_in(x.ndim, *integers_of(axis, "the axis"))
    return apply(reduction.cumsum, x, axis=along, exclusive=bool(exclusive), reverse=bool(reverse))
