"""Picking cells."""

from tilewright.graph.ir import Value, apply, scalar
from tilewright.ops import movement
from tilewright.relay_import.operands import axis_in, sizes_of
from tilewright.relay_import.registry import converts
from tilewright.tir import dtypes
from tilewright.tir.expr import ZERO


@converts("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = axis_in(x.ndim, axis)
    if (index := scalar(indices)) is None or not dtypes.is_integer(indices.dtype):
        return apply(movement.gather, x, indices, axis=axis)
    return apply(movement.pick, x, axis=axis, index=index, shape=indices.shape)


@converts("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return apply(movement.gather_elements, x, indices, axis=axis_in(x.ndim, axis))


@converts("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return apply(movement.gather_nd, x, indices, shared=batch_dims)


@converts("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    (diagonal,) = sizes_of(k, "the diagonal") if k else (ZERO,)
    return apply(movement.triangle, x, diagonal=diagonal, upper=bool(upper))
