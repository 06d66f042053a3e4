"""Finding the first cells of a line in sorted order. NaN is above every number."""

from collections.abc import Callable
from functools import partial

from tilewright.ops.operator import Kind, operator
from tilewright.ops.procedure import Code, Script, each, procedure, store
from tilewright.ops.reduction import widened
from tilewright.ops.sizes import expect, simplify
from tilewright.script import tir as T
from tilewright.te import Tensor
from tilewright.tir import dtypes
from tilewright.tir.expr import Const, Expr, negate
from tilewright.tir.intrinsics import all_of, minimum

FEW = 32  # up to this many cells are kept in order by insertion


def _above(a: Expr, b: Expr) -> Expr:
    return all_of([negate(a <= b), b == b]) if dtypes.is_float(a.dtype) else a > b


def _below(a: Expr, b: Expr) -> Expr:
    return _above(b, a)


@T.macro
def _insert(
    keys: Script, places: Script, key: Script, place: Script, last: Script, before: Script
) -> None:
    """Put `key` at `last`, and move it up past the keys that it goes before."""
    at = last
    while at > 0 and before(key, keys[at - 1]):
        keys[at] = keys[at - 1]
        places[at] = places[at - 1]
        at -= 1
    keys[at] = key
    places[at] = place


@T.macro
def _by_insertion(cell: Script, count: Script, k: Script, before: Script, emit: Script) -> None:
    keys = T.alloc_buffer((k,), cell(0).dtype, scope="local")
    places = T.alloc_buffer((k,), "int64", scope="local")
    for place in range(k):
        first = cell(place)
        _insert(keys, places, first, place, place, before)
    worst = keys[k - 1]
    for place in range(k, count):
        key = cell(place)
        if before(key, worst):
            _insert(keys, places, key, place, k - 1, before)
            worst = keys[k - 1]
    for rank in range(k):
        emit(rank, places[rank])


@T.macro
def merge_sort(keys: Script, places: Script, side: Script, count: Script, before: Script) -> None:
    """Sort `count` cells of the row `side[()]`. Each pass merges into the other row, and turns."""
    width = 1
    while width < count:
        source, span = side[()], width
        for run in range(T.ceildiv(count, 2 * span)):
            start = run * 2 * span
            middle, end = T.min(start + span, count), T.min(start + 2 * span, count)
            left = start
            right = middle
            for at in range(start, end):
                # Both keys are always read, so that no branch hangs on their order.
                wins = T.int64(
                    before(keys[source, T.min(right, end - 1)], keys[source, T.min(left, end - 1)])
                )
                from_right = T.int64(left == middle) | (T.int64(right < end) & wins)
                taken = left + from_right * (right - left)
                keys[1 - source, at] = keys[source, taken]
                places[1 - source, at] = places[source, taken]
                left += 1 - from_right
                right += from_right
        side[()] = 1 - source
        width *= 2


@T.macro
def _by_merging(cell: Script, count: Script, k: Script, before: Script, emit: Script) -> None:
    """Gather the cells that beat the k-th so far. Whenever there are 2k, keep the better half."""
    room = simplify(minimum(2 * k, count))
    keys = T.alloc_buffer((2, room), cell(0).dtype)
    places = T.alloc_buffer((2, room), "int64")
    side = T.alloc_buffer((), "int64", scope="local")
    side[()] = 0
    held = 0
    seen = 0
    while seen < count and k > 0:
        first = seen == 0
        while seen < count and held < room:
            key = cell(seen)
            if first or before(key, keys[side[()], k - 1]):
                keys[side[()], held] = key
                places[side[()], held] = seen
                held += 1
            seen += 1
        total = held
        merge_sort(keys, places, side, total, before)
        held = k
    for rank in range(k):
        emit(rank, places[side[()], rank])


@operator(Kind.PROCEDURE)
def top_places(x: Tensor, *, k: Expr, largest: bool) -> Tensor:
    """Where the `k` largest or smallest cells are along the middle one of three axes, in order.

    Equal cells keep their order. With `k` as the whole extent, this is a stable sort.
    """
    outer, count, inner = x.shape
    expect(all_of([k >= 0, k <= count]), "cannot take the first {} of {} cells", k, count)
    method: Callable[..., Code] = _by_merging
    if isinstance(k, Const) and 0 < k.value <= FEW:
        method = _by_insertion

    def line(out: Tensor, i: Expr, j: Expr) -> Code:
        def cell(place: Expr) -> Expr:
            return widened(x[i, place, j])

        def emit(rank: Expr, place: Expr) -> Code:
            return store(out, (i, rank, j), place)

        return method(cell, count, k, _above if largest else _below, emit)

    def code(out: Tensor) -> Code:
        return each("line", [outer, inner], partial(line, out))

    return procedure("top_places", [outer, k, inner], "int64", code)
