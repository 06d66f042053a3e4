"""Running totals, sorting and determinants."""

from tilewright.errors import ModelError
from tilewright.graph.ir import Value, apply
from tilewright.graph.layout import along, reshaped
from tilewright.ops import movement
from tilewright.ops.cumulative import cumulative
from tilewright.ops.determinant import determinant
from tilewright.ops.sizes import cell_count
from tilewright.ops.sorting import top_places
from tilewright.relay_import.operands import axis_in, extents_of, integers_of
from tilewright.relay_import.registry import converts
from tilewright.tir.expr import Const, Expr


def _running(combiner: str, x: Value, axis: int, exclusive: int = 0, reverse: int = 0) -> Value:
    attrs = {"combiner": combiner, "exclusive": bool(exclusive), "reverse": bool(reverse)}
    return along(cumulative, x, axis_in(x.ndim, axis), **attrs)


@converts("CumSum")
def cumsum(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    (place,) = integers_of(axis, "the axis")
    return _running("sum", x, place, exclusive, reverse)


@converts("CumProd")
def cumprod(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    (place,) = integers_of(axis, "the axis")
    return _running("product", x, place, exclusive, reverse)


@converts("LogCumSumExp")
def log_cumsum_exp(x: Value, *, axis: int = 0) -> Value:
    return _running("log_sum_exp", x, axis)


def _top(x: Value, k: Expr, axis: int, largest: int) -> list[Value]:
    axis = axis_in(x.ndim, axis)
    places = along(top_places, x, axis, k=k, largest=bool(largest))
    return [apply(movement.gather_elements, x, places, axis=axis), places]


@converts("TopK")
def top_k(x: Value, *, k: int, axis: int = -1) -> list[Value]:
    return _top(x, Const(k), axis, largest=True)


@converts("TopK", since=10)  # `k` became an input. Sorted results also do where any order would.
def top_k_10(
    x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value]:
    (count,) = extents_of(k, "k")
    return _top(x, count, axis, largest)


@converts("Det")
def det(x: Value) -> Value:
    if x.ndim < 2:
        raise ModelError("the input must be a matrix, or a batch of them")
    batch = x.shape[:-2]
    return reshaped(apply(determinant, reshaped(x, (cell_count(batch), *x.shape[-2:]))), batch)
