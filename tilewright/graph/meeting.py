"""Finding one form for what two branches give, or for what a loop carries in every pass."""

from collections.abc import Hashable, Iterator

from tilewright.errors import ModelError
from tilewright.graph.containers import (
    Item,
    Listed,
    Maybe,
    Packed,
    Tensors,
    as_maybe,
    blank,
    common_pattern,
    packed,
)
from tilewright.graph.data_sizes import loosened
from tilewright.graph.ir import Value
from tilewright.tir.expr import ZERO, Expr, Var


class UnlikeError(ModelError):
    """Two things differ in more than their extents."""


class Meeting:
    """Makes forms: items of new tensors, with a new size wherever two extents differ.

    It must be made before the bodies whose results meet.
    """

    def __init__(self) -> None:
        self._start = Var("start").serial
        self._free: set[Expr] = set()

    def outlives_bodies(self, extent: Expr) -> bool:
        return all(size.serial < self._start for size in extent.vars)

    def form(self, a: Item, b: Item) -> Item:
        """The form of both. `a` may be a form itself, which this then widens."""
        if not (isinstance(a, Maybe) or isinstance(b, Maybe)):
            return self._content(a, b)
        a, b = as_maybe(a), as_maybe(b)
        if (either := a.content or b.content) is None:
            return Maybe(ZERO, None)
        content = self._content(a.content or blank(either), b.content or blank(either))
        return Maybe(self._extent(a.count, b.count), content)

    def _content(self, a: Value | Tensors, b: Value | Tensors) -> Value | Tensors:
        if isinstance(a, Value) and isinstance(b, Value):
            return self._tensor(a, b)
        if isinstance(a, Value) or isinstance(b, Value):
            raise UnlikeError("a tensor meets a sequence")
        if a.dtype != b.dtype:
            raise UnlikeError(f"a sequence of {a.dtype} meets one of {b.dtype}")
        if isinstance(a, Listed) and isinstance(b, Listed) and _ranks(a) == _ranks(b):
            return Listed(a.dtype, tuple(map(self._tensor, a.tensors, b.tensors)))
        filled = [side for side in (a, b) if side.length is not ZERO]
        pattern = common_pattern(side.pattern for side in filled or (a, b))
        if pattern is not None:
            pattern = tuple(
                n if n is not None and self.outlives_bodies(n) else None for n in pattern
            )
        a, b = packed(a), packed(b)
        return Packed(self._tensor(a.cells, b.cells), self._tensor(a.index, b.index), pattern)

    def _tensor(self, a: Value, b: Value) -> Value:
        if (a.dtype, a.ndim) != (b.dtype, b.ndim):
            raise UnlikeError(
                f"a {a.dtype} tensor of rank {a.ndim} meets a {b.dtype} one of rank {b.ndim}"
            )
        return Value("met", tuple(map(self._extent, a.shape, b.shape)), a.dtype)

    def _extent(self, a: Expr, b: Expr) -> Expr:
        if a is b or a in self._free:
            return a
        self._free.add(size := loosened(Var("extent")))
        return size

    def fill(self, form: Item, item: Item) -> tuple[dict[Value, Value], dict[Var, Expr]]:
        """What the form's tensors and its new sizes are, when it holds `item`."""
        tensors, extents = {}, []
        if isinstance(form, Maybe):
            item = as_maybe(item)
            extents.append((form.count, item.count))
            if form.content is not None:
                tensors = dict(_pairs(form.content, item.content or blank(form.content)))
        else:
            assert not isinstance(item, Maybe)
            tensors = dict(_pairs(form, item))
        extents += [pair for x, y in tensors.items() for pair in zip(x.shape, y.shape, strict=True)]
        return tensors, {a: b for a, b in extents if isinstance(a, Var) and a in self._free}


def _ranks(sequence: Listed) -> list[int]:
    return [x.ndim for x in sequence.tensors]


def _pairs(form: Value | Tensors, item: Value | Tensors) -> Iterator[tuple[Value, Value]]:
    match form, item:
        case Value(), Value():
            yield form, item
        case Listed(), Listed():
            yield from zip(form.tensors, item.tensors, strict=True)
        case Packed(), Listed() | Packed():
            whole = packed(item)
            yield from ((form.cells, whole.cells), (form.index, whole.index))


def outline(form: Item | None) -> Hashable:
    """What two forms share if neither is wider than the other."""
    match form:
        case Value():
            return form.shape
        case Listed():
            return "listed", *map(outline, form.tensors)
        case Packed():
            return "packed", form.cells.shape, form.index.shape, form.pattern
        case Maybe():
            return "maybe", form.count, outline(form.content)
    return None
