"""Finding what only grows at its end, so that a loop which builds a list takes linear time."""

from dataclasses import replace

from tilewright.graph.containers import Item, Packed, joined
from tilewright.graph.ir import Value, apply, constant
from tilewright.ops import movement
from tilewright.tir.expr import ZERO


def _pieces(whole: Value) -> list[Value]:
    """What `whole` started as, and then what was joined to the end of its first axis."""
    later: list[Value] = []
    while whole.op is movement.concat and whole.attrs["axis"] == 0:
        later[:0] = whole.inputs[1:]
        whole = whole.inputs[0]
    return [whole, *later]


def added_rows(before: Value, after: Value) -> Value | None:
    """The rows that `after` has at the end of `before`, if that is how it was made."""
    first, *later = _pieces(after)
    if first is not before or not before.shape:
        return None
    if later:
        return joined(*later)
    return apply(movement.expand, constant(0, before.dtype), shape=(ZERO, *before.shape[1:]))


def common_base(a: Item, b: Item) -> Value | Packed | None:
    """What two tensors or two sequences both started as, before either grew."""
    if isinstance(a, Packed) and isinstance(b, Packed):
        cells, index = common_base(a.cells, b.cells), common_base(a.index, b.index)
        if isinstance(cells, Value) and isinstance(index, Value):
            return Packed(cells, index, None)
    elif isinstance(a, Value) and isinstance(b, Value) and a.shape:
        base = _pieces(a)[0]
        return base if base is _pieces(b)[0] else None
    return None


def beyond(base: Value | Packed | None, item: Item) -> Item:
    """What `item` has after its base."""
    if isinstance(base, Packed) and isinstance(item, Packed):
        cells, index = added_rows(base.cells, item.cells), added_rows(base.index, item.index)
        assert cells and index
        return replace(item, cells=cells, index=index)
    if isinstance(base, Value) and isinstance(item, Value):
        return added_rows(base, item) or item
    return item


def extended(base: Value | Packed | None, more: Item) -> Item:
    """The inverse of `beyond`."""
    if isinstance(base, Packed) and isinstance(more, Packed):
        cells, index = joined(base.cells, more.cells), joined(base.index, more.index)
        return replace(more, cells=cells, index=index)
    return joined(base, more) if isinstance(base, Value) and isinstance(more, Value) else more
