"""Ranges."""

from tilewright.errors import ModelError
from tilewright.graph.ir import Value, apply, scalar
from tilewright.ops import movement
from tilewright.relay_import.operands import cells_of
from tilewright.relay_import.registry import converts
from tilewright.tir.expr import Const


@converts("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    (first,), (stop,) = cells_of(start, "the start"), cells_of(limit, "the limit")
    if scalar(delta) is None:
        raise ModelError("the step must be constant")
    return apply(movement.arange, start=first, stop=stop, step=Const(scalar(delta), delta.dtype))
